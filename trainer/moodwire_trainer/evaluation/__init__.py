"""Metrics, error analysis and the quality gate."""
