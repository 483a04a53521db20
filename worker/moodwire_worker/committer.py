"""Runs labelling tasks, and writes and commits their results in the order of their records."""

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from kafka.structs import ConsumerGroupMetadata

from moodwire.kafka.codec.records import PartitionOffsets
from moodwire_worker.clock import Clock
from moodwire_worker.labeller import LabellingTask
from moodwire_worker.monitoring import metrics
from moodwire_worker.monitoring.batch_metrics import BatchMetrics, MetricsRecorder
from moodwire_worker.offsets import CommitOffsets
from moodwire_worker.processor import ProcessedBatch
from moodwire_worker.protocols import ConsumerClient, Writer

BACKLOG_COMMIT_INTERVAL_SECONDS = 0.2
_LABELLING_THREAD_COUNT = 2
_MAX_PENDING_BATCHES = 2 * _LABELLING_THREAD_COUNT
_MAX_PENDING_WRITER_TASKS = 4

type _WriterTask = Callable[[], None]


class Checkpoint:
    """The offsets and metrics of the micro-batches that are committed together.

    Args:
        membership: The group membership under which the records were fetched.
        start_offsets: The end offsets of the previous checkpoint, or the offsets that the consumer sought to.

    Attributes:
        first_batch_time: The clock time of the first `add_batch` call, or None while the checkpoint is empty.
    """

    def __init__(self, membership: ConsumerGroupMetadata, start_offsets: PartitionOffsets) -> None:
        self._membership = membership
        self._end_offsets = dict(start_offsets)
        self._commit_offsets: CommitOffsets = {}
        self._batch_metrics: list[BatchMetrics] = []
        self.first_batch_time: float | None = None

    def add_batch(self, offsets: CommitOffsets, batch_metrics: BatchMetrics, now: float) -> None:
        """Add a micro-batch that ends at `offsets`, which must not decrease."""
        for partition, position in offsets.items():
            previous_offset = self._end_offsets[partition]
            if position.offset < previous_offset:  # Committing it would cause duplicate events.
                raise RuntimeError(f"{partition} moved backwards from offset {previous_offset} to {position.offset}")
            self._end_offsets[partition] = position.offset
        self._commit_offsets |= offsets
        self._batch_metrics.append(batch_metrics)
        if self.first_batch_time is None:
            self.first_batch_time = now

    def create_next(self) -> Checkpoint:
        """Return an empty checkpoint that starts where this one ends."""
        return Checkpoint(self._membership, self._end_offsets)

    def commit(self, writer: Writer, consumer: ConsumerClient, metrics_recorder: MetricsRecorder) -> None:
        """Commit the records sent to `writer` and their input offsets. Exactly-once depends on this order."""
        # 1. The brokers acknowledge every event, deletion and dead letter.
        writer.flush_batches()
        # 2. The offsets follow. The broker rejects them if the member has lost its partitions.
        if writer.is_transactional:
            writer.send_offsets(self._commit_offsets, self._membership)
        else:
            consumer.commit_offsets(self._commit_offsets)
        # 3. In a transaction, records and offsets become visible atomically.
        writer.commit()
        # 4. Only committed records are counted.
        for batch_metrics in self._batch_metrics:
            metrics_recorder.record_batch(batch_metrics)


class OrderedTaskQueue[T]:
    """A thread pool whose results are passed to `handle_result` in submission order, on the collecting thread."""

    def __init__(self, thread_count: int, thread_name: str, handle_result: Callable[[T], None]) -> None:
        self._pool = ThreadPoolExecutor(thread_count, thread_name)
        self._handle_result = handle_result
        self._futures: deque[Future[T]] = deque()

    def submit_task(self, task: Callable[[], T]) -> None:
        """Schedule `task` without blocking."""
        self._futures.append(self._pool.submit(task))

    def collect_results(self, max_pending: int) -> None:
        """Handle the results that are next in order and ready, and block while more than `max_pending` remain.

        A task that failed, or whose result `handle_result` rejected, stays at the head of the queue. Every later call
        therefore raises again, and no later result can overtake it.
        """
        while self._futures and (len(self._futures) > max_pending or self._futures[0].done()):
            self._handle_result(self._futures[0].result())
            self._futures.popleft()

    def close(self) -> None:
        """Cancel the tasks that have not started, and wait for the running ones."""
        self._pool.shutdown(cancel_futures=True)


