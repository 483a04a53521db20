"""`moodwire broker`, which runs a local Kafka."""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from moodwire.runtime import install_interrupt_handlers
from moodwire_cli.demo.local_broker import KAFKA_VERSION, LocalBroker

app = typer.Typer(add_completion=False)


@app.command()
def broker(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on the loopback interface.")] = 9092,
    directory: Annotated[
        Path | None, typer.Option("--dir", help="The data directory. Default: a temporary one, deleted on exit.")
    ] = None,
) -> None:
    """Run a real single-node Kafka in the foreground. It requires Java 25, and downloads it if it is missing."""
    install_interrupt_handlers()
    print(f"Starting Kafka {KAFKA_VERSION}. The first start downloads it.", file=sys.stderr)
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="moodwire-") as temporary_directory,
        LocalBroker(directory or Path(temporary_directory), port) as local_broker,
    ):
        print(f"Kafka is ready at {local_broker.address}. Ctrl-C stops it.", flush=True)
        assert local_broker.process
        local_broker.process.wait()
        raise local_broker.create_failure_error()
