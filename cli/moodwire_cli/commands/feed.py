"""`moodwire feed`, which sends messages to the input topic."""

import contextlib
import logging
import re
import shlex
import sys
from typing import Annotated

import typer

from moodwire.errors import InputError
from moodwire.feeds.jetstream import DEFAULT_URL, feed_jetstream
from moodwire.feeds.producer import FeedProgress, FeedSettings, feed_lines
from moodwire.files import read_messages
from moodwire.runtime import install_interrupt_handlers
from moodwire.terminal import print_progress, show_progress
from moodwire_cli.file_options import EncodingOption, TextColumnOption
from moodwire_cli.options import add_settings_options

app = typer.Typer(add_completion=False)


@app.command()
@add_settings_options
def feed(
    settings: FeedSettings,
    source: Annotated[str, typer.Argument(help="A file, a directory, - for standard input, or jetstream (Bluesky).")],
    lines: Annotated[
        bool, typer.Option("--lines", help="Send a file's lines unchanged, never parsed as a table.")
    ] = False,
    text_column: TextColumnOption = None,
    encoding: EncodingOption = None,
    skip: Annotated[int, typer.Option(min=0, help="Skip this many lines or rows, to resume a stopped feed.")] = 0,
    keyword: Annotated[list[str] | None, typer.Option(help="jetstream: only posts with one of these words.")] = None,
    language: Annotated[list[str] | None, typer.Option(help="jetstream: only posts in these languages.")] = None,
    url: Annotated[str, typer.Option(help="jetstream: the server's URL.")] = DEFAULT_URL,
    from_now: Annotated[bool, typer.Option("--from-now", help="jetstream: ignore the stored cursor.")] = False,
) -> None:
    """Send messages to the input topic."""
    install_interrupt_handlers()
    if source == "jetstream":
        sent_count = 0
        with contextlib.suppress(KeyboardInterrupt), show_progress() as update_progress:
            _configure_logging()  # Inside `show_progress`, so that log lines are printed above the status line.
            for batch_size in feed_jetstream(settings, url, keyword or (), language or (), from_now):
                sent_count += batch_size
                update_progress(f"{sent_count:,} posts")
        print_progress(f"Sent {sent_count:,} messages to {settings.input_topic}.")
        return
    _configure_logging()
    progress = FeedProgress(processed_lines=skip)
    try:
        batches = read_messages(source, raw_text=lines, text_column=text_column, encoding=encoding)
        feed_lines(settings, batches, progress)
    except BaseException:
        _print_resume_instructions(progress, settings.input_topic)
        raise
    print_progress(f"Sent {progress.sent_count:,} messages to {settings.input_topic}.")
    if progress.oversized_count:
        raise InputError(
            f"{progress.oversized_count:,} messages exceed the topic's max.message.bytes, and were not sent"
        )


def _configure_logging() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("moodwire.feeds").setLevel(logging.INFO)


def _print_resume_instructions(progress: FeedProgress, topic: str) -> None:
    print_progress(f"Stopped after sending {progress.sent_count:,} messages to {topic}.")
    if progress.unconfirmed_lines:
        print_progress(f"Some of the next {progress.unconfirmed_lines:,} may have arrived too.")
    if progress.processed_lines:
        command = re.sub(r" --skip[ =]\d+", "", shlex.join(["moodwire", *sys.argv[1:]]))
        print_progress(f"To resume with the same input: {command} --skip {progress.processed_lines}")
