"""Aspect-based sentiment: finds subjects (brands, products or aspects) in texts, and labels each of them."""

from moodwire.subjects.scoring import Mentions, Subjects

__all__ = ["Mentions", "Subjects"]
