import time


def wait_until(condition, timeout_seconds=180, describe_failure=lambda: ""):
    """Poll `condition`, and return its first true result. The timeout only turns a hang into a failure."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition still false after {timeout_seconds} s\n{describe_failure()}"
        time.sleep(0.05)
    return result
