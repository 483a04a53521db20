"""Admin operations on topics: metadata, creation, configuration and offsets."""

import logging
import math
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import ConfigResource, OffsetSpec
from kafka.errors import (
    InvalidConfigurationError,
    KafkaError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
    for_code,
)

from moodwire.config.kafka import ClusterSettings
from moodwire.errors import ConfigurationError
from moodwire.kafka.clients import parse_client_options
from moodwire.kafka.codec.records import PartitionOffsets
from moodwire.kafka.errors import MissingAclError, build_missing_acl_error

BROKER_DEFAULT = -1  # As a partition count.
DEFAULT_MAX_BATCH_BYTES = 2**20  # Slightly below Kafka's default max.message.bytes.
_CONFIG_ERROR_CODES = (PolicyViolationError.errno, InvalidConfigurationError.errno)
log = logging.getLogger(__name__)


class TopicMetadata(NamedTuple):
    """A topic's partition count and id."""

    partition_count: int
    id: UUID | None  # It changes if the topic is recreated. Old brokers have no topic ids.


def describe_topics(
    admin: KafkaAdminClient, topics: Iterable[str] | None, operation: str = "Describe"
) -> dict[str, TopicMetadata]:
    """Return the metadata of those `topics` that exist, or of all visible topics if `topics` is None.

    Raises:
        MissingAclError: The principal is not authorized for `operation` on one of the topics.
    """
    metadata = {}
    for description in admin.describe_topics(None if topics is None else list(topics)):
        name = description["name"]
        error_code = description["error_code"]
        allowed_operations = description.get("authorized_operations") or ()  # Not every broker reports them.
        is_operation_denied = "DESCRIBE" in allowed_operations and operation.upper() not in allowed_operations
        if is_operation_denied or error_code == TopicAuthorizationFailedError.errno:
            raise build_missing_acl_error("Write" if operation == "Write" else "Read", f"topic {name}")
        if not error_code:
            topic_id = description.get("topic_id")
            metadata[name] = TopicMetadata(len(description["partitions"]), UUID(str(topic_id)) if topic_id else None)
        elif error_code != UnknownTopicOrPartitionError.errno:
            raise for_code(error_code)(name)
    return metadata


def get_partition_counts(admin: KafkaAdminClient, topics: Iterable[str], operation: str = "Describe") -> dict[str, int]:
    """Return the partition counts of those `topics` that exist. `operation` is as for `describe_topics`."""
    return {name: metadata.partition_count for name, metadata in describe_topics(admin, topics, operation).items()}


def get_topic_id(admin: KafkaAdminClient, topic: str) -> str | None:
    """Return the id of `topic` as a string, or None if the topic does not exist."""
    return next((str(metadata.id) for metadata in describe_topics(admin, [topic]).values()), None)


def list_partitions(partition_counts: Mapping[str, int]) -> list[TopicPartition]:
    """Return every partition of the topics in `partition_counts`."""
    return [TopicPartition(topic, index) for topic, count in partition_counts.items() for index in range(count)]


def ensure_topic(
    admin: KafkaAdminClient,
    topic: str,
    partition_count: int,
    required_config: Mapping[str, str] | None = None,
    preferred_config: Mapping[str, str] | None = None,
) -> int:
    """Create `topic`, with the broker's default replication factor, unless it exists. Return its partition count.

    Args:
        admin: A client whose principal may write to `topic`.
        topic: The topic's name.
        partition_count: The partition count of a new topic, or BROKER_DEFAULT.
        required_config: Settings of a new topic. Creation fails if the cluster rejects one.
        preferred_config: Settings of a new topic that are omitted if the cluster rejects them, as managed ones may.
    """
    counts = get_partition_counts(admin, [topic], "Write")
    if not counts:
        _create_topic(admin, topic, partition_count, dict(required_config or {}), dict(preferred_config or {}))
    while not counts:  # The new topic's metadata may not have reached every broker yet.
        admin.wait_for_topics([topic])
        counts = get_partition_counts(admin, [topic])
    return counts[topic]


