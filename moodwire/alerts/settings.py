"""The options of `moodwire alert`."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, TypeAdapter, model_validator

from moodwire.config.base import EndpointUrl
from moodwire.config.inference import ParsingSettings
from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.config.monitoring import MonitoringSettings
from moodwire.config.pipeline import ALERT_TOPIC_SUFFIX, DeliverySettings, OutputSettings
from moodwire.config.time_parsing import parse_duration
from moodwire.errors import ConfigurationError

MAX_BASELINE_WINDOWS = 20_000
_MIN_DURATION = timedelta(seconds=1)
_MAX_DURATION = timedelta(days=366)


def _convert_to_milliseconds(text: str) -> int:
    duration = parse_duration(text)
    if duration is None or not _MIN_DURATION <= duration <= _MAX_DURATION:
        raise ValueError("expected a duration from 1s to 366d, such as 15m or 24h")
    return duration // timedelta(milliseconds=1)


def _validate_duration(text: str) -> str:
    _convert_to_milliseconds(text)
    return text


_Duration = Annotated[str, AfterValidator(_validate_duration)]


class AlertSettings(OutputSettings, DeliverySettings, MonitoringSettings, ParsingSettings, SchemaRegistrySettings):
    """The settings of `moodwire alert`."""

    window: _Duration = Field("15m", description="The recent period whose complaints are compared with the baseline.")
    baseline: _Duration = Field("24h", description="The period before the window that defines the usual level.")
    webhook_url: SecretStr | None = Field(None, description="The webhook that receives alerts. Default: print them.")
    webhook_url_file: Path | None = Field(
        None, description="A file with the webhook's URL. Or set MOODWIRE_WEBHOOK_URL."
    )

    @property
    def window_ms(self) -> int:
        """The length of `window` in milliseconds."""
        return _convert_to_milliseconds(self.window)

    @property
    def baseline_ms(self) -> int:
        """The length of `baseline` in milliseconds."""
        return _convert_to_milliseconds(self.baseline)

    @property
    def alert_topic(self) -> str:
        """The topic that records each alert that was sent."""
        return self.output_topic + ALERT_TOPIC_SUFFIX

    def get_webhook_url(self) -> str | None:
        """Return the webhook's URL, or None if it is not set. Its file is read on every call.

        Raises:
            ConfigurationError: The URL is invalid. The message does not contain it.
        """
        url = self.get_secret("webhook_url")
        if url is None:
            return None
        try:
            url = TypeAdapter(EndpointUrl).validate_python(url.strip())
            components = urlsplit(url)
            # An HTTP request would raise these two errors, and quote the URL.
            _ = components.port, (components.hostname or "").encode("idna")
        except ValueError:
            setting_name = self._format_setting_name("webhook_url")
            raise ConfigurationError(f"{setting_name}: expected https://host/path, with no user or password") from None
        return url

    @model_validator(mode="after")
    def _validate_baseline_length(self) -> Self:
        if not self.window_ms <= self.baseline_ms <= self.window_ms * MAX_BASELINE_WINDOWS:
            raise ValueError(
                f"--baseline {self.baseline} must be 1 to {MAX_BASELINE_WINDOWS:,} times --window {self.window}"
            )
        return self
