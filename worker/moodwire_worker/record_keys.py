"""Derives post ids from record keys, for tombstones and for the messages of a compacted topic that have no id."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from moodwire.jit.columns import BinaryColumn, JsonColumn
from moodwire.kafka.codec.records import MicroBatch
from moodwire.parsing.batch_parser import get_text_rows
from moodwire.parsing.field_paths import parse_path
from moodwire.parsing.normalization import format_ids
from moodwire.parsing.results import ParsedBatch

MAX_KEY_BYTES = 2**16  # Kafka Connect's JSON converter puts the key's schema in the key.
_MAX_ENCODING_DEPTH = 4
_INTEGER_KEY_SIZES = (4, 8)  # Of Kafka's IntegerSerializer and LongSerializer.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_CONNECT_STRUCT = re.compile(r"Struct\{\w+=([^,]*)\}")  # Kafka Connect's string converter, for a one-column key.
_STRUCTURED_KEY_PREFIXES = (b"{", b"Struct{")
_DEBEZIUM_TABLE_FIELD = "__dbz__physicalTableIdentifier"  # Added to the key when several tables share a topic.


class KeyParser:
    """Converts a record key to the id that a message with the same identifier would give its event.

    Args:
        id_path: The value of --id-path. A structured key must then have a field with the name of its last segment,
            because another column's value could equal the id of an unrelated post.
    """

    def __init__(self, id_path: str | None) -> None:
        self._id_field = parse_path(id_path)[-1][0] if id_path else None

    def parse_key(self, key: bytes | None, *, accept_binary: bool = True) -> str | None:
        """Return the id in `key`, or None. `accept_binary` allows a big-endian integer."""
        if not key or len(key) > MAX_KEY_BYTES:
            return None
        value: Any = key.decode(errors="replace")
        if "\ufffd" in value or _CONTROL_CHARACTER.search(value):
            is_integer = accept_binary and len(key) in _INTEGER_KEY_SIZES
            return str(int.from_bytes(key, signed=True)) if is_integer else None
        if match := _CONNECT_STRUCT.fullmatch(value):
            value = match[1]
        for _ in range(_MAX_ENCODING_DEPTH):  # Debezium's MongoDB connector nests JSON in a JSON string.
            if not (isinstance(value, str) and value.startswith(("{", '"'))):
                break
            try:
                decoded = msgspec.json.decode(value)
            except msgspec.DecodeError, RecursionError:
                break
            if isinstance(decoded, dict) and decoded.keys() == {"schema", "payload"}:
                decoded = decoded["payload"]
            value = self._select_id(decoded) if isinstance(decoded, dict) else decoded
        return format_ids([value])[0]

    def _select_id(self, fields: dict[str, Any]) -> Any:
        fields.pop(_DEBEZIUM_TABLE_FIELD, None)
        if self._id_field:
            return fields.get(self._id_field)
        if "id" in fields:
            return fields["id"]
        values = list(fields.values())
        if len(values) > 1:  # A composite key. An array is not decoded again, and cannot equal a column's value.
            return msgspec.json.encode(values).decode()
        return values[0] if values else None


def add_deletions_from_keys(
    batch: ParsedBatch, records: MicroBatch, decoded_keys: Mapping[int, bytes], parser: KeyParser
) -> int:
    """Add to `batch.deletions` the tombstones and the deletion notices that name no post, identified by their keys.

    Args:
        batch: The result of parsing `records`.
        records: The source records.
        decoded_keys: By row, the JSON of the keys that are in the Schema Registry wire format.
        parser: Converts keys to ids.

    Returns:
        The number of those records whose key gives no id.
    """
    rows = sorted(
        row
        for row, reason in batch.skips.items()
        if reason in ("tombstone", "deleted") and not batch.deletions.get(row)
    )
    if not rows:
        return 0
    keys = records.contents.keys.to_list()
    unidentified_count = 0
    for row in rows:
        # Debezium follows a delete event with a tombstone, which is redundant. If a micro-batch ends between the two,
        # the id is written twice, which has the same effect.
        if (
            keys[row]
            and batch.skips[row] == "tombstone"
            and batch.skips.get(row - 1) == "deleted"
            and batch.deletions.get(row - 1)
            and keys[row - 1] == keys[row]
            and records.partition_indexes[row - 1] == records.partition_indexes[row]
        ):
            continue
        key = decoded_keys.get(row) or keys[row] or b""
        # Only a tombstone implies that the key identifies the post. For a notice, it must look like a primary key.
        is_identifying = batch.skips[row] == "tombstone" or key.startswith(_STRUCTURED_KEY_PREFIXES)
        if is_identifying and (post_id := parser.parse_key(key)):
            batch.deletions[row] = (post_id,)
        else:
            unidentified_count += 1
    return unidentified_count


def fill_missing_ids_from_keys(
    batch: ParsedBatch, keys: BinaryColumn, is_compacted: NDArray[np.bool_], parser: KeyParser, *, accept_binary: bool
) -> None:
    """Give each message of a compacted topic that has no id the id that a tombstone with its key would delete.

    Only in a compacted topic is a key known to identify a post, and not its author or product. `keys` and
    `is_compacted` have a row for each input value of `batch`.
    """
    ids = batch.ids
    if isinstance(ids, JsonColumn):  # Decoding every id would cost as much as scoring.
        missing_indexes = np.flatnonzero(ids.column.data[ids.column.starts] == ord("n"))
    else:
        missing_indexes = np.array([index for index, post_id in enumerate(ids) if post_id is None], np.int64)
    rows = get_text_rows(batch)[missing_indexes]
    is_selected = is_compacted[rows]
    if is_selected.any():
        batch.ids = filled_ids = list(ids)
        for index, key in zip(
            missing_indexes[is_selected].tolist(), keys.take_rows(rows[is_selected]).to_list(), strict=True
        ):
            filled_ids[index] = parser.parse_key(key, accept_binary=accept_binary)
