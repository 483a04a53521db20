"""`score --out` against a Polars and fastText script, and its scaling with file size: python -m benchmarks.exports

It serves `starter-linear`. A number after the command scales every input, as in `python -m benchmarks.exports 0.1`.
"""

import csv
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import corpus
from tests.support.processes import MOODWIRE_COMMAND
from tests.support.resource_usage import measure_command

TWEET_COUNT = 450_000
FILE_MEGABYTES = (50, 100, 200)
RUN_COUNT = 5
SCORE_COMMAND = [*MOODWIRE_COMMAND, "score", "--model", "starter-linear"]

PEER_SCRIPT = """
import sys, fasttext, numpy as np, polars as pl
model, source, target = fasttext.load_model(sys.argv[1]), sys.argv[2], sys.argv[3]
frame = pl.read_csv(source) if source.endswith(".csv") else pl.read_parquet(source)
texts = frame["text"].fill_null("").str.to_lowercase().str.replace_all("\\n", " ", literal=True).to_list()
labels, probabilities = model.predict(texts, k=3)
labels, probabilities = np.array(labels, object), np.array(probabilities)
frame = frame.with_columns(
    label=pl.Series(labels[:, 0].tolist()).str.strip_prefix("__label__"),
    score=probabilities[labels == "__label__positive"] - probabilities[labels == "__label__negative"],
    confidence=probabilities[:, 0],
    model=pl.lit("fasttext"),
)
frame.write_csv(target) if target.endswith(".csv") else frame.write_parquet(target)
"""


def write_csv(path, texts):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "created_at", "text"])
        for number, text in enumerate(texts):
            writer.writerow(
                [10**18 + number, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(16 * 10**8 + number)), text]
            )


def compare_with_peer(directory, count):
    import polars as pl

    write_csv(directory / "tweets.csv", corpus.load_texts("tweets")[:count])
    pl.read_csv(directory / "tweets.csv", try_parse_dates=True).write_parquet(directory / "tweets.parquet")
    print(f"| {count:,} tweets | Moodwire, s | CPU, s | Polars + fastText, s | CPU, s | Ratio |\n|---|{'--:|' * 5}")
    for suffix, read_frame in ((".csv", pl.read_csv), (".parquet", pl.read_parquet)):
        source, moodwire_output, peer_output = (
            directory / f"{name}{suffix}" for name in ("tweets", "moodwire", "peer")
        )
        commands = (
            [*SCORE_COMMAND, source, "--out", moodwire_output],
            [sys.executable, "-E", "-c", PEER_SCRIPT, corpus.build_fasttext_model(), source, peer_output],
        )
        runs = [[value for command in commands for value in measure_command(*command)[:2]] for _ in range(RUN_COUNT)]
        assert read_frame(moodwire_output)["id"].equals(read_frame(peer_output)["id"])
        assert read_frame(moodwire_output)["label"].null_count() == 0
        medians = [statistics.median(column) for column in zip(*runs, strict=True)]
        cells = " | ".join(f"{value:.2f}" for value in medians)
        print(f"| {suffix} to {suffix} | {cells} | {medians[2] / medians[0]:.1f} |", flush=True)


def measure_scaling(directory, sizes):
    """Print time and memory for each file size. Every row has non-ASCII characters."""
    texts = [f"“{text}” 😀" for text in corpus.load_texts("tweets")[:100_000]]
    write_csv(source := directory / "large.csv", texts)
    row_bytes = source.stat().st_size / len(texts)
    print("| CSV, MB | To | Seconds | CPU, s | Peak MB |\n|--:|---|--:|--:|--:|")
    for megabytes in sizes:
        write_csv(source, itertools.islice(itertools.cycle(texts), int(megabytes * 1e6 / row_bytes)))
        for suffix in (None, ".csv", ".parquet", ".jsonl"):
            seconds, cpu_seconds, peak_megabytes = measure_command(
                *SCORE_COMMAND, source, *(["--out", directory / f"out{suffix}"] if suffix else [])
            )
            usage = f"{seconds:.2f} | {cpu_seconds:.2f} | {peak_megabytes:.0f}"
            size = source.stat().st_size / 1e6
            print(
                f"| {size:.0f} | {suffix or 'standard output'} | {usage} |",
                flush=True,
            )


def main():
    scale = float(sys.argv[1]) if sys.argv[1:] else 1
    with tempfile.TemporaryDirectory() as directory:
        compare_with_peer(Path(directory), int(TWEET_COUNT * scale))
        measure_scaling(Path(directory), [megabytes * scale for megabytes in FILE_MEGABYTES])


if __name__ == "__main__":
    main()
