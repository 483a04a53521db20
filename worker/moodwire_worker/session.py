"""The poll loop, for the lifetime of one set of Kafka clients."""

import random
import threading

from kafka.errors import AuthorizationError, FencedInstanceIdError, KafkaError

from moodwire.errors import ConfigurationError, MoodwireError
from moodwire.kafka.codec.records import FetchResult, MicroBatch, PartitionOffsets
from moodwire_worker.clock import Clock
from moodwire_worker.cluster_monitor import BackfillTracker, ClusterMonitor
from moodwire_worker.committer import BatchExecutor, Committer
from moodwire_worker.consumer import GroupConsumer
from moodwire_worker.labeller import Labeller
from moodwire_worker.monitoring import metrics
from moodwire_worker.monitoring.batch_metrics import MetricsRecorder
from moodwire_worker.monitoring.health import Lifecycle
from moodwire_worker.processor import ProcessedBatch
from moodwire_worker.protocols import Connection
from moodwire_worker.settings import WorkerSettings
from moodwire_worker.watchdog import Watchdog

MAX_ITERATION_SECONDS = 2


class Session:
    """Polls, labels and commits through `connection`. It must not be used after an error."""

    def __init__(
        self,
        settings: WorkerSettings,
        *,
        connection: Connection,
        labeller: Labeller,
        clock: Clock,
        stop_event: threading.Event,
        lifecycle: Lifecycle,
        metrics_recorder: MetricsRecorder,
        backfill: BackfillTracker | None,
    ) -> None:
        self._settings = settings
        self._connection = connection
        self._labeller = labeller
        self._clock = clock
        self._stop_event = stop_event
        self._lifecycle = lifecycle
        self._health = lifecycle.health
        self._metrics_recorder = metrics_recorder
        self._backfill = backfill
        self._committer = Committer(
            connection.writer,
            connection.consumer,
            metrics_recorder,
            clock,
            interval_seconds=settings.commit_interval / 1000,
        )
        self._executor = BatchExecutor(self._committer, labeller.inspect_batch)
        self._consumer = GroupConsumer(
            connection.consumer,
            self._executor,
            connection.offset_codec,
            clock,
            force_rebalance=connection.has_new_partitions,
        )
        self._monitor = ClusterMonitor(
            connection.admin, connection.topics, clock, uses_pattern=bool(settings.input_pattern)
        )
        self._watchdog = Watchdog(connection.consumer, self._committer, self._health, clock)
        self._watchdog.start()

    def run(self) -> None:
        """Iterate until the stop event is set, or the topics change. Then commit."""
        try:
            while not self._stop_event.is_set() and not self._monitor.have_topics_changed:
                self.run_iteration()
            self._executor.drain()
        except KafkaError as error:
            self._check_duplicate_instance_id(error)
            self._set_leave_on_close(is_exiting=isinstance(error, AuthorizationError))
            raise
        except MoodwireError:
            self._set_leave_on_close(is_exiting=True)
            self._committer.flush()  # An open transaction would block read_committed consumers.
            raise
        self._set_leave_on_close(is_exiting=self._stop_event.is_set())
        self._committer.flush()

    def run_iteration(self) -> None:
        """Process one poll, then check the cluster if that is due."""
        self._health.record_heartbeat()
        self._process_poll()
        if self._monitor.is_check_due(self._consumer.offsets):
            self._check_cluster()

    def close(self) -> None:
        """Stop the session's threads. Uncommitted work is discarded, and the next session fetches it again."""
        metrics.LAG.clear()
        try:
            self._executor.close()
        finally:
            self._watchdog.close()
            self._committer.close()

    def _process_poll(self) -> None:
        # Wait before the fetch, so that messages accumulate at the broker and share one iteration's overhead.
        has_waited = not self._consumer.has_backlog and self._wait_for_commit_interval()
        with metrics.STAGE_SECONDS.labels("fetch").time():
            fetches = self._consumer.poll(after_wait=has_waited)
        self._labeller.record_poll(fetches)
        with self._watchdog.track_labelling():
            processed_offsets = self._label_fetches(fetches)
        self._consumer.rewind_unprocessed(fetches, processed_offsets)
        if self._stop_event.is_set():
            return
        blocked_partitions = self._labeller.find_blocked_partitions(self._consumer.offsets)
        if blocked_partitions is not None:
            self._connection.consumer.set_paused_partitions(blocked_partitions)
        if self._labeller.has_second_opinion or not self._consumer.has_backlog:
            self._wait_for_commit_interval()
            self._executor.flush()
        if not fetches:
            self._metrics_recorder.export_model_metrics(self._labeller.get_serving_models())

    def _wait_for_commit_interval(self) -> bool:
        """Wait until the next commit is allowed, and return whether any wait was needed."""
        remaining_seconds = self._committer.get_seconds_until_commit()
        if remaining_seconds:
            self._clock.wait_for_event(self._stop_event, remaining_seconds)
        return bool(remaining_seconds)

    def _label_fetches(self, fetches: list[FetchResult]) -> PartitionOffsets:
        """Label micro-batches for up to MAX_ITERATION_SECONDS, and return the offsets that follow them.

        With a transformer, or with highly compressed records, one poll can take minutes, during which neither the
        group nor the probes are served. The partitions are shuffled so that the time limit starves none of them.
        """
        deadline = self._clock.get_time() + MAX_ITERATION_SECONDS
        ranks = {fetch.topic_partition: random.random() for fetch in fetches}
        shuffled_fetches = sorted(fetches, key=lambda fetch: ranks[fetch.topic_partition])
        processed_offsets: PartitionOffsets = {}
        for records in self._labeller.iter_micro_batches(shuffled_fetches):
            self._label_micro_batch(records)
            processed_offsets |= records.next_offsets
            if self._labeller.has_second_opinion or self._stop_event.is_set() or self._clock.get_time() > deadline:
                break
        return processed_offsets

    def _label_micro_batch(self, records: MicroBatch) -> None:
        task = self._labeller.create_task(records)

        def run_task() -> ProcessedBatch:
            with self._watchdog.track_labelling():  # On an executor thread, the task outlives `_label_fetches`.
                return task()

        offsets = self._consumer.build_commit_offsets(records.next_offsets)
        if self._consumer.has_backlog and not self._labeller.has_second_opinion:  # A transformer is multithreaded.
            self._executor.submit_batch(run_task, offsets)
        else:
            self._executor.run_batch(run_task, offsets)
        self._health.record_heartbeat()

    def _check_cluster(self) -> None:
        """Detect fencing, update the readiness, and stop the worker if its backfill is complete."""
        if self._consumer.membership and self._connection.consumer.is_fenced():
            raise FencedInstanceIdError
        if not self._monitor.check_cluster(self._consumer.offsets):
            self._health.mark_unready("the broker does not respond")
        elif unready_reason := self._labeller.get_unready_reason():
            self._health.mark_unready(unready_reason)
        elif self._consumer.membership:
            made_progress = self._committer.has_committed or self._monitor.is_caught_up
            self._lifecycle.record_group_membership(made_progress=made_progress)
            if self._backfill and self._backfill.check_completion(
                self._connection.admin, self._connection.topics.list_input_partitions()
            ):
                self._stop_event.set()

    def _set_leave_on_close(self, *, is_exiting: bool) -> None:
        """Leave the group only on exit. A worker with --instance-id is expected to return, and keeps its partitions."""
        self._connection.consumer.set_leave_on_close(is_exiting and not self._settings.instance_id)

    def _check_duplicate_instance_id(self, error: KafkaError) -> None:
        """Raise a fatal error if another static member fenced this one. A retry would fence that member in return."""
        if not isinstance(error, FencedInstanceIdError) and not self._connection.consumer.is_fenced():
            self._lifecycle.record_abandoned_member()
        elif not self._lifecycle.consume_self_fencing_allowance() and self._settings.instance_id:
            raise ConfigurationError(
                f"fenced by another member of group {self._settings.group_id} with --instance-id "
                f"{self._settings.instance_id}; instance ids must be unique"
            ) from None
