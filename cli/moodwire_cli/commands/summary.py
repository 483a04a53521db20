"""`moodwire summary`, which aggregates events."""

import gc
import re
import sys
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer
from pydantic import Field
from typer import Option

from moodwire.config.base import MODEL_NAMES_HELP
from moodwire.config.inference import ParsingSettings
from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.config.pipeline import StoreSettings
from moodwire.config.time_parsing import parse_duration
from moodwire.errors import ConfigurationError
from moodwire_cli.file_options import TextColumnOption, build_read_options
from moodwire_cli.options import add_settings_options
from moodwire_cli.window_options import FileArgument, SinceOption, SubjectOption, UntilOption, parse_window

app = typer.Typer(add_completion=False)

_PERIOD_PATTERN = re.compile(r"[1-9]\d{0,3}(s|m|h|d|w|mo|y)")
_MAX_BASELINE = timedelta(days=3650)


class SummarySettings(StoreSettings, ParsingSettings, SchemaRegistrySettings):
    """The settings of `moodwire summary`."""

    model: str = Field("starter", description=f"Explains posts whose model is not in the store: {MODEL_NAMES_HELP}.")


@app.command()
@add_settings_options
def summary(
    settings: SummarySettings,
    file: FileArgument = None,
    since: SinceOption = None,
    until: UntilOption = None,
    baseline: Annotated[
        str | None,
        Option(metavar="DURATION", help="Compare with this long before --since. 0d disables it.", show_default="7d"),
    ] = None,
    subject: SubjectOption = None,
    by: Annotated[
        str, Option(metavar="subject|FIELD", help="Or a copied field, label, lang, topic, model.")
    ] = "subject",
    every: Annotated[str | None, Option(metavar="PERIOD", help="Count by period: 15m, 1h, 1d, 1w, 1mo, etc.")] = None,
    worst: Annotated[int, Option(min=0, max=100, help="How many top negative posts. 0 reads no text.")] = 3,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
    report: Annotated[Path | None, Option(dir_okay=False, help="Also write an HTML report to this path.")] = None,
    text_column: TextColumnOption = None,
) -> None:
    """Aggregate sentiment: counts, net sentiment, what changed, the most negative posts, and phrases."""
    start_time, end_time = parse_window(since, until)
    baseline_length = parse_duration(baseline or "7d")
    if baseline_length is None or baseline_length > _MAX_BASELINE:
        raise typer.BadParameter("expected a duration such as 24h or 7d, up to 3650d", param_hint="--baseline")
    if baseline and not start_time:
        raise typer.BadParameter("it requires --since", param_hint="--baseline")
    period = None if every is None else every.lower()
    if period is not None and not _PERIOD_PATTERN.fullmatch(period):
        raise typer.BadParameter("expected an integer with s, m, h, d, w, mo or y, such as 15m", param_hint="--every")
    if report and file and report.exists() and Path(file).exists() and report.samefile(file):
        raise ConfigurationError(f"--report {report} is the input file", hint="pass a different path")

    from moodwire.summary.aggregation import AUTO_PERIOD, SummaryQuery
    from moodwire.summary.query import run_summary_query
    from moodwire_cli.rendering.summary import encode_summary_json, print_summary

    gc.freeze()  # Imported objects live until exit, so the collector need not scan them while events are read.
    query = SummaryQuery(
        since=start_time,
        until=end_time,
        baseline=baseline_length,
        subjects=tuple(subject or ()),
        group_by=by,
        period=period or (AUTO_PERIOD if report else None),
        worst_post_count=worst,
    )
    read_options = build_read_options(settings, encoding=None, text_column=text_column)
    result = run_summary_query(settings, settings.create_parser(), settings.model, query, file, read_options)
    if report:
        from moodwire_cli.rendering.summary_html import write_summary_html

        write_summary_html(result, report)
    if as_json:
        sys.stdout.buffer.write(encode_summary_json(result) + b"\n")
    else:
        print_summary(result, with_periods=period is not None)
    if report:
        print(f"Wrote {report}", file=sys.stderr)