class Committer:
    """Writes and commits on a background thread, so that the next micro-batch is scored concurrently.

    After an error nothing more is written, and the next call raises that error.

    Args:
        interval_seconds: The minimum time between commits.
    """

    def __init__(
        self,
        writer: Writer,
        consumer: ConsumerClient,
        metrics_recorder: MetricsRecorder,
        clock: Clock,
        *,
        interval_seconds: float,
    ) -> None:
        self._writer = writer
        self._consumer = consumer
        self._metrics_recorder = metrics_recorder
        self._clock = clock
        self._interval_seconds = interval_seconds
        self._tasks = OrderedTaskQueue[None](1, "committer", handle_result=lambda _: None)
        self._lock = threading.Lock()  # Excludes `commit_if_due` while `_checkpoint` or `_tasks` is in use.
        self._is_disabled = False
        self._checkpoint: Checkpoint | None = None
        self._last_commit_time = -math.inf
        self.has_committed = False

    def begin_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Commit the current checkpoint and replace it, after a group join or a seek.

        Transactions are initialized only here, so that a worker whose instance id is in use by another one learns of
        that from the group coordinator.
        """
        self.flush()
        self._writer.init_transactions()
        self._checkpoint = checkpoint

    def add_batch(self, processed: ProcessedBatch, offsets: CommitOffsets) -> None:
        """Queue the records of a micro-batch that ends at `offsets`, and commit if that is due."""
        with self._lock:
            assert self._checkpoint
            self._checkpoint.add_batch(offsets, processed.batch_metrics, self._clock.get_time())
            self._enqueue_task(partial(self._send_batch, processed))
            if self._is_commit_due():
                # Without transactions the commit uses the consumer, which only the calling thread may access.
                self._close_checkpoint(synchronous=not self._writer.is_transactional)

    def commit_if_due(self) -> None:
        """Queue the open transaction's commit if it is due. Any thread may call this; it neither blocks nor raises."""
        if self._writer.is_transactional and self._lock.acquire(blocking=False):
            try:
                if self._is_commit_due() and (commit_task := self._detach_checkpoint()):
                    self._tasks.submit_task(partial(self._run_task, commit_task))
            finally:
                self._lock.release()

    def get_seconds_until_commit(self) -> float:
        """Return the time until the commit interval allows the next commit."""
        return max(self._last_commit_time + self._interval_seconds - self._clock.get_time(), 0)

    def flush(self) -> None:
        """Commit every added micro-batch, and wait for the commit."""
        with self._lock:
            self._close_checkpoint(synchronous=True)

    def close(self) -> None:
        """Stop the background thread without committing."""
        self._is_disabled = True
        self._tasks.close()

    def _is_commit_due(self) -> bool:
        if self._checkpoint is None or self._checkpoint.first_batch_time is None:
            return False
        age_seconds = self._clock.get_time() - self._checkpoint.first_batch_time
        return age_seconds >= max(BACKLOG_COMMIT_INTERVAL_SECONDS, self._interval_seconds)

    def _close_checkpoint(self, *, synchronous: bool) -> None:
        if synchronous:
            self._tasks.collect_results(max_pending=0)
        if commit_task := self._detach_checkpoint():
            if synchronous:
                self._run_task(commit_task)
            else:
                self._enqueue_task(commit_task)

    def _detach_checkpoint(self) -> _WriterTask | None:
        """Start the next checkpoint and return the task that commits the current one, or None if that is empty."""
        checkpoint = self._checkpoint
        if checkpoint is None or checkpoint.first_batch_time is None:
            return None
        self._checkpoint = checkpoint.create_next()
        self._last_commit_time = self._clock.get_time()
        return partial(self._commit_checkpoint, checkpoint)

    def _enqueue_task(self, task: _WriterTask) -> None:
        self._tasks.submit_task(partial(self._run_task, task))
        self._tasks.collect_results(_MAX_PENDING_WRITER_TASKS)

    def _run_task(self, task: _WriterTask) -> None:
        if not self._is_disabled:
            try:
                task()
            except BaseException:
                self._is_disabled = True
                raise

    def _send_batch(self, processed: ProcessedBatch) -> None:
        with metrics.STAGE_SECONDS.labels("send").time():
            for output in processed.outputs:
                topic = output.topic
                self._writer.send_records(topic.name, output.partitions, output.contents, topic.max_batch_bytes)

    def _commit_checkpoint(self, checkpoint: Checkpoint) -> None:
        with metrics.STAGE_SECONDS.labels("commit").time():
            checkpoint.commit(self._writer, self._consumer, self._metrics_recorder)
        self.has_committed = True


class BatchExecutor:
    """Labels a backlog's micro-batches in parallel, which is possible because the kernels release the GIL.

    Results reach `committer` in submission order and on the calling thread, unless `inspect_batch` raises.
    """

    def __init__(self, committer: Committer, inspect_batch: Callable[[ProcessedBatch], None]) -> None:
        self._committer = committer
        self._inspect_batch = inspect_batch
        self._tasks = OrderedTaskQueue(_LABELLING_THREAD_COUNT, "labeller", self._forward_result)

    def submit_batch(self, task: LabellingTask, offsets: CommitOffsets) -> None:
        """Run `task` on a pool thread. Blocks while too many micro-batches are pending."""
        self._tasks.submit_task(lambda: (task(), offsets))
        self._tasks.collect_results(_MAX_PENDING_BATCHES)

    def run_batch(self, task: LabellingTask, offsets: CommitOffsets) -> None:
        """Run `task` on the calling thread, which has lower latency when there is no backlog."""
        self.drain()
        self._forward_result((task(), offsets))

    def drain(self) -> None:
        """Wait for every submitted task, and pass the results to the committer."""
        self._tasks.collect_results(max_pending=0)

    def flush(self) -> None:
        """Commit every submitted micro-batch, and wait for the commit."""
        self.drain()
        self._committer.flush()

    def begin_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Commit every submitted micro-batch, and add later ones to `checkpoint`."""
        self.drain()
        self._committer.begin_checkpoint(checkpoint)

    def close(self) -> None:
        """Discard the results that have not reached the committer. Their records are fetched again."""
        self._tasks.close()

    def _forward_result(self, result: tuple[ProcessedBatch, CommitOffsets]) -> None:
        processed, offsets = result
        self._inspect_batch(processed)
        self._committer.add_batch(processed, offsets)
