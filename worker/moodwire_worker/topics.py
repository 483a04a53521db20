"""Finds a worker's input topics, and creates and inspects its output topics."""

import logging
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from kafka import KafkaAdminClient, TopicPartition

from moodwire.config.pipeline import (
    ALERT_TOPIC_SUFFIX,
    CURSOR_TOPIC_SUFFIX,
    DEAD_LETTER_TOPIC_SUFFIX,
    DELETION_TOPIC_SUFFIX,
    KAFKA_STORE_PREFIX,
    MODEL_TOPIC_SUFFIX,
    REPLAY_TOPIC_SUFFIX,
)
from moodwire.dead_letters.records import DEAD_LETTER_TOPIC_CONFIG
from moodwire.errors import ConfigurationError, MoodwireError, UnreachableError
from moodwire.kafka import topics
from moodwire.kafka.errors import build_missing_acl_error
from moodwire.kafka.topics import DEFAULT_MAX_BATCH_BYTES, TopicMetadata
from moodwire.kafka.writer import BatchTooLargeError, WriteDeniedError, WriteRejectedError
from moodwire_worker.settings import WorkerSettings

MIN_MESSAGE_LIMIT_BYTES = 1024  # With a lower max.message.bytes, every ordinary event would become a dead letter.
# A deletion must outlive its post's events, whatever their retention is or becomes. Compaction keeps one record for
# each id, and the unlimited retention applies only where the cluster rejects compaction.
DELETION_TOPIC_CONFIG = {"cleanup.policy": "compact", "retention.ms": "-1"}
WRITE_DENIED_RETRY_SECONDS = 60
_MIN_DELETION_LIMIT_BYTES = 2**14  # Fits the longest id twice: in the key, and escaped in the value.
_RESERVED_TOPIC_SUFFIXES = (DEAD_LETTER_TOPIC_SUFFIX, REPLAY_TOPIC_SUFFIX, MODEL_TOPIC_SUFFIX, CURSOR_TOPIC_SUFFIX)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutputTopic:
    """A topic that the worker writes to. `requires_keys` is true if it is compacted."""

    name: str
    partition_count: int
    max_batch_bytes: int
    requires_keys: bool = False


@dataclass(frozen=True)
class PipelineTopics:
    """A session's topics.

    Attributes:
        inputs: Includes the replay topic, once that exists.
        deletions: None while the worker cannot create or write the deletion topic.
        compacted_inputs: The inputs whose configuration is readable and has compaction.
    """

    inputs: dict[str, TopicMetadata]
    events: OutputTopic
    dead_letters: OutputTopic
    deletions: OutputTopic | None = None
    compacted_inputs: frozenset[str] = frozenset()

    def list_input_partitions(self) -> list[TopicPartition]:
        """Return every partition of `inputs`."""
        return topics.list_partitions({name: topic.partition_count for name, topic in self.inputs.items()})


@dataclass
class InferredTopicLimits:
    """Topic configuration inferred from rejected writes, for a worker that is not authorized to read it."""

    max_batch_bytes: dict[str, int] = field(default_factory=dict)
    compacted_topics: set[str] = field(default_factory=set)
    # For brokers that do not report authorized operations: the `time.monotonic()` of the last denied deletion.
    write_denied_time: float = -math.inf

    def get_max_batch_bytes(self, topic: str) -> int:
        """Return the current estimate of the topic's max.message.bytes."""
        return self.max_batch_bytes.get(topic, DEFAULT_MAX_BATCH_BYTES)

    def update_from_error(self, error: WriteRejectedError) -> None:
        """Record what `error` reveals: a lower size limit, a missing Write ACL, or compaction."""
        if isinstance(error, BatchTooLargeError):
            self.max_batch_bytes[error.topic] = self.get_max_batch_bytes(error.topic) // 2
        elif isinstance(error, WriteDeniedError):
            self.write_denied_time = time.monotonic()
        else:
            self.compacted_topics.add(error.topic)


def find_input_topics(admin: KafkaAdminClient, settings: WorkerSettings) -> dict[str, TopicMetadata]:
    """Return the existing topics that --input-topic lists or --input-pattern matches."""
    if not settings.input_pattern:
        return topics.describe_topics(admin, settings.input_topic)
    store_topic = settings.store.removeprefix(KAFKA_STORE_PREFIX)
    pipeline_topics = {settings.output_topic, settings.dead_letter_topic, store_topic}
    visible_topics = topics.describe_topics(admin, None)
    # A source may have a topic such as `tweets.deletions`, so these suffixes are reserved only after an output's name.
    output_topics = {settings.output_topic} | {
        name.removesuffix(DEAD_LETTER_TOPIC_SUFFIX)
        for name in visible_topics
        if name.endswith(DEAD_LETTER_TOPIC_SUFFIX)
    }
    pipeline_topics |= {
        name + suffix for name in output_topics for suffix in (DELETION_TOPIC_SUFFIX, ALERT_TOPIC_SUFFIX)
    }
    return {
        name: topic
        for name, topic in visible_topics.items()
        if re.fullmatch(settings.input_pattern, name)
        and name not in pipeline_topics
        and not name.startswith("__")
        and not name.endswith(_RESERVED_TOPIC_SUFFIXES)
    }


