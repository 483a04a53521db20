"""The result of a summary, which the table, JSON and HTML outputs render."""

from dataclasses import dataclass, field
from datetime import datetime

from moodwire.events import LabelCounts
from moodwire.summary.identity import TimeWindow
from moodwire.summary.phrases import Phrase
from moodwire.summary.worst_posts import NegativePost

MAX_DETAILED_GROUPS = 8


@dataclass(slots=True, kw_only=True)
class SummaryGroup:
    """The result for one group.

    Attributes:
        name: The subject or field value. It is None for posts without the field, and for the overall group.
        counts: The distinct live posts in the window.
        repost_count: The reposts of those posts.
        baseline: The distinct live posts in the baseline, or None if the query has no baseline.
        volume_change: The relative change in posts per hour from the baseline, if both rates are known.
        periods: Each period's start time and counts, in order. The start is None for posts without a time.
        worst: The most negative posts, or None if they were not computed for this group.
        phrases: The phrases of its complaints against its other posts. They are computed with `worst`.
        rising_phrases: The phrases of its posts against its baseline. They are computed with `worst`.
    """

    name: str | None
    counts: LabelCounts = field(default_factory=LabelCounts)
    repost_count: int = 0
    baseline: LabelCounts | None = None
    volume_change: float | None = None
    periods: list[tuple[datetime | None, LabelCounts]] = field(default_factory=list)
    worst: list[NegativePost] | None = None
    phrases: list[Phrase] = field(default_factory=list)
    rising_phrases: list[Phrase] = field(default_factory=list)

    @property
    def net_change(self) -> float | None:
        """The net sentiment minus that of the baseline, if both exist."""
        if self.baseline is None or self.baseline.net is None or self.counts.net is None:
            return None
        return self.counts.net - self.baseline.net


@dataclass(kw_only=True)
class Summary:
    """The result of a `SummaryQuery`.

    Attributes:
        first_time: The time of the window's first post. Likewise `last_time`.
        baseline_first_time: The time of the baseline's first post.
        groups: In descending order of size.
        superseded_count: The events in the window that are repeats or earlier versions of a post.
        deleted_count: The posts and reposts in the window that were deleted.
        notes: Warnings.
    """

    source: str
    window: TimeWindow
    first_time: datetime | None
    last_time: datetime | None
    baseline_first_time: datetime | None = None
    group_by: str
    period: str | None
    overall: SummaryGroup
    groups: list[SummaryGroup]
    superseded_count: int
    deleted_count: int
    notes: list[str] = field(default_factory=list)

    @property
    def detailed_groups(self) -> list[SummaryGroup]:
        """The groups that get posts, phrases and charts: the largest ones, and then the overall group."""
        return [*self.groups[:MAX_DETAILED_GROUPS], self.overall]
