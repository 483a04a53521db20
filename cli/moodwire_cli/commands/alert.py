"""`moodwire alert`, which reports a rise in a subject's complaints."""

from functools import partial
from typing import Annotated

import typer

from moodwire.alerts.settings import AlertSettings
from moodwire.log_config import configure_logging
from moodwire.runtime import create_stop_event
from moodwire_cli.options import add_settings_options

app = typer.Typer(add_completion=False)


@app.command()
@add_settings_options
def alert(
    settings: AlertSettings,
    subject: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this subject. Repeatable.")] = None,
    once: Annotated[bool, typer.Option("--once", help="Evaluate the window that ends now, and exit.")] = False,
) -> None:
    """Post to a webhook when a subject's complaints rise well above its baseline, and again when they subside."""
    stop_event = create_stop_event()
    configure_logging(settings.log_format, "moodwire.alerts")
    from moodwire.alerts.delivery import deliver_alert
    from moodwire.alerts.service import AlertService

    service = AlertService(settings, set(subject or ()), partial(deliver_alert, settings), stop_event)
    if once:
        service.run_once()
    else:
        service.run_forever()
