"""Detection, false alerts and speed of `moodwire alert`: python -m benchmarks.alerts detection|false-alerts|speed

The first two run the command's logic on a simulated clock, with real reviews that the starter labels. Each data set is
one subject. `--development` selects other data sets, topics and seeds, for trying changes to the thresholds.
"""

import argparse
import functools
import itertools
import math
import re
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from scipy.special import kl_div

import moodwire
from benchmarks import corpus
from moodwire.alerts.detection import IncidentDetector, SlotCounts
from moodwire.alerts.incidents import to_milliseconds
from moodwire_cli.demo.local_broker import LocalBroker
from tests.support.alerts import DAY_MS, HOUR_MS, MINUTE_MS, WINDOW_MS, AlertSimulation, build_event
from tests.support.pipeline import PipelineHarness
from tests.support.processes import WorkerProcess

START = 20_000 * DAY_MS
ONSET = START + 7 * DAY_MS - HOUR_MS
# A topic is a data set and the pattern that its posts, and a correct phrase, contain.
TOPICS = [
    *(("mcdonalds", pattern) for pattern in ("fries", "manager", "drive[ -]?thr", "bathroom|restroom", "coffee")),
    *(("app-threads", pattern) for pattern in ("crash", "log ?in", "delet")),
    *(("clothing", pattern) for pattern in ("fabric", "zipper")),
]
DEVELOPMENT_TOPICS = [
    *(("zomato", pattern) for pattern in ("deliver", "chicken", "biryani")),
    *(("app-android", pattern) for pattern in ("uninstall", "update", r"\bads?\b")),
]
# The subject's mean posts per window, and the posts that an incident adds per window, for an hour.
INCIDENT_SIZES = [(10, 20), (35, 40), (35, 20)]
CYCLE_MS = 5000
DAILY_AMPLITUDE = 0.8  # The peak has 9 times the volume of the trough.


@functools.cache
def load_labelled_posts(name):
    """Return each distinct text with the starter's prediction, and whether its author rated it as negative."""
    author_labels = {row["text"]: row["label"] for row in corpus.load_rows(f"reviews/{name}")}
    predictions = moodwire.load().score_batch(list(author_labels))
    return [
        (text, predictions[index], label == "negative") for index, (text, label) in enumerate(author_labels.items())
    ]


def build_events(posts, times, subject="subject", **fields):
    return [
        build_event(int(time_ms), prediction.label, subject, prediction.score, text=text, **fields)
        for (text, prediction, _), time_ms in zip(posts, times, strict=True)
    ]


def sample_posts(post_count, posts_per_window, end, rng, amplitude):
    """Return shuffled indexes, which repeat only if there are too few, and Poisson times from START to `end`."""
    times = rng.integers(START, end, rng.poisson(posts_per_window * (1 + amplitude) * (end - START) / WINDOW_MS))
    rates = 1 + amplitude * np.sin(2 * np.pi * (times / DAY_MS + rng.random()))
    times = times[rng.random(len(times)) * (1 + amplitude) < rates]
    return np.resize(rng.permutation(post_count), len(times)), times


def generate_stream(posts, posts_per_window, end, rng, amplitude=0.0, subject="subject"):
    indexes, times = sample_posts(len(posts), posts_per_window, end, rng, amplitude)
    return build_events([posts[index] for index in indexes], times, subject)


def generate_incident(name, pattern, seed, posts_per_window, added_per_window):
    """Return a steady week, and in its last hour other posts that match `pattern` and have a negative rating."""
    rng = np.random.default_rng([seed, *pattern.encode()])
    subject = f"subject{seed}{pattern.encode().hex()}"
    posts = load_labelled_posts(name)
    added_indexes = rng.permutation(find_topic_indexes(name, pattern))[: 4 * added_per_window].tolist()
    steady_posts = [posts[index] for index in sorted(set(range(len(posts))) - set(added_indexes))]
    added_posts = [posts[index] for index in np.resize(added_indexes, 4 * added_per_window)]
    events = generate_stream(steady_posts, posts_per_window, ONSET + 2 * HOUR_MS, rng, subject=subject)
    return events + build_events(added_posts, rng.integers(ONSET, ONSET + HOUR_MS, len(added_posts)), subject)


@functools.cache
def find_topic_indexes(name, pattern):
    posts = enumerate(load_labelled_posts(name))
    return [index for index, (text, _, is_negative) in posts if is_negative and re.search(pattern, text.lower())]


