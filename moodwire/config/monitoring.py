"""The metrics server and the log format of a long-running command."""

from typing import Literal

from pydantic import Field

from moodwire.config.base import Settings

DEFAULT_METRICS_PORT = 9464


class MonitoringSettings(Settings):
    """The address that serves metrics and probes, and the log format."""

    metrics_host: str = Field("127.0.0.1", description="The host that serves /metrics, /healthz and /readyz.")
    metrics_port: int | None = Field(
        None,
        ge=0,
        le=65535,
        description=f"The metrics port, or 0 for any. Default: the first free port from {DEFAULT_METRICS_PORT}.",
    )
    log_format: Literal["text", "json"] = Field("text", description="The format of log lines.")
