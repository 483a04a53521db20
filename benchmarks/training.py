"""Training time against scikit-learn, and its scaling to 1.6 million rows: python -m benchmarks.training [NAME...]"""

import argparse
import multiprocessing
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import orjson
from threadpoolctl import threadpool_limits

from benchmarks import classifiers, corpus
from moodwire import load
from tests.support.processes import MOODWIRE_COMMAND

ROW_COUNTS = (200_000, 400_000, 800_000, 1_600_000)


def measure_cpu_seconds(function, *arguments, **options):
    start = time.process_time()
    with threadpool_limits(1):
        function(*arguments, **options)
    return time.process_time() - start


def compare_with_scikit_learn():
    """Both try as many penalties on a tenth of the rows, then fit all rows. The peer gets its faster solver."""
    # A small fit loads the kernels.
    classifiers.fit_moodwire(*(column[::50] for column in classifiers.load_labelled_dataset("reviews/cr")))
    for name in ("tweets/sentiment140-100k", "reviews/imdb-train"):
        data = classifiers.load_labelled_dataset(name)
        stages = []
        moodwire_seconds = measure_cpu_seconds(classifiers.fit_moodwire, *data, progress=stages.append)
        penalties = classifiers.INVERSE_PENALTIES[: sum(stage.startswith("Trying") for stage in stages)]
        peer_seconds = min(
            measure_cpu_seconds(classifiers.fit_tfidf, *data, inverse_penalties=penalties, solver=solver)
            for solver in ("lbfgs", "liblinear")
        )
        print(
            f"{name}, {len(penalties)} penalties: {moodwire_seconds:.1f} s,"
            f" scikit-learn {peer_seconds:.1f} s, ratio {moodwire_seconds / peer_seconds:.2f}"
        )


def write_joined_tweets(directory):
    """Each row is the halves of two tweets, labelled by `starter-linear`."""
    tweets = corpus.load_texts("tweets")
    pairs = np.random.default_rng(0).integers(len(tweets), size=(max(ROW_COUNTS), 2)).tolist()
    texts = [
        f"{tweets[first][: len(tweets[first]) // 2]} {tweets[second][len(tweets[second]) // 2 :]}"
        for first, second in pairs
    ]
    labels = classifiers.create_argmax_predictor(load("starter-linear"))(texts)
    lines = [orjson.dumps({"text": text, "label": label}) + b"\n" for text, label in zip(texts, labels, strict=True)]
    for row_count in ROW_COUNTS:
        Path(directory, f"{row_count}.jsonl").write_bytes(b"".join(lines[:row_count]))


def measure_scaling():
    """Measure the complete command, including the parsing of its input."""
    with tempfile.TemporaryDirectory() as directory:
        # In a separate process, since a child's peak memory starts from its parent's.
        writer = multiprocessing.Process(target=write_joined_tweets, args=[directory])
        writer.start()
        writer.join()
        for row_count in ROW_COUNTS:
            command = [*MOODWIRE_COMMAND, "train", f"{row_count}.jsonl"]
            process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, f"{command} failed"
            seconds = usage.ru_utime + usage.ru_stime
            gigabytes = usage.ru_maxrss * 1024 / 1e9
            print(
                f"{row_count:,} rows: {seconds:.1f} s, {seconds / row_count * 1e6:.0f} µs a row, {gigabytes:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    benchmarks = {"growth": measure_scaling, "peer": compare_with_scikit_learn}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(benchmarks))
    for name in parser.parse_args().names or benchmarks:
        benchmarks[name]()
