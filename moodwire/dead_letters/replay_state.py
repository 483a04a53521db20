"""Reading a pipeline's dead letters, and tracking which of them have been replayed."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from moodwire.config.pipeline import DEAD_LETTER_TOPIC_SUFFIX, PipelineSettings
from moodwire.dead_letters.records import DeadLetter, decode_dead_letters
from moodwire.errors import ConfigurationError
from moodwire.kafka.clients import open_admin
from moodwire.kafka.codec.records import PartitionOffsets
from moodwire.kafka.cursor_store import CursorStore
from moodwire.kafka.scan import get_offset_range, scan_partitions
from moodwire.kafka.topics import get_topic_id

_FAILED_POSITIONS_KEY = "left"  # In the stored cursor.


def create_replay_cursor_store(settings: PipelineSettings) -> CursorStore:
    """Return the store of the ReplayState. Its key has the topic id, because a recreated topic restarts at offset 0."""
    with open_admin(settings) as admin:
        topic_id = get_topic_id(admin, settings.dead_letter_topic)
    if topic_id is None:
        raise ConfigurationError(f"topic {settings.dead_letter_topic} does not exist; has a worker run?")
    return CursorStore(settings, settings.dead_letter_topic, f"replay:{topic_id}")


def scan_pipeline_dead_letters(
    settings: PipelineSettings, end_offsets: PartitionOffsets, start_offsets: PartitionOffsets | None = None
) -> Iterator[list[DeadLetter]]:
    """Yield the pipeline's dead letters in batches, from `start_offsets` (default 0) to before `end_offsets`.

    Several pipelines may use a topic that does not have the default name, so its dead letters are filtered by group.
    """
    is_default_topic = settings.dead_letter_topic == settings.output_topic + DEAD_LETTER_TOPIC_SUFFIX
    for records in scan_partitions(settings, start_offsets or dict.fromkeys(end_offsets, 0), end_offsets):
        yield [
            dead_letter
            for dead_letter in decode_dead_letters(records)
            if is_default_topic or dead_letter.group == settings.group_id
        ]


class ReplayState:
    """The set of replayed dead letters, decoded from a `cursor` of `to_cursor`.

    It stores the next offset for each combination of partition, reason and group, because a replay can select by
    reason and group. It also stores the positions before those offsets whose replay failed.
    """

    def __init__(self, cursor: bytes | None) -> None:
        document = json.loads(cursor or b"{}")
        self._failed_positions = {tuple(position) for position in document.pop(_FAILED_POSITIONS_KEY, ())}
        self._next_offsets: dict[str, int] = document

    def is_replayed(self, dead_letter: DeadLetter) -> bool:
        """Return whether `dead_letter` has been replayed, or skipped as superseded."""
        key_without_group = f"{dead_letter.partition}:{dead_letter.reason}"  # As release 0.1.0 stored it.
        next_offset = max(
            self._next_offsets.get(key_without_group, 0), self._next_offsets.get(_build_state_key(dead_letter), 0)
        )
        return dead_letter.offset < next_offset and _get_position(dead_letter) not in self._failed_positions

    def record_replay(self, attempted: Iterable[DeadLetter], failed: Iterable[DeadLetter]) -> None:
        """Record the `attempted` dead letters as replayed, except those in `failed`."""
        for dead_letter in attempted:
            key = _build_state_key(dead_letter)
            self._next_offsets[key] = max(self._next_offsets.get(key, 0), dead_letter.offset + 1)
            self._failed_positions.discard(_get_position(dead_letter))
        self._failed_positions.update(map(_get_position, failed))

    def to_cursor(self) -> bytes:
        """Serialize the state as JSON."""
        return json.dumps(self._next_offsets | {_FAILED_POSITIONS_KEY: sorted(self._failed_positions)}).encode()


def _build_state_key(dead_letter: DeadLetter) -> str:
    return f"{dead_letter.partition}:{dead_letter.reason}:{dead_letter.group}"


def _get_position(dead_letter: DeadLetter) -> tuple[int, int]:
    return dead_letter.partition, dead_letter.offset


@dataclass(kw_only=True)
class RejectReasonCounts:
    """The dead letters that have one reject reason. The field names are the keys of `dead-letters list --json`."""

    waiting: int = 0  # Not replayed yet.
    replayed: int = 0
    samples: list[DeadLetter] = field(default_factory=list)  # Of those that are not replayed yet.


def count_dead_letters_by_reason(settings: PipelineSettings, sample_count: int) -> dict[str, RejectReasonCounts]:
    """Return the counts and up to `sample_count` samples for each reason, by descending number of pending ones."""
    state = ReplayState(create_replay_cursor_store(settings).read_cursor())
    _, end_offsets = get_offset_range(settings, settings.dead_letter_topic)
    counts_by_reason: dict[str, RejectReasonCounts] = defaultdict(RejectReasonCounts)
    for dead_letters in scan_pipeline_dead_letters(settings, end_offsets):
        for dead_letter in dead_letters:
            counts = counts_by_reason[dead_letter.reason]
            if state.is_replayed(dead_letter):
                counts.replayed += 1
            else:
                counts.waiting += 1
                if len(counts.samples) < sample_count:
                    counts.samples.append(dead_letter)
    return dict(sorted(counts_by_reason.items(), key=lambda item: -item[1].waiting))
