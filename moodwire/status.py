"""A pipeline's status: its workers, lag, recent output, model store and health.

The field names of the public dataclasses are the keys of `moodwire status --json`.
"""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from kafka import KafkaAdminClient, TopicPartition
from kafka.errors import KafkaError

from moodwire.config.pipeline import PipelineSettings, StatusSettings
from moodwire.dead_letters.replay_state import ReplayState, create_replay_cursor_store, scan_pipeline_dead_letters
from moodwire.errors import ConfigurationError
from moodwire.event_stream import create_event_deserializer
from moodwire.events import MAX_TIMESTAMP_MS, decode_event
from moodwire.kafka import topics
from moodwire.kafka.clients import open_admin
from moodwire.kafka.codec.records import PartitionOffsets
from moodwire.kafka.errors import translate_client_acl_errors
from moodwire.kafka.offset_metadata import parse_offset_metadata
from moodwire.kafka.scan import scan_partitions
from moodwire.store import open_store
from moodwire.terminal import format_truncated_list

OBSERVATION_SECONDS = 3
RECENT_WINDOW = timedelta(minutes=1)
MAX_SCANNED_RECORDS = 50_000  # Only a topic's newest records are read, so that its size does not affect the run time.
MAX_BACKLOG_AGE = timedelta(minutes=1)
# The thresholds of the MoodwireDeadLetterFlood alert.
MAX_DEAD_LETTER_RATIO = 0.05
MIN_DEAD_LETTER_COUNT = 10
_IDLE_LOOKBACK_OFFSETS = 200  # Per partition, to find the last event of an idle pipeline.


@dataclass(frozen=True, kw_only=True)
class GroupMember:
    """A worker. `partitions` is the number of input partitions assigned to it."""

    name: str
    host: str
    partitions: int


@dataclass(frozen=True, kw_only=True)
class Backlog:
    """The unprocessed input.

    Attributes:
        lag: The number of uncommitted offsets by input topic.
        oldest_at: The oldest next record among the partitions that did not catch up within OBSERVATION_SECONDS.
        stuck: Those of these partitions whose committed offset did not advance, as "topic/partition".
    """

    lag: dict[str, int]
    oldest_at: datetime | None
    stuck: list[str]


@dataclass(frozen=True, kw_only=True)
class RecentEvents:
    """The event count within RECENT_WINDOW, the last event's time, and each model's fraction of the newest events."""

    last_minute: int
    last_at: datetime | None
    models: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class RecentDeadLetters:
    """Dead letter counts.

    Attributes:
        last_minute: The count within RECENT_WINDOW.
        waiting: The counts of those that have not been replayed, by reason.
        all_read: False if `waiting` covers only the newest MAX_SCANNED_RECORDS.
    """

    last_minute: int
    waiting: dict[str, int]
    all_read: bool


@dataclass(frozen=True, kw_only=True)
class StoreState:
    """The model store's location, and the versions of its current and shadow models."""

    location: str
    current: str | None
    shadow: str | None


@dataclass(frozen=True, kw_only=True)
class PipelineStatus:
    """The status of the pipeline whose output topic is `pipeline`."""

    pipeline: str
    group: str
    workers: list[GroupMember]
    backlog: Backlog
    events: RecentEvents
    store: StoreState
    dead_letters: RecentDeadLetters

    def find_problems(self) -> Iterator[str]:
        """Yield a sentence for each reason why the pipeline is unhealthy."""
        oldest_at = self.backlog.oldest_at
        if not self.workers:
            yield f"No worker is running in group {self.group}."
        elif oldest_at and datetime.now(UTC) - oldest_at > MAX_BACKLOG_AGE:
            stuck = self.backlog.stuck
            state = f"make no progress on {format_truncated_list(stuck)}" if stuck else "are behind"
            yield f"The workers {state}: the oldest waiting message is {format_age(oldest_at)} old."
        dead_letter_count = self.dead_letters.last_minute
        if dead_letter_count >= MIN_DEAD_LETTER_COUNT:
            ratio = dead_letter_count / (dead_letter_count + self.events.last_minute)
            if ratio > MAX_DEAD_LETTER_RATIO:
                yield (
                    f"{ratio:.0%} of the last minute's messages became dead letters; see `moodwire dead-letters list`."
                )


def read_status(settings: StatusSettings) -> PipelineStatus:
    """Query the cluster and the model store. With a backlog, this observes the group for OBSERVATION_SECONDS."""
    with open_admin(settings) as admin, translate_client_acl_errors(settings.group_id, None):
        if not topics.describe_topics(admin, [settings.output_topic]):
            raise ConfigurationError(f"topic {settings.output_topic} does not exist; has a worker run?")
        workers, backlog = _read_group_status(admin, settings)
        events = _read_recent_events(admin, settings)
        dead_letters = _read_recent_dead_letters(admin, settings)
    with open_store(settings) as store:
        manifest = store.read_manifest()
    return PipelineStatus(
        pipeline=settings.output_topic,
        group=settings.group_id,
        workers=workers,
        backlog=backlog,
        events=events,
        store=StoreState(location=store.location, current=manifest.current, shadow=manifest.shadow),
        dead_letters=dead_letters,
    )


