"""The dead-letter queue of rejected records: its record format, counting and replay."""
