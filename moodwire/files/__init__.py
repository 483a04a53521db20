"""Readers for JSON Lines, JSON, CSV, TSV, Parquet and xlsx files, optionally compressed, and writers for results."""

from moodwire.files.batches import read_batches, read_messages
from moodwire.files.options import ReadOptions

__all__ = ["ReadOptions", "read_batches", "read_messages"]
