"""Formats the results of commands as text, JSON and HTML."""
