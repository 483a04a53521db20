"""Runs the complete pipeline on a temporary broker: train, publish, feed, label, display, summarize and alert."""

import contextlib
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path

from moodwire.alerts.message import Alert, format_alert, quote_for_terminal
from moodwire.alerts.service import AlertService
from moodwire.alerts.settings import AlertSettings
from moodwire.dead_letters.replay_state import count_dead_letters_by_reason
from moodwire.errors import MoodwireError
from moodwire.event_stream import follow_events
from moodwire.feeds.producer import FeedSettings, feed_lines
from moodwire.model import Model, artifact
from moodwire.parsing.parser import MessageParser
from moodwire.store import open_store
from moodwire.store.loader import load
from moodwire.summary.aggregation import SummaryQuery
from moodwire.summary.query import run_summary_query
from moodwire.terminal import print_progress, sanitize_text
from moodwire_cli.demo.local_broker import HOST, KAFKA_VERSION, LocalBroker, find_free_port, start_subprocess
from moodwire_cli.rendering.formatting import format_signed
from moodwire_cli.rendering.live_view import LiveView
from moodwire_cli.rendering.summary import print_summary
from moodwire_schemas.event import parse_event
from moodwire_worker.settings import WorkerSettings

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "sample"
_SUBJECTS = ("voltaro", "brimble")
_POSTS_PER_SECOND = 14
_HISTORY_DURATION = timedelta(hours=8)
_TIMEOUT_SECONDS = 180


def run_demo(model_name: str | None, directory: Path) -> None:
    """Run the demo.

    Args:
        model_name: The model to serve. None adapts the starter model to the sample data.
        directory: A temporary directory for the broker's data and the logs.
    """
    requested_model = load(model_name) if model_name else None
    # Environment variables that configure a real cluster must not affect the demo.
    for name in [name for name in os.environ if name.upper().startswith("MOODWIRE_")]:
        del os.environ[name]
    posts = _load_posts()
    parsed_posts = MessageParser().parse_batch([*posts])

    print_progress(f"Starting Kafka {KAFKA_VERSION} on loopback. The first start downloads it.")
    broker = LocalBroker(directory)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(broker.kill)  # Its data is discarded, so it needs no graceful shutdown.
        broker.start()
        model = requested_model or _adapt_starter_model()
        broker.wait_until_ready()
        settings = WorkerSettings(bootstrap_servers=broker.address)
        feed_settings = FeedSettings(bootstrap_servers=broker.address)
        with open_store(settings) as store:
            store.publish_model(model, keep=1)
        feed_lines(feed_settings, [])  # Creates the topic.
        print_progress(f"Published model {model.version}. Starting a worker.")
        cleanup.enter_context(_run_worker(broker.address, directory / "worker.log"))

        subject_names = " and ".join(_SUBJECTS)
        print_progress(f"Streaming {len(posts)} invented tweets and reviews, and following {subject_names}.\n")
        stop_event = threading.Event()
        feed_thread = threading.Thread(target=feed_lines, args=[feed_settings, _iter_throttled(posts, stop_event)])
        feed_thread.start()
        cleanup.callback(feed_thread.join)
        cleanup.callback(stop_event.set)
        _show_events(settings, expected_count=len(parsed_posts.texts))
        feed_thread.join()
        summary = run_summary_query(settings, MessageParser(), artifact.STARTER, SummaryQuery(worst_post_count=1))
        dead_letters = count_dead_letters_by_reason(settings, sample_count=0)
        alerts: list[Alert] = []
        AlertService(AlertSettings(bootstrap_servers=broker.address), (), alerts.append, threading.Event()).run_once()
    print("\n$ moodwire summary --worst 1")
    print_summary(summary)
    skips = Counter(parsed_posts.skips.values())
    dead_letter_count = sum(counts.waiting for counts in dead_letters.values())
    print(
        f"\n{len(posts)} messages: {summary.overall.counts.total} events, {skips.total()} skipped ({', '.join(skips)}),"
        f" {dead_letter_count} dead letter ({', '.join(dead_letters)})."
    )
    print_progress("The worker and the broker have stopped.")
    print("\n$ moodwire alert --once")
    print("\n\n".join(format_alert(alert, quote_for_terminal) for alert in alerts) or "No new alert.")


