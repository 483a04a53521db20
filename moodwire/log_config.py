"""The log format of long-running commands."""

import json
import logging
from datetime import UTC, datetime
from typing import override


def configure_logging(log_format: str, package_name: str) -> None:
    """Log to standard error: as JSON Lines if `log_format` is "json", and otherwise as text.

    The loggers of `package_name` and of the metrics server are set to INFO. Others log only warnings and errors.
    """
    handler = logging.StreamHandler()
    text_formatter = logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else text_formatter)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    for logger_name in (package_name, "moodwire.probes"):
        logging.getLogger(logger_name).setLevel(logging.INFO)


class _JsonFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps({"time": timestamp, "level": record.levelname.lower(), "message": super().format(record)})
