"""The options with which `summary` and `export` select posts."""

from datetime import datetime
from typing import Annotated

import typer

from moodwire.config.time_parsing import parse_datetime

FileArgument = Annotated[
    str | None,
    typer.Argument(help="The output of `score`, `tail` or `export`, or - for standard input. Default: the topic."),
]
SinceOption = Annotated[
    str | None, typer.Option("--since", metavar="TIME", help="The start: an age such as 1h or 7d, or a UTC time.")
]
UntilOption = Annotated[
    str | None, typer.Option("--until", metavar="TIME", help="The exclusive end, written like --since.")
]
SubjectOption = Annotated[
    list[str] | None, typer.Option("--subject", metavar="NAME", help="Only posts that name this subject. Repeatable.")
]


def parse_window(since: str | None, until: str | None) -> tuple[datetime | None, datetime | None]:
    """Parse the values of --since and --until."""
    start_time = _parse_time_option(since, "--since")
    end_time = _parse_time_option(until, "--until")
    if start_time and end_time and start_time >= end_time:
        raise typer.BadParameter("expected a time after --since", param_hint="--until")
    return start_time, end_time


def _parse_time_option(text: str | None, option: str) -> datetime | None:
    if text is None:
        return None
    time = parse_datetime(text)
    if time is None or not 1900 <= time.year < 2200:
        raise typer.BadParameter(
            "expected an age such as 1h or 7d, or a time such as 2026-03-01T12:00, from 1900 to 2199", param_hint=option
        )
    return time
