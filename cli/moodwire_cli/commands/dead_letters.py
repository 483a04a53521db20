"""`moodwire dead-letters`, which lists and replays rejected records."""

import json
import sys
from typing import Annotated, Any

import typer

from moodwire.config.pipeline import PipelineSettings
from moodwire.dead_letters import replay, replay_state
from moodwire.dead_letters.records import DeadLetter
from moodwire.errors import ConfigurationError
from moodwire.terminal import sanitize_text
from moodwire_cli.options import add_settings_options
from moodwire_schemas.messages import REJECT_REASONS

app = typer.Typer(
    help="List and replay the records in the dead-letter queue (DLQ).", no_args_is_help=True, add_completion=False
)

_MAX_SAMPLE_BYTES = 120


@app.command("list")
@add_settings_options
def list_dead_letters(
    settings: PipelineSettings,
    samples: Annotated[int, typer.Option(min=0, help="The number of samples for each reason.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print the counts as JSON.")] = False,
) -> None:
    """Count the dead letters by reason, with samples."""
    groups = {
        reason: vars(group) | {"samples": [_serialize_sample(dead_letter) for dead_letter in group.samples]}
        for reason, group in replay_state.count_dead_letters_by_reason(settings, samples).items()
    }
    if as_json:
        print(json.dumps(groups))
        return
    if not groups:
        print(f"There are no dead letters in {settings.dead_letter_topic}.")
    for reason, group in groups.items():
        print(sanitize_text(f"{reason}: {group['waiting']:,} waiting, {group['replayed']:,} replayed"))
        for sample in group["samples"]:
            print(sanitize_text(f"  {sample['source']}  {sample['detail']}"))
            print(sanitize_text(f"    {sample['value']}"))


@app.command("replay")
@add_settings_options
def replay_dead_letters(
    settings: PipelineSettings,
    reason: Annotated[
        list[str] | None, typer.Option(help=f"Replay only these reasons: {', '.join(REJECT_REASONS)}.")
    ] = None,
) -> None:
    """Resend each dead letter once to this pipeline's workers, without writing to the input topic."""
    if unknown_reasons := set(reason or ()) - set(REJECT_REASONS):
        raise ConfigurationError(
            f"there is no reason {min(unknown_reasons)!r}", hint=f"choose from {', '.join(REJECT_REASONS)}"
        )
    result = replay.replay_dead_letters(settings, reason or ())
    for failure in result.failures:
        print(f"Not replayed: {sanitize_text(failure)}.", file=sys.stderr)
    print(f"Replayed {result.replayed_count:,} records through {settings.replay_topic}.")
    if result.superseded_count:
        print(f"Skipped {result.superseded_count:,} whose key has since been changed or deleted.")
    if result.failures:
        raise typer.Exit(1)


def _serialize_sample(dead_letter: DeadLetter) -> dict[str, Any]:
    value = dead_letter.value or b""
    excerpt = value[:_MAX_SAMPLE_BYTES].decode(errors="backslashreplace")
    if len(value) > _MAX_SAMPLE_BYTES:
        excerpt += "…"
    return {
        "source": dead_letter.source_position,
        "detail": dead_letter.detail,
        "value": "(a stub: the record is only in its source topic)" if dead_letter.is_stub else excerpt,
    }
