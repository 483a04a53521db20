"""Consumes a pipeline's output with confluent-kafka and read_committed, and counts each message's deliveries."""

import threading
from collections import Counter
from contextlib import contextmanager

import msgspec
import numpy as np

from tests.support.polling import wait_until


class AuditedEvent(msgspec.Struct):
    id: str
    partition: int
    offset: int
    model: str
    subjects: list = []


class AuditedDeletion(msgspec.Struct):
    id: str
    partition: int
    offset: int


class OutputAuditor:
    """An event's or deletion's id is its message's sequence number. An invalid message is "!" and that number."""

    def __init__(self, pipeline, capacity):
        self.pipeline = pipeline
        self.delivery_counts = np.zeros(capacity, np.int32)
        self.out_of_order_events = 0
        self.out_of_order_deletions = 0
        self.with_subjects = 0
        self.deletion_count = 0
        self.models = Counter()
        self._last_offsets = {}
        self._threads = []
        self._stop = threading.Event()

    def __enter__(self):
        self._stop.clear()
        handlers = (
            (self.pipeline.output_topic, self._record_event),
            (self.pipeline.deletion_topic, self._record_deletion),
            (self.pipeline.dead_letter_topic, self._record_dead_letter),
        )
        for topic, _ in handlers:
            wait_until(lambda: self.pipeline.get_partition_count(topic))  # noqa: B023
        self._threads = [threading.Thread(target=self._consume_topic, args=pair) for pair in handlers]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    @contextmanager
    def pause(self):
        """Stop consuming while the output topic is deleted. The other topics are read again afterwards."""
        self.__exit__()
        yield
        self.__enter__()

    @property
    def out_of_order(self):
        """The two counts are separate because different threads increment them."""
        return self.out_of_order_events + self.out_of_order_deletions

    def count_lost(self, sent_count):
        return int(np.count_nonzero(self.delivery_counts[:sent_count] == 0))

    def count_duplicates(self):
        return int(np.count_nonzero(self.delivery_counts > 1))

    def _consume_topic(self, topic, handle_record):
        consumer = self.pipeline.create_consumer(topic)
        while not self._stop.is_set():
            for record in consumer.consume(5000, 0.05):
                if not record.error():
                    handle_record(record)
        consumer.close()

    def _record_event(self, record, decode=msgspec.json.Decoder(AuditedEvent).decode):  # noqa: B008
        event = decode(record.value())
        self.delivery_counts[int(event.id)] += 1
        self.models[event.model] += 1
        self.with_subjects += bool(event.subjects)
        self.out_of_order_events += event.offset <= self._last_offsets.get(event.partition, -1)
        self._last_offsets[event.partition] = event.offset

    def _record_deletion(self, record):
        if self._advance_offset((record.topic(), record.partition()), record.offset()):
            deletion = msgspec.json.decode(record.value(), type=AuditedDeletion)
            self.deletion_count += 1
            self.out_of_order_deletions += not self._advance_offset(("source", deletion.partition), deletion.offset)
            self.delivery_counts[int(deletion.id)] += record.key() == deletion.id.encode()

    def _record_dead_letter(self, record):
        if self._advance_offset((record.topic(), record.partition()), record.offset()):
            self.delivery_counts[int(record.value()[1:])] += 1

    def _advance_offset(self, key, offset):
        """Record `offset` and return True, if it is above every earlier offset of `key`."""
        is_new = offset > self._last_offsets.get(key, -1)
        if is_new:
            self._last_offsets[key] = offset
        return is_new
