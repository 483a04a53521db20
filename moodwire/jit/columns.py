"""Columns of strings in one buffer: the representation in which kernels accept and return them.

Conversion to and from Python lists uses MessagePack, because msgspec is several times faster than slicing or joining
in a Python loop.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, override

import msgspec
import numpy as np

from moodwire.jit.buffers import copy_bytes, read_big_endian
from moodwire.jit.decorators import ByteArray, Int64Array, inline_kernel, kernel

NULL_LENGTH = -1

_LONG_ITEM_BYTES = 1500  # Above this mean length, MessagePack's extra copy costs more than slicing in Python.
_NEWLINE = ord("\n")

# MessagePack format markers.
_FIXSTR = 0xA0
_NIL = 0xC0
_BIN8, _BIN16, _BIN32 = 0xC4, 0xC5, 0xC6
_STR8, _STR16, _STR32 = 0xD9, 0xDA, 0xDB
_ARRAY16, _ARRAY32 = 0xDC, 0xDD
_FIXSTR_LENGTH_MASK = 0x1F

_msgpack_encoder = msgspec.msgpack.Encoder()
_decode_bytes_array = msgspec.msgpack.Decoder(list[bytes | None]).decode
_decode_string_array = msgspec.msgpack.Decoder(list[str]).decode
_json_encoder = msgspec.json.Encoder()


class BinaryColumn(NamedTuple):
    r"""Nullable byte strings. Item i is `data[starts[i] : starts[i] + lengths[i]]`, or null if its length is -1.

    >>> BinaryColumn.from_items(["né", None]).to_list()
    [b'n\xc3\xa9', None]
    """

    data: ByteArray
    starts: Int64Array
    lengths: Int64Array

    @classmethod
    def from_items(cls, items: Sequence[str | bytes | None]) -> BinaryColumn:
        """Pack a list or tuple of `str`, `bytes` and None. Lone surrogates have no UTF-8 form and are dropped.

        Raises:
            TypeError: An item has another type.
        """
        packed = bytearray()
        try:
            _msgpack_encoder.encode_into(items, packed)
        except UnicodeEncodeError:
            return cls.from_items([item.encode(errors="ignore") if isinstance(item, str) else item for item in items])
        data = np.frombuffer(packed, np.uint8)
        starts, lengths = _locate_msgpack_items(data, len(items))
        return cls(data, starts, lengths)

    def take_rows(self, rows: Int64Array | slice) -> BinaryColumn:
        """Return a column of the items in `rows`, without copying `data`."""
        return BinaryColumn(self.data, self.starts[rows], self.lengths[rows])

    def replace_rows(self, rows: Int64Array, items: BinaryColumn) -> BinaryColumn:
        """Return a copy in which row `rows[i]` is item i of `items`."""
        starts = self.starts.copy()
        starts[rows] = items.starts + len(self.data)
        lengths = self.lengths.copy()
        lengths[rows] = items.lengths
        return BinaryColumn(np.concatenate([self.data, items.data]), starts, lengths)

    def to_list(self) -> list[bytes | None]:
        """Return the items as Python objects."""
        if self.lengths.sum() > _LONG_ITEM_BYTES * len(self.lengths):
            view = self.data.data
            return [
                None if length == NULL_LENGTH else view[start : start + length].tobytes()
                for start, length in zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
            ]
        return _decode_bytes_array(_encode_msgpack_array(self, _BIN32).data)


class LazyDecodedColumn[Item](Sequence[Item]):
    """A sequence view of a BinaryColumn. All items are decoded when one is first accessed."""

    def __init__(self, column: BinaryColumn) -> None:
        self.column = column

    @override
    def __len__(self) -> int:
        return len(self.column.starts)

    @override
    def __getitem__(self, index: Any) -> Any:
        return type(self)(self.column.take_rows(index)) if isinstance(index, slice) else self._items[index]

    @override
    def __iter__(self) -> Iterator[Item]:
        return iter(self._items)

    @cached_property
    def _items(self) -> list[Item]:
        return self._decode_items()

    @abstractmethod
    def _decode_items(self) -> list[Item]: ...


class StringColumn(LazyDecodedColumn[str]):
    """A column of UTF-8 strings.

    >>> texts = StringColumn(BinaryColumn.from_items(["né", "good", "bad"]))
    >>> texts[0], list(texts[1:])
    ('né', ['good', 'bad'])
    """

    @override
    def _decode_items(self) -> list[str]:
        return _decode_string_array(_encode_msgpack_array(self.column, _STR32).data)


class JsonColumn(LazyDecodedColumn[Any]):
    """A column of JSON-encoded values.

    >>> list(JsonColumn.from_values(["a", 7, None]))
    ['a', 7, None]
    """

    @override
    def _decode_items(self) -> list[Any]:
        return list(map(msgspec.json.decode, self.column.to_list()))  # type: ignore[arg-type]

    @classmethod
    def from_values(cls, values: Sequence[Any]) -> JsonColumn:
        """Encode `values`, unless they are already a JsonColumn."""
        if isinstance(values, JsonColumn):
            return values
        data = np.frombuffer(bytearray(_json_encoder.encode_lines(values)), np.uint8)
        starts, lengths = _locate_lines(data, len(values))
        return cls(BinaryColumn(data, starts, lengths))


def take_items[Item](items: Sequence[Item], rows: Int64Array) -> Sequence[Item]:
    """Return the items in `rows`. A LazyDecodedColumn is not decoded."""
    if isinstance(items, LazyDecodedColumn):
        return type(items)(items.column.take_rows(rows))
    return [items[row] for row in rows.tolist()]


@kernel
def _locate_lines(data: ByteArray, line_count: int) -> tuple[Int64Array, Int64Array]:
    """Return the starts and lengths of the lines in `data`, which must contain `line_count` newlines."""
    starts = np.empty(line_count, np.int64)
    lengths = np.empty(line_count, np.int64)
    offset = 0
    for row in range(line_count):
        starts[row] = offset
        while data[np.uint64(offset)] != _NEWLINE:
            offset += 1
        lengths[row] = offset - starts[row]
        offset += 1
    return starts, lengths


@kernel
def _locate_msgpack_items(data: ByteArray, item_count: int) -> tuple[Int64Array, Int64Array]:
    """Return the starts and lengths of the payloads in a MessagePack array of `item_count` str, bin or nil items."""
    starts = np.empty(item_count, np.int64)
    lengths = np.empty(item_count, np.int64)
    offset = 5 if data[0] == _ARRAY32 else 3 if data[0] == _ARRAY16 else 1
    for row in range(item_count):
        marker = data[offset]
        length_width = 0
        if marker == _NIL:
            length = NULL_LENGTH
        elif _FIXSTR <= marker < _NIL:
            length = marker & _FIXSTR_LENGTH_MASK
        elif _STR8 <= marker <= _STR32 or _BIN8 <= marker <= _BIN32:
            length_width = 1 if marker in (_STR8, _BIN8) else 2 if marker in (_STR16, _BIN16) else 4
            length = read_big_endian(data, offset + 1, length_width)
        else:
            raise TypeError("texts must be strings")
        starts[row] = offset + 1 + length_width
        lengths[row] = length
        offset = starts[row] + max(length, 0)
    return starts, lengths


@inline_kernel
def _write_msgpack_header(output: ByteArray, offset: int, marker: int, size: int) -> int:
    """Write `marker` and the 32-bit big-endian `size`, and return the offset after them."""
    output[offset] = marker
    for index in range(4):
        output[offset + 1 + index] = size >> (24 - 8 * index) & 0xFF
    return offset + 5


@kernel
def _encode_msgpack_array(column: BinaryColumn, marker: int) -> ByteArray:
    """Encode `column` as a MessagePack array. Its items that are not nil get `marker`, which is _BIN32 or _STR32."""
    data, starts, lengths = column
    output = np.empty(5 + 6 * len(starts) + lengths.sum(), np.uint8)
    offset = _write_msgpack_header(output, 0, _ARRAY32, len(starts))
    for row in range(len(starts)):
        if lengths[row] == NULL_LENGTH:
            output[offset] = _NIL
            offset += 1
        else:
            offset = _write_msgpack_header(output, offset, marker, lengths[row])
            offset = copy_bytes(output, offset, data, starts[row], lengths[row])
    return output[:offset]
