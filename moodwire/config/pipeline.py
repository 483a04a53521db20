"""A pipeline's topics, consumer group and model store.

Their default names derive from the output topic, so that two pipelines never share one.
"""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from moodwire.config.kafka import ClusterSettings, SchemaRegistrySettings

DEAD_LETTER_TOPIC_SUFFIX = ".dead-letters"
REPLAY_TOPIC_SUFFIX = DEAD_LETTER_TOPIC_SUFFIX + ".replays"
DELETION_TOPIC_SUFFIX = ".deletions"
ALERT_TOPIC_SUFFIX = ".alerts"
MODEL_TOPIC_SUFFIX = ".models"
CURSOR_TOPIC_SUFFIX = ".bookmarks"
KAFKA_STORE_PREFIX = "kafka://"


def validate_topic_name(name: str) -> str:
    """Return `name`, or raise ValueError. The length limit is below Kafka's, to allow for the suffixes."""
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,230}", name) or name in (".", ".."):
        raise ValueError("a topic name consists of up to 230 letters, digits, dots, hyphens and underscores")
    return name


TopicName = Annotated[str, AfterValidator(validate_topic_name)]
_OptionalTopicName = Annotated[str, AfterValidator(lambda name: name and validate_topic_name(name))]


class OutputSettings(ClusterSettings):
    """A cluster and the output topic, which identifies a pipeline."""

    output_topic: TopicName = Field("sentiment", description="The topic for events. It identifies the pipeline.")

    @property
    def deletion_topic(self) -> str:
        """The topic with a record for each deleted post."""
        return self.output_topic + DELETION_TOPIC_SUFFIX


class StoreSettings(OutputSettings):
    """A pipeline's model store."""

    store: str = Field(
        "",
        description="The model store (model registry): kafka://TOPIC, a directory or an fsspec URL. "
        "Default: kafka://<output>.models.",
    )

    @model_validator(mode="after")
    def _apply_default_store(self) -> Self:
        self.store = self.store or f"{KAFKA_STORE_PREFIX}{self.output_topic}{MODEL_TOPIC_SUFFIX}"
        if self.store.startswith(KAFKA_STORE_PREFIX):
            validate_topic_name(self.store.removeprefix(KAFKA_STORE_PREFIX))
        return self


class PublishSettings(StoreSettings):
    """A model store and its retention."""

    keep: int = Field(
        10, ge=1, description="The number of versions to retain. The current and shadow versions are always retained."
    )


class DeliverySettings(ClusterSettings):
    """A cluster and the delivery guarantee for writing to it."""

    at_least_once: bool = Field(
        False, description="Disable transactions, for clusters that forbid them. A failure can then duplicate records."
    )

    def get_transactional_id(self, name: str) -> str | None:
        """Return `name`, or None if transactions are disabled."""
        return None if self.at_least_once else name


class PipelineSettings(DeliverySettings, OutputSettings):
    """A pipeline's output topics and consumer group."""

    dead_letter_topic: _OptionalTopicName = Field(
        "", description="The dead-letter queue (DLQ) for rejected records. Default: <output>.dead-letters."
    )
    group_id: str = Field("", description="The workers' consumer group. Default: the output topic's name.")

    @property
    def replay_topic(self) -> str:
        """The input topic, private to this pipeline, to which dead letters are replayed."""
        return self.output_topic + REPLAY_TOPIC_SUFFIX

    @model_validator(mode="after")
    def _apply_default_names(self) -> Self:
        self.dead_letter_topic = self.dead_letter_topic or self.output_topic + DEAD_LETTER_TOPIC_SUFFIX
        self.group_id = self.group_id or self.output_topic
        if self.dead_letter_topic in (self.output_topic, self.deletion_topic):
            raise ValueError("the dead-letter topic must differ from the output topic and the deletion topic")
        return self


class StatusSettings(PipelineSettings, StoreSettings, SchemaRegistrySettings):
    """Everything that identifies a pipeline: its topics, consumer group, model store and Schema Registry."""
