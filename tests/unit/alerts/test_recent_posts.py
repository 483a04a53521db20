"""Post identity and the memory limits of the alert's state."""

import random

import pytest

from moodwire.alerts import recent_posts
from moodwire.alerts.recent_posts import PeriodCounts
from tests.support.alerts import DAY_MS, MINUTE_MS, WINDOW_MS, AlertSimulation, build_event

NOW = 20_000 * DAY_MS


def count_reference(events, deleted_ids, subject):
    latest_events = {event.id: event for event in events}.values()
    live_events = [event for event in latest_events if not {event.id, event.repost_of} & deleted_ids]
    mentions = [event for event in live_events if subject in [mention.name for mention in event.subjects]]
    original_ids = {event.id for event in mentions if not event.repost_of}
    posts = {event.post_id: event for event in reversed(mentions) if event.repost_of not in original_ids}
    labels = [event.label for event in posts.values()]
    return PeriodCounts(
        count=len(labels),
        known=len(labels) - labels.count("unknown"),
        complaints=labels.count("negative"),
        reposts=sum(event.repost_of is not None for event in mentions),
    )


@pytest.mark.parametrize("seed", range(3))
def test_counts_equal_reference(seed):
    rng = random.Random(seed)
    simulation = AlertSimulation()
    deleted_ids = set()
    created_at = "2024-10-03T23:50:00Z"  # Ten minutes before NOW.
    for _ in range(5):
        events = []
        for _ in range(60):
            label = rng.choice(["negative", "positive", "unknown"])
            subject = rng.choice(["acme", "zenith", "acme zenith", ""])
            post_id = str(rng.randrange(150))
            if rng.random() < 0.3:
                events.append(build_event(NOW - MINUTE_MS, repost_of=post_id))
            else:
                events.append(build_event(NOW - MINUTE_MS, label, subject, id=post_id, created_at=created_at))
        simulation.add_events(events, NOW)
        deleted_ids |= (new_ids := {str(rng.randrange(150)) for _ in range(5)})
        simulation.delete_posts(new_ids, NOW)
        table = simulation.posts.count_slots(NOW)
    assert table.sum_period("zenith", 1) == count_reference(simulation.events, deleted_ids, "zenith")
    assert table.sum_period("acme", 1) == count_reference(simulation.events, deleted_ids, "acme")


def test_undated_and_future_events_are_reported():
    events = [build_event(NOW, created_at=None, timestamp=None), build_event(NOW + DAY_MS), build_event(NOW + 1)]
    simulation = AlertSimulation()
    assert simulation.add_events(events, NOW) == {"undated": 1, "future": 1}
    assert [simulation.posts.count_slots(now).sum_period("acme", 1).count for now in (NOW, NOW + 1)] == [0, 1]


def test_row_limit_preserves_counts_and_small_subjects(monkeypatch):
    monkeypatch.setattr(recent_posts, "MAX_ROWS", 100)
    simulation = AlertSimulation()
    simulation.add_events([build_event(NOW - DAY_MS // 2 + index, subject="small") for index in range(20)], NOW)
    for minute in range(10):
        simulation.add_events([build_event(NOW - (10 - minute) * MINUTE_MS + index) for index in range(200)], NOW)
        table = simulation.posts.count_slots(NOW)
    assert table.sum_period("acme", 1).complaints == 2000
    assert len(simulation.posts.select_posts("small", 0, NOW)) == 20
    times = simulation.posts.select_posts("acme", 0, NOW)["time"]
    assert len(times) <= 80
    assert times.min() < NOW - 5 * MINUTE_MS
    assert times.max() == NOW - MINUTE_MS + 199


def test_state_does_not_grow_with_uptime(monkeypatch):
    monkeypatch.setattr(recent_posts, "MAX_ROWS", 50)
    simulation = AlertSimulation(baseline_ms=2 * WINDOW_MS)
    row_counts = []
    for now in range(NOW, NOW + 30 * WINDOW_MS, WINDOW_MS):
        simulation.add_events([build_event(now - minute * MINUTE_MS) for minute in range(15)], now)
        simulation.delete_posts([f"gone-{now}"], now)
        simulation.posts.count_slots(now)
        frames = [value for value in vars(simulation.posts).values() if hasattr(value, "height")]
        row_counts.append(sum(frame.height for frame in frames))
    assert 0 < row_counts[-1] <= 1.1 * row_counts[10]
