"""Batch scoring and result encoding, which the worker and `moodwire score` both use."""
