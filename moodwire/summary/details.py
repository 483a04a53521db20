"""Adds what needs texts to a summary: each group's most negative posts, and its phrases."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import polars as pl

from moodwire.errors import MoodwireError
from moodwire.events import EventView, LabelCounts
from moodwire.frame_spool import join_frames
from moodwire.summary.aggregation import GROUP_BY_SUBJECT, GROUP_KEY, select_worst_rows
from moodwire.summary.attribution import ExplanationModels, find_negative_words
from moodwire.summary.identity import BASELINE, WINDOW
from moodwire.summary.phrases import find_complaint_phrases, find_rising_phrases
from moodwire.summary.posts import PostSet
from moodwire.summary.result import Summary, SummaryGroup
from moodwire.summary.worst_posts import MAX_TEXT_CHARACTERS, ScoredPost, limit_fields, select_worst_posts

type TextFetcher = Callable[[list[EventView]], None]

# The expected sample sizes for each group. The window has one sample of complaints and one of other posts.
WINDOW_SAMPLE_SIZE = 1000
BASELINE_SAMPLE_SIZE = 2000

_IS_COMPLAINT = pl.col("label") == "negative"


@dataclass(frozen=True, kw_only=True)
class _SelectedRows:
    """The rows whose events are needed. `group_index` is the index into `Summary.detailed_groups`."""

    worst: pl.DataFrame
    sample: pl.DataFrame
    baseline_sample: pl.DataFrame


def add_post_details(
    summary: Summary, posts: PostSet, worst_post_count: int, models: ExplanationModels, fetch_texts: TextFetcher
) -> None:
    """Set `worst`, `phrases` and `rising_phrases` in `summary.detailed_groups`, and add warnings to its notes."""
    rows = _select_rows(summary, posts, worst_post_count)
    worst_numbers = set(rows.worst["number"])
    events = {}
    for number, event in posts.iter_events({*worst_numbers, *rows.sample["number"], *rows.baseline_sample["number"]}):
        event.text = event.text and event.text[:MAX_TEXT_CHARACTERS]
        event.fields = limit_fields(event) if number in worst_numbers else None
        event.subjects = None
        events[number] = event
    summary.notes += _fill_missing_texts(list(events.values()), fetch_texts)

    def get_texts(sample: pl.DataFrame, group_index: int, *conditions: pl.Expr) -> list[str]:
        numbers = sample.filter(*conditions, group_index=group_index)["number"]
        return [text for number in numbers if (text := events[number].text)]

    for index, group in enumerate(summary.detailed_groups):
        candidates = rows.worst.filter(group_index=index).select("number", "score", "time").rows()
        scored_posts = [ScoredPost(events[number], score, time) for number, score, time in candidates]
        group.worst = select_worst_posts(scored_posts, worst_post_count)
        _add_negative_words(group, {post.event.id: post.event for post in scored_posts}, models)
        subject = group.name if summary.group_by == GROUP_BY_SUBJECT else None
        complaints = get_texts(rows.sample, index, _IS_COMPLAINT)
        others = get_texts(rows.sample, index, pl.col("label").is_in(["neutral", "positive"]))
        group.phrases = find_complaint_phrases(complaints, others, models.fallback, subject)
        if baseline_texts := get_texts(rows.baseline_sample, index):
            # The rate of the whole group is the lowest, so this subset of both samples is uniform.
            is_in_uniform_sample = pl.col("sample_key") <= _compute_rate(WINDOW_SAMPLE_SIZE, group.counts.total)
            texts = get_texts(rows.sample, index, is_in_uniform_sample)
            group.rising_phrases = find_rising_phrases(texts, baseline_texts, subject)
    summary.notes += _describe_model_substitutions(summary)


def _select_rows(summary: Summary, posts: PostSet, worst_post_count: int) -> _SelectedRows:
    groups = pl.DataFrame(
        [
            {
                "is_total": group is summary.overall,
                "group": group.name,
                "group_index": index,
                "complaint_rate": _compute_rate(WINDOW_SAMPLE_SIZE, group.counts.negative),
                "other_rate": _compute_rate(WINDOW_SAMPLE_SIZE, group.counts.total - group.counts.negative),
                "baseline_rate": _compute_rate(BASELINE_SAMPLE_SIZE, (group.baseline or LabelCounts()).total),
            }
            for index, group in enumerate(summary.detailed_groups)
        ],
        schema_overrides={"group": pl.String},
    )

    def iter_chunks(time_range: int) -> Iterator[pl.DataFrame]:
        for chunk in join_frames(posts.iter_frames(time_range)):
            yield chunk.join(groups, GROUP_KEY, nulls_equal=True, maintain_order="left")

    sample_key = pl.col("sample_key")
    is_sampled = sample_key <= pl.when(_IS_COMPLAINT).then("complaint_rate").otherwise("other_rate")
    worst = None
    samples = []
    for chunk in iter_chunks(WINDOW):
        worst = select_worst_rows(chunk.clear() if worst is None else worst, chunk, worst_post_count)
        samples.append(chunk.filter(is_sampled))
    assert worst is not None
    baseline_samples = [samples[0].clear()]
    if summary.baseline_first_time:
        baseline_samples += [chunk.filter(sample_key <= pl.col("baseline_rate")) for chunk in iter_chunks(BASELINE)]
    return _SelectedRows(worst=worst, sample=pl.concat(samples), baseline_sample=pl.concat(baseline_samples))


def _compute_rate(sample_size: int, post_count: int) -> float:
    return sample_size / max(post_count, sample_size)


def _fill_missing_texts(events: list[EventView], fetch_texts: TextFetcher) -> list[str]:
    """Call `fetch_texts`, and return a warning if any event still has no text."""
    reason = "Their source records are gone, or need the worker's --text-path or --input-format."
    if fetchable_events := [event for event in events if event.text is None and event.topic]:
        try:
            fetch_texts(fetchable_events)
        except MoodwireError as error:
            reason = f"Cannot read their source: {error}."
    textless_events = [event for event in events if event.text is None]
    if not textless_events:
        return []
    if not textless_events[0].topic:
        reason = "Label them with --include-text, or name a table's text column with --text-column."
    return [f"{len(textless_events):,} of the {len(events):,} posts that were looked at have no text. {reason}"]


def _add_negative_words(group: SummaryGroup, event_by_id: dict[str, EventView], models: ExplanationModels) -> None:
    for post in group.worst or ():
        if post.text:
            model = models.get_model(event_by_id[post.id])
            post.words = find_negative_words(model, post.text)
            post.words_model = model.version


def _describe_model_substitutions(summary: Summary) -> list[str]:
    substitutions = {
        (post.model, post.words_model)
        for group in summary.detailed_groups
        for post in group.worst or ()
        if post.words_model not in (None, post.model)
    }
    if not substitutions:
        return []
    unavailable_models = ", ".join(sorted(model for model, _ in substitutions))
    _, substitute = min(substitutions)
    return [f"Posts that {unavailable_models} labelled show the words of model {substitute}; see --model."]
