"""Encoding of a scored batch as JSON events, whose schema `moodwire_schemas.event` declares.

The kernels concatenate numbers with precomputed JSON fragments. `event_matching` depends on the field order.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np

from moodwire.inference.scoring import ScoredBatch
from moodwire.jit.buffers import copy_bytes
from moodwire.jit.columns import BinaryColumn, JsonColumn
from moodwire.jit.decorators import ByteArray, Float64Array, Int64Array, inline_kernel, kernel
from moodwire.parsing.results import ParsedBatch
from moodwire_schemas.labels import DECIMALS, LABELS, UNKNOWN

_QUOTE, _COMMA, _CLOSE_BRACE, _CLOSE_BRACKET, _NEWLINE = b'",}]\n'
_ZERO, _MINUS, _DECIMAL_POINT, _NULL_INITIAL = b"0-.n"

_MAX_INT64_DIGITS = 19
_MAX_NUMBER_BYTES = 4 * 20 + 16  # Of all the numbers in one event.
_MAX_SUBJECT_BYTES = 64  # Of one subject, excluding its name.
_MAX_MODEL_COUNT = 2  # The model and the second opinion.

_LABEL_FRAGMENTS = [f',"label":"{label}"' for label in LABELS]

# The event fragments, followed by one fragment for each label, one for each model, and two for each partition:
# the prefix of a generated id, and the members up to the offset's value.
_EVENT_FRAGMENTS = ['{"id":', ',"score":', ',"confidence":', ',"timestamp":']
_ID_FRAGMENT, _SCORE_FRAGMENT, _CONFIDENCE_FRAGMENT, _TIMESTAMP_FRAGMENT = range(len(_EVENT_FRAGMENTS))
_FIRST_LABEL_FRAGMENT = len(_EVENT_FRAGMENTS)
_FIRST_MODEL_FRAGMENT = _FIRST_LABEL_FRAGMENT + len(LABELS)
_FIRST_PARTITION_FRAGMENT = _FIRST_MODEL_FRAGMENT + _MAX_MODEL_COUNT

# The subject fragments, followed by one fragment for each label and one for each subject's name.
_SUBJECT_FRAGMENTS = [',"subjects":[', ',"score":']
_SUBJECT_ARRAY_FRAGMENT, _SUBJECT_SCORE_FRAGMENT = range(len(_SUBJECT_FRAGMENTS))
_FIRST_SUBJECT_LABEL_FRAGMENT = len(_SUBJECT_FRAGMENTS)
_FIRST_SUBJECT_NAME_FRAGMENT = _FIRST_SUBJECT_LABEL_FRAGMENT + len(LABELS)

_EMPTY_COLUMN = BinaryColumn(np.empty(0, np.uint8), np.empty(0, np.int64), np.empty(0, np.int64))

_json_encoder = msgspec.json.Encoder()


class SourcePositions(NamedTuple):
    """The origin of each message. Each array has one row for each message.

    If `topic_partitions` is empty, the offsets are line numbers, which are used only as default ids.
    """

    topic_partitions: Sequence[tuple[str, int]]
    partition_indexes: Int64Array  # Indexes into `topic_partitions`.
    offsets: Int64Array
    timestamps: Int64Array  # In milliseconds since the epoch. Negative if the message has none.

    @classmethod
    def from_line_numbers(cls, line_numbers: Int64Array) -> SourcePositions:
        """Return the positions of messages that come from a file."""
        return cls(
            topic_partitions=[],
            partition_indexes=np.zeros(len(line_numbers), np.int64),
            offsets=line_numbers,
            timestamps=np.full(len(line_numbers), -1),
        )

    def take_rows(self, rows: Int64Array) -> SourcePositions:
        """Return the positions of the messages at `rows`."""
        return SourcePositions(
            topic_partitions=self.topic_partitions,
            partition_indexes=self.partition_indexes[rows],
            offsets=self.offsets[rows],
            timestamps=self.timestamps[rows],
        )


def encode_events(
    batch: ParsedBatch, scored: ScoredBatch, positions: SourcePositions, include_text: bool
) -> BinaryColumn:
    """Return one JSON event for each text of `batch`. `scored` and `positions` must have one row for each text.

    A newline follows each event in the result's `data`, which is therefore valid JSON Lines.
    """
    member_names, member_values = _encode_optional_members(batch, include_text)
    return _write_events(
        fragments=_build_event_fragments(scored.model_versions, positions.topic_partitions),
        ids=JsonColumn.from_values(batch.ids).column,
        member_names=member_names,
        member_values=member_values,
        subjects=_encode_subjects(scored),
        labels=scored.scores.labels,
        scores=scored.scores.scores,
        confidences=scored.scores.confidences,
        model_indexes=scored.model_indexes,
        partition_indexes=positions.partition_indexes,
        offsets=positions.offsets,
        timestamps=positions.timestamps,
    )


def _build_event_fragments(
    model_versions: tuple[str, ...], topic_partitions: Sequence[tuple[str, int]]
) -> BinaryColumn:
    fragments = _EVENT_FRAGMENTS + _LABEL_FRAGMENTS
    for version in (model_versions * _MAX_MODEL_COUNT)[:_MAX_MODEL_COUNT]:
        fragments.append(f',"model":{_json_encoder.encode(version).decode()}')
    for topic, partition in topic_partitions:  # A topic name contains no character that JSON escapes.
        fragments += [f"{topic}:{partition}:", f',"topic":"{topic}","partition":{partition},"offset":']
    if not topic_partitions:
        fragments += ["", ""]
    return BinaryColumn.from_items(fragments)


def _encode_optional_members(batch: ParsedBatch, include_text: bool) -> tuple[BinaryColumn, BinaryColumn]:
    """Return a fragment for the name of each optional member that any text has, and their columns, concatenated."""
    columns = {
        "created_at": batch.created_at,
        "lang": batch.get_primary_languages(),
        "fields": batch.fields,
        "text": batch.texts if include_text else None,
        "repost_of": batch.repost_of,
    }
    names = [f',"{name}":' for name, column in columns.items() if column]
    values = list(chain.from_iterable(filter(None, columns.values())))
    assert len(values) == len(names) * len(batch.texts)  # The kernel checks no bounds.
    return BinaryColumn.from_items(names), JsonColumn.from_values(values).column


def _encode_subjects(scored: ScoredBatch) -> BinaryColumn:
    mentions = scored.mentions
    if mentions is None:
        return _EMPTY_COLUMN
    return write_subjects(
        fragments=_build_subject_fragments(mentions.names),
        offsets=mentions.offsets,
        subject_indexes=mentions.subjects,
        labels=mentions.labels,
        scores=mentions.scores,
    )


@lru_cache(2)
def _build_subject_fragments(names: tuple[str, ...]) -> BinaryColumn:
    name_fragments = [b'{"name":' + _json_encoder.encode(name) for name in names]
    return BinaryColumn.from_items([*_SUBJECT_FRAGMENTS, *_LABEL_FRAGMENTS, *name_fragments])


@kernel
def write_subjects(
    fragments: BinaryColumn, offsets: Int64Array, subject_indexes: Int64Array, labels: Int64Array, scores: Float64Array
) -> BinaryColumn:
    """Return the `subjects` member of each event, with a leading comma. It is empty for a text with no mention.

    `subject_indexes`, `labels` and `scores` have one row for each mention, and text i has the rows
    `offsets[i] : offsets[i + 1]`. `fragments` is the result of `_build_subject_fragments`.
    """
    capacity = 0
    for subject_index in subject_indexes:
        capacity += fragments.lengths[_FIRST_SUBJECT_NAME_FRAGMENT + subject_index] + _MAX_SUBJECT_BYTES
    output = np.empty(capacity, np.uint8)
    starts = np.empty(len(offsets) - 1, np.int64)
    lengths = np.empty(len(offsets) - 1, np.int64)
    position = 0
    for row in range(len(starts)):
        starts[row] = position
        for index in range(offsets[row], offsets[row + 1]):
            if index == offsets[row]:
                position = _write_item(output, position, fragments, _SUBJECT_ARRAY_FRAGMENT)
            position = _write_item(output, position, fragments, _FIRST_SUBJECT_NAME_FRAGMENT + subject_indexes[index])
            position = _write_item(output, position, fragments, _FIRST_SUBJECT_LABEL_FRAGMENT + labels[index])
            if labels[index] != UNKNOWN:
                position = _write_item(output, position, fragments, _SUBJECT_SCORE_FRAGMENT)
                position = _write_decimal(output, position, scores[index])
            output[position] = _CLOSE_BRACE
            output[position + 1] = _COMMA if index + 1 < offsets[row + 1] else _CLOSE_BRACKET
            position += 2
        lengths[row] = position - starts[row]
    return BinaryColumn(output[:position], starts, lengths)


@kernel
def _write_events(
    fragments: BinaryColumn,
    ids: BinaryColumn,
    member_names: BinaryColumn,
    member_values: BinaryColumn,
    subjects: BinaryColumn,
    labels: Int64Array,
    scores: Float64Array,
    confidences: Float64Array,
    model_indexes: Int64Array,
    partition_indexes: Int64Array,
    offsets: Int64Array,
    timestamps: Int64Array,
) -> BinaryColumn:
    """Implement `encode_events`. Every argument after `member_values` has one row for each event, as has `ids`.

    `ids` contains JSON strings, integers or nulls. Item `member * event_count + row` of `member_values` is the JSON
    value of `member_names[member]`, which is omitted if it is null. `subjects` is ignored if its `data` is empty.
    """
    event_count = len(labels)
    max_event_bytes = (
        fragments.lengths[:_FIRST_PARTITION_FRAGMENT].sum()
        + 2 * fragments.lengths[_FIRST_PARTITION_FRAGMENT:].max()
        + member_names.lengths.sum()
        + _MAX_NUMBER_BYTES
    )
    capacity = len(ids.data) + len(member_values.data) + len(subjects.data) + event_count * max_event_bytes
    output = np.empty(capacity, np.uint8)
    starts = np.empty(event_count, np.int64)
    lengths = np.empty(event_count, np.int64)
    position = 0
    for row in range(event_count):
        starts[row] = position
        id_prefix_fragment = _FIRST_PARTITION_FRAGMENT + 2 * partition_indexes[row]
        origin_fragment = id_prefix_fragment + 1

        position = _write_item(output, position, fragments, _ID_FRAGMENT)
        id_first_byte = ids.data[ids.starts[row]]
        output[position] = _QUOTE
        if id_first_byte == _NULL_INITIAL:
            position = _write_item(output, position + 1, fragments, id_prefix_fragment)
            position = _write_integer(output, position, offsets[row], 1)
        elif id_first_byte == _QUOTE:
            position = copy_bytes(output, position + 1, ids.data, ids.starts[row] + 1, ids.lengths[row] - 2)
        else:
            position = _write_item(output, position + 1, ids, row)
        output[position] = _QUOTE

        position = _write_item(output, position + 1, fragments, _FIRST_LABEL_FRAGMENT + labels[row])
        if labels[row] != UNKNOWN:
            position = _write_item(output, position, fragments, _SCORE_FRAGMENT)
            position = _write_decimal(output, position, scores[row])
            position = _write_item(output, position, fragments, _CONFIDENCE_FRAGMENT)
            position = _write_decimal(output, position, confidences[row])
        position = _write_item(output, position, fragments, _FIRST_MODEL_FRAGMENT + model_indexes[row])
        if len(subjects.data):
            position = _write_item(output, position, subjects, row)

        for member in range(len(member_names.starts)):
            item = member * event_count + row
            if member_values.data[member_values.starts[item]] != _NULL_INITIAL:
                position = _write_item(output, position, member_names, member)
                position = _write_item(output, position, member_values, item)
        if fragments.lengths[origin_fragment]:
            position = _write_item(output, position, fragments, origin_fragment)
            position = _write_integer(output, position, offsets[row], 1)
        if timestamps[row] >= 0:
            position = _write_item(output, position, fragments, _TIMESTAMP_FRAGMENT)
            position = _write_integer(output, position, timestamps[row], 1)
        output[position] = _CLOSE_BRACE
        output[position + 1] = _NEWLINE
        lengths[row] = position + 1 - starts[row]
        position += 2
    return BinaryColumn(output[:position], starts, lengths)


# Each of the following kernels writes at `output[position]`, and returns the position after the written bytes.


@inline_kernel
def _write_item(output: ByteArray, position: int, column: BinaryColumn, row: int) -> int:
    return copy_bytes(output, position, column.data, column.starts[row], column.lengths[row])


@inline_kernel
def _write_integer(output: ByteArray, position: int, number: int, min_digits: int) -> int:
    """Write the non-negative `number`, padded with zeros to `min_digits`."""
    digit_count = min_digits
    upper_bound = 10**min_digits
    while digit_count < _MAX_INT64_DIGITS and number >= upper_bound:
        digit_count += 1
        upper_bound *= 10
    remaining = np.uint64(number)
    for index in range(position + digit_count - 1, position - 1, -1):
        output[np.uint64(index)] = _ZERO + remaining % np.uint64(10)
        remaining //= np.uint64(10)
    return position + digit_count


@inline_kernel
def _write_decimal(output: ByteArray, position: int, number: float) -> int:
    """Write `number`, which must be in [-1, 1], with DECIMALS decimals and never as negative zero."""
    scaled = int(abs(number) * 10**DECIMALS + 0.5)
    if number < 0 and scaled:
        output[position] = _MINUS
        position += 1
    output[position] = _ZERO + scaled // 10**DECIMALS
    output[position + 1] = _DECIMAL_POINT
    return _write_integer(output, position + 2, scaled % 10**DECIMALS, DECIMALS)
