"""Sends messages from files, pipes and live streams to the input topic."""
