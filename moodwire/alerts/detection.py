"""Decides whether a subject's complaints are well above its baseline, by share or by volume.

Time is divided into slots of one window's length. Slot 0 ends now, and higher indexes are older. Each test needs both
a minimum effect size, which matters for large subjects, and a minimum z-score, which matters for small ones.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import msgspec
import numpy as np

from moodwire.jit.decorators import Int64Array

# A rise that is too small for one window is also tested over this many.
SUSTAINED_WINDOW_COUNT = 4
MIN_COMPLAINT_COUNT = 5
_MIN_BASELINE_POSTS = 20
_DEFAULT_SHARE = 0.6  # For a subject with fewer posts. It is high, because some subjects are always mostly negative.
_REFERENCE_SLOT_COUNT = 4  # The length of the periods whose volume is compared with the baseline's mean.
_MAX_SLOT_DISPERSION = 16  # Limits the effect of an earlier incident on the estimate.
_DAY_MS = 86_400_000

type Trigger = Literal["share", "volume"]


@dataclass(frozen=True, kw_only=True)
class _Thresholds:
    z_score: float
    odds_ratio: float  # Of complaints to other posts, in the window against the baseline.
    volume_ratio: float  # Of complaints to expected complaints.


_FIRING_THRESHOLDS = _Thresholds(z_score=4.5, odds_ratio=2, volume_ratio=1.75)
# An incident continues while the latest window exceeds these. The gap between the two prevents flapping.
_ELEVATED_THRESHOLDS = _Thresholds(z_score=1.25, odds_ratio=1.4, volume_ratio=1.3)


@dataclass(frozen=True, kw_only=True)
class SlotCounts:
    """One subject's counts. Each array has an item for each slot.

    Attributes:
        posts: The posts with a known label.
        complaints: The negative posts.
        is_observed: Whether the stream was running. A slot in an outage says nothing about the usual volume.
    """

    posts: Int64Array
    complaints: Int64Array
    is_observed: np.ndarray[tuple[int], np.dtype[np.bool]]


class Expectation(msgspec.Struct, frozen=True, kw_only=True):
    """What the baseline predicts for one window. The field names are stored in the alert topic.

    Attributes:
        share: The fraction of complaints among the posts with a known label.
        sample_size: The number of posts that `share` is estimated from, or None for _DEFAULT_SHARE.
        complaints: The number of complaints, or None if the subject's history is too short.
    """

    share: float
    sample_size: int | None
    complaints: float | None


@dataclass(frozen=True, kw_only=True)
class Rise:
    """A significant rise in the last `window_count` windows."""

    triggers: list[Trigger]
    window_count: int
    expectation: Expectation


class IncidentDetector:
    """Tests `SlotCounts` that have `slot_count` slots."""

    def __init__(self, window_ms: int, baseline_ms: int) -> None:
        self.baseline_slot_count = math.ceil(baseline_ms / window_ms)
        self.slot_count = self.baseline_slot_count + SUSTAINED_WINDOW_COUNT
        self._slots_per_day = round(_DAY_MS / window_ms)
        self._min_observed_slots = min(_REFERENCE_SLOT_COUNT, self.baseline_slot_count)

    def find_rise(self, counts: SlotCounts, *, test_sustained: bool = True) -> Rise | None:
        """Return the rise in the latest window or, with `test_sustained`, in the latest few. None if there is none."""
        for window_count in (1, SUSTAINED_WINDOW_COUNT) if test_sustained else (1,):
            post_count = int(counts.posts[:window_count].sum())
            complaint_count = int(counts.complaints[:window_count].sum())
            if complaint_count < MIN_COMPLAINT_COUNT:
                continue
            expectation = self._estimate_expectation(counts, window_count)
            if expectation is None:
                continue
            find_triggers = partial(
                _find_triggers, post_count, complaint_count, window_count, expectation, _FIRING_THRESHOLDS
            )
            # The dispersion can only remove a trigger, so it is estimated only if there is one.
            triggers = find_triggers(1) and find_triggers(_estimate_dispersion(counts.complaints[window_count:]))
            if triggers and self.is_elevated(counts, expectation):
                return Rise(triggers=triggers, window_count=window_count, expectation=expectation)
        return None

    def is_elevated(self, counts: SlotCounts, expectation: Expectation) -> bool:
        """Return whether the latest window is still above `expectation`, which is from the start of the incident."""
        if expectation.complaints is not None:
            # The daily cycle may have raised the volume since. The recent slots contain the incident itself.
            cyclic_volume = self._estimate_volume(counts, 1, include_recent=False) or 0
            expected_complaints = max(expectation.complaints, cyclic_volume * expectation.share)
            expectation = msgspec.structs.replace(expectation, complaints=expected_complaints)
        return bool(
            _find_triggers(int(counts.posts[0]), int(counts.complaints[0]), 1, expectation, _ELEVATED_THRESHOLDS, 1)
        )

    def _estimate_expectation(self, counts: SlotCounts, window_count: int) -> Expectation | None:
        """Return the expectation from the slots before the last `window_count`, or None if the stream is too new."""
        baseline = slice(window_count, window_count + self.baseline_slot_count)
        post_count = int(counts.posts[baseline].sum())
        has_share = post_count >= _MIN_BASELINE_POSTS
        if not has_share and counts.is_observed[baseline].sum() < self._min_observed_slots:
            return None
        # Laplace smoothing keeps the share strictly between 0 and 1.
        share = (int(counts.complaints[baseline].sum()) + 1) / (post_count + 2)
        volume = self._estimate_volume(counts, window_count, include_recent=True)
        return Expectation(
            share=share if has_share else _DEFAULT_SHARE,
            sample_size=post_count if has_share else None,
            complaints=None if volume is None else volume * share,
        )

    def _estimate_volume(self, counts: SlotCounts, window_count: int, *, include_recent: bool) -> float | None:
        """Return the expected posts per window, or None if too few slots were observed since the subject's first post.

        It is the highest of the baseline's mean, the same time on the previous day and, with `include_recent`, the
        slots just before the last `window_count`. The peak of a daily cycle is therefore not a rise.
        """
        post_slots = np.flatnonzero(counts.posts)
        end = min(int(post_slots[-1]) + 1 if len(post_slots) else 0, window_count + self.baseline_slot_count)
        slots = window_count + np.flatnonzero(counts.is_observed[window_count:end])
        if len(slots) < self._min_observed_slots:
            return None
        previous_day_center = self._slots_per_day + (window_count - 1) / 2
        periods = [slots, slots[np.abs(slots - previous_day_center) <= _REFERENCE_SLOT_COUNT / 2]]
        if include_recent:
            periods.append(slots[:_REFERENCE_SLOT_COUNT])
        return max(float(counts.posts[period].mean()) for period in periods if len(period))


def _find_triggers(
    post_count: int,
    complaint_count: int,
    window_count: int,
    expectation: Expectation,
    thresholds: _Thresholds,
    dispersion: float,
) -> list[Trigger]:
    """Return the tests that the counts of `window_count` windows pass. `dispersion` scales the volume's variance."""
    triggers: list[Trigger] = []
    share = expectation.share
    other_count = post_count - complaint_count
    if complaint_count and complaint_count * (1 - share) >= thresholds.odds_ratio * other_count * share:
        deviance = _compute_deviance(complaint_count, post_count * share)
        deviance += _compute_deviance(other_count, post_count * (1 - share))
        variance_factor = 1 + post_count / (expectation.sample_size or math.inf)  # `share` is itself an estimate.
        if deviance >= thresholds.z_score**2 * variance_factor:
            triggers.append("share")
    if expectation.complaints:
        expected_count = expectation.complaints * window_count
        if (
            complaint_count >= thresholds.volume_ratio * expected_count
            and _compute_deviance(complaint_count, expected_count) >= thresholds.z_score**2 * dispersion
        ):
            triggers.append("volume")
    return triggers


def _compute_deviance(count: int, expected_count: float) -> float:
    """Return the Poisson deviance, whose square root is approximately a z-score."""
    return 2 * ((count * math.log(count / expected_count) if count else 0) - count + expected_count)


def _estimate_dispersion(counts: Int64Array) -> float:
    """Return the ratio of variance to mean, at least 1. Differences of adjacent slots exclude the daily cycle."""
    sums = counts[1:] + counts[:-1]
    ratios = np.diff(counts)[sums > 0] ** 2 / sums[sums > 0]
    return max(float(np.minimum(ratios, _MAX_SLOT_DISPERSION).mean()), 1) if len(ratios) else 1
