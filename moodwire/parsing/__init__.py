"""Parses record values in any supported format into texts with their ids, times and languages."""
