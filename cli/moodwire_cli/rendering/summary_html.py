"""Renders a summary as one self-contained HTML page. Charts are inline SVG, so names in any script remain text."""

import math
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from moodwire.events import LabelCounts
from moodwire.summary.result import Summary, SummaryGroup
from moodwire.templating import render_html_file
from moodwire_cli.rendering.formatting import format_percent, format_signed
from moodwire_cli.rendering.summary import (
    build_comparison_columns,
    format_group_title,
    format_headline,
    format_remarks,
    format_time,
)

MAX_DISPLAYED_GROUPS = 100
MIN_POSTS_PER_POINT = 10  # A net sentiment from fewer posts is mostly noise.
_TICK_STEPS = (0.05, 0.1, 0.25, 0.5)
_MAX_TICK_INTERVALS = 6
_WEB_ADDRESS = re.compile(r"https?://[!-~]+")


@dataclass(frozen=True, kw_only=True)
class ChartColumn:
    """One period in a chart. `x` and `width` are percentages of the time axis."""

    x: float
    width: float
    start: datetime
    counts: LabelCounts


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """The time axis of all charts, from the start of the first period to the end of the last."""

    start: datetime
    end: datetime
    period_end_by_start: dict[datetime, datetime]

    @classmethod
    def from_summary(cls, summary: Summary) -> Timeline | None:
        """Return the axis for `summary`, or None if it has no period with a time."""
        starts = [start for start, _ in summary.overall.periods if start]
        if not summary.period or not starts:
            return None
        ends = pl.Series(starts).dt.offset_by(summary.period).to_list()
        return cls(start=starts[0], end=ends[-1], period_end_by_start=dict(zip(starts, ends, strict=True)))

    def compute_columns(self, group: SummaryGroup) -> list[ChartColumn]:
        """Return a column for each period of `group` that has a time."""
        one_percent = (self.end - self.start) / 100
        return [
            ChartColumn(
                x=(start - self.start) / one_percent,
                width=(self.period_end_by_start[start] - start) / one_percent,
                start=start,
                counts=counts,
            )
            for start, counts in group.periods
            if start
        ]


@dataclass(frozen=True, kw_only=True)
class NetChart:
    """The net sentiment of several groups over time.

    Attributes:
        lines: Each group with its periods that have at least MIN_POSTS_PER_POINT posts.
        ticks: The evenly spaced values of the vertical axis, from the top. They span all points.
    """

    lines: list[tuple[SummaryGroup, list[ChartColumn]]]
    ticks: list[float]

    @classmethod
    def from_summary(cls, summary: Summary, timeline: Timeline) -> NetChart | None:
        """Return the chart of the detailed groups, or None if no period has enough posts."""
        lines = [
            (group, columns)
            for group in summary.detailed_groups
            if (
                columns := [
                    item for item in timeline.compute_columns(group) if item.counts.known >= MIN_POSTS_PER_POINT
                ]
            )
        ]
        values = [column.counts.net or 0 for _, columns in lines for column in columns]
        return cls(lines=lines, ticks=compute_ticks(min(values), max(values))) if values else None

    @property
    def tick_labels(self) -> list[str]:
        """The formatted `ticks`."""
        return [format_signed(tick) if tick else "0" for tick in self.ticks]

    def compute_y(self, value: float) -> float:
        """Return the distance of `value` from the top, as a percentage of the height."""
        return 100 * (self.ticks[0] - value) / (self.ticks[0] - self.ticks[-1])


def compute_ticks(minimum: float, maximum: float) -> list[float]:
    """Return at least two round values, in descending order, that span a range within -1 to 1.

    >>> compute_ticks(-0.42, -0.11), compute_ticks(1, 1)
    ([-0.1, -0.2, -0.3, -0.4, -0.5], [1.0, 0.95])
    """
    for step in _TICK_STEPS:
        top = max(math.ceil(maximum / step), round(-1 / step) + 1)
        bottom = min(math.floor(minimum / step), top - 1)
        if top - bottom <= _MAX_TICK_INTERVALS:
            break
    return [round(index * step, 2) for index in range(top, bottom - 1, -1)]


def write_summary_html(summary: Summary, path: Path) -> None:
    """Write the page for `summary` to `path`."""
    timeline = Timeline.from_summary(summary)
    table_groups = [*summary.groups[:MAX_DISPLAYED_GROUPS], summary.overall]
    render_html_file(
        path,
        Path(__file__).with_name("summary.html"),
        summary=summary,
        table_groups=table_groups,
        comparison_columns=build_comparison_columns(summary, table_groups),
        remarks=format_remarks(summary),
        timeline=timeline,
        net_chart=timeline and NetChart.from_summary(summary, timeline),
        min_posts_per_point=MIN_POSTS_PER_POINT,
        format_field=_format_field,
        is_web_address=_WEB_ADDRESS.fullmatch,
        format_group_title=format_group_title,
        format_headline=format_headline,
        format_percent=format_percent,
        format_signed=format_signed,
        format_time=format_time,
    )


def _format_field(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
