"""Random events with repeats, edits, reposts and deletions, and a plain Python reference for their posts."""

import json
import random
from collections import Counter
from datetime import UTC, datetime, timedelta

START = datetime(2026, 3, 1, tzinfo=UTC)
SCORES = {"negative": -0.5, "neutral": 0.0, "positive": 0.5, "unknown": None}


def to_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def generate_records(count, seed=0):
    """Return `count` events and deletions over five days from START, in the order of their source."""
    rng = random.Random(seed)
    records = []
    originals = []
    for number in range(count):
        time = START + timedelta(seconds=rng.randrange(5 * 86_400), milliseconds=rng.choice([0, 999]))
        subjects = [
            {"name": name, "label": (label := rng.choice([*SCORES])), "score": SCORES[label] and -(number + 1) / 10**4}
            for name in rng.sample("abc", rng.randrange(3))
        ]
        label = rng.choice([*SCORES])
        event = {"id": str(number), "label": label, "score": SCORES[label], "model": "m", "subjects": subjects}
        event |= {"created_at": time.isoformat(), "text": f"text {number}"}
        earlier = rng.choice(records) if records else event
        match rng.choice(["new"] * 6 + ["repeat", "edit", "repost", "repost", "deletion"]):
            case "repeat":
                event = earlier
            case "edit" if "deleted" not in earlier:
                event |= {key: earlier[key] for key in ("id", "created_at", "repost_of") if key in earlier}
            case "repost":
                event["repost_of"] = rng.choice([*originals[-5:], "unseen"])
            case "deletion":
                event = {"id": earlier["id"], "deleted": True}
            case _:
                originals.append(event["id"])
        records.append(event)
    return records


def find_live_posts(records, since=None, until=None):
    """Return the event of each post in a time range, with its number of reposts there as `reposts`."""
    deleted_ids = {record["id"] for record in records if "deleted" in record}
    latest_events = {record["id"]: record for record in records if "deleted" not in record}
    events = [
        event
        for event in latest_events.values()
        if deleted_ids.isdisjoint([event["id"], event.get("repost_of")])
        and (since is None or datetime.fromisoformat(event["created_at"]) >= since)
        and (until is None or datetime.fromisoformat(event["created_at"]) < until)
    ]
    repost_counts = Counter(event["repost_of"] for event in events if "repost_of" in event)
    posts = {}
    for event in sorted(events, key=lambda event: ("repost_of" in event, datetime.fromisoformat(event["created_at"]))):
        post_id = event.get("repost_of", event["id"])
        posts.setdefault(post_id, event | {"reposts": repost_counts[post_id]})
    return list(posts.values())
