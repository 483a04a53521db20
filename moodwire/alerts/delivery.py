"""Delivers an alert to the webhook, or prints it."""

import sys
from http import HTTPStatus

from moodwire.alerts.message import Alert, encode_alert, format_alert, quote_for_terminal
from moodwire.alerts.settings import AlertSettings
from moodwire.errors import MoodwireError
from moodwire.http_client import send_request

_TIMEOUT_SECONDS = 10


class WebhookError(MoodwireError):
    """The webhook did not accept an alert. The message contains neither its URL nor its response."""


def deliver_alert(settings: AlertSettings, alert: Alert) -> None:
    """Post `alert` to the webhook. Without one, print it: as text on a terminal, and otherwise as a line of JSON."""
    if alert.record.destination == "webhook":
        _post_alert(settings, alert)
    elif sys.stdout.isatty():
        print(format_alert(alert, quote_for_terminal), end="\n\n", flush=True)
    else:
        sys.stdout.buffer.write(encode_alert(alert) + b"\n")
        sys.stdout.buffer.flush()


def _post_alert(settings: AlertSettings, alert: Alert) -> None:
    headers = {"Content-Type": "application/json", "User-Agent": "moodwire"}
    try:
        url = settings.get_webhook_url() or ""
        status, _ = send_request("the webhook", url, headers, encode_alert(alert), None, _TIMEOUT_SECONDS)
    except MoodwireError as error:
        raise WebhookError(str(error)) from None
    if status >= HTTPStatus.MULTIPLE_CHOICES:
        raise WebhookError(f"the webhook returned HTTP {status}", hint="check its URL")
