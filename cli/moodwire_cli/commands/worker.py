"""`moodwire worker`, which labels a stream."""

import typer

from moodwire.log_config import configure_logging
from moodwire.runtime import create_stop_event
from moodwire_cli.options import add_settings_options
from moodwire_worker.settings import WorkerSettings

app = typer.Typer(add_completion=False)


@app.command()
@add_settings_options
def worker(settings: WorkerSettings) -> None:
    """Label a stream, exactly once. Every option is also a variable: --input-topic is MOODWIRE_INPUT_TOPIC."""
    stop_event = create_stop_event()
    configure_logging(settings.log_format, "moodwire_worker")
    from moodwire_worker.supervisor import run_worker

    run_worker(settings, stop_event)
