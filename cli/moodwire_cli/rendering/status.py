"""Formats a pipeline's status for a terminal."""

from moodwire.status import MAX_SCANNED_RECORDS, RECENT_WINDOW, PipelineStatus, format_age
from moodwire.terminal import format_truncated_list
from moodwire_cli.rendering.formatting import format_percent


def format_status_fields(status: PipelineStatus) -> dict[str, str]:
    """Return the lines of `moodwire status`, by title."""
    return {
        "Workers": _format_workers(status),
        "Lag": _format_lag(status),
        "Rate": _format_rate(status),
        "Model": _format_models(status),
        "Store": _format_store(status),
        "Dead letters": _format_dead_letters(status),
    }


def _format_workers(status: PipelineStatus) -> str:
    workers = [f"{worker.name} on {worker.host} ({worker.partitions} partitions)" for worker in status.workers]
    return f"{len(workers)}: {format_truncated_list(workers)}" if workers else "none"


def _format_lag(status: PipelineStatus) -> str:
    backlog = status.backlog
    if not backlog.lag:
        return "unknown: the group has no offsets"
    lags = [f"{count:,} in {topic}" for topic, count in sorted(backlog.lag.items(), key=lambda item: -item[1])]
    oldest = f"; the oldest is {format_age(backlog.oldest_at)} old" if backlog.oldest_at else ""
    return format_truncated_list(lags) + oldest


def _format_rate(status: PipelineStatus) -> str:
    rate = status.events.last_minute / RECENT_WINDOW.total_seconds()
    decimals = 2 if 0 < rate < 10 else 0
    last_event = f"last {format_age(status.events.last_at)} ago" if status.events.last_at else "none yet"
    return f"{rate:,.{decimals}f} events a second in the last minute; {last_event}"


def _format_models(status: PipelineStatus) -> str:
    models = [
        f"{version} ({format_percent(ratio)})" if ratio < 1 else version
        for version, ratio in status.events.models.items()
    ]
    return f"{format_truncated_list(models)} in the latest events" if models else "no event names one yet"


def _format_store(status: PipelineStatus) -> str:
    store = status.store
    description = f"current {store.current}" if store.current else "no current model, so the starter"
    if store.current and status.events.models and store.current not in status.events.models:
        description += ", which the latest events do not name"
    if store.shadow:
        description += f"; shadow {store.shadow}"
    return f"{store.location}: {description}"


def _format_dead_letters(status: PipelineStatus) -> str:
    pending_counts = status.dead_letters.waiting
    scope = "" if status.dead_letters.all_read else f" among the newest {MAX_SCANNED_RECORDS:,}"
    total = f"{sum(pending_counts.values()):,} waiting{scope}"
    reasons = [f"{count:,} {reason}" for reason, count in pending_counts.items()]
    return f"{total}: {format_truncated_list(reasons)}" if reasons else total
