"""The live terminal view of an event stream: the rate, label ratios, subjects and latest events."""

import time
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from moodwire.events import EventView, LabelCounts, decode_events
from moodwire.terminal import sanitize_text
from moodwire_cli.rendering.formatting import (
    LABEL_COLOURS,
    build_counts_table,
    format_percent,
    format_signed,
    sanitize_cell_text,
)
from moodwire_schemas.labels import LABELS

_RATE_WINDOW_SECONDS = 5
_BAR_WIDTH = 40
_MAX_EVENTS = 12
_MAX_SUBJECTS = 5
_MAX_MODELS = 2
_DISABLE_LINE_WRAP = "\x1b[?7l"
_ENABLE_LINE_WRAP = "\x1b[?7h"


class LiveView:
    """Counts events, and renders them while `display` is active. A non-empty `subjects` restricts the subject table."""

    def __init__(self, title: str, subjects: Collection[str] = ()) -> None:
        self.label_counts: Counter[str] = Counter()
        self._title = title
        self._subject_filter = subjects
        self._mention_counts: Counter[tuple[str, str]] = Counter()  # By (subject name, label).
        self._latest_events: deque[EventView] = deque(maxlen=_MAX_EVENTS)
        self._rate_samples = deque([(time.monotonic(), 0)])  # (time, cumulative event count) pairs.
        self._live: Live | None = None

    def add_events(self, values: list[bytes]) -> None:
        """Add a batch of JSON events, and update the display. An empty batch updates the rate."""
        events = decode_events(values)
        self.label_counts.update([event.label for event in events])
        self._mention_counts.update(
            (subject.name, subject.label) for event in events if event.subjects for subject in event.subjects
        )
        self._latest_events.extend(events[-_MAX_EVENTS:])
        now = time.monotonic()
        self._rate_samples.append((now, self.label_counts.total()))
        while len(self._rate_samples) > 2 and now - self._rate_samples[1][0] > _RATE_WINDOW_SECONDS:
            self._rate_samples.popleft()
        if self._live:
            self._live.update(self.render(*self._live.console.size))

    @contextmanager
    def display(self) -> Iterator[None]:
        """Show the view on standard output, with line wrapping disabled.

        Terminals disagree on the width of some emoji and scripts, and a wrapped line would move the view down at
        each refresh.
        """
        console = Console()
        if not console.is_dumb_terminal:
            print(_DISABLE_LINE_WRAP, end="", flush=True)
        try:
            with Live(self.render(*console.size), console=console) as self._live:
                yield
        finally:
            self._live = None
            if not console.is_dumb_terminal:
                print(_ENABLE_LINE_WRAP, end="", flush=True)

    def render(self, width: int, height: int) -> RenderableType:
        """Return the view for a terminal of `width` columns and `height` lines."""
        sections: list[RenderableType] = [self._render_headline(), "", self._render_label_table(), ""]
        remaining_height = height - len(LABELS) - 5
        if subjects := self._get_top_subjects():
            sections += [build_counts_table("subject", subjects, width), ""]
            remaining_height -= len(subjects) + 2
        visible_events = [*self._latest_events][-max(remaining_height, 1) :]
        return Group(*sections, _render_event_table(visible_events))

    def _render_headline(self) -> Text:
        start_time, start_count = self._rate_samples[0]
        end_time, end_count = self._rate_samples[-1]
        rate = (end_count - start_count) / max(end_time - start_time, 1)
        models = [*dict.fromkeys(event.model[:60] for event in reversed(self._latest_events))][:_MAX_MODELS]
        title = self._title + (f", model {' and '.join(sorted(models))}" if models else "")
        totals = f"{end_count:,} events, {rate:,.0f} a second"
        return Text.assemble(sanitize_text(title), "\n", (totals, "bold"), no_wrap=True, overflow="ellipsis")

    def _render_label_table(self) -> Table:
        table = Table.grid(padding=(0, 2))
        for justify in ("left", "right", "right", "left"):
            table.add_column(justify=justify, no_wrap=True)
        ratios = LabelCounts(**self.label_counts).compute_ratios()
        for label in LABELS:
            colour = LABEL_COLOURS[label]
            bar = Text("█" * round(ratios.get(label, 0) * _BAR_WIDTH), colour)
            table.add_row(Text(label, colour), f"{self.label_counts[label]:,}", format_percent(ratios.get(label)), bar)
        return table

    def _get_top_subjects(self) -> list[tuple[str, LabelCounts]]:
        totals: Counter[str] = Counter()
        for (name, _), count in self._mention_counts.items():
            if not self._subject_filter or name in self._subject_filter:
                totals[name] += count
        top_names = sorted(name for name, _ in totals.most_common(_MAX_SUBJECTS))
        return [
            (name, LabelCounts(**{label: self._mention_counts[name, label] for label in LABELS})) for name in top_names
        ]


def _render_event_table(events: list[EventView]) -> Table:
    table = Table.grid(padding=(0, 2), expand=True)
    table.add_column(no_wrap=True, width=8)
    table.add_column(no_wrap=True, width=5)
    table.add_column(no_wrap=True, ratio=1)
    for event in events:
        subject_tags = [
            (f"[{sanitize_cell_text(subject.name[:30])}] ", LABEL_COLOURS[subject.label])
            for subject in (event.subjects or [])[:3]
        ]
        text = Text.assemble(*subject_tags, sanitize_text((event.text or event.id)[:300]))
        table.add_row(Text(event.label, LABEL_COLOURS[event.label]), format_signed(event.score), text)
    return table
