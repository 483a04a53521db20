"""Which streams start and end an incident."""

import math

import pytest

from tests.support.alerts import DAY_MS, HOUR_MS, MINUTE_MS, WINDOW_MS, AlertSimulation, build_event

NOW = 20_000 * DAY_MS
STEP_MS = 5 * MINUTE_MS


def spread_events(count, start, end, label="negative", **fields):
    return [
        build_event(start + (end - start) * (2 * index + 1) // (2 * count), label, **fields) for index in range(count)
    ]


def build_steady_stream(start=NOW - 26 * HOUR_MS, end=NOW, complaints=4, others=16, get_scale=lambda _: 1, **fields):
    """Return `complaints` and `others` posts for each window, multiplied by `get_scale` of its start."""
    return [
        event
        for time in range(start, end, WINDOW_MS)
        for label, count in (("negative", complaints), ("positive", others))
        for event in spread_events(round(count * get_scale(time)), time, time + WINDOW_MS, label, **fields)
    ]


def evaluate_events(events, **options):
    simulation = AlertSimulation(**options)
    simulation.add_events(events, NOW)
    return simulation.evaluate_window(NOW)


def test_incident_has_one_alert_and_one_resolution():
    end = NOW + 4 * HOUR_MS
    events = build_steady_stream(end=end) + spread_events(160, NOW, NOW + 2 * HOUR_MS)
    firing, resolved = AlertSimulation().replay_events(events, NOW, end, STEP_MS)
    assert (firing.status, resolved.status) == ("firing", "resolved")
    assert firing.until.timestamp() * 1000 <= NOW + WINDOW_MS
    assert 2 * HOUR_MS < resolved.until.timestamp() * 1000 - NOW <= 2 * HOUR_MS + WINDOW_MS
    assert resolved.started_at == firing.started_at
    assert firing.baseline.share == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize(
    ("usual", "current", "expected_triggers"),
    [((60, 40), (99, 1), ["share"]), ((16, 4), (64, 16), ["volume"]), ((4, 16), (30, 16), ["share", "volume"])],
)
def test_triggers(usual, current, expected_triggers):
    events = build_steady_stream(NOW - DAY_MS, NOW - WINDOW_MS, *usual)
    (record,) = evaluate_events(events + build_steady_stream(NOW - WINDOW_MS, NOW, *current))
    assert (record.triggers, record.complaints, record.count) == (expected_triggers, current[0], sum(current))


def test_small_rise_fires_once_it_is_sustained():
    events = build_steady_stream(complaints=21, others=14) + spread_events(80, NOW - HOUR_MS, NOW)
    (record,) = evaluate_events(events)
    assert ((record.until - record.since).seconds, record.complaints) == (3600, 164)


def test_significant_but_small_rise_does_not_fire():
    events = build_steady_stream(NOW - 2 * HOUR_MS, NOW, 600, 1400) + spread_events(300, NOW - WINDOW_MS, NOW)
    assert evaluate_events(events) == []


@pytest.mark.parametrize(
    "get_scale",
    [
        lambda time: 1 + 0.95 * math.sin((time - NOW) / DAY_MS * 2 * math.pi),
        lambda time: 6 if time % DAY_MS < 3 * HOUR_MS else 0.2,
    ],
    ids=["smooth", "opening hours"],
)
def test_daily_cycle_does_not_fire(get_scale):
    events = build_steady_stream(end=NOW + 6 * HOUR_MS, complaints=10, others=10, get_scale=get_scale)
    assert AlertSimulation().replay_events(events, NOW, NOW + 6 * HOUR_MS, WINDOW_MS) == []


@pytest.mark.parametrize(
    "build_burst",
    [
        lambda: spread_events(200, NOW - WINDOW_MS, NOW, repost_of="original"),
        lambda: spread_events(200, NOW - WINDOW_MS, NOW, id="edited"),
        lambda: spread_events(200, NOW - WINDOW_MS, NOW, "unknown"),
        lambda: spread_events(200, NOW - 3 * HOUR_MS, NOW - 2 * HOUR_MS, timestamp=NOW),
        lambda: spread_events(200, NOW + DAY_MS, NOW + DAY_MS + MINUTE_MS, timestamp=NOW),
    ],
    ids=["reposts", "edits", "unknown", "backfill", "future"],
)
def test_burst_without_new_complaints_does_not_fire(build_burst):
    assert evaluate_events(build_steady_stream() + build_burst()) == []


def test_incident_that_ended_before_the_window_does_not_fire():
    assert evaluate_events(build_steady_stream() + spread_events(200, NOW - HOUR_MS, NOW - 2 * WINDOW_MS)) == []


def test_new_stream_does_not_fire():
    events = spread_events(200, NOW - WINDOW_MS, NOW)
    backdated_events = spread_events(8, NOW - DAY_MS, NOW - HOUR_MS, "positive", timestamp=NOW - MINUTE_MS)
    assert evaluate_events(events) == evaluate_events(events + backdated_events) == []


def test_end_of_outage_does_not_fire():
    events = build_steady_stream(NOW - 22 * HOUR_MS, NOW - 20 * HOUR_MS, 40, 40)
    assert evaluate_events(events + build_steady_stream(NOW - WINDOW_MS, NOW, 40, 40)) == []


@pytest.mark.parametrize(("complaints", "others", "expected_count"), [(130, 70, 0), (30, 0, 1), (4, 0, 0)])
def test_subject_without_baseline_fires_only_if_nearly_all_posts_are_complaints(complaints, others, expected_count):
    events = build_steady_stream(NOW - WINDOW_MS, NOW, complaints, others, subject="zenith")
    assert len(evaluate_events(build_steady_stream() + events)) == expected_count


def test_subject_filter():
    events = build_steady_stream(subject="acme zenith") + spread_events(40, NOW - WINDOW_MS, NOW, subject="acme zenith")
    assert [record.subject for record in evaluate_events(events)] == ["acme", "zenith"]
    assert [record.subject for record in evaluate_events(events, subjects={"zenith"})] == ["zenith"]


def test_silent_stream_resolves_incident():
    events = build_steady_stream() + spread_events(40, NOW - WINDOW_MS, NOW)
    _, resolved = AlertSimulation().replay_events(events, NOW, NOW + HOUR_MS, STEP_MS)
    assert (resolved.status, resolved.count, resolved.share) == ("resolved", 0, None)


def test_permanent_rise_resolves_after_one_baseline():
    end = NOW + 3 * HOUR_MS
    events = build_steady_stream(end=end) + spread_events(480, NOW, end)
    firing, resolved = AlertSimulation(baseline_ms=2 * HOUR_MS).replay_events(events, NOW, end, STEP_MS)
    assert (resolved.until - firing.until).seconds == 7200


def test_unsent_incident_stays_due_until_any_replica_sends_it():
    simulation = AlertSimulation()
    simulation.add_events(build_steady_stream() + spread_events(40, NOW - WINDOW_MS, NOW), NOW)
    (record,) = simulation.find_due_records(NOW)
    assert simulation.evaluate_window(NOW + HOUR_MS) == [record]
    assert [record.status for record in simulation.evaluate_window(NOW + HOUR_MS + 1)] == ["resolved"]
    assert simulation.evaluate_window(NOW + HOUR_MS + 2) == []
