"""The alerts that were sent, in `<output>.alerts`, and the protocol that lets only one replica send each.

An open transaction is the lock. A sender writes its record, waits until every earlier transaction in the partition has
ended, and reads their records. If one has the same alert, it aborts. Otherwise it delivers the alert, and commits. The
broker aborts the transaction of a sender that has crashed.
"""

import contextlib
import time
import uuid
from collections.abc import Callable

import msgspec
from kafka import KafkaAdminClient, KafkaProducer, TopicPartition
from kafka.errors import KafkaError, KafkaTimeoutError

from moodwire.alerts.message import AlertRecord
from moodwire.alerts.settings import AlertSettings
from moodwire.kafka import topics
from moodwire.kafka.clients import OPERATION_TIMEOUT_MS, open_producer
from moodwire.kafka.errors import translate_topic_acl_errors
from moodwire.kafka.patches import kafka_producer
from moodwire.kafka.scan import scan_partitions
from moodwire.kafka.writer import BatchWriter, open_writer

_LOCK_TIMEOUT_SECONDS = 15
_LOCK_POLL_SECONDS = 0.05
_TRANSACTION_TIMEOUT_MS = 45_000  # Exceeds the lock's timeout plus a webhook request.

_decode_record = msgspec.json.Decoder(AlertRecord).decode


class AlertHistory:
    """Reads and writes the records of one destination and window length.

    Attributes:
        latest_records: The last record of each subject, as of the last `refresh_records`.
    """

    def __init__(self, settings: AlertSettings, destination: str) -> None:
        self._settings = settings
        self._destination = destination
        self._partition = TopicPartition(settings.alert_topic, 0)
        self._transactional_id = self._create_transactional_id()
        self._topic_id: str | None = None
        self._next_offset = 0
        self.latest_records: dict[str, AlertRecord] = {}

    def refresh_records(self, admin: KafkaAdminClient) -> None:
        """Create the topic if necessary, and read the records that were committed since the last call."""
        topics.ensure_topic(admin, self._partition.topic, 1, preferred_config={"retention.ms": "-1"})
        topic_id = topics.get_topic_id(admin, self._partition.topic)
        if topic_id != self._topic_id:
            # A missing ACL or missing support for transactions must not go unnoticed until the first incident.
            with open_writer(self._settings, self._create_transactional_id()) as writer:
                writer.init_transactions()
            self._topic_id = topic_id
            self._next_offset = 0
        end_offsets = topics.get_end_offsets(admin, [self._partition])
        for records in scan_partitions(self._settings, {self._partition: self._next_offset}, end_offsets):
            for value in filter(None, records.contents.values.to_list()):
                with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                    self._add_record(_decode_record(value))
        self._next_offset = end_offsets[self._partition]

    def send_once(self, admin: KafkaAdminClient, record: AlertRecord, deliver: Callable[[], None]) -> bool:
        """Call `deliver` and store `record`, unless its subject gets a record that `latest_records` does not have yet.

        Returns:
            Whether `deliver` was called. If it raises, nothing is stored.
        """
        previous_record = self.latest_records.get(record.subject)

        def deliver_unless_superseded() -> bool:
            self.refresh_records(admin)
            if self.latest_records.get(record.subject) != previous_record:
                return False
            deliver()
            self._add_record(record)  # This process must not repeat the alert, even if the record is not committed.
            return True

        options = {"transactional_id": self._transactional_id, "transaction_timeout_ms": _TRANSACTION_TIMEOUT_MS}
        with open_producer(self._settings, **options) as producer, translate_topic_acl_errors("Write"):
            if self._transactional_id is None:
                if is_delivered := deliver_unless_superseded():
                    self._write_record(producer, record)
                return is_delivered
            BatchWriter(producer).init_transactions()
            producer.begin_transaction()
            is_delivered = False
            try:
                self._wait_for_earlier_transactions(admin, self._write_record(producer, record))
                is_delivered = deliver_unless_superseded()
            finally:
                if not is_delivered:
                    with contextlib.suppress(KafkaError):  # The transaction's timeout then aborts it.
                        kafka_producer.abort_transaction(producer)
            if is_delivered:
                kafka_producer.commit_transaction(producer)
            return is_delivered

    def _create_transactional_id(self) -> str | None:
        return self._settings.get_transactional_id(f"{self._partition.topic}.{uuid.uuid4().hex}")

    def _add_record(self, record: AlertRecord) -> None:
        if (record.destination, record.window_seconds) == (self._destination, self._settings.window_ms / 1000):
            self.latest_records[record.subject] = record

    def _write_record(self, producer: KafkaProducer, record: AlertRecord) -> int:
        """Return the offset of the written record."""
        topic, partition = self._partition
        future = producer.send(topic, msgspec.json.encode(record), record.subject.encode(), partition=partition)
        return int(future.get(OPERATION_TIMEOUT_MS / 1000).offset)

    def _wait_for_earlier_transactions(self, admin: KafkaAdminClient, offset: int) -> None:
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while topics.get_end_offsets(admin, [self._partition])[self._partition] < offset:
            if time.monotonic() > deadline:
                raise KafkaTimeoutError(f"another replica has an open transaction on topic {self._partition.topic}")
            time.sleep(_LOCK_POLL_SECONDS)
