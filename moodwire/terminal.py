"""Terminal output: sanitizing untrusted text, truncating lists, and reporting progress on standard error."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

# Control characters, line separators and bidirectional formatting characters.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]+")


def sanitize_text(text: str) -> str:
    """Return `text` as one line, with each run of characters that a terminal would interpret replaced by a space."""
    return _UNSAFE_CHARACTERS.sub(" ", text)


def format_truncated_list(items: Sequence[str], max_items: int = 4) -> str:
    """Join the first `max_items` items with commas, and append the number of omitted ones.

    >>> format_truncated_list(["a", "b"], 2), format_truncated_list(["a", "b", "c"], 2)
    ('a, b', 'a, b and 1 more')
    """
    omitted_count = len(items) - max_items
    return ", ".join(items[:max_items]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def print_progress(message: str) -> None:
    """Print `message` as a permanent line on standard error."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def show_progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that sets the text of a status line on standard error. The line is erased on exit.

    The text is sanitized. If standard error is not a terminal, the function does nothing.
    """
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    # Imported lazily, because rich is slow to import.
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    column = TextColumn("{task.description}", markup=False)
    with Progress(column, console=console, transient=True, redirect_stdout=False, refresh_per_second=4) as progress:
        console.show_cursor()  # A process that a signal terminates could not restore a hidden cursor.
        task_id = progress.add_task("", total=None)
        yield lambda text: progress.update(task_id, description=sanitize_text(text))
