"""Base classes and field types for settings. Each field is both a CLI option and a MOODWIRE_* environment variable."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from moodwire.errors import ConfigurationError, format_option_name

VARIABLE_PREFIX = "MOODWIRE_"
MODEL_NAMES_HELP = "a file, 'starter', 'starter-linear', 'current', 'shadow' or a stored version"


def format_variable_name(name: str) -> str:
    """Return the environment variable for setting `name`."""
    return VARIABLE_PREFIX + name.upper()


def create_list_splitter(lookahead: str = "") -> BeforeValidator:
    r"""Return a validator that splits each value at the commas after which `lookahead` matches. `\,` never splits."""
    separator = re.compile(rf"(?<!\\),(?={lookahead})")

    def split_items(value: Any) -> list[str]:
        values = [value] if isinstance(value, str) else value
        items = (item.strip() for text in values for item in separator.split(text))
        return [item.replace(r"\,", ",") for item in items if item]

    return BeforeValidator(split_items)


def _validate_url(url: str) -> str:
    if not re.fullmatch(r"https?://(?:[\w.-]+|\[[\da-fA-F:.]+\])(?::\d{1,5})?(?:/[!-~]*)?", url, re.ASCII):
        raise ValueError("expected https://host/path, with no user or password")
    return url


def _validate_pairs(pairs: list[str]) -> list[str]:
    if not all(re.fullmatch(r"[\w.-]+=[ -~]*", pair) for pair in pairs):
        raise ValueError("expected NAME=VALUE for each item")
    return pairs


# These are plain aliases, because pydantic-settings and the CLI do not look inside a `type` statement.
# A list is passed by repeating the option, or with commas between its items.
CommaSeparatedList = Annotated[list[str], NoDecode, create_list_splitter()]
# A comma before a space belongs to the path, as in the column name "Review, full".
PathList = Annotated[list[str], NoDecode, create_list_splitter(r"\S|\s*$")]
# Only a comma before the next NAME= separates pairs. In a header, one before a space does not: "no-cache, max-age=0".
KeyValuePairs = Annotated[
    list[str], NoDecode, create_list_splitter(r"\s*(?:[\w.-]+=|,|$)"), AfterValidator(_validate_pairs)
]
Headers = Annotated[list[str], NoDecode, create_list_splitter(r"[\w.-]+=|\s*(?:,|$)"), AfterValidator(_validate_pairs)]
EndpointUrl = Annotated[str, AfterValidator(_validate_url)]


class Settings(BaseSettings):
    """The base of all settings classes."""

    model_config = SettingsConfigDict(
        env_prefix=VARIABLE_PREFIX,
        env_ignore_empty=True,
        hide_input_in_errors=True,  # The value may be a secret.
        defer_build=True,  # A command builds only the classes that it uses.
    )


class ModelSettings(Settings):
    """Selects the model for commands that rarely need a cluster.

    The other cluster settings have no options here. They are read from the environment if the model is in a store.
    """

    model: str = Field("starter", description=f"The model: {MODEL_NAMES_HELP}.")
    output_topic: str | None = Field(None, description="For a stored model: its pipeline. Default: sentiment.")
    store: str | None = Field(None, description="For a stored model: its store, if not the pipeline's default.")
    bootstrap_servers: str | None = Field(
        None, description="For a stored model: the brokers. TLS and credentials are set by their MOODWIRE_* variables."
    )


class CredentialSettings(Settings):
    """The base of settings with secrets. Secret `name` is a variable, or is in the file that `<name>_file` names."""

    def get_secret(self, name: str) -> str | None:
        """Return secret `name`, or None if it is not set. Its file is read on every call, so it can be rotated."""
        file_setting = f"{name}_file"
        path = getattr(self, file_setting)
        if path is None:
            value: SecretStr | None = getattr(self, name)
            return value.get_secret_value() if value else None
        try:
            secret = self._read_file(file_setting).decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise ConfigurationError(f"{format_option_name(file_setting)}: {path} is not UTF-8 text") from None
        if not secret:
            raise ConfigurationError(f"{format_option_name(file_setting)}: {path} is empty")
        return secret

    def check_pem_files(self, *names: str) -> None:
        """Check that each of the settings `names` is unset or a PEM file. OpenSSL's errors do not name the file."""
        for name in filter(self._is_set, names):
            if b"-----BEGIN" not in self._read_file(name):
                raise ConfigurationError(f"{format_option_name(name)}: {getattr(self, name)} is not a PEM file")

    def _read_file(self, name: str) -> bytes:
        path: Path = getattr(self, name)
        try:
            return path.read_bytes()
        except OSError as error:
            # A relative path may be the secret itself, passed by mistake, so it must not be printed.
            displayed_path = "its file" if name.endswith("_file") and not path.is_absolute() else path
            raise ConfigurationError(
                f"{format_option_name(name)}: cannot read {displayed_path}: {error.strerror}"
            ) from None

    def _is_set(self, name: str) -> bool:
        return bool(getattr(self, name) or getattr(self, f"{name}_file", None))

    @model_validator(mode="after")
    def _validate_secret_sources(self) -> Self:
        for name, value in self:
            if isinstance(value, SecretStr) and value and getattr(self, f"{name}_file"):
                raise ValueError(f"set {self._format_setting_name(name)}, not both")
        return self

    def _validate_dependent_options(
        self, is_enabled: bool, condition: str, *, required: tuple[str, ...] = (), optional: tuple[str, ...] = ()
    ) -> None:
        """Reject settings that are set although their feature is disabled, so that no credential is ignored.

        Args:
            is_enabled: Whether the feature is enabled.
            condition: The options that enable it, for the error message.
            required: The settings that the feature needs.
            optional: The other settings that only this feature uses.
        """
        for name in required + optional:
            if self._is_set(name) and not is_enabled:
                raise ValueError(f"{self._format_setting_name(name)} is set, but is only used with {condition}")
            if is_enabled and name in required and not self._is_set(name):
                raise ValueError(f"{self._format_setting_name(name)} is needed with {condition}")

    def _format_setting_name(self, name: str) -> str:
        """Return the option for `name`, or for a secret its variable and its file option."""
        if hasattr(self, f"{name}_file"):
            return f"{format_variable_name(name)} or {format_option_name(f'{name}_file')}"
        return format_option_name(name)
