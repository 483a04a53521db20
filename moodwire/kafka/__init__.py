"""Batch-oriented Kafka clients, built on kafka-python."""
