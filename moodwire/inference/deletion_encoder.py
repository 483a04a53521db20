"""Encoding of deleted posts' ids as JSON, whose schema `moodwire_schemas.deletion` declares."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from moodwire.inference.event_encoder import SourcePositions
from moodwire.jit.decorators import Int64Array


class _Deletion(msgspec.Struct, omit_defaults=True, gc=False):
    """`event_matching` depends on the field order."""

    id: str
    deleted: bool
    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    timestamp: int | None = None


_encode_json = msgspec.json.Encoder().encode


class EncodedDeletions(NamedTuple):
    """One item for each deleted post, in input order. A message that deletes several posts repeats in `rows`."""

    rows: Int64Array
    ids: list[str]
    values: list[bytes]


def encode_deletions(
    ids_by_row: Mapping[int, Sequence[str]], positions: SourcePositions | None = None
) -> EncodedDeletions:
    """Encode `ParsedBatch.deletions`. `positions` has a row for each input value, or is None for a file."""
    sorted_rows = sorted(ids_by_row)
    rows = np.array([row for row in sorted_rows for _ in ids_by_row[row]], np.int64)
    ids = [post_id for row in sorted_rows for post_id in ids_by_row[row]]
    if positions is None:
        return EncodedDeletions(rows, ids, [_encode_json(_Deletion(post_id, True)) for post_id in ids])
    positions = positions.take_rows(rows)
    values = []
    for post_id, partition_index, offset, timestamp in zip(
        ids,
        positions.partition_indexes.tolist(),
        positions.offsets.tolist(),
        positions.timestamps.tolist(),
        strict=True,
    ):
        topic, partition = positions.topic_partitions[partition_index]
        deletion = _Deletion(post_id, True, topic, partition, offset, timestamp if timestamp >= 0 else None)
        values.append(_encode_json(deletion))
    return EncodedDeletions(rows, ids, values)
