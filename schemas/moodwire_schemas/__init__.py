"""The wire contract: input limits, events, deletions and dead letters. Imports neither NumPy nor a Kafka client."""
