"""`moodwire export`, which writes posts to a file."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.config.pipeline import OutputSettings
from moodwire.runtime import install_interrupt_handlers
from moodwire.terminal import print_progress, sanitize_text
from moodwire_cli.options import add_settings_options
from moodwire_cli.window_options import FileArgument, SinceOption, SubjectOption, UntilOption, parse_window

app = typer.Typer(add_completion=False)


class ExportSettings(OutputSettings, SchemaRegistrySettings):
    """The settings of `moodwire export`."""


@app.command()
@add_settings_options
def export(
    settings: ExportSettings,
    out: Annotated[Path, typer.Option(dir_okay=False, help="The .parquet, .csv, .xlsx or .jsonl file to write.")],
    file: FileArgument = None,
    since: SinceOption = None,
    until: UntilOption = None,
    subject: SubjectOption = None,
) -> None:
    """Write a period's posts to a file: each once, in its latest version, without the deleted ones."""
    start_time, end_time = parse_window(since, until)

    from moodwire.summary.export import export_posts
    from moodwire.summary.identity import TimeWindow
    from moodwire.summary.posts import PostSource
    from moodwire_cli.rendering.formatting import format_count, format_omissions

    install_interrupt_handlers()
    gc.freeze()  # Imported objects live until exit, so the collector need not scan them while events are read.
    window = TimeWindow(since=start_time, until=end_time)
    result = export_posts(PostSource(settings=settings, file=file), window, subject or (), out)
    for line in (*result.notes, *format_omissions(result.superseded_count, result.deleted_count)):
        print_progress(sanitize_text(line))
    print_progress(f"Wrote {format_count(result.post_count, 'post')} to {out}")
