"""`moodwire demo`, which runs the complete pipeline locally."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from moodwire.config.base import MODEL_NAMES_HELP
from moodwire.runtime import install_interrupt_handlers

app = typer.Typer(add_completion=False)


@app.command()
def demo(
    model: Annotated[str | None, typer.Option(help=f"Serve {MODEL_NAMES_HELP}, instead of training one.")] = None,
) -> None:
    """Adapt the starter model, start a local Kafka and a worker, stream a sample, summarize it, and raise an alert."""
    from moodwire_cli.demo.runner import run_demo

    install_interrupt_handlers()
    with tempfile.TemporaryDirectory(prefix="moodwire-") as directory:
        run_demo(model, Path(directory))
