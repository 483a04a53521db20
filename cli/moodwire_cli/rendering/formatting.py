"""Formatting that several commands use: numbers, tables of label counts, and aligned fields."""

import re
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise

from rich.table import Table
from rich.text import Text

from moodwire.events import LabelCounts
from moodwire.terminal import sanitize_text
from moodwire_schemas.labels import LABELS, UNKNOWN

LABEL_COLOURS = {"negative": "red", "neutral": "blue", "positive": "green", "unknown": "bright_black"}

# Terminals disagree on the width of an emoji that has a zero-width joiner, a skin tone or a variation selector.
_EMOJI_MODIFIERS = re.compile(
    "\u200d[\u2190-\u2bff\U0001f000-\U0001faff]|[\u200d\ufe0e\ufe0f\u20e3\U0001f3fb-\U0001f3ff]"
)
_MIN_BAR_WIDTH = 5
_MAX_BAR_WIDTH = 16
_MAX_NAME_WIDTH = 24
_FIXED_COLUMNS_WIDTH = 44  # All columns except the name, the count and the bar.


def format_signed(number: float | None) -> str:
    """Format `number` with a sign and two decimals. None becomes an empty string."""
    return "" if number is None else f"{number:+z.2f}"


def format_percent(ratio: float | None) -> str:
    """Format `ratio` as a percentage, with one decimal below 1%. None becomes an empty string."""
    if ratio is None:
        return ""
    return f"{ratio:.1%}" if 0 < ratio < 0.01 else f"{ratio:.0%}"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or regular plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_omissions(superseded_count: int, deleted_count: int) -> list[str]:
    """Return a sentence on the events that are not distinct live posts, or no sentence if there are none."""
    counts = {"repeated or edited event": superseded_count, "deleted post": deleted_count}
    omissions = [format_count(count, noun) for noun, count in counts.items() if count]
    return [f"Left out {' and '.join(omissions)}."] if omissions else []


def build_counts_table(
    heading: str,
    rows: Iterable[tuple[str, LabelCounts]],
    width: int,
    extra_columns: Mapping[str, list[str]] | None = None,
) -> Table:
    """Return a table of label counts and ratios.

    Args:
        heading: The title of the column of names.
        rows: At least one (name, counts) pair.
        width: The terminal's width. The ratio bars use what the other columns leave, or are omitted.
        extra_columns: The cells of further columns, by title.
    """
    extra_columns = extra_columns or {}
    title = Text(sanitize_cell_text(heading))
    table = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
    table.add_column(title, no_wrap=True, max_width=_MAX_NAME_WIDTH)
    for column in ("count", *LABELS[:UNKNOWN], "net", "unknown", *extra_columns):
        table.add_column(column, justify="right", no_wrap=True)
    sanitized_rows = [(Text(sanitize_cell_text(name[:200])), counts) for name, counts in rows]
    name_width = min(max(title.cell_len, *(name.cell_len for name, _ in sanitized_rows)), _MAX_NAME_WIDTH)
    count_width = len(f"{max(counts.total for _, counts in sanitized_rows):5,}")
    extra_width = sum(1 + max(map(len, [column, *cells])) for column, cells in extra_columns.items())
    bar_width = min(width - name_width - count_width - extra_width - _FIXED_COLUMNS_WIDTH, _MAX_BAR_WIDTH)
    for index, (name, counts) in enumerate(sanitized_rows):
        extra_cells = [cells[index] for cells in extra_columns.values()]
        ratios = counts.compute_ratios()
        percentages = [format_percent(ratios.get(label)) for label in LABELS[:UNKNOWN]]
        net_colour = LABEL_COLOURS["negative" if (counts.net or 0) < 0 else "positive"]
        net = Text(format_signed(counts.net), f"bold {net_colour}")
        bar = [_build_ratio_bar(ratios, bar_width)] if bar_width >= _MIN_BAR_WIDTH else []
        table.add_row(name, f"{counts.total:,}", *percentages, net, f"{counts.unknown:,}", *extra_cells, *bar)
    return table


def _build_ratio_bar(ratios: dict[str, float], width: int) -> Text:
    """Return a stacked bar. Each segment has a different character, so that it is readable without colour."""
    edges = [round(ratio * width) for ratio in accumulate(ratios.values(), initial=0.0)]
    bar = Text()
    for character, (start, end), label in zip("█░▓", pairwise(edges), ratios, strict=False):
        bar.append(character * (end - start), LABEL_COLOURS[label])
    return bar


def sanitize_cell_text(text: str) -> str:
    """Sanitize `text` and remove emoji modifiers, so that all terminals align its column alike."""
    return _EMOJI_MODIFIERS.sub("", sanitize_text(text))


def print_fields(fields: dict[str, str]) -> None:
    """Print each title and its sanitized value on one line, with the values aligned."""
    title_width = max(map(len, fields))
    for title, value in fields.items():
        print(f"{title:{title_width}}  {sanitize_text(value)}")