def run_incidents(cases, sizes):
    """Yield for each case the first alert's delay in minutes, its first phrases, and the number of firing alerts."""
    simulation = AlertSimulation()
    subjects = []
    later_events = []
    for case in cases:
        events = generate_incident(*case, *sizes)
        subjects.append(events[0].subjects[0].name)
        simulation.add_events([event for event in events if event.timestamp <= ONSET], ONSET)
        later_events += [event for event in events if event.timestamp > ONSET]
    records = simulation.replay_events(later_events, ONSET + MINUTE_MS, ONSET + 2 * HOUR_MS)
    for subject in subjects:
        firing = [record for record in records if (record.subject, record.status) == (subject, "firing")]
        delay_minutes = (to_milliseconds(firing[0].until) - ONSET) // MINUTE_MS if firing else math.inf
        phrases = simulation.build_alert(firing[0]).rising_phrases[:3] if firing else []
        yield delay_minutes, [item.phrase for item in phrases], len(firing)


def measure_detection(options):
    topics, seeds = (DEVELOPMENT_TOPICS, (101, 102, 103)) if options.development else (TOPICS, (1, 2, 3))
    cases = [(name, pattern, seed) for name, pattern in topics for seed in seeds]
    print("| Usual posts | Added | Incidents | In one window | In the hour | Topic in 3 phrases | Repeated |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    for sizes in INCIDENT_SIZES:
        outcomes = []
        for case, (delay_minutes, phrases, firing_count) in zip(cases, run_incidents(cases, sizes), strict=True):
            has_topic = any(re.search(case[1], phrase) for phrase in phrases)
            outcomes.append([delay_minutes <= 15, delay_minutes <= 60, has_topic, firing_count > 1])
            if options.verbose:
                print(*case, delay_minutes, phrases, firing_count)
        totals = " | ".join(map(str, np.sum(outcomes, axis=0)))
        print(f"| {sizes[0]} | {sizes[1]} | {len(outcomes)} | {totals} |", flush=True)


def count_cycle_alerts(labels, posts_per_window, day_count, rng):
    """Return the alerts of one subject with a daily cycle, evaluated every CYCLE_MS after its first baseline.

    For speed, the detector gets the counts directly, and only where they are 3 standard deviations above the stream's
    overall share or recent volume. It needs 4.5 to fire. Alerts within an hour of the previous one count as one.
    """
    detector = IncidentDetector(WINDOW_MS, DAY_MS)
    window_steps = WINDOW_MS // CYCLE_MS
    first_step = detector.slot_count * window_steps
    step_count = first_step + day_count * DAY_MS // CYCLE_MS
    indexes, times = sample_posts(len(labels), posts_per_window, START + step_count * CYCLE_MS, rng, DAILY_AMPLITUDE)
    posts, complaints = (
        np.bincount((times[mask[indexes]] - START) // CYCLE_MS, minlength=step_count).cumsum()
        for mask in (labels != "unknown", labels == "negative")
    )
    share = complaints[-1] / posts[-1]
    steps = np.arange(first_step, step_count)
    is_candidate = np.zeros(len(steps), bool)
    for length in (window_steps, 4 * window_steps):
        post_count, count = (totals[steps] - totals[steps - length] for totals in (posts, complaints))
        recent_volume = (posts[steps - length] - posts[steps - length - 4 * window_steps]) / (4 * window_steps)
        expected_count = np.maximum(recent_volume, posts[-1] / step_count) * length * share
        share_deviance = 2 * (kl_div(count, post_count * share) + kl_div(post_count - count, post_count * (1 - share)))
        is_candidate |= (count > post_count * share) & (share_deviance > 9)
        is_candidate |= (count > expected_count) & (2 * kl_div(count, expected_count) > 9)
    alert_steps = [-math.inf]
    is_observed = np.ones(detector.slot_count, bool)
    for step in steps[is_candidate]:
        edges = step - window_steps * np.arange(detector.slot_count + 1)
        counts = SlotCounts(
            posts=-np.diff(posts[edges]), complaints=-np.diff(complaints[edges]), is_observed=is_observed
        )
        if step - alert_steps[-1] > HOUR_MS // CYCLE_MS and detector.find_rise(counts):
            alert_steps.append(step)
    return len(alert_steps) - 1


def measure_false_alerts(options):
    rng = np.random.default_rng(201 if options.development else 1)
    names = sorted({name for name, _ in (DEVELOPMENT_TOPICS if options.development else TOPICS)})
    label_sets = [np.array([prediction.label for _, prediction, _ in load_labelled_posts(name)]) for name in names]
    alert_count = sum(
        count_cycle_alerts(labels, rate, options.days, rng)
        for labels, rate in zip(itertools.cycle(label_sets), np.geomspace(1, 100, options.subjects))
    )
    print(f"Daily cycle: {alert_count} alerts in {options.subjects * options.days:,} subject-days.", flush=True)

    start = START + 25 * HOUR_MS
    for name in names:
        posts = load_labelled_posts(name)
        complaints = [post for post in posts if post[1].label == "negative"][:2000]
        end = start + HOUR_MS
        arrival_times = rng.integers(start, end, len(complaints))
        backfill = build_events(complaints, rng.integers(START - 6 * DAY_MS, start - HOUR_MS, len(complaints)))
        for event, arrival_time in zip(backfill, arrival_times, strict=True):
            event.timestamp = int(arrival_time)
        bursts = {
            "reposts": build_events(complaints[:1] * len(complaints), arrival_times, repost_of="original"),
            "backfill": backfill,
        }
        for kind, burst in bursts.items():
            events = generate_stream(posts, 10, end + HOUR_MS, rng, DAILY_AMPLITUDE) + burst
            alert_count = len(AlertSimulation().replay_events(events, start, end + WINDOW_MS, 5 * MINUTE_MS))
            print(f"{name}, {len(burst):,} negative events as {kind}: {alert_count} alerts.", flush=True)


def produce_events(producer, topic, first_number, count, subject_count):
    """Write events of the last second. One in 11 is a repost, and one in 51 repeats an id."""
    now = datetime.now(UTC)
    number = pl.int_range(first_number, first_number + count)
    is_complaint = number % 7 <= 1
    prediction = {
        "label": pl.when(is_complaint).then(pl.lit("negative")).otherwise(pl.lit("positive")),
        "score": pl.when(is_complaint).then(-0.5).otherwise(0.5),
    }
    event = pl.struct(
        id=(number - subject_count * (number % 51 == 0).cast(pl.Int64)).cast(pl.String),
        **prediction,
        model=pl.lit("m"),
        subjects=pl.concat_list(pl.struct(name=pl.format("subject-{}", number % subject_count), **prediction)),
        created_at=pl.lit(now.isoformat()),
        repost_of=pl.when(number % 11 == 0).then(number - subject_count).cast(pl.String),
        topic=pl.lit("posts"),
        partition=0,
        offset=number,
        timestamp=to_milliseconds(now),
    )
    for value in pl.select(event.struct.json_encode()).to_series().to_list():
        producer.produce(topic, value)
    assert producer.flush(60) == 0


def measure_speed(options):
    """Print the lag, CPU use and memory of the command while events arrive at `options.rate`.

    The command reads every CYCLE_MS, so the events of one cycle are unread even if it keeps up.
    """
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        address = options.broker or stack.enter_context(LocalBroker(directory)).address
        pipeline = stack.enter_context(PipelineHarness(address))
        pipeline.create_topic(pipeline.output_topic)
        producer = pipeline.create_producer(compression_type="lz4", linger_ms=100)
        produce_events(producer, pipeline.output_topic, 0, options.rate, options.subjects)
        arguments = ("--window", options.window, "--baseline", options.baseline)
        service = WorkerProcess(*arguments, env=pipeline.env, command_name="alert")
        stack.callback(service.kill)
        process = psutil.Process(service.wait_until_ready().process.pid)
        print("| Seconds | Events a second | Unread events | CPU | Resident MB |\n|--:|--:|--:|--:|--:|")
        start_time = time.monotonic()
        process.cpu_percent()
        for second in range(1, options.seconds + 1):
            produce_events(producer, pipeline.output_topic, second * options.rate, options.rate, options.subjects)
            time.sleep(max(start_time + second - time.monotonic(), 0))
            if second % (options.seconds // 10) == 0:
                elapsed_seconds = time.monotonic() - start_time
                unread_count = (second + 1) * options.rate - service.get_metric("moodwire_alert_events_total")
                usage = f"{process.cpu_percent():.0f}% | {process.memory_info().rss / 1e6:.0f}"
                rate = second * options.rate / elapsed_seconds
                print(f"| {elapsed_seconds:.0f} | {rate:,.0f} | {unread_count:,.0f} | {usage} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    detection = commands.add_parser("detection")
    detection.set_defaults(run=measure_detection)
    detection.add_argument("--verbose", action="store_true", help="print each incident")
    false_alerts = commands.add_parser("false-alerts")
    false_alerts.set_defaults(run=measure_false_alerts)
    false_alerts.add_argument("--subjects", type=int, default=60)
    false_alerts.add_argument("--days", type=int, default=20)
    for command in (detection, false_alerts):
        command.add_argument("--development", action="store_true")
    speed = commands.add_parser("speed")
    speed.set_defaults(run=measure_speed)
    speed.add_argument("--rate", type=int, default=50_000, help="events a second")
    speed.add_argument("--subjects", type=int, default=1000)
    speed.add_argument("--seconds", type=int, default=300)
    speed.add_argument("--window", default="15m")
    speed.add_argument("--baseline", default="24h")
    speed.add_argument("--broker", help="use this running broker, and leave the topics on it")
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
