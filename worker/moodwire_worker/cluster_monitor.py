"""Periodic queries of the cluster: reachability, lag, changes of the topics, and backfill progress."""

import logging
import math

from kafka import TopicPartition
from kafka.errors import KafkaError

from moodwire.kafka.clients import OPERATION_TIMEOUT_MS
from moodwire.kafka.codec.records import PartitionOffsets
from moodwire_worker.clock import Clock
from moodwire_worker.monitoring import metrics
from moodwire_worker.protocols import AdminClient
from moodwire_worker.topics import PipelineTopics

CHECK_INTERVAL_SECONDS = 2.0
log = logging.getLogger(__name__)


class ClusterMonitor:
    """Queries the cluster through the admin client, since a consumer whose broker is down only appears idle.

    Attributes:
        have_topics_changed: Whether the input topics, their ids or their partition counts differ from those in
            `topics`, or the deletion topic has become writable.
        is_caught_up: Whether the last check found no fetchable record in the assigned partitions.
    """

    def __init__(self, admin: AdminClient, topics: PipelineTopics, clock: Clock, *, uses_pattern: bool) -> None:
        self._admin = admin
        self._topics = topics
        self._clock = clock
        # A pattern requires listing every topic, which is expensive on a large cluster.
        self._listing_interval_seconds = admin.metadata_max_age_seconds / 3 if uses_pattern else 0
        self._last_check_time = -math.inf
        self._last_response_time = clock.get_time()
        self._last_listing_time = clock.get_time()
        self._exported_partitions: set[TopicPartition] = set()
        self.have_topics_changed = False
        self.is_caught_up = False

    def is_check_due(self, offsets: PartitionOffsets) -> bool:
        """Return whether the check interval has elapsed, or the partitions in `offsets` have changed."""
        elapsed_seconds = self._clock.get_time() - self._last_check_time
        return elapsed_seconds >= CHECK_INTERVAL_SECONDS or offsets.keys() != self._exported_partitions

    def check_cluster(self, offsets: PartitionOffsets) -> bool:
        """Update the attributes and the lag relative to `offsets`, and return whether the cluster responded.

        Raises:
            KafkaError: The cluster has not responded for OPERATION_TIMEOUT_MS.
        """
        now = self._clock.get_time()
        self._last_check_time = now
        for partition in self._exported_partitions - offsets.keys():
            metrics.LAG.remove_by_labels({"topic": partition.topic, "partition": str(partition.partition)})
        self._exported_partitions = set(offsets)
        try:
            if not offsets or now - self._last_listing_time >= self._listing_interval_seconds:
                self.have_topics_changed = self._admin.find_inputs() != self._topics.inputs or (
                    not self._topics.deletions
                    and self._admin.try_prepare_deletion_topic(self._topics.events.partition_count)
                )
                self._last_listing_time = now
            # Records behind another producer's open transaction count as lag, although they cannot be fetched yet.
            end_offsets = self._admin.fetch_end_offsets(offsets, stable=False)
            has_lag = any(end > offsets[partition] for partition, end in end_offsets.items())
            stable_end_offsets = self._admin.fetch_end_offsets(offsets, stable=True) if has_lag else end_offsets
        except KafkaError:
            if self._clock.get_time() - self._last_response_time > OPERATION_TIMEOUT_MS / 1000:
                raise
            return False
        for partition, end in end_offsets.items():
            metrics.LAG.labels(partition.topic, partition.partition).set(max(end - offsets[partition], 0))
        self._last_response_time = now
        self.is_caught_up = all(end <= offsets[partition] for partition, end in stable_end_offsets.items())
        return True


class BackfillTracker:
    """Implements --until-end from the group's committed offsets, so that no worker exits while a peer has a backlog."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._target_offsets: PartitionOffsets = {}
        self._initial_count: int | None = None
        self._start_time = 0.0

    def check_completion(self, admin: AdminClient, partitions: list[TopicPartition]) -> bool:
        """Log the progress, and return whether the group has reached the end offsets of the first call."""
        end_offsets = admin.fetch_end_offsets(partitions, stable=True)
        # A partition that was truncated or deleted meanwhile never reaches its original end offset.
        self._target_offsets = {
            partition: min(target, end_offsets.get(partition, 0))
            for partition, target in (self._target_offsets or end_offsets).items()
        }
        committed_offsets = admin.fetch_group_offsets(partitions)
        remaining_count = sum(
            max(target - max(committed_offsets[partition], 0), 0)
            for partition, target in self._target_offsets.items()
            if target
        )
        if self._initial_count is None:
            self._initial_count = remaining_count
            self._start_time = self._clock.get_time()
        completed_count = self._initial_count - remaining_count
        if not remaining_count:
            log.info("All messages that existed at start-up are labelled.")
        elif completed_count > 0:
            log.info(
                "Labelled %d%% of %s offsets; about %.0f s remaining.",
                100 * completed_count // self._initial_count,
                f"{self._initial_count:,}",
                (self._clock.get_time() - self._start_time) * remaining_count / completed_count,
            )
        return not remaining_count
