"""A pipeline with unique topic names, written and audited by confluent-kafka, which shares no code with Moodwire."""

import json
import time
import uuid

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    NewTopic,
    OffsetSpec,
)

from moodwire.config.kafka import ClusterSettings
from tests.support import processes
from tests.support.polling import wait_until

TEXTS = ["I love this kettle", "worst service ever :(", "The train leaves at 9", "what a lovely day ❤️"]


def generate_messages(count, first_id=0):
    return [
        json.dumps({"id": str(number), "text": TEXTS[number % len(TEXTS)]}).encode()
        for number in range(first_id, first_id + count)
    ]


class PipelineHarness:
    def __init__(self, address, client_config=None, env=None):
        name = uuid.uuid4().hex[:8]
        self.input_topic = f"in-{name}"
        self.output_topic = f"out-{name}"
        self.dead_letter_topic = f"out-{name}.dead-letters"
        self.deletion_topic = f"out-{name}.deletions"
        self.replay_topic = f"{self.dead_letter_topic}.replays"
        self.config = {"bootstrap.servers": address, "log_level": 0} | (client_config or {})
        self.env = {"MOODWIRE_BOOTSTRAP_SERVERS": address, "MOODWIRE_OUTPUT_TOPIC": self.output_topic} | (env or {})
        self.settings = ClusterSettings(bootstrap_servers=address)
        self.admin = AdminClient(self.config)
        self.workers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()

    def create_topic(self, topic=None, partitions=4, **config):
        topic = topic or self.input_topic
        config = {name.replace("_", "."): str(value) for name, value in config.items()}
        self.admin.create_topics([NewTopic(topic, partitions, config=config)])[topic].result(30)
        wait_until(
            lambda: self.get_partition_count(topic) == partitions and self._are_leaders_available(topic, partitions)
        )
        return self

    def _are_leaders_available(self, topic, partitions):
        """Until they are, a producer can lose its first batches, and report them as delivered when a later one is."""
        admin = AdminClient(self.config)  # An older client could have cached a deleted topic's leaders.
        end_offsets = admin.list_offsets(
            {TopicPartition(topic, index): OffsetSpec.latest() for index in range(partitions)}
        )
        return not any(end.exception() for end in end_offsets.values())

    def delete_topic(self, topic):
        self.admin.delete_topics([topic])[topic].result(60)
        wait_until(lambda: not self.get_partition_count(topic))
        return self

    def delete_records(self, topic, before=-1):
        """Delete the records before offset `before`, as retention does. -1 deletes all."""
        end_offsets = [TopicPartition(topic, partition, before) for partition in range(self.get_partition_count(topic))]
        # An older client would retry the partitions' former leaders indefinitely.
        admin = AdminClient(self.config)
        for deletion in admin.delete_records(end_offsets).values():
            deletion.result(60)

    def get_topic_config(self, topic):
        """Return the settings that override the broker's defaults for `topic`."""
        (description,) = self.admin.describe_configs([ConfigResource("topic", topic)]).values()
        topic_source = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        return {name: entry.value for name, entry in description.result(30).items() if entry.source == topic_source}

    def wait_for_event_ids(self, min_count):
        return sorted(int(event["id"]) for event in self.wait_for_events(min_count))

    def get_partition_count(self, topic):
        metadata = self.admin.list_topics(timeout=30).topics.get(topic)
        return len(metadata.partitions) if metadata else 0

    def set_topic_config(self, topic, name, value):
        change = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        (future,) = self.admin.incremental_alter_configs(
            [ConfigResource("topic", topic, incremental_configs=[change])]
        ).values()
        future.result(30)

    def create_producer(self, **config):
        client_config = {name.replace("_", "."): value for name, value in config.items()}
        return Producer(self.config | {"enable.idempotence": True, "message.max.bytes": 10**9} | client_config)

    def produce(self, records, topic=None, **config):
        """Write to the partitions round-robin. A record is a value, or a dict of `Producer.produce` arguments."""
        topic = topic or self.input_topic
        producer = self.create_producer(**config)
        failures = []
        partitions = self.get_partition_count(topic)
        producer.list_topics(topic, timeout=30)
        for index, record in enumerate(records):
            record = {"partition": index % partitions} | (record if isinstance(record, dict) else {"value": record})
            while len(producer) > 50_000:
                producer.poll(0.01)
            producer.produce(topic, on_delivery=lambda error, _: error and failures.append(error), **record)
        assert producer.flush(120) == 0, failures
        assert not failures, failures

    def create_consumer(self, topic=None, **config):
        """Return a read_committed consumer that is assigned all partitions from their first offsets."""
        topic = topic or self.output_topic
        audit_config = {"group.id": "audit", "isolation.level": "read_committed", "enable.auto.commit": False}
        low_latency_config = {"fetch.wait.max.ms": 20, "fetch.queue.backoff.ms": 10, "reconnect.backoff.max.ms": 500}
        consumer = Consumer(self.config | audit_config | low_latency_config | {"check.crcs": True} | config)
        consumer.assign(
            [TopicPartition(topic, index, OFFSET_BEGINNING) for index in range(self.get_partition_count(topic))]
        )
        return consumer

    def scan_records(self, topic=None):
        """Yield every committed record up to the current end offsets."""
        consumer = self.create_consumer(topic, **{"enable.partition.eof": True, "receive.message.max.bytes": 10**9})
        remaining_partitions = {assigned.partition for assigned in consumer.assignment()}
        deadline = time.monotonic() + 300
        try:
            while remaining_partitions:
                assert time.monotonic() < deadline
                for record in consumer.consume(10_000, 0.05):
                    if not record.error():
                        yield record
                    elif record.error().code() == KafkaError._PARTITION_EOF:
                        remaining_partitions.discard(record.partition())
        finally:
            consumer.close()

    def read_records(self, topic=None):
        return sorted(self.scan_records(topic), key=lambda record: (record.partition(), record.offset()))

    def wait_for_events(self, min_count=0):
        def read_enough_events():
            events = [json.loads(record.value()) for record in self.read_records()]
            return [events] if len(events) >= min_count else None

        return wait_until(
            read_enough_events, describe_failure=lambda: "\n".join(worker.log for worker in self.workers)
        )[0]

    def start_worker(self, *arguments, env=None, **options):
        has_input_option = {"--input-topic", "--input-pattern"} & set(arguments)
        arguments = arguments if has_input_option else ("--input-topic", self.input_topic, *arguments)
        self.workers.append(processes.WorkerProcess(*arguments, env=self.env | (env or {}), **options))
        return self.workers[-1]

    def run_command(self, *arguments, env=None, **options):
        return processes.run_command(*arguments, env=self.env | (env or {}), **options)
