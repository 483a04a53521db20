"""In-memory fakes of a worker session's collaborators. They append their calls to one shared list.

They test the order of the worker's operations. Kafka's own behaviour is tested on a real broker.
"""

from collections import deque
from dataclasses import replace
from types import SimpleNamespace
from uuid import UUID

from kafka import OffsetAndMetadata, TopicPartition
from kafka.structs import ConsumerGroupMetadata, MemberState

from moodwire.kafka.codec.records import FetchResult
from moodwire.kafka.topics import TopicMetadata
from moodwire_worker.processor import OutputBatch, ProcessedBatch
from moodwire_worker.topics import OutputTopic, PipelineTopics

PARTITION = TopicPartition("posts", 0)
OUTPUT_TOPIC = OutputTopic(name="sentiment", partition_count=1, max_batch_bytes=2**20)
TOPICS = PipelineTopics(
    inputs={"posts": TopicMetadata(partition_count=1, id=UUID(int=1))},
    events=OUTPUT_TOPIC,
    dead_letters=OUTPUT_TOPIC,
    deletions=OUTPUT_TOPIC,
)


def build_membership(generation_id, state=MemberState.STABLE):
    return ConsumerGroupMetadata(generation_id=generation_id, member_id="member", state=state)


def build_commit_offsets(offset):
    return {PARTITION: OffsetAndMetadata(offset, "", -1)}


def build_processed_batch(record_offsets):
    """Return a result whose contents and metrics are the list of its records' offsets."""
    output = OutputBatch(topic=OUTPUT_TOPIC, partitions=None, contents=record_offsets)
    return ProcessedBatch(outputs=[output], rejections={}, batch_metrics=record_offsets, values=None)


class MockClock:
    """Time advances only in `advance_time` and `wait_for_event`."""

    def __init__(self):
        self._time = 0.0

    def get_time(self):
        return self._time

    def advance_time(self, seconds):
        self._time += seconds

    def wait_for_event(self, event, timeout_seconds):
        if not event.is_set():
            self.advance_time(timeout_seconds)


class FakeConsumer:
    """A consumer of PARTITION. Each poll first calls the next function in `poll_hooks`, if there is one."""

    def __init__(self, calls):
        self._calls = calls
        self.membership = build_membership(-1, MemberState.UNJOINED)
        self.next_membership = build_membership(1)
        self.needs_rejoin = True
        self.position = None
        self.start_offset = 0
        self.end_offset = 0
        self.committed_offsets = {}
        self.max_fetch_records = 1000
        self.fetch_bytes = 0
        self.poll_hooks = deque()
        self.fenced = False
        self.leaves_on_close = None
        self.poll_timer_reset_count = 0

    def is_rejoin_needed(self):
        return self.needs_rejoin

    def join_group(self):
        self._calls.append(("join_group",))
        self.membership = self.next_membership
        self.needs_rejoin = self.membership.state != MemberState.STABLE

    def request_rejoin(self):
        self.needs_rejoin = True

    def get_membership(self):
        return self.membership

    def get_assignment(self):
        return {PARTITION}

    def poll_fetches(self, timeout_ms):
        if self.poll_hooks:
            self.poll_hooks.popleft()()
        first_offset = self.position
        if first_offset >= self.end_offset:
            return []
        self.position = min(first_offset + self.max_fetch_records, self.end_offset)
        fetch = FetchResult.create_empty(PARTITION, first_offset)
        return [replace(fetch, data=memoryview(bytes(self.fetch_bytes)), next_offset=self.position)]

    def is_fetching(self):
        return False

    def prefetch_records(self):
        pass

    def get_high_watermark(self, partition):
        return self.end_offset

    def seek_partition(self, partition, position):
        self._calls.append(("seek_partition", position.offset))
        self.position = position.offset

    def fetch_committed_offsets(self, partitions):
        self._calls.append(("fetch_committed_offsets",))
        return dict(self.committed_offsets)

    def fetch_start_offsets(self, partitions):
        return dict.fromkeys(partitions, self.start_offset)

    def commit_offsets(self, offsets):
        self._calls.append(("commit_offsets", offsets[PARTITION].offset))
        self.committed_offsets |= offsets

    def reset_poll_timer(self):
        self.poll_timer_reset_count += 1

    def is_fenced(self):
        return self.fenced

    def set_leave_on_close(self, should_leave):
        self.leaves_on_close = should_leave


class FakeWriter:
    """A writer whose commits update `consumer.committed_offsets`. `errors` maps a method name to what it raises."""

    def __init__(self, calls, consumer, is_transactional=True):
        self._calls = calls
        self._consumer = consumer
        self._is_initialized = False
        self._pending_offsets = {}
        self.is_transactional = is_transactional
        self.errors = {}

    def init_transactions(self):
        if self.is_transactional and not self._is_initialized:
            self._is_initialized = True
            self._record_call("init_transactions")

    def send_records(self, topic, partitions, contents, max_batch_bytes):
        self._record_call("send_records", contents)

    def flush_batches(self):
        self._record_call("flush_batches")

    def send_offsets(self, offsets, membership):
        self._record_call("send_offsets", offsets[PARTITION].offset, membership.generation_id)
        self._pending_offsets = offsets

    def commit(self):
        self._record_call("commit")
        self._consumer.committed_offsets |= self._pending_offsets

    def _record_call(self, name, *arguments):
        if name in self.errors:
            raise self.errors[name]
        self._calls.append((name, *arguments))


class FakeAdmin:
    """An admin client that reports `consumer`'s offsets, or raises `error` if that is set."""

    metadata_max_age_seconds = 30

    def __init__(self, consumer):
        self._consumer = consumer
        self.inputs = TOPICS.inputs
        self.error = None

    def find_inputs(self):
        if self.error:
            raise self.error
        return self.inputs

    def fetch_end_offsets(self, partitions, *, stable):
        return dict.fromkeys(partitions, self._consumer.end_offset)

    def fetch_group_offsets(self, partitions):
        committed = self._consumer.committed_offsets
        return {partition: committed[partition].offset if partition in committed else -1 for partition in partitions}


class FakeMetricsRecorder:
    def __init__(self, calls):
        self._calls = calls

    def record_batch(self, batch_metrics):
        self._calls.append(("record_batch", batch_metrics))

    def export_model_metrics(self, serving):
        pass


class FakeLabeller:
    """Splits a fetch into micro-batches of `batch_size` offsets, each of which takes `seconds_per_batch` to label."""

    has_second_opinion = False

    def __init__(self, clock):
        self._clock = clock
        self.batch_size = 1000
        self.seconds_per_batch = 0
        self.errors_by_offset = {}

    def iter_micro_batches(self, fetches):
        for fetch in fetches:
            # An empty fetch yields an empty micro-batch, which commits its offset.
            for start in range(fetch.first_offset, fetch.next_offset, self.batch_size) or [fetch.first_offset]:
                end = min(start + self.batch_size, fetch.next_offset)
                yield SimpleNamespace(offsets=list(range(start, end)), next_offsets={PARTITION: end})

    def create_task(self, records):
        def label_records():
            if records.offsets and self.seconds_per_batch:
                self._clock.advance_time(self.seconds_per_batch)
            return build_processed_batch(records.offsets)

        return label_records

    def inspect_batch(self, processed):
        for offset in processed.batch_metrics:
            if offset in self.errors_by_offset:
                raise self.errors_by_offset[offset]

    def record_poll(self, fetches):
        pass

    def find_blocked_partitions(self, offsets):
        return None

    def get_unready_reason(self):
        return None

    def get_serving_models(self):
        return None