def _load_posts() -> list[bytes]:
    """Return the sample, dated over the last _HISTORY_DURATION as a baseline, and then the incident, which is now."""
    history = (SAMPLE_DIRECTORY / "posts.jsonl").read_bytes().splitlines()
    start_time = datetime.now(UTC) - _HISTORY_DURATION - timedelta(minutes=15)
    times = (start_time + _HISTORY_DURATION * index / len(history) for index in range(len(history)))
    # The field is inserted as text, because one line is invalid JSON on purpose.
    dated_history = [
        b'{"created_at": "%b", %b' % (created_at.isoformat().encode(), post.removeprefix(b"{"))
        for created_at, post in zip(times, history, strict=True)
    ]
    return dated_history + (SAMPLE_DIRECTORY / "incident.jsonl").read_bytes().splitlines()


def _adapt_starter_model() -> Model:
    from moodwire_trainer import TrainOptions, evaluate, train
    from moodwire_trainer.datasets.loader import load_dataset

    with contextlib.chdir(SAMPLE_DIRECTORY):  # The loader's message then names the file without its directory.
        dataset = load_dataset([Path("labelled.jsonl")])
    starter = artifact.load_artifact(artifact.STARTER)
    print_progress(f"Adapting the starter model to {len(dataset.texts)} invented, labelled texts.")
    training = train(dataset.texts, dataset.labels, TrainOptions(holdout=0.25), base=starter)
    texts = training.held_out.texts
    labels = training.held_out.get_label_names()
    accuracy_before = evaluate(starter, texts, labels).accuracy
    accuracy_after = evaluate(training.model, texts, labels).accuracy
    print_progress(
        f"Accuracy on {len(texts)} held-out texts: {accuracy_before:.0%} before, {accuracy_after:.0%} after."
    )
    return training.model


@contextlib.contextmanager
def _run_worker(bootstrap_servers: str, log_path: Path) -> Iterator[None]:
    """Start a worker process and wait until it is ready. Terminate it on exit."""
    metrics_port = find_free_port()
    command = [sys.executable, "-m", "moodwire_cli", "worker", "--bootstrap-servers", bootstrap_servers]
    command += ["--include-text", "--metrics-host", HOST, "--metrics-port", str(metrics_port)]
    command += [f"--subject={name}={name}" for name in _SUBJECTS]
    with log_path.open("wb") as log_file:
        process = start_subprocess(command, log_path.parent, log_file)
    try:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not _is_worker_ready(metrics_port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise MoodwireError(f"the worker did not start:\n{log_path.read_text()}")
            time.sleep(0.1)
        yield
    finally:
        process.terminate()
        process.wait()


def _is_worker_ready(metrics_port: int) -> bool:
    # Unlike urllib, http.client ignores proxy variables.
    with contextlib.closing(HTTPConnection(HOST, metrics_port, timeout=5)) as connection:
        try:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == HTTPStatus.OK
        except OSError:
            return False


def _iter_throttled(posts: list[bytes], stop_event: threading.Event) -> Iterator[list[bytes]]:
    for post in posts:
        if stop_event.wait(1 / _POSTS_PER_SECOND):
            return
        yield [post]


def _show_events(settings: WorkerSettings, expected_count: int) -> None:
    """Display events until `expected_count` have arrived: in a live view on a terminal, or else one on each line."""
    view = LiveView(f"Topic {settings.output_topic}")
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    is_terminal = sys.stdout.isatty()
    with view.display() if is_terminal else contextlib.nullcontext():
        for values in follow_events(settings, from_start=True):
            view.add_events(values)
            if not is_terminal:
                for event in map(parse_event, values):
                    text = sanitize_text(event.text or "")
                    print(f"{event.label:8}  {format_signed(event.score):5}  {text}", flush=True)
            event_count = view.label_counts.total()
            if event_count >= expected_count:
                break
            if time.monotonic() > deadline:
                raise MoodwireError(f"only {event_count} of {expected_count} events arrived in {_TIMEOUT_SECONDS} s")
