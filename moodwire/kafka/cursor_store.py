"""The progress of a job, stored in a compacted topic. A consumer group's offsets would expire after 7 idle days."""

import numpy as np

from moodwire.config.kafka import ClusterSettings
from moodwire.config.pipeline import CURSOR_TOPIC_SUFFIX
from moodwire.kafka import topics
from moodwire.kafka.clients import open_admin
from moodwire.kafka.codec.records import RecordContents
from moodwire.kafka.scan import read_latest_values
from moodwire.kafka.writer import BatchWriter

_INITIAL_WINDOW_SIZE = 64  # In offsets.
_WINDOW_GROWTH_FACTOR = 64


class CursorStore:
    """The cursor with the key `name` in the topic `<topic>.bookmarks`."""

    def __init__(self, settings: ClusterSettings, topic: str, name: str) -> None:
        self._settings = settings
        self._topic = topic + CURSOR_TOPIC_SUFFIX
        self._key = name.encode()

    def read_cursor(self) -> bytes | None:
        """Return the last committed cursor, or None.

        The search covers a growing window at the end of the topic, because Kafka may not compact it for a week.
        """
        with open_admin(self._settings) as admin:
            partitions = topics.list_partitions(topics.get_partition_counts(admin, [self._topic]))
            end_offsets = topics.get_end_offsets(admin, partitions, stable=False)
        window_size = _INITIAL_WINDOW_SIZE
        while True:
            start_offsets = {partition: max(end - window_size, 0) for partition, end in end_offsets.items()}
            cursor = read_latest_values(self._settings, start_offsets, end_offsets).get(self._key)
            if cursor or not any(start_offsets.values()):
                return cursor
            window_size *= _WINDOW_GROWTH_FACTOR

    def acquire_cursor(self, writer: BatchWriter) -> bytes | None:
        """Create the topic if necessary, fence earlier runs of the job through `writer`, and read the cursor."""
        with open_admin(self._settings) as admin:
            topics.ensure_topic(admin, self._topic, 1, {"cleanup.policy": "compact"})
        writer.init_transactions()
        return self.read_cursor()

    def commit_cursor(self, writer: BatchWriter, cursor: bytes) -> None:
        """Commit `cursor` atomically with the records sent to `writer` or, without transactions, after them."""
        if not writer.is_transactional:
            writer.commit()
        writer.send_records(self._topic, np.zeros(1, np.int64), RecordContents.from_lists([cursor], keys=[self._key]))
        writer.commit()
