"""Every use of kafka-python's internals. They are the reason that its version is pinned.

Its public API costs about 20 µs per record, and some of its calls have no timeout. With these patches, records are read
and written as complete batches, and every blocking call has a timeout. The library still implements consumer groups,
transactions, retries and authentication.
"""
