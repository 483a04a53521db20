"""Produces messages to the input topic."""

import logging
import random
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from moodwire.config.pipeline import DeliverySettings, TopicName
from moodwire.jit.decorators import Int64Array
from moodwire.kafka import topics
from moodwire.kafka.clients import open_admin
from moodwire.kafka.codec.records import RecordContents
from moodwire.kafka.writer import BatchWriter, open_writer
from moodwire.parsing.batch_parser import get_text_rows
from moodwire.parsing.parser import MessageParser
from moodwire.runtime import defer_interrupts

log = logging.getLogger(__name__)


class FeedSettings(DeliverySettings):
    """The settings of `moodwire feed`."""

    input_topic: TopicName = Field("posts", description="The destination topic. It is created if missing.")


class FeedProducer:
    """Sends batches of messages to the input topic, and preserves the order of messages with the same id."""

    def __init__(self, settings: FeedSettings) -> None:
        self._topic = settings.input_topic
        with open_admin(settings) as admin:
            self._partition_count = topics.ensure_topic(admin, self._topic, topics.BROKER_DEFAULT)
            self._max_batch_bytes = topics.get_max_batch_bytes(admin, settings, self._topic)
        self._parser = MessageParser()
        self._default_partition = random.randrange(self._partition_count)

    def send_messages(self, writer: BatchWriter, messages: Sequence[bytes]) -> list[int]:
        """Send `messages` without committing. Return the indexes of those skipped for exceeding the topic's limit."""
        contents = RecordContents.from_lists(messages)
        is_within_limit = contents.compute_batch_sizes() <= self._max_batch_bytes
        rows = np.flatnonzero(is_within_limit)
        partitions = self._assign_partitions(messages)[rows]
        writer.send_records(self._topic, partitions, contents.take_rows(rows), self._max_batch_bytes)
        return np.flatnonzero(~is_within_limit).tolist()

    def _assign_partitions(self, messages: Sequence[bytes]) -> Int64Array:
        """Return each message's partition: a hash of its id, or else a default that rotates with each batch.

        A message may have an id that only a consumer's --id-path or --text-path finds. Such messages are ordered by
        offset within a batch, and by timestamp between batches.
        """
        self._default_partition = (self._default_partition + 1) % self._partition_count
        partitions = np.full(len(messages), self._default_partition, np.int64)
        parsed_batch = self._parser.parse_batch([*messages])
        partitions[get_text_rows(parsed_batch)] = [
            self._default_partition
            if message_id is None
            else zlib.crc32(str(message_id).encode()) % self._partition_count
            for message_id in parsed_batch.ids
        ]
        return partitions


@dataclass(kw_only=True)
class FeedProgress:
    """The counters of `feed_lines`. They are updated in place, so they can be reported after an exception.

    Attributes:
        processed_lines: The completed lines, including blank ones. An initial value skips that many lines.
        unconfirmed_lines: The lines after those, some of which the broker may have received.
        sent_count: The messages that the broker acknowledged.
        oversized_count: The messages that exceed the topic's size limit, and were not sent.
    """

    processed_lines: int = 0
    unconfirmed_lines: int = 0
    sent_count: int = 0
    oversized_count: int = 0


def feed_lines(
    settings: FeedSettings, batches: Iterable[list[bytes]], progress: FeedProgress | None = None
) -> FeedProgress:
    """Send each line of `batches` as a message, and update and return `progress`.

    Blank lines, which streams use as keep-alives, are skipped.
    """
    producer = FeedProducer(settings)
    progress = progress or FeedProgress()
    line_count = 0
    with open_writer(settings) as writer:
        for batch in batches:
            messages_by_line = {
                line_number: message
                for line_number, message in enumerate(batch, line_count + 1)
                if line_number > progress.processed_lines and message.strip()
            }
            line_count += len(batch)
            with defer_interrupts():
                progress.unconfirmed_lines = max(line_count - progress.processed_lines, 0)
                oversized_indexes = producer.send_messages(writer, list(messages_by_line.values()))
                writer.commit()
                progress.processed_lines = max(line_count, progress.processed_lines)
                progress.unconfirmed_lines = 0
                progress.sent_count += len(messages_by_line) - len(oversized_indexes)
                progress.oversized_count += len(oversized_indexes)
            line_numbers = list(messages_by_line)
            for index in oversized_indexes:
                log.warning("Line %d exceeds the size limit of topic %s.", line_numbers[index], settings.input_topic)
    return progress
