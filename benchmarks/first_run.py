"""Seconds from `git clone` to the end of `make demo`, for each commit: python -m benchmarks.first_run COMMIT...

Every run has a new virtual environment and an empty kernel cache. The download caches of pip and jgo are shared, so
fill them first.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def measure_first_run(commit):
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        for command in (["git", "clone", ROOT, "."], ["git", "checkout", commit], ["make", "demo"]):
            result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
        return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="+")
    parser.add_argument("--runs", type=int, default=5, help="the median of this many is printed")
    options = parser.parse_args()
    runs = [list(map(measure_first_run, options.commits)) for _ in range(options.runs)]
    for commit, seconds in zip(options.commits, zip(*runs, strict=True), strict=True):
        print(f"{commit}: {statistics.median(seconds):.0f} s")


if __name__ == "__main__":
    main()
