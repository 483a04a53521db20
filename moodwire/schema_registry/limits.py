"""Limits on the decoded size and depth of a record.

A few bytes can encode a billion nulls, so the limits are checked before a library decodes the record. The decoded size
is an estimate of the record's JSON length without its string values, which the encoded size already bounds.
"""

from moodwire_schemas.messages import MAX_MESSAGE_BYTES

MAX_DEPTH = 64  # Both fastavro and protobuf support this depth.
BASE_SIZE_BUDGET = 2**14
SIZE_BUDGET_PER_BYTE = 100
VALUE_OVERHEAD_BYTES = 8  # The decoded size of each value, excluding its name.
# A record up to this size needs no check if its schema cannot exceed SIZE_BUDGET_PER_BYTE.
SMALL_RECORD_BYTES = (MAX_MESSAGE_BYTES - BASE_SIZE_BUDGET) // SIZE_BUDGET_PER_BYTE


class TooLargeError(Exception):
    """A record's decoded size exceeds its budget."""


class TooDeepError(Exception):
    """A record is nested more than MAX_DEPTH levels deep."""


class DecodedSizeBudget:
    """A cursor over one encoded record, with the remaining budget for its decoded size."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.offset = 0
        self._remaining_budget = min(BASE_SIZE_BUDGET + SIZE_BUDGET_PER_BYTE * len(data), MAX_MESSAGE_BYTES)

    def consume_budget(self, size: int, depth: int) -> None:
        """Deduct `size` bytes for a value at `depth`. Raise TooLargeError or TooDeepError if a limit is exceeded."""
        self._remaining_budget -= size
        if self._remaining_budget < 0:
            raise TooLargeError
        if depth > MAX_DEPTH:
            raise TooDeepError

    def read_varint(self) -> int:
        """Read an unsigned variable-length integer."""
        number = 0
        for shift in range(0, 70, 7):
            byte = self.data[self.offset]
            self.offset += 1
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise ValueError("a varint is longer than 10 bytes")

    def read_zigzag(self) -> int:
        """Read a zigzag-encoded signed variable-length integer."""
        number = self.read_varint()
        return number >> 1 ^ -(number & 1)

    def skip_bytes(self, size: int) -> None:
        """Advance by `size` bytes, or raise ValueError if `size` is negative or exceeds the remaining data."""
        if not 0 <= size <= len(self.data) - self.offset:
            raise ValueError("a length is out of bounds")
        self.offset += size
