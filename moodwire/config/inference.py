"""Settings for parsing and scoring messages, shared by the worker and the commands that read files."""

import re
from pathlib import Path
from typing import Annotated, Any, Self, override

from pydantic import BeforeValidator, Field, model_validator
from pydantic_settings import NoDecode

from moodwire.config.base import CommaSeparatedList, PathList, Settings
from moodwire.errors import format_option_name
from moodwire.parsing.field_paths import FieldPaths
from moodwire.parsing.parser import MessageParser
from moodwire_schemas.messages import INPUT_FORMATS


class ParsingSettings(Settings):
    """The format of the input messages, and the paths to their fields."""

    input_format: str = Field("auto", description=f"Accept only this format: {', '.join(INPUT_FORMATS)}.")
    text_path: PathList = Field([], description="Dotted path to the text, or its column. Several are joined.")
    id_path: str | None = Field(None, description="Dotted path to the message's id.")
    time_path: str | None = Field(None, description="Dotted path to the message's timestamp.")
    language_path: str | None = Field(None, description="Dotted path to the message's language.")

    def create_parser(self, copy: tuple[str, ...] = ()) -> MessageParser:
        """Create a parser that also copies the values at the paths `copy` into each message's fields."""
        paths = FieldPaths(
            text=tuple(self.text_path), id=self.id_path, time=self.time_path, language=self.language_path, copy=copy
        )
        return MessageParser(self.input_format, paths)

    @model_validator(mode="after")
    def _validate_parser_settings(self) -> Self:
        self.create_parser()
        return self


class EventSettings(ParsingSettings):
    """Adds the input values that each event carries."""

    copy_path: PathList = Field([], description="Dotted path to a value that is copied into the event's fields.")
    include_text: bool = Field(False, description="Include the text in each event.")

    @override
    def create_parser(self, copy: tuple[str, ...] = ()) -> MessageParser:
        return super().create_parser((*copy, *self.copy_path))


class SecondOpinionSettings(Settings):
    """The model cascade: a transformer that relabels low-confidence texts."""

    second_opinion: str | None = Field(
        None,
        description="Model cascade: a transformer, by Hugging Face name or directory, that relabels low-confidence "
        "texts.",
    )
    second_opinion_below: float = Field(
        0.8, gt=0, le=1, description="Use the transformer when confidence is below this. 1 sends it every text."
    )
    second_opinion_map: str | None = Field(
        None, description="Maps its class names to labels, as in 'LABEL_0=negative,LABEL_1=neutral,LABEL_2=positive'."
    )
    second_opinion_languages: CommaSeparatedList = Field(
        [],
        description="The languages that the transformer supports, as in 'en,nl,ja'. It labels the texts in those that "
        "the model lacks, and no text in any other. Default: the model's languages.",
    )

    @model_validator(mode="after")
    def _validate_second_opinion_options(self) -> Self:
        for name in ("second_opinion_below", "second_opinion_map", "second_opinion_languages"):
            if not self.second_opinion and name in self.model_fields_set:
                raise ValueError(f"{format_option_name(name)} requires --second-opinion")
        return self


def _split_subject_definitions(value: Any) -> list[str]:
    """Split at semicolons and newlines, because a definition contains commas."""
    values = [value] if isinstance(value, str) else value
    return [definition.strip() for text in values for definition in re.split(r"[;\n]", text) if definition.strip()]


class SubjectSettings(Settings):
    """The subjects (entities or aspects) that get a sentiment of their own."""

    subject: Annotated[list[str], NoDecode, BeforeValidator(_split_subject_definitions)] = Field(
        [],
        description="An entity or aspect to track: 'NAME=term,two words,-not this'. Repeat the option, or separate "
        "several with semicolons.",
    )
    subjects: Path | None = Field(None, description="A file with a subject on each line.")

    @property
    def has_subjects(self) -> bool:
        """Whether either setting is set."""
        return bool(self.subject or self.subjects)
