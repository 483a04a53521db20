"""A pipeline under load, and the faults that can be injected into it. Each method returns when its fault ends."""

import json
import random
import signal
import time
from contextlib import ExitStack, contextmanager

from confluent_kafka.admin import NewPartitions
from kafka import TopicPartition

from moodwire.kafka.clients import open_admin
from moodwire.kafka.topics import get_end_offsets
from tests.support.pipeline import TEXTS
from tests.support.polling import wait_until

STATIC_INSTANCE_ID = "stable"  # One worker's instance id. The other has none.
INVALID_MESSAGE_INTERVAL = 997
DELETION_INTERVAL = 53
_TEXTS = [json.dumps(text).encode() for text in TEXTS]


def build_record(number):
    """Return the value and key of an invalid message, a tombstone, a deletion notice or a post."""
    if not number % INVALID_MESSAGE_INTERVAL:
        return b"!%d" % number, None
    if not number % (2 * DELETION_INTERVAL):
        return None, b"%d" % number
    if not number % DELETION_INTERVAL:
        return b'{"delete": {"status": {"id_str": "%d", "user_id_str": "1"}}}' % number, None
    return b'{"id": "%d", "text": %s}' % (number, _TEXTS[number % len(_TEXTS)]), None


class FaultScenario:
    def __init__(self, cluster, pipeline, auditor, seed, burst, timeout_seconds, model):
        self.model = model
        self.cluster = cluster
        self.pipeline = pipeline
        self.auditor = auditor
        self.random = random.Random(seed)
        self.burst = burst
        self.sent = 0
        self.workers = []
        self.instance_ids = {}
        self.transactions_hit = 0
        self._suspension_seconds = 1.4 * timeout_seconds
        self._options = [
            f"--client-option={kind}_timeout_ms={timeout_seconds * 1000}" for kind in ("session", "transaction")
        ]
        self._options += ["--subject=kettle", "--subject=service"]
        self._partition_count = pipeline.get_partition_count(pipeline.input_topic)
        self._producer = pipeline.create_producer(
            compression_type="lz4", linger_ms=20, queue_buffering_max_messages=10**6
        )

    def add_worker(self, instance_id=None):
        worker = self.pipeline.start_worker(
            "--model", self.model, *self._options, *(("--instance-id", instance_id) if instance_id else ())
        )
        self.workers.append(worker)
        self.instance_ids[worker] = instance_id
        return worker

    def send_messages(self, count):
        for number in range(self.sent, self.sent + count):
            value, key = build_record(number)
            self._producer.produce(self.pipeline.input_topic, value, key, partition=number % self._partition_count)
        self.sent += count
        assert self._producer.flush(120) == 0

    def build_backlog(self):
        """Write a burst while the workers are suspended, so that the next fault occurs while they process it."""
        with self._suspend_processes(*self.workers):
            self.send_messages(self.burst)
        time.sleep(self.random.uniform(0.02, 0.1))

    @contextmanager
    def suspend_during_transaction(self):
        """Suspend the workers while one of them has an open transaction, and yield that worker."""
        with open_admin(self.pipeline.settings) as admin:
            for _ in range(50):
                self.build_backlog()
                with self._suspend_processes(*self.workers):
                    time.sleep(0.1)  # Lets a commit in flight complete.
                    transactions = admin.list_transactions(state_filters=["Ongoing"])
                    owners = [
                        each.transactional_id.rpartition(".")[2]
                        for broker_transactions in transactions.values()
                        for each in broker_transactions
                    ]
                    if owners:
                        self.transactions_hit += 1
                        owner = self.random.choice(owners)
                        yield next(
                            each
                            for each in self.workers
                            if self.instance_ids[each] == (owner if owner == STATIC_INSTANCE_ID else None)
                        )
                        return
                self.wait_until_caught_up()
        raise AssertionError("no transaction was ever open")

    def wait_until_caught_up(self):
        """Send new messages to every partition, and return the seconds until all messages are delivered."""
        start_time = time.monotonic()
        self.send_messages(100)
        wait_until(lambda: not self.auditor.count_lost(self.sent), 120, self.format_logs)
        assert all(worker.process.poll() is None for worker in self.workers), self.format_logs()
        return time.monotonic() - start_time

    def format_logs(self):
        return f"{self.auditor.count_lost(self.sent)} missing\n{self._format_offsets()}\n" + "\n".join(
            f"exit status {worker.process.poll()}:\n{worker.log[-3000:]}" for worker in self.workers
        )

    def kill_worker(self):
        with self.suspend_during_transaction() as worker:
            worker.kill()
        self._replace_worker(worker)

    def terminate_worker(self):
        with self.suspend_during_transaction() as worker:
            worker.process.terminate()
        assert worker.wait_for_exit() == 0, worker.log
        self._replace_worker(worker)

    def suspend_worker(self):
        with self.suspend_during_transaction() as worker:
            next(other for other in self.workers if other is not worker).process.send_signal(signal.SIGCONT)
            time.sleep(self._suspension_seconds)

    def add_and_remove_worker(self):
        joining = self.add_worker()
        while joining.request_path("/readyz")[0] != 200:
            assert joining.process.poll() is None, joining.log
            self.send_messages(self.burst // 50)
            time.sleep(0.2)
        self.build_backlog()
        self.workers.remove(joining)
        joining.stop()

    def kill_brokers(self):
        with self.suspend_during_transaction():
            for broker in self.cluster.brokers.values():
                broker.kill()
        self.cluster.start_brokers(*self.cluster.brokers.values())

    def suspend_broker(self):
        with ExitStack() as stack:
            with self.suspend_during_transaction():
                stack.enter_context(self._suspend_processes(self.random.choice(list(self.cluster.brokers.values()))))
            time.sleep(self._suspension_seconds)

    def kill_leader(self):
        """Return the seconds that the workers took to catch up while the broker was down."""
        wait_until(self._are_replicas_in_sync)
        topic = self.random.choice([self.pipeline.input_topic, self.pipeline.output_topic, "__transaction_state"])
        leader = self.cluster.brokers[self._get_topic_metadata()[topic].partitions[0].leader]
        with self.suspend_during_transaction():
            leader.kill()
        stall_seconds = self.wait_until_caught_up()
        self.cluster.start_brokers(leader)
        return stall_seconds

    def add_partition(self):
        self.build_backlog()
        self._partition_count += 1
        for change in self.pipeline.admin.create_partitions(
            [NewPartitions(self.pipeline.input_topic, self._partition_count)]
        ).values():
            change.result(60)
        topic = self.pipeline.input_topic
        wait_until(lambda: len(self._producer.list_topics(topic, 30).topics[topic].partitions) == self._partition_count)

    def reject_output_writes(self):
        """The limit still admits a transaction's marker. Kafka never retries a rejected one, and hangs."""
        self.pipeline.set_topic_config(self.pipeline.output_topic, "max.message.bytes", "99")
        time.sleep(1)
        self.build_backlog()
        wait_until(
            lambda: any(worker.request_path("/readyz")[0] == 503 for worker in self.workers),
            describe_failure=self.format_logs,
        )
        time.sleep(2)
        self.pipeline.set_topic_config(self.pipeline.output_topic, "max.message.bytes", "1048588")

    def delete_output_topic(self):
        """Wait for the auditor first, or the deletion itself would lose events."""
        self.wait_until_caught_up()
        with self.auditor.pause():
            self.pipeline.admin.delete_topics([self.pipeline.output_topic])[self.pipeline.output_topic].result(60)
            deletion_time = time.monotonic()
            time.sleep(1)
            self.send_messages(self.burst)
        self.wait_until_caught_up()
        return time.monotonic() - deletion_time

    def delete_unprocessed_records(self):
        """The deleted messages cannot be labelled, so they have to be counted and logged instead."""
        self.wait_until_caught_up()
        stopped = self.workers
        self.workers = []
        for worker in stopped:
            worker.stop()
        self.send_messages(deleted_count := 500)
        wait_until(self._are_replicas_in_sync)
        self.pipeline.delete_records(self.pipeline.input_topic)
        self.auditor.delivery_counts[self.sent - deleted_count : self.sent] += 1
        for worker in stopped:
            self.add_worker(self.instance_ids[worker])
        self.send_messages(self.burst)
        stall_seconds = self.wait_until_caught_up()
        assert sum(worker.get_metric("moodwire_lost_offsets_total") for worker in self.workers) >= deleted_count, (
            self.format_logs()
        )
        assert any("Kafka deleted" in worker.log for worker in self.workers)
        return stall_seconds

    def _format_offsets(self):
        """Tell a stalled worker, which has lag, from a hanging transaction, which holds back a stable offset."""
        pipeline = self.pipeline
        topics = (pipeline.output_topic, pipeline.deletion_topic, pipeline.dead_letter_topic)
        partitions = [
            TopicPartition(topic, index) for topic in topics for index in range(pipeline.get_partition_count(topic))
        ]
        with open_admin(pipeline.settings) as admin:
            stable, end = (get_end_offsets(admin, partitions, stable=is_stable) for is_stable in (True, False))
        blocked = {f"{each.topic}/{each.partition}": end[each] - stable[each] for each in partitions}
        lags = [worker.get_metric("moodwire_lag_records") for worker in self.workers if worker.process.poll() is None]
        return f"lag: {lags}; behind open transactions: { {name: count for name, count in blocked.items() if count} }"

    def _replace_worker(self, worker):
        self.workers.remove(worker)
        self.add_worker(self.instance_ids[worker])

    def _get_topic_metadata(self):
        return self.pipeline.admin.list_topics(timeout=30).topics

    def _are_replicas_in_sync(self):
        partitions = [
            partition for topic in self._get_topic_metadata().values() for partition in topic.partitions.values()
        ]
        return all(len(partition.isrs) == len(self.cluster.brokers) for partition in partitions)

    @contextmanager
    def _suspend_processes(self, *owners):
        for owner in owners:
            owner.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for owner in owners:
                owner.process.send_signal(signal.SIGCONT)
