"""`moodwire tail`, which prints events as they arrive."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.config.pipeline import OutputSettings
from moodwire.runtime import install_interrupt_handlers
from moodwire_cli.options import add_settings_options
from moodwire_schemas.labels import LABELS

app = typer.Typer(add_completion=False)


class TailSettings(OutputSettings, SchemaRegistrySettings):
    """The settings of `moodwire tail`."""


@app.command()
@add_settings_options
def tail(
    settings: TailSettings,
    from_start: Annotated[bool, typer.Option("--from-start", help="Start at the earliest offset.")] = False,
    until_end: Annotated[bool, typer.Option("--until-end", help="Print the existing events, and exit.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Stop after this many events.")] = None,
    subject: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only events of these subjects.")] = None,
    label: Annotated[
        list[str] | None,
        typer.Option("--label", metavar="LABEL", help="Only this label; with --subject, the subject's label."),
    ] = None,
) -> None:
    """Show committed events as they arrive: a live view on a terminal, JSON Lines in a pipe."""
    from moodwire.event_stream import filter_events, follow_events, read_events
    from moodwire_cli.rendering.live_view import LiveView
    from moodwire_cli.subject_tracker import SubjectTracker

    subjects = subject or []
    labels = [name.lower() for name in label or ()]
    if unknown_labels := set(labels) - set(LABELS):
        raise typer.BadParameter(f"there is no label {min(unknown_labels)!r}; choose from {', '.join(LABELS)}")
    install_interrupt_handlers()
    batches = read_events(settings) if until_end else follow_events(settings, from_start)
    subject_tracker = SubjectTracker(subjects, is_following=not until_end)
    filtered_batches: Iterator[list[bytes]] = (
        filter_events(events, subjects, labels) for events in subject_tracker.track_batches(batches)
    )
    if limit:
        filtered_batches = _limit_events(filtered_batches, limit)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(batches):
        if sys.stdout.isatty():
            filter_description = "".join(f", only {' or '.join(names)}" for names in (subjects, labels) if names)
            view = LiveView(f"Topic {settings.output_topic}{filter_description}", subjects)
            with view.display():
                for events in filtered_batches:
                    view.add_events(events)
        else:
            for events in filter(None, filtered_batches):
                sys.stdout.buffer.write(b"\n".join(events) + b"\n")
                sys.stdout.buffer.flush()
    subject_tracker.report_missing_subjects()


def _limit_events(batches: Iterator[list[bytes]], limit: int) -> Iterator[list[bytes]]:
    """Yield the first `limit` events, without waiting for a further batch."""
    remaining_count = limit
    for events in batches:
        yield events[:remaining_count]
        remaining_count -= len(events)
        if remaining_count <= 0:
            return
