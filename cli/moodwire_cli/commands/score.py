"""`moodwire score`, which labels files."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from moodwire.config.base import ModelSettings
from moodwire.config.inference import EventSettings, SecondOpinionSettings, SubjectSettings
from moodwire.runtime import freeze_gc_after_loading
from moodwire_cli.file_options import EncodingOption, TextColumnOption, build_read_options
from moodwire_cli.options import add_settings_options

app = typer.Typer(add_completion=False)


class ScoreSettings(ModelSettings, SubjectSettings, SecondOpinionSettings, EventSettings):
    """The settings of `moodwire score`."""


@app.command()
@add_settings_options
def score(
    settings: ScoreSettings,
    source: Annotated[str, typer.Argument(help="A file, a directory of files, or - for standard input.")],
    out: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Write every row with its results to this .csv, .xlsx, .parquet or .jsonl."),
    ] = None,
    text_column: TextColumnOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Label a file, without a broker. Without --out, events and deletions go to standard output."""
    with freeze_gc_after_loading():
        from moodwire.inference.scoring import load_second_opinion, load_subjects, score_parsed_batch
        from moodwire.store.loader import load_model
        from moodwire_cli import file_scoring

        model = load_model(settings.model, settings)
    options = replace(build_read_options(settings, encoding, text_column), copy=tuple(settings.copy_path))
    score_batch = partial(
        score_parsed_batch, model=model, subjects=load_subjects(settings), second_opinion=load_second_opinion(settings)
    )
    if out:
        counts = file_scoring.write_result_file(
            source, options, score_batch, out, score_in_background=not settings.second_opinion
        )
    else:
        counts = file_scoring.print_events(source, options, score_batch, settings.include_text)
    if counts.rejected and not counts.labelled:
        raise typer.Exit(1)
