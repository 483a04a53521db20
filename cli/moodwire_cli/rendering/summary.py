"""Renders a summary for a terminal and as JSON, and formats the titles that the HTML page also uses."""

from datetime import datetime
from typing import Any

import msgspec
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from moodwire.events import LabelCounts
from moodwire.summary.phrases import Phrase
from moodwire.summary.result import Summary, SummaryGroup
from moodwire.summary.worst_posts import NegativePost
from moodwire.terminal import sanitize_text
from moodwire_cli.rendering.formatting import (
    LABEL_COLOURS,
    build_counts_table,
    format_count,
    format_omissions,
    format_percent,
    format_signed,
    sanitize_cell_text,
)
from moodwire_schemas.labels import DECIMALS

OVERALL_TITLE = "All posts"
MAX_DISPLAYED_GROUPS = 30
_MAX_POST_CHARACTERS = 280
_NON_TERMINAL_WIDTH = 120
# The length of the ISO 8601 prefix that ends with a period's unit. The default ends with the minute.
_TIME_LENGTH_BY_UNIT = {"s": 19, "d": 10, "w": 10, "mo": 7, "y": 4}
_DEFAULT_TIME_LENGTH = 16


def format_headline(summary: Summary) -> str:
    """Return the post count, source and time range as one line."""
    post_count = summary.overall.counts.total
    headline = f"{format_count(post_count, 'post') if post_count else 'No posts'} in {summary.source}"
    bounds = {"since": summary.window.since, "until": summary.window.until}
    if any(bounds.values()):
        return " ".join([headline, *(f"{word} {format_time(time)}" for word, time in bounds.items() if time), "UTC"])
    if summary.first_time:
        return f"{headline}, from {format_time(summary.first_time)} to {format_time(summary.last_time)} UTC"
    return headline


def format_remarks(summary: Summary) -> list[str]:
    """Return the sentences on the baseline and on the omitted events."""
    remarks = []
    if summary.overall.baseline and summary.baseline_first_time:
        remarks.append(
            f"The baseline is {format_count(summary.overall.baseline.total, 'post')} from "
            f"{format_time(summary.baseline_first_time)} to {format_time(summary.window.since)} UTC."
        )
    elif summary.overall.baseline:
        remarks.append(f"The baseline, from {format_time(summary.window.baseline_start)} UTC, has no posts.")
    return remarks + format_omissions(summary.superseded_count, summary.deleted_count)


def build_comparison_columns(summary: Summary, groups: list[SummaryGroup]) -> dict[str, list[str]]:
    """Return the cells of `groups` for the reposts and for the changes from the baseline, if there are any."""
    columns = {}
    if summary.overall.repost_count:
        columns["reposts"] = [f"{group.repost_count:,}" for group in groups]
    if summary.baseline_first_time:
        columns["Δ volume"] = list(map(_format_volume_change, groups))
        columns["Δ net"] = [format_signed(group.net_change) for group in groups]
    return columns


def _format_volume_change(group: SummaryGroup) -> str:
    if group.volume_change is not None:
        return f"{group.volume_change:+z,.0%}"
    return "" if group.baseline and group.baseline.total else "new"


def format_group_title(summary: Summary, group: SummaryGroup) -> str:
    """Return the group's name, or a placeholder. The result is not sanitized."""
    if group is summary.overall:
        return OVERALL_TITLE
    if group.name is None:
        return "(none)"
    return group.name if group.name.strip() else "(blank)"


def format_time(time: datetime | None, period: str | None = None) -> str:
    """Format `time` to the precision of `period`: to the day for "1d", and to the minute by default."""
    if time is None:
        return "no time"
    unit = (period or "").lstrip("0123456789")
    return time.isoformat(" ")[: _TIME_LENGTH_BY_UNIT.get(unit, _DEFAULT_TIME_LENGTH)]