def _create_topic(
    admin: KafkaAdminClient,
    topic: str,
    partition_count: int,
    required_config: dict[str, str],
    preferred_config: dict[str, str],
) -> None:
    def request_creation(config: dict[str, str], *, validate_only: bool = False) -> Any:
        options = {"num_partitions": partition_count, "configs": config}
        (response,) = admin.create_topics({topic: options}, validate_only=validate_only, raise_errors=False)["topics"]
        return response

    response = request_creation(required_config | preferred_config)
    rejected_settings = []
    if preferred_config and response["error_code"] in _CONFIG_ERROR_CODES:
        # The response does not identify the rejected settings, so validate them one at a time.
        accepted_config = dict(required_config)
        for name, value in preferred_config.items():
            validation = request_creation(accepted_config | {name: value}, validate_only=True)
            if validation["error_code"] in _CONFIG_ERROR_CODES:
                rejected_settings.append(f"{name}={value}")
            else:
                accepted_config[name] = value
        response = request_creation(accepted_config)
    if response["error_code"] and response["error_code"] != TopicAlreadyExistsError.errno:
        raise _build_creation_error(topic, response)
    if rejected_settings:
        log.warning("The cluster rejected %s, so topic %s uses the default.", " and ".join(rejected_settings), topic)


def _build_creation_error(topic: str, response: Mapping[str, Any]) -> Exception:
    error_class = for_code(response["error_code"])
    if error_class is TopicAuthorizationFailedError:
        return MissingAclError(f"topic {topic} does not exist, and this user has no Create ACL for it")
    cause = response.get("error_message") or error_class.__name__
    message = f"the cluster rejected the creation of topic {topic}: {cause}"
    error: Exception = KafkaError(message) if error_class.retriable else ConfigurationError(message)
    return error


def get_topic_config(admin: KafkaAdminClient, topic: str, name: str) -> str | None:
    """Return the value of setting `name`, or None if the principal has no DescribeConfigs ACL for `topic`."""
    configs = admin.describe_configs([ConfigResource("topic", topic)], config_filter="all")
    value: str | None = configs["topic"][topic].get(name, {}).get("value")
    return value


def get_retention_ms(admin: KafkaAdminClient, topic: str) -> float | None:
    """Return the age at which `topic` deletes records, which may be infinity, or None without DescribeConfigs."""
    cleanup_policy = get_topic_config(admin, topic, "cleanup.policy")
    if cleanup_policy is None:
        return None
    retention_ms = int(get_topic_config(admin, topic, "retention.ms") or -1) if "delete" in cleanup_policy else -1
    return math.inf if retention_ms < 0 else retention_ms


def get_max_batch_bytes(
    admin: KafkaAdminClient, settings: ClusterSettings, topic: str, default_bytes: int = DEFAULT_MAX_BATCH_BYTES
) -> int:
    """Return the topic's max.message.bytes, or `default_bytes` if it is unreadable, capped by max_request_size."""
    max_bytes = int(get_topic_config(admin, topic, "max.message.bytes") or default_bytes)
    return min(max_bytes, int(parse_client_options(settings).get("max_request_size", max_bytes)))


def get_start_offsets(admin: KafkaAdminClient, partitions: Iterable[TopicPartition]) -> PartitionOffsets:
    """Return the log start offset of each partition."""
    return _list_offsets(admin, partitions, OffsetSpec.EARLIEST, "read_uncommitted")


def get_end_offsets(
    admin: KafkaAdminClient, partitions: Iterable[TopicPartition], *, stable: bool = True
) -> PartitionOffsets:
    """Return each partition's high watermark or, if `stable`, the start of its first open transaction, if any."""
    return _list_offsets(admin, partitions, OffsetSpec.LATEST, "read_committed" if stable else "read_uncommitted")


def get_offsets_for_time(
    admin: KafkaAdminClient, partitions: list[TopicPartition], timestamp: datetime
) -> PartitionOffsets:
    """Return the offset of each partition's first record at or after `timestamp`, or its end offset if none is."""
    end_offsets = get_end_offsets(admin, partitions)
    offsets = _list_offsets(admin, partitions, int(timestamp.timestamp() * 1000), "read_committed")
    return end_offsets | {partition: offset for partition, offset in offsets.items() if offset >= 0}


def _list_offsets(
    admin: KafkaAdminClient, partitions: Iterable[TopicPartition], offset_spec: int, isolation_level: str
) -> PartitionOffsets:
    response = admin.list_partition_offsets(dict.fromkeys(partitions, offset_spec), isolation_level)
    return {partition: result.offset for partition, result in response.items()}
