"""Splits fetches into micro-batches, creates the tasks that label them, and enforces the limits on both."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from kafka import TopicPartition

from moodwire.dead_letters.records import restore_original_records
from moodwire.errors import MoodwireError
from moodwire.inference.scoring import SecondOpinion
from moodwire.kafka.codec.records import (
    MAX_BATCH_RECORDS,
    FetchResult,
    MicroBatch,
    PartitionOffsets,
    iter_micro_batches,
)
from moodwire_worker.clock import Clock
from moodwire_worker.model_watcher import ModelWatcher, ServingModels
from moodwire_worker.monitoring.diagnostics import InputDiagnostics
from moodwire_worker.processor import BatchProcessor, ProcessedBatch
from moodwire_worker.settings import WorkerSettings
from moodwire_worker.topics import PipelineTopics

if TYPE_CHECKING:
    from moodwire.subjects import Subjects
    from moodwire_worker.schema_resolver import SchemaResolver

TARGET_BATCH_SECONDS = 2
# With a second opinion, most of a larger micro-batch would be parsed and then rewound.
_MAX_SECOND_OPINION_RECORDS = 2048

type LabellingTask = Callable[[], ProcessedBatch]


@dataclass(frozen=True, kw_only=True)
class LabellingComponents:
    """The collaborators of `Labeller` that are created at start-up and reused by every session."""

    model_watcher: ModelWatcher
    subjects: Subjects | None
    second_opinion: SecondOpinion | None
    schema_resolver: SchemaResolver | None
    diagnostics: InputDiagnostics
    batch_limits: BatchLimits


class Labeller:
    """The steps of a session that depend on record contents. Its methods must be called on the loop's thread."""

    def __init__(
        self, settings: WorkerSettings, topics: PipelineTopics, components: LabellingComponents, clock: Clock
    ) -> None:
        self._replay_topic = settings.replay_topic
        self._model_watcher = components.model_watcher
        self._schema_resolver = components.schema_resolver
        self._diagnostics = components.diagnostics
        self._batch_limits = components.batch_limits
        self._clock = clock
        self._processor = BatchProcessor(
            settings,
            topics,
            second_opinion=components.second_opinion,
            subjects=components.subjects,
            schema_resolver=components.schema_resolver,
        )
        self._dead_letter_limit: DeadLetterLimit | None = None
        if settings.dead_letter_ceiling is not None:
            self._dead_letter_limit = DeadLetterLimit(settings.dead_letter_ceiling, settings.dead_letter_window)
        self.has_second_opinion = components.second_opinion is not None

    def get_serving_models(self) -> ServingModels:
        """Return the models for the next micro-batch."""
        return self._model_watcher.get_serving_models()

    def record_poll(self, fetches: list[FetchResult]) -> None:
        """Register a poll's fetches. Call it before `iter_micro_batches`."""
        if self._schema_resolver:
            self._schema_resolver.record_poll(fetches)

    def iter_micro_batches(self, fetches: list[FetchResult]) -> Iterator[MicroBatch]:
        """Yield the micro-batches of `fetches`. Pass each to `create_task` before requesting the next.

        A micro-batch omits records that wait for a schema or exceed the second opinion's time budget, and its
        `next_offsets` stop before them. In the second case, the caller must not request another micro-batch.
        """
        for (is_replay, max_records), fetch_group in groupby(fetches, self._get_batching_key):
            for records in iter_micro_batches(list(fetch_group), max_records):
                if self._schema_resolver:
                    records = self._schema_resolver.filter_decodable_records(records)
                if self.has_second_opinion:
                    records = self._processor.limit_to_time_budget(records, self.get_serving_models())
                yield restore_original_records(records) if is_replay else records

    def create_task(self, records: MicroBatch) -> LabellingTask:
        """Decode `records`, and return a task that labels them with the current models on any thread."""
        decode_start_time = self._clock.get_time()
        decoded = self._processor.decode_records(records)
        serving = self.get_serving_models()
        decode_seconds = self._clock.get_time() - decode_start_time

        def label_records() -> ProcessedBatch:
            start_time = self._clock.get_time()
            processed = self._processor.process_batch(decoded, serving)
            total_seconds = decode_seconds + self._clock.get_time() - start_time
            self._batch_limits.record_duration(records.next_offsets, len(records), total_seconds)
            return processed

        return label_records

    def inspect_batch(self, processed: ProcessedBatch) -> None:
        """Log diagnostics for a result that is about to be written, and enforce --dead-letter-ceiling."""
        self._diagnostics.inspect_batch(processed.values, processed.rejections)
        self._diagnostics.inspect_deletions(processed.batch_metrics.deletion_counts)
        if self._dead_letter_limit:
            self._dead_letter_limit.check_batch(len(processed.values.starts), sorted(processed.rejections))

    def find_blocked_partitions(self, offsets: PartitionOffsets) -> set[TopicPartition] | None:
        """Return the partitions whose record at `offsets` waits for a schema, or None without a Schema Registry."""
        return self._schema_resolver.refresh_blocked_partitions(offsets) if self._schema_resolver else None

    def get_unready_reason(self) -> str | None:
        """Return the reason why partitions are blocked, if any."""
        return self._schema_resolver.get_unready_reason() if self._schema_resolver else None

    def _get_batching_key(self, fetch: FetchResult) -> tuple[bool, int]:
        """Return whether `fetch` contains replays, and its size limit. Only fetches with equal keys are joined."""
        max_records = self._batch_limits.get_max_records(fetch.topic_partition, fetch.first_offset)
        if self.has_second_opinion:
            max_records = min(max_records, _MAX_SECOND_OPINION_RECORDS)
        return fetch.topic_partition.topic == self._replay_topic, max_records


