"""Columnar decoding and encoding of Kafka record batches."""
