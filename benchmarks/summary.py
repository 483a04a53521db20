"""The time and memory of `summary` and `export` on a worker's events: python -m benchmarks.summary [ROW...]

The expected counts come from confluent-kafka and the queries in this file, which share no code with the commands.
"""

import argparse
import itertools
import json
import os
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from benchmarks import corpus
from benchmarks.harness import get_cpu_seconds, get_peak_megabytes
from moodwire_cli.demo.local_broker import LocalBroker
from tests.support.pipeline import PipelineHarness
from tests.support.processes import MOODWIRE_COMMAND

DAYS = 30
SUBJECTS = ("amazon", "apple", "facebook", "google", "microsoft", "movie", "phone", "school", "twitter", "work")
SUMMARY_OPTIONS = {"summary": "", "counts": "--worst 0", "by": "--by shop", "since": f"--since 1d --baseline {DAYS}d"}
EXPORT_SCANNERS = {"parquet": pl.scan_parquet, "csv": pl.scan_csv, "jsonl": pl.scan_ndjson}
# The shares of the messages that are not new posts.
REPEAT_RATIO, EDIT_RATIO, REPOST_RATIO, DELETION_RATIO = 0.03, 0.03, 0.1, 0.02
RECENT_POST_COUNT = 50_000
FIRST_ID = 10**18
PARTITION_COUNT = 4
CHUNK_ROWS = 50_000
EVENT_SCHEMA = {
    **dict.fromkeys(("id", "repost_of", "created_at", "label"), pl.String),
    "fields": pl.Struct({"shop": pl.String}),
    "subjects": pl.List(pl.Struct({"name": pl.String, "label": pl.String})),
}


def generate_records(event_count):
    """Yield chunks of (key, value, partition): a month of tweets, with repeats, edits, reposts and tombstones."""
    rng = np.random.default_rng(0)
    texts = pl.Series(corpus.load_texts("tweets"))
    start = datetime.now(UTC) - timedelta(days=DAYS)
    interval = timedelta(days=DAYS) / event_count
    indexes = np.arange(event_count)
    kinds = np.searchsorted(np.cumsum([REPEAT_RATIO, EDIT_RATIO, REPOST_RATIO]), rng.random(event_count))
    is_repeat, is_edit, is_repost, is_new = (kinds == kind for kind in range(4))
    ranks = np.maximum(is_new.cumsum() - 1, 0)
    earlier = indexes[is_new][ranks - rng.integers(np.minimum(ranks + 1, RECENT_POST_COUNT))]
    messages = pl.DataFrame(
        {
            "post": np.where(is_repeat | is_edit, earlier, indexes),
            "text": np.where(is_repeat | is_repost, earlier, indexes) % len(texts),
            "earlier": earlier,
            "is_repost": is_repost,
            "deletes_earlier": rng.random(event_count) < DELETION_RATIO,
        }
    )
    post, earlier = pl.col("post"), pl.col("earlier")
    for chunk in messages.with_row_index().iter_slices(CHUNK_ROWS):
        value = pl.struct(
            id=(post + FIRST_ID).cast(pl.String),
            text=texts[chunk["text"]],
            created_at=(start + post * interval).dt.to_string("%Y-%m-%dT%H:%M:%S%.6fZ"),
            shop=pl.format("s{}", post % 50),
            repost_of=pl.when("is_repost").then(earlier + FIRST_ID).cast(pl.String),
        )
        posts = chunk.select("index", "post", value=value.struct.json_encode())
        tombstones = chunk.filter("deletes_earlier").select("index", post=earlier)
        records = pl.concat([posts, tombstones], how="diagonal").sort("index", maintain_order=True)
        yield records.select((post + FIRST_ID).cast(pl.String), "value", partition=post % PARTITION_COUNT).iter_rows()


def write_events(pipeline, event_count):
    """Label the records without --include-text, so that `summary` has to fetch the texts."""
    pipeline.create_topic(partitions=PARTITION_COUNT)
    producer = pipeline.create_producer(compression_type="lz4", linger_ms=500, batch_num_messages=CHUNK_ROWS)
    producer.list_topics(pipeline.input_topic, timeout=30)
    for records in generate_records(event_count):
        for key, value, partition in records:
            producer.produce(pipeline.input_topic, value, key, partition)
        assert producer.flush(120) == 0
    subjects = [f"--subject={name}={name}" for name in SUBJECTS]
    worker = pipeline.start_worker("--model", "starter-linear", "--until-end", "--copy-path", "shop", *subjects)
    assert worker.process.wait() == 0, worker.log


def read_events(pipeline):
    """Return all events, in the order of their partitions' offsets."""
    values = (record.value() for record in pipeline.scan_records())
    chunks = itertools.batched(values, CHUNK_ROWS, strict=False)
    events = pl.concat(pl.read_ndjson(b"\n".join(chunk), schema=EVENT_SCHEMA) for chunk in chunks)
    time = pl.col("created_at").str.to_datetime("%+", time_zone="UTC", cache=False)
    return events.with_columns(pl.col("id", "repost_of").cast(pl.Int64), time=time).unnest("fields")


def select_live_events(events, pipeline):
    """Return the latest version of each event that was not deleted. All versions of a post are in one partition."""
    deleted_ids = [int(record.key()) for record in pipeline.scan_records(pipeline.deletion_topic)]
    assert deleted_ids
    events = events.unique("id", keep="last").with_columns(post_id=pl.coalesce("repost_of", "id"))
    return events.filter(~pl.col("id").is_in(deleted_ids), ~pl.col("post_id").is_in(deleted_ids)).drop("created_at")