def format_age(timestamp: datetime) -> str:
    """Format the time since `timestamp` in the largest unit of which at least two have elapsed."""
    seconds = max((datetime.now(UTC) - timestamp).total_seconds(), 0)
    for unit, unit_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.0f} s"


def _read_group_status(admin: KafkaAdminClient, settings: PipelineSettings) -> tuple[list[GroupMember], Backlog]:
    committed_offsets = _fetch_committed_offsets(admin, settings)
    group = admin.describe_groups([settings.group_id])[settings.group_id]
    if group["error"] and "GroupIdNotFound" not in group["error"]:
        raise KafkaError(group["error"])
    members = []
    input_topics = {partition.topic for partition in committed_offsets}
    for member in group["members"]:
        assignments = (member["member_assignment"] or {}).get("assigned_partitions", ())
        partition_count = sum(
            len(assignment["partitions"]) for assignment in assignments if assignment["topic"] != settings.replay_topic
        )
        name = member.get("group_instance_id") or member["member_id"]
        members.append(GroupMember(name=name, host=member["client_host"].lstrip("/"), partitions=partition_count))
        input_topics |= {assignment["topic"] for assignment in assignments}
    input_topics.discard(settings.replay_topic)
    partitions = topics.list_partitions(topics.get_partition_counts(admin, input_topics, "Read"))
    backlog = _observe_backlog(admin, settings, partitions, committed_offsets, OBSERVATION_SECONDS if members else 0)
    return sorted(members, key=lambda member: member.name), backlog


def _observe_backlog(
    admin: KafkaAdminClient,
    settings: PipelineSettings,
    partitions: list[TopicPartition],
    initial_offsets: PartitionOffsets,
    timeout_seconds: float,
) -> Backlog:
    start_offsets = topics.get_start_offsets(admin, partitions)
    end_offsets = topics.get_end_offsets(admin, partitions, stable=False)
    # A worker cannot read past a producer's open transaction.
    stable_end_offsets = topics.get_end_offsets(admin, partitions)

    def find_lagging_positions(committed: PartitionOffsets, targets: PartitionOffsets) -> PartitionOffsets:
        positions = {partition: max(committed.get(partition, 0), start_offsets[partition]) for partition in partitions}
        return {partition: offset for partition, offset in positions.items() if offset < targets[partition]}

    lag = dict.fromkeys(sorted({partition.topic for partition in partitions}), 0)
    for partition, offset in find_lagging_positions(initial_offsets, end_offsets).items():
        lag[partition.topic] += end_offsets[partition] - offset

    # Check whether the offsets advance. An old timestamp is no evidence, since a producer may send an old message now.
    offsets = initial_offsets
    deadline = time.monotonic() + timeout_seconds
    while find_lagging_positions(offsets, stable_end_offsets) and time.monotonic() < deadline:
        time.sleep(0.1)
        offsets = _fetch_committed_offsets(admin, settings)
    lagging_positions = find_lagging_positions(offsets, stable_end_offsets)
    timestamps = _read_next_timestamps(settings, lagging_positions, stable_end_offsets)
    oldest_ms = min((timestamp for timestamp in timestamps.values() if 0 < timestamp < MAX_TIMESTAMP_MS), default=None)
    return Backlog(
        lag=lag,
        oldest_at=None if oldest_ms is None else datetime.fromtimestamp(oldest_ms / 1000, UTC),
        stuck=[
            f"{partition.topic}/{partition.partition}"
            for partition in sorted(timestamps)
            if offsets.get(partition) == initial_offsets.get(partition)
        ],
    )


def _fetch_committed_offsets(admin: KafkaAdminClient, settings: PipelineSettings) -> PartitionOffsets:
    committed = admin.list_group_offsets(settings.group_id)[settings.group_id]
    for position in committed.values():
        metadata = parse_offset_metadata(position.metadata)
        if metadata and metadata.output_topic != settings.output_topic:
            raise ConfigurationError(
                f"group {settings.group_id} labels into topic {metadata.output_topic}; check --group-id"
            )
    return {partition: position.offset for partition, position in committed.items() if position.offset >= 0}


def _read_next_timestamps(
    settings: PipelineSettings, start_offsets: PartitionOffsets, end_offsets: PartitionOffsets
) -> dict[TopicPartition, int]:
    """Return the timestamp of each partition's next record, omitting those with only transaction markers remaining."""
    timestamps: dict[TopicPartition, int] = {}

    def skip_completed_partition(partition: TopicPartition, offset: int) -> int:
        return end_offsets[partition] if partition in timestamps else offset

    for records in scan_partitions(settings, start_offsets, end_offsets, skip_to=skip_completed_partition):
        for index, timestamp in zip(records.partition_indexes.tolist(), records.timestamps.tolist(), strict=True):
            timestamps.setdefault(records.topic_partitions[index], timestamp)
    return timestamps


