"""Measures a command's time and memory."""

import subprocess
import sys

# A child's peak memory starts at its parent's size, so a small intermediate process starts the command.
MEASUREMENT_SCRIPT = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
sys.exit(bool(status))
"""


def measure_command(*command):
    """Return the command's wall-clock seconds, CPU seconds and peak megabytes."""
    result = subprocess.run(
        [sys.executable, "-c", MEASUREMENT_SCRIPT, *map(str, command)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return [float(value) for value in result.stdout.split()]
