"""Runs a summary query on a topic or a file."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from statistics import median_low
from typing import Any

import polars as pl

from moodwire.config.pipeline import StoreSettings
from moodwire.errors import ConfigurationError
from moodwire.events import EventView, LabelCounts
from moodwire.files.options import ReadOptions
from moodwire.frame_spool import join_frames
from moodwire.parsing.parser import MessageParser
from moodwire.store.loader import load_model
from moodwire.summary.aggregation import (
    AUTO_PERIOD,
    BUILTIN_FIELDS,
    GROUP_BY_SUBJECT,
    GROUP_KEY,
    GroupRowBuilder,
    SummaryQuery,
    count_posts,
    merge_counts,
    select_period,
)
from moodwire.summary.attribution import ExplanationModels
from moodwire.summary.details import add_post_details
from moodwire.summary.identity import BASELINE, WINDOW
from moodwire.summary.posts import PostSet, PostSource, load_posts
from moodwire.summary.result import Summary, SummaryGroup
from moodwire_schemas.labels import LABELS


def run_summary_query(
    settings: StoreSettings,
    parser: MessageParser,
    fallback_model: str,
    query: SummaryQuery,
    file: str | None = None,
    read_options: ReadOptions | None = None,
) -> Summary:
    """Summarize the posts of the output topic, or of `file`.

    Args:
        settings: The cluster, the output topic and the model store.
        parser: Parses source records, to fetch the texts that events do not include.
        fallback_model: The name of the model that explains posts whose model is unavailable.
        query: The time range, grouping and level of detail.
        file: A file, a directory, or "-" for standard input. None reads the output topic.
        read_options: How to read `file`.

    Raises:
        NoEventsError: `file` has records, but none is an event.
        ConfigurationError: No event has the field `query.group_by`, or the result is too large.
    """
    models = ExplanationModels(load_model(fallback_model, settings), partial(load_model, settings=settings))
    source = PostSource(settings=settings, file=file, read_options=read_options)
    row_builder = GroupRowBuilder(query)
    start_time = datetime.now(UTC)
    with load_posts(
        source,
        query.window,
        row_builder.build_rows,
        row_builder.column_names,
        retains_events=query.worst_post_count > 0,
    ) as posts:
        summary = _count_window(source.name, posts, query)
        _check_group_field(summary, row_builder.field_names)
        if query.window.baseline_start:
            # A file ends with its last post, whereas a silent topic has lost volume.
            end_time = (query.until or summary.last_time) if file else min(query.until or start_time, start_time)
            _add_baseline(summary, posts, end_time)
        if query.worst_post_count:
            fetch_texts = partial(_fetch_source_texts, settings, parser)
            add_post_details(summary, posts, query.worst_post_count, models, fetch_texts)
        summary.notes += row_builder.subject_filter.describe_missing_subjects() + posts.notes
    return summary


def _count_window(source: str, posts: PostSet, query: SummaryQuery) -> Summary:
    period = None if query.period == AUTO_PERIOD else query.period
    counts = count_posts(join_frames(posts.iter_frames(WINDOW)), period)
    totals = merge_counts(counts, *GROUP_KEY).sort(-pl.sum_horizontal(*LABELS), "group", nulls_last=True)
    groups = {
        (is_total, name): SummaryGroup(name=name, counts=label_counts, repost_count=repost_count)
        for is_total, name, repost_count, label_counts in _iter_count_rows(totals, "reposts")
    }
    first_time, last_time = totals.select(pl.col("first").min(), pl.col("last").max()).row(0)
    summary = Summary(
        source=source,
        window=query.window,
        first_time=first_time,
        last_time=last_time,
        group_by=query.group_by,
        period=period,
        overall=groups.get((True, None)) or SummaryGroup(name=None),
        groups=[group for (is_total, _), group in groups.items() if not is_total],
        superseded_count=posts.resolved.superseded_count,
        deleted_count=posts.resolved.deleted_count,
    )
    if query.period == AUTO_PERIOD and first_time:
        post_count = median_low(group.counts.known for group in summary.detailed_groups)
        summary.period = select_period(last_time - first_time, post_count)
        counts = count_posts(join_frames(posts.iter_frames(WINDOW)), summary.period)
    if summary.period:
        for is_total, name, start, label_counts in _iter_count_rows(counts.sort("start", nulls_last=True), "start"):
            groups[is_total, name].periods.append((start, label_counts))
    return summary


def _iter_count_rows(counts: pl.DataFrame, column: str) -> Iterator[tuple[bool, str | None, Any, LabelCounts]]:
    """Yield GROUP_KEY, `column` and the label counts of each row."""
    for is_total, name, value, *label_counts in counts.select(*GROUP_KEY, column, *LABELS).iter_rows():
        yield is_total, name, value, LabelCounts(**dict(zip(LABELS, label_counts, strict=True)))


def _check_group_field(summary: Summary, field_names: set[str]) -> None:
    builtin_names = (GROUP_BY_SUBJECT, *BUILTIN_FIELDS)
    if summary.group_by not in builtin_names and [group.name for group in summary.groups] == [None]:
        available_names = ", ".join([*builtin_names, *map(repr, sorted(field_names))])
        raise ConfigurationError(
            f"no event has the field {summary.group_by!r}",
            hint=f"choose from {available_names}, or add it with --copy-path",
        )


def _add_baseline(summary: Summary, posts: PostSet, end_time: datetime | None) -> None:
    """Set each group's `baseline` and `volume_change`. The window ends at `end_time`."""
    groups = {(False, group.name): group for group in summary.groups} | {(True, None): summary.overall}
    chunks = join_frames(posts.iter_frames(BASELINE))
    if summary.group_by != GROUP_BY_SUBJECT:  # A field can have any number of values that the window lacks.
        keys = pl.DataFrame(list(groups), {"is_total": pl.Boolean, "group": pl.String}, orient="row")
        chunks = (chunk.join(keys, GROUP_KEY, "semi", nulls_equal=True) for chunk in chunks)
    counts = count_posts(chunks, None).sort(-pl.sum_horizontal(*LABELS), "group")
    for is_total, name, first_time, label_counts in _iter_count_rows(counts, "first"):
        if (is_total, name) not in groups:
            groups[is_total, name] = SummaryGroup(name=name)
            summary.groups.append(groups[is_total, name])
        groups[is_total, name].baseline = label_counts
        if is_total:
            summary.baseline_first_time = first_time
    since = summary.window.since
    for group in groups.values():
        group.baseline = group.baseline or LabelCounts()
        # The baseline is measured from its first post, because the input may be shorter than the baseline.
        if since and end_time and end_time > since and summary.baseline_first_time and group.baseline.total:
            expected_count = group.baseline.total * ((end_time - since) / (since - summary.baseline_first_time))
            group.volume_change = group.counts.total / expected_count - 1


def _fetch_source_texts(settings: StoreSettings, parser: MessageParser, events: list[EventView]) -> None:
    from moodwire.summary.source_lookup import fetch_source_texts  # It imports the Kafka client, which is slow.

    fetch_source_texts(settings, parser, events)