def print_summary(summary: Summary, with_periods: bool = True) -> None:
    """Print the table of groups and the details of the largest. `with_periods` adds their counts by period."""
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else _NON_TERMINAL_WIDTH
    console.print(Text(sanitize_text(format_headline(summary)), "bold"))
    for remark in format_remarks(summary):
        console.print(Text(remark, "dim"))
    if summary.overall.counts.total or summary.groups:
        groups = [*summary.groups[:MAX_DISPLAYED_GROUPS], summary.overall]
        rows = [(format_group_title(summary, group), group.counts) for group in groups]
        heading = summary.group_by if summary.groups else ""
        console.print("", build_counts_table(heading, rows, console.width, build_comparison_columns(summary, groups)))
        if len(summary.groups) > MAX_DISPLAYED_GROUPS:
            console.print(f"These are the largest of {len(summary.groups):,} groups; --json lists all.", style="dim")
        for group in summary.detailed_groups:
            _print_group_details(console, summary, group, with_periods)
    for warning in summary.notes:
        console.print(Text("\n" + sanitize_text(warning), "yellow"))


def _print_group_details(console: Console, summary: Summary, group: SummaryGroup, with_periods: bool) -> None:
    periods = group.periods if with_periods else []
    if not (periods or group.worst or group.phrases or group.rising_phrases):
        return
    console.print(Text("\n" + sanitize_text(format_group_title(summary, group))[:200], "bold underline"))
    if periods:
        rows = [(format_time(start, summary.period), counts) for start, counts in periods]
        console.print(build_counts_table(f"every {summary.period} (UTC)", rows, console.width))
    _print_phrases(console, "Rising, against the baseline: ", group.rising_phrases)
    _print_phrases(console, "In complaints, against other posts: ", group.phrases)
    for post in group.worst or ():
        _print_post(console, post)


def _print_phrases(console: Console, title: str, phrases: list[Phrase]) -> None:
    if phrases:
        line = ", ".join(
            f"{phrase.text} ({format_percent(phrase.ratio)} vs {format_percent(phrase.reference_ratio)})"
            for phrase in phrases
        )
        console.print(Text.assemble((title, "dim"), sanitize_text(line)))


def _print_post(console: Console, post: NegativePost) -> None:
    text = post.text or f"(no text; its id is {post.id})"
    ellipsis = "…" if len(text) > _MAX_POST_CHARACTERS else ""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style=LABEL_COLOURS["negative"], no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(format_signed(post.score), Text(sanitize_cell_text(text[:_MAX_POST_CHARACTERS]) + ellipsis))
    console.print(grid)
    if post.words:
        console.print(Padding.indent(Text(sanitize_text("words: " + ", ".join(post.words)), "dim"), 7))


def encode_summary_json(summary: Summary) -> bytes:
    """Return the output of `summary --json`, whose keys the manual documents."""
    return msgspec.json.encode(
        {
            "source": summary.source,
            "since": summary.window.since,
            "until": summary.window.until,
            "first": summary.first_time,
            "last": summary.last_time,
            "by": summary.group_by,
            "every": summary.period,
            "superseded": summary.superseded_count,
            "deleted": summary.deleted_count,
            "notes": summary.notes,
            "all": _serialize_group(summary.overall),
            "groups": [{"name": group.name} | _serialize_group(group) for group in summary.groups],
        }
    )


def _serialize_group(group: SummaryGroup) -> dict[str, Any]:
    serialized = _serialize_counts(group.counts) | {"reposts": group.repost_count}
    if group.baseline:
        serialized["baseline"] = _serialize_counts(group.baseline)
        changes = {"volume": group.volume_change, "net": group.net_change}
        serialized["change"] = {name: change and round(change, DECIMALS) for name, change in changes.items()}
    if group.periods:
        serialized["periods"] = [
            msgspec.Raw(msgspec.json.encode({"start": start} | _serialize_counts(counts)))
            for start, counts in group.periods
        ]
    if group.worst is not None:
        serialized["worst"] = group.worst
        serialized["phrases"] = _serialize_phrases(group.phrases, "complaints", "others")
        if group.baseline:
            serialized["rising_phrases"] = _serialize_phrases(group.rising_phrases, "share", "baseline_share")
    return serialized


def _serialize_phrases(phrases: list[Phrase], ratio_key: str, reference_key: str) -> list[dict[str, Any]]:
    return [
        {
            "phrase": phrase.text,
            ratio_key: round(phrase.ratio, DECIMALS),
            reference_key: round(phrase.reference_ratio, DECIMALS),
        }
        for phrase in phrases
    ]


def _serialize_counts(counts: LabelCounts) -> dict[str, Any]:
    return {"count": counts.total, "labels": counts, "shares": counts.compute_ratios(), "net": counts.net}