def find_replay_topic(admin: KafkaAdminClient, settings: WorkerSettings) -> dict[str, TopicMetadata] | None:
    """Return the replay topic's metadata, which is empty if it does not exist, or None without a Read ACL on it."""
    try:
        return topics.describe_topics(admin, [settings.replay_topic], "Read")
    except MoodwireError:
        return None


def prepare_topics(
    admin: KafkaAdminClient, settings: WorkerSettings, inferred_limits: InferredTopicLimits
) -> PipelineTopics:
    """Find the inputs, and create missing output topics with as many partitions as the largest input.

    Raises:
        UnreachableError: No input exists, or an output's max.message.bytes is below MIN_MESSAGE_LIMIT_BYTES.
    """
    inputs = find_input_topics(admin, settings)
    if settings.input_pattern:
        if not inputs:
            raise UnreachableError(f"no input topic matches {settings.input_pattern}")
    elif not inputs:
        raise UnreachableError(f"input topic {', '.join(settings.input_topic)} does not exist")
    elif missing_names := sorted(set(settings.input_topic) - set(inputs)):
        log.warning("Input topic %s does not exist; it will be read once it does.", ", ".join(missing_names))
    replay_topic = find_replay_topic(admin, settings)
    if replay_topic is None:
        log.warning("Replayed dead letters will wait until this user has Read on topic %s.", settings.replay_topic)
    partition_count = max(topic.partition_count for topic in inputs.values())
    events = _prepare_output_topic(admin, settings, inferred_limits, settings.output_topic, partition_count, {})
    dead_letters = _prepare_output_topic(
        admin, settings, inferred_limits, settings.dead_letter_topic, partition_count, DEAD_LETTER_TOPIC_CONFIG
    )
    try:
        deletions = prepare_deletion_topic(admin, settings, inferred_limits, partition_count)
    except ConfigurationError as error:
        deletions = None
        log.warning(
            "Cannot write deletions: %s. Events are not affected, but until that is fixed, summary, alert and export "
            "still count and quote the posts that are deleted.",
            error,
        )
    return PipelineTopics(
        inputs=inputs | (replay_topic or {}),
        events=events,
        dead_letters=dead_letters,
        deletions=deletions,
        compacted_inputs=frozenset(
            name for name in inputs if "compact" in (topics.get_topic_config(admin, name, "cleanup.policy") or "")
        ),
    )


def prepare_deletion_topic(
    admin: KafkaAdminClient, settings: WorkerSettings, inferred_limits: InferredTopicLimits, partition_count: int
) -> OutputTopic:
    """Create the deletion topic if it is missing, and warn if it expires records sooner than the output topic.

    Raises:
        ConfigurationError: An ACL is missing, or the cluster rejects the topic.
    """
    name = settings.deletion_topic
    if time.monotonic() - inferred_limits.write_denied_time < WRITE_DENIED_RETRY_SECONDS:
        raise build_missing_acl_error("Write", f"topic {name}")
    topic = _prepare_output_topic(
        admin, settings, inferred_limits, name, partition_count, DELETION_TOPIC_CONFIG, _MIN_DELETION_LIMIT_BYTES
    )
    retention_ms = topics.get_retention_ms(admin, name)
    if retention_ms is not None and retention_ms < (topics.get_retention_ms(admin, settings.output_topic) or 0):
        log.warning(
            "Topic %s has a shorter retention than topic %s, so deleted posts will be counted again. "
            "Set its cleanup.policy to compact.",
            name,
            settings.output_topic,
        )
    return topic


def _prepare_output_topic(
    admin: KafkaAdminClient,
    settings: WorkerSettings,
    inferred_limits: InferredTopicLimits,
    name: str,
    partition_count: int,
    preferred_config: Mapping[str, str],
    min_limit_bytes: int = MIN_MESSAGE_LIMIT_BYTES,
) -> OutputTopic:
    partition_count = topics.ensure_topic(admin, name, partition_count, preferred_config=preferred_config)
    max_batch_bytes = topics.get_max_batch_bytes(admin, settings, name, inferred_limits.get_max_batch_bytes(name))
    if max_batch_bytes < min_limit_bytes:
        inferred_limits.max_batch_bytes.pop(name, None)
        raise UnreachableError(f"topic {name} needs a max.message.bytes of {min_limit_bytes} or more")
    cleanup_policy = topics.get_topic_config(admin, name, "cleanup.policy")
    return OutputTopic(
        name=name,
        partition_count=partition_count,
        max_batch_bytes=max_batch_bytes,
        requires_keys="compact" in cleanup_policy if cleanup_policy else name in inferred_limits.compacted_topics,
    )
