"""Generates a command's options from its settings class, so that each setting is declared once."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints, override

import typer
from pydantic import SecretStr, ValidationError
from pydantic.fields import FieldInfo
from typer.core import TyperCommand, TyperOption

from moodwire.config.base import Settings, format_variable_name
from moodwire.config.inference import EventSettings, ParsingSettings, SecondOpinionSettings, SubjectSettings
from moodwire.config.kafka import ClusterSettings, SchemaRegistrySettings
from moodwire.config.monitoring import MonitoringSettings
from moodwire.errors import ConfigurationError, format_option_name

# The groups of options in `--help` and docs/configuration.md, by the class that declares them.
OPTION_GROUP_BY_CLASS: dict[type, str] = {
    SubjectSettings: "Subjects",
    EventSettings: "Message fields",
    ParsingSettings: "Message fields",
    SecondOpinionSettings: "Model cascade",
    MonitoringSettings: "Metrics and logs",
    ClusterSettings: "Kafka cluster",
    SchemaRegistrySettings: "Schema Registry",
}


class GroupedHelpCommand(TyperCommand):
    """Prints plain help with a section for each option group. Typer's Rich panels truncate long option names."""

    @override
    def format_options(self, ctx: Any, formatter: Any) -> None:
        titles = ["Arguments", "Options", *OPTION_GROUP_BY_CLASS.values()]
        records_by_title: dict[str, list[tuple[str, str]]] = {title: [] for title in titles}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                title = (parameter.rich_help_panel or "Options") if isinstance(parameter, TyperOption) else "Arguments"
                records_by_title[title].append(record)
        for title, records in records_by_title.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def add_settings_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the `settings` parameter of `command` with one option for each field of its class.

    An option takes precedence over its MOODWIRE_* environment variable, and that over the default.
    """
    settings_class = get_type_hints(command)["settings"]
    # A secret has no option, because other users of a machine can read a command line.
    fields = {name: field for name, field in get_ordered_fields(settings_class).items() if not is_secret(field)}

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        option_values = {name: arguments.pop(name) for name in fields}
        overrides = {name: value for name, value in option_values.items() if value is not None}
        settings = load_settings(settings_class, **overrides)
        with _translate_kafka_errors_lazily(settings):
            command(settings=settings, **arguments)

    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in inspect.signature(command).parameters.items()
        if name != "settings"
    ]
    parameters += [
        _build_option_parameter(name, field, get_option_group(settings_class, name)) for name, field in fields.items()
    ]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def load_settings[SettingsT: Settings](settings_class: type[SettingsT], **overrides: Any) -> SettingsT:
    """Create settings from `overrides` and the environment.

    Raises:
        ConfigurationError: Validation failed. The message names the first invalid option and its variable.
    """
    try:
        return settings_class(**overrides)
    except ValidationError as error:
        first_error = error.errors()[0]
        message = first_error["msg"].removeprefix("Value error, ")
        if first_error["loc"]:
            name = str(first_error["loc"][0])
            message = f"{format_option_name(name)} ({format_variable_name(name)}): {message}"
        raise ConfigurationError(message) from None


def get_ordered_fields(settings_class: type[Settings]) -> dict[str, FieldInfo]:
    """Return the fields in method resolution order, so that those of a subclass come first."""
    names = [name for base in settings_class.__mro__ for name in inspect.get_annotations(base)]
    return {name: settings_class.model_fields[name] for name in names if name in settings_class.model_fields}


def get_option_group(settings_class: type[Settings], name: str) -> str | None:
    """Return the title of the group that contains setting `name`, or None if it is in no group."""
    declaring_class = next(base for base in settings_class.__mro__ if name in inspect.get_annotations(base))
    return OPTION_GROUP_BY_CLASS.get(declaring_class)


def is_secret(field: FieldInfo) -> bool:
    """Return whether the type of `field` is SecretStr."""
    return _unwrap_field_type(field) is SecretStr


def describe_field(field: FieldInfo) -> str:
    """Return the description of `field`, followed by its choices if it is a Literal."""
    field_type = _unwrap_field_type(field)
    choices = f" One of: {', '.join(get_args(field_type))}." if get_origin(field_type) is Literal else ""
    return (field.description or "") + choices


def format_default(field: FieldInfo) -> str:
    """Return the default of `field` as an option value, or an empty string if it is falsy."""
    default = field.get_default(call_default_factory=True)
    return ",".join(default) if isinstance(default, list) else str(default or "")


@contextmanager
def _translate_kafka_errors_lazily(settings: Settings) -> Iterator[None]:
    """Apply `translate_kafka_errors`, but import the Kafka client, which is slow, only after an exception."""
    try:
        yield
    except Exception as error:
        if not isinstance(settings, ClusterSettings):
            raise
        from kafka.errors import KafkaError

        from moodwire.kafka.errors import translate_kafka_errors

        if not isinstance(error, KafkaError):
            raise
        with translate_kafka_errors():
            raise


def _unwrap_field_type(field: FieldInfo) -> Any:
    """Return the type of `field` without `| None` and Annotated metadata."""
    field_type: Any = field.annotation
    if get_origin(field_type) in (Union, UnionType):
        field_type = next(member for member in get_args(field_type) if member is not NoneType)
    return get_args(field_type)[0] if get_origin(field_type) is Annotated else field_type


def _build_option_parameter(name: str, field: FieldInfo, group: str | None) -> inspect.Parameter:
    option_type = _unwrap_field_type(field)
    if get_origin(option_type) in (list, dict):
        option_type = list[str]
    elif option_type not in (bool, int, float, Path):
        option_type = str
    option = typer.Option(
        format_option_name(name),
        help=describe_field(field),
        show_default=format_default(field) or False,
        rich_help_panel=group,
    )
    annotation = Annotated[option_type | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