class _BatchLimit(NamedTuple):
    end_offset: int
    max_records: int


class BatchLimits:
    """Reduces the size of micro-batches for records that were slow to label and are fetched again.

    A micro-batch that outlasts a rebalance cannot be committed. If it were retried at the same size, two workers
    could evict each other indefinitely, since each one's rejoin starts a rebalance that the other misses.
    """

    def __init__(self) -> None:
        self._limits: dict[TopicPartition, _BatchLimit] = {}

    def record_duration(self, end_offsets: PartitionOffsets, record_count: int, seconds: float) -> None:
        """If `seconds` exceeds TARGET_BATCH_SECONDS, limit the micro-batches that start before `end_offsets`."""
        if seconds > TARGET_BATCH_SECONDS:
            max_records = max(int(record_count * TARGET_BATCH_SECONDS / seconds), 1)
            self._limits |= {partition: _BatchLimit(offset, max_records) for partition, offset in end_offsets.items()}

    def get_max_records(self, partition: TopicPartition, offset: int) -> int:
        """Return the size limit of a micro-batch that starts at `offset`, and drop a limit that ends before it."""
        limit = self._limits.get(partition)
        if limit and offset < limit.end_offset:
            return limit.max_records
        self._limits.pop(partition, None)
        return MAX_BATCH_RECORDS


class DeadLetterLimitError(MoodwireError):
    """The ratio of dead letters exceeds --dead-letter-ceiling."""


class DeadLetterLimit:
    """Limits the ratio of dead letters to `max_ratio` in a sliding window of `window_size` records."""

    def __init__(self, max_ratio: float, window_size: int) -> None:
        self._max_ratio = max_ratio
        self._window_size = window_size
        self._record_count = 0
        self._recent_indexes = np.empty(0, np.int64)  # Of the window's dead letters, among all records so far.

    def check_batch(self, record_count: int, rejected_rows: list[int]) -> None:
        """Add a batch to the window. `rejected_rows` are ascending indexes into the batch.

        Raises:
            DeadLetterLimitError: A window that ends in this batch exceeds the limit.
        """
        indexes = np.concatenate([self._recent_indexes, self._record_count + np.array(rejected_rows, np.int64)])
        max_count = int(self._max_ratio * self._window_size + 1e-9)
        if len(indexes) > max_count:
            spans = indexes[max_count:] - indexes[: len(indexes) - max_count]  # Of each max_count + 1 dead letters.
            if (spans < self._window_size).any():
                raise DeadLetterLimitError(
                    f"more than {max_count} of the last {self._window_size} records were rejected, which exceeds "
                    f"--dead-letter-ceiling {self._max_ratio}. Their offsets were not committed, so nothing is lost. "
                    "Fix the producer or the worker's format options, and restart the worker. To skip these records, "
                    "run it once without --dead-letter-ceiling, and recover them with `moodwire dead-letters replay`"
                )
        self._record_count += record_count
        self._recent_indexes = indexes[indexes > self._record_count - self._window_size]