@dataclass(frozen=True, kw_only=True)
class _OffsetRanges:
    """For each partition of a topic: its first offset, its first offset within RECENT_WINDOW, and its end offset."""

    start_offsets: PartitionOffsets
    recent_offsets: PartitionOffsets
    end_offsets: PartitionOffsets

    @classmethod
    def from_topic(cls, admin: KafkaAdminClient, topic: str) -> _OffsetRanges:
        partitions = topics.list_partitions(topics.get_partition_counts(admin, [topic], "Read"))
        return cls(
            recent_offsets=topics.get_offsets_for_time(admin, partitions, datetime.now(UTC) - RECENT_WINDOW),
            start_offsets=topics.get_start_offsets(admin, partitions),
            end_offsets=topics.get_end_offsets(admin, partitions),
        )

    def count_offsets_from(self, offsets: PartitionOffsets) -> int:
        return sum(max(end - offsets[partition], 0) for partition, end in self.end_offsets.items())

    def limit_scan_offsets(self, offsets: PartitionOffsets) -> PartitionOffsets:
        """Advance `offsets` so that at most MAX_SCANNED_RECORDS remain, with the same fraction of each partition."""
        fraction = min(MAX_SCANNED_RECORDS / max(self.count_offsets_from(offsets), 1), 1)
        return {
            partition: end - round((end - offsets[partition]) * fraction) for partition, end in self.end_offsets.items()
        }

    def estimate_recent_count(self, observed_count: int, scan_offsets: PartitionOffsets) -> int:
        """Extrapolate `observed_count` recent records, found from `scan_offsets` on, to all of RECENT_WINDOW.

        The result is exact if the scan covered the window. Offsets alone would also count transaction markers.
        """
        scanned_count = self.count_offsets_from(
            {partition: max(offset, self.recent_offsets[partition]) for partition, offset in scan_offsets.items()}
        )
        return round(observed_count * self.count_offsets_from(self.recent_offsets) / max(scanned_count, 1))


def _read_recent_events(admin: KafkaAdminClient, settings: PipelineSettings) -> RecentEvents:
    ranges = _OffsetRanges.from_topic(admin, settings.output_topic)
    is_idle = not ranges.count_offsets_from(ranges.recent_offsets)
    if is_idle:
        scan_offsets = {
            partition: max(end - _IDLE_LOOKBACK_OFFSETS, ranges.start_offsets[partition])
            for partition, end in ranges.end_offsets.items()
        }
    else:
        scan_offsets = ranges.limit_scan_offsets(ranges.recent_offsets)
    event_counts: Counter[tuple[int, str]] = Counter()  # By timestamp and model.
    deserialize_events = create_event_deserializer(settings)
    for records in scan_partitions(settings, scan_offsets, ranges.end_offsets):
        events = map(decode_event, deserialize_events(records))
        timestamps = records.timestamps.tolist()
        event_counts.update(
            (timestamp, event.model) for timestamp, event in zip(timestamps, events, strict=True) if event
        )
    last_timestamp = max((timestamp for timestamp, _ in event_counts), default=0)
    model_counts: Counter[str] = Counter()
    for (timestamp, model), count in event_counts.items():
        if timestamp == last_timestamp or not is_idle:
            model_counts[model] += count
    return RecentEvents(
        last_minute=ranges.estimate_recent_count(event_counts.total(), scan_offsets),
        last_at=datetime.fromtimestamp(last_timestamp / 1000, UTC) if last_timestamp else None,
        models={model: round(count / model_counts.total(), 4) for model, count in model_counts.most_common()},
    )


def _read_recent_dead_letters(admin: KafkaAdminClient, settings: PipelineSettings) -> RecentDeadLetters:
    ranges = _OffsetRanges.from_topic(admin, settings.dead_letter_topic)
    if not ranges.count_offsets_from(ranges.start_offsets):
        return RecentDeadLetters(last_minute=0, waiting={}, all_read=True)
    replay_state = ReplayState(create_replay_cursor_store(settings).read_cursor())
    scan_offsets = ranges.limit_scan_offsets(ranges.start_offsets)
    recent_offsets = {partition.partition: offset for partition, offset in ranges.recent_offsets.items()}
    pending_counts: Counter[str] = Counter()
    recent_count = 0
    for dead_letters in scan_pipeline_dead_letters(settings, ranges.end_offsets, scan_offsets):
        for dead_letter in dead_letters:
            if not replay_state.is_replayed(dead_letter):
                pending_counts[dead_letter.reason] += 1
            if dead_letter.offset >= recent_offsets[dead_letter.partition]:
                recent_count += 1
    return RecentDeadLetters(
        last_minute=ranges.estimate_recent_count(recent_count, scan_offsets),
        waiting=dict(pending_counts.most_common()),
        all_read=scan_offsets == ranges.start_offsets,
    )
