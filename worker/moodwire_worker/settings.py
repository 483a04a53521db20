"""The options of `moodwire worker`."""

import re
import time
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from moodwire.config.base import MODEL_NAMES_HELP, CommaSeparatedList
from moodwire.config.inference import EventSettings, SecondOpinionSettings, SubjectSettings
from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.config.monitoring import MonitoringSettings
from moodwire.config.pipeline import PipelineSettings, StoreSettings, TopicName, validate_topic_name
from moodwire.config.time_parsing import parse_datetime


class WorkerSettings(
    MonitoringSettings,
    PipelineSettings,
    StoreSettings,
    SubjectSettings,
    SecondOpinionSettings,
    EventSettings,
    SchemaRegistrySettings,
):
    """The settings of a worker. Each field defines an option and an environment variable."""

    input_topic: CommaSeparatedList = Field(
        ["posts"], min_length=1, description="The topic to read. Repeat it for several."
    )
    input_pattern: str | None = Field(
        None, description="Read every topic whose full name matches this regular expression."
    )
    start_from: str | None = Field(
        None,
        description="Where a group with no offsets starts: earliest, latest, a timestamp, or an age such as 7d. "
        "Default: earliest, if the output is new.",
    )
    until_end: bool = Field(
        False, description="Backfill: stop once the messages that existed at start-up are labelled."
    )
    only_subjects: bool = Field(
        False, description="Skip the messages that mention no subject, without scoring them. Deletions still pass."
    )
    output_format: Literal["json", "avro"] = Field(
        "json", description="The serialization format of events. Avro needs --schema-registry-url."
    )
    instance_id: TopicName | None = Field(
        None,
        description="A unique static member id, kept across restarts so that the worker resumes immediately.",
    )
    commit_interval: int = Field(
        50,
        ge=0,
        le=5000,
        description="The minimum time between commits, in milliseconds. 0 commits as often as possible.",
    )
    model: str | None = Field(None, description=f"Serve {MODEL_NAMES_HELP}, and do not watch the store.")
    shadow_share: float = Field(0.1, gt=0, le=1, description="The fraction of messages that a shadow model scores.")
    dead_letter_ceiling: float | None = Field(
        None, ge=0, lt=1, description="Stop when more than this fraction (0 to 1) of recent records are dead letters."
    )
    dead_letter_window: int = Field(
        1000, ge=1, le=1_000_000, description="The window size for --dead-letter-ceiling, in records."
    )

    @field_validator("input_topic")
    @classmethod
    def _validate_input_topics(cls, topics: list[str]) -> list[str]:
        return [validate_topic_name(topic) for topic in topics]

    @field_validator("start_from")
    @classmethod
    def _normalize_start_from(cls, start_from: str | None) -> str | None:
        if start_from is None or start_from in ("earliest", "latest"):
            return start_from
        start_time = parse_datetime(start_from)
        if start_time is None or not 0 < start_time.timestamp() <= time.time():
            raise ValueError(
                "expected earliest, latest, a past timestamp such as 2026-03-01T12:00, or an age such as 7d"
            )
        return start_time.isoformat(timespec="milliseconds")

    @field_validator("input_pattern")
    @classmethod
    def _validate_input_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _validate_output_format(self) -> Self:
        if self.output_format == "avro" and not self.schema_registry_url:
            raise ValueError("--output-format avro needs --schema-registry-url")
        return self

    @model_validator(mode="after")
    def _validate_only_subjects(self) -> Self:
        if self.only_subjects and not self.has_subjects:
            raise ValueError("--only-subjects requires --subject or --subjects")
        return self

    @model_validator(mode="after")
    def _validate_inputs(self) -> Self:
        if self.input_pattern and "input_topic" in self.model_fields_set:
            raise ValueError("pass --input-topic or --input-pattern, not both")
        output_topics = {self.output_topic, self.deletion_topic, self.dead_letter_topic, self.replay_topic}
        if not self.input_pattern and output_topics.intersection(self.input_topic):
            raise ValueError("the worker would read its own output: choose another input or output topic")
        return self