def select_posts(events):
    """Return each original, or else its first repost, with the number of reposts among `events`."""
    is_repost = pl.col("repost_of").is_not_null()
    events = events.with_columns(reposts=is_repost.sum().over("post_id"))
    return events.sort(is_repost, "time").unique("post_id", keep="first")


def count_posts(posts, group_by, period):
    """Count by group, `period` and label, and count each group's reposts. The total is the group None."""
    posts = posts.with_columns(period=period)
    if group_by == "subject":
        groups = posts.drop("label").drop_nulls("subjects").explode("subjects").unnest("subjects")
    else:
        groups = posts.with_columns(name=group_by)
    counts = Counter()
    for rows in (groups, posts.with_columns(name=pl.lit(None, pl.String))):
        totals = rows.group_by("name", "period", "label").agg(pl.len(), pl.col("reposts").sum())
        for name, period_name, label, post_count, repost_count in totals.iter_rows():
            counts[name, str(period_name), label] += post_count
            counts[name, "reposts"] += repost_count
    return counts


def check_summary(summary, events, posts):
    day = pl.col("time").dt.date()
    if summary["since"]:
        is_in_window = pl.col("time") >= datetime.fromisoformat(summary["since"])
        expected = count_posts(select_posts(events.filter(is_in_window)), summary["by"], day)
        baseline_counts = count_posts(select_posts(events.filter(~is_in_window)), summary["by"], pl.lit("baseline"))
        expected.update({key: count for key, count in baseline_counts.items() if key[1] == "baseline"})
    else:
        expected = count_posts(posts, summary["by"], day)
    actual = Counter()
    for group in (summary["all"], *summary["groups"]):
        name = group.get("name")
        actual[name, "reposts"] = group["reposts"]
        periods = {period["start"][:10]: period for period in group.get("periods", ())}
        for period, counts in (periods | {"baseline": group.get("baseline", {"labels": {}})}).items():
            actual.update({(name, period, label): count for label, count in counts["labels"].items()})
    assert actual == expected, "the counts differ from the independent ones"
    assert not summary["notes"], summary["notes"]


def check_export(exported, posts):
    actual, expected = (
        rows.select(pl.col("id", "reposts").cast(pl.Int64), "label").sort("id").collect()
        for rows in (exported, posts.lazy())
    )
    assert actual.equals(expected), "the rows differ from the posts"


def measure_command(pipeline, *arguments):
    """Return the command's output, and its seconds, CPU seconds and peak MB as table cells."""
    with tempfile.NamedTemporaryFile() as output:
        start_time = time.perf_counter()
        process = subprocess.Popen([*MOODWIRE_COMMAND, *arguments], stdout=output, env=os.environ | pipeline.env)
        while process.poll() is None:  # Its rusage would include this process's memory, from before the exec.
            with suppress(TypeError, OSError, psutil.Error):  # It has just ended.
                cpu_seconds = get_cpu_seconds(process)
                peak_megabytes = get_peak_megabytes(process)
            time.sleep(0.02)
        seconds = time.perf_counter() - start_time
        assert process.returncode == 0
        return Path(output.name).read_bytes(), f"{seconds:.1f} | {cpu_seconds:.1f} | {peak_megabytes:.0f}"


def measure_row(row, pipeline, events, posts, directory):
    """Run the command that `row` names, check its result, and return its line of the table."""
    if row in SUMMARY_OPTIONS:
        arguments = ["summary", "--every", "1d", *SUMMARY_OPTIONS[row].split()]
        output, usage = measure_command(pipeline, *arguments, "--json")
        check_summary(summary := json.loads(output), events, posts)
        return f"| `{' '.join(arguments)}` | {summary['all']['count']:,} | {usage} |"
    path = directory / f"posts.{row}"
    _, usage = measure_command(pipeline, "export", "--out", path)
    check_export(EXPORT_SCANNERS[row](path), posts)
    path.unlink()
    return f"| `export --out {path.name}` | {len(posts):,} | {usage} |"


def main():
    all_rows = [*SUMMARY_OPTIONS, *EXPORT_SCANNERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=all_rows, help="default: all")
    parser.add_argument("--events", type=int, default=5_000_000)
    parser.add_argument("--broker", help="use this running broker, and leave the topics on it")
    parser.add_argument("--topic", help="with --broker: reuse the output topic that an earlier run printed")
    options = parser.parse_args()
    start_time = time.monotonic()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pipeline = stack.enter_context(
            PipelineHarness(options.broker or stack.enter_context(LocalBroker(directory)).address)
        )
        if options.topic:
            pipeline.output_topic = pipeline.env["MOODWIRE_OUTPUT_TOPIC"] = options.topic
            pipeline.deletion_topic = f"{options.topic}.deletions"
        else:
            write_events(pipeline, options.events)
        events = read_events(pipeline)
        assert len(events) == options.events, f"the topic has {len(events):,} events, which differs from --events"
        events = select_live_events(events, pipeline)
        posts = select_posts(events)
        measure_command(pipeline, "summary", "--since", "1s", "--baseline", "0d")  # Fills the caches of the imports.
        print(
            f"{options.events:,} events in {pipeline.output_topic}, set up in {time.monotonic() - start_time:.0f} s\n"
        )
        print("| Command | Posts | Seconds | CPU seconds | Peak MB |\n|---|--:|--:|--:|--:|", flush=True)
        for row in options.rows or all_rows:
            print(measure_row(row, pipeline, events, posts, directory), flush=True)
        print("Every count and row equals the independent one.")


if __name__ == "__main__":
    main()
