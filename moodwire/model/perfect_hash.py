"""A perfect hash table from feature keys to class weights.

Each bucket of keys has a pilot value, selected so that no two keys map to the same slot. A lookup therefore has no loop
and no branch to mispredict, and the processor can fetch the slots of a text in parallel.
"""

import numpy as np
from numpy.typing import NDArray

from moodwire.jit.decorators import ByteArray, Int64Array, inline_kernel, kernel
from moodwire.jit.hashing import reduce_hash
from moodwire.text.features import Features, HashArray

KEYS_PER_BUCKET = 3
SLOTS_PER_KEY = 1.2
MAX_BUCKET_SIZE = 40
PILOT_COUNT = 1 << 16

# 16 bytes. The fingerprint is the low 32 bits of the key, and the other fields are its weights.
SLOT_DTYPE = np.dtype(
    [("fingerprint", np.uint32), ("negative", np.float32), ("neutral", np.float32), ("positive", np.float32)],
    align=True,
)

_PILOT_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SLOT_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)

type PilotArray = NDArray[np.uint16]
type SlotArray = NDArray[np.void]
type SlotIndexArray = NDArray[np.uint32]
type RowIndexArray = NDArray[np.int32]


class PerfectHashTable:
    """An immutable mapping from each key to its index and its weights.

    Args:
        keys: Hashes of shape (key_count,), in strictly ascending order.
        weights: Shape (key_count, CLASS_COUNT). The default is zeros.

    Raises:
        ValueError: `keys` is not ascending, or is not distributed like hashes.
    """

    def __init__(self, keys: HashArray, weights: NDArray[np.float32] | None = None) -> None:
        if np.any(keys[1:] <= keys[:-1]):
            raise ValueError("keys are not in strictly ascending order")
        self.pilots = np.zeros(len(keys) // KEYS_PER_BUCKET + 1, np.uint16)
        self.slots = np.zeros(int(len(keys) * SLOTS_PER_KEY) + MAX_BUCKET_SIZE, SLOT_DTYPE)
        self._slot_rows = np.full(len(self.slots), -1, np.int32)  # The index in `keys` of each slot's key, or -1.
        if not _assign_slots(keys, self.pilots, self._slot_rows):
            raise ValueError("keys are not uniformly distributed hashes")
        used_slots = np.flatnonzero(self._slot_rows >= 0)
        rows = self._slot_rows[used_slots]
        records = np.zeros(len(rows), SLOT_DTYPE)
        records["fingerprint"] = keys[rows].astype(np.uint32)
        if weights is not None:
            records["negative"], records["neutral"], records["positive"] = weights.take(rows, axis=0).T
        self.slots.put(used_slots, records)

    def find_rows(self, features: Features, count_repeats: bool) -> RowIndexArray:
        """Return the index in `keys` of each feature, or -1 if the table does not contain it.

        If `count_repeats` is false, the result is also -1 for each repeat of a feature within one text.
        """
        return _find_rows(features.keys, features.offsets, self.pilots, self.slots, self._slot_rows, count_repeats)


@inline_kernel
def compute_slot_indexes(keys: HashArray, pilots: PilotArray, slots: SlotArray, slot_indexes: SlotIndexArray) -> None:
    """Set `slot_indexes[i]` to the only slot that can contain `keys[i]`. The caller must compare the fingerprint."""
    for index in range(len(keys)):
        pilot = pilots[reduce_hash(keys[index], len(pilots))]
        slot_indexes[index] = _compute_slot_index(keys[index], pilot, len(slots))


@inline_kernel
def check_and_set_seen(slot_index: int, is_known: bool, seen_bitmap: ByteArray) -> bool:
    """If `is_known`, set the slot's bit in `seen_bitmap` and return its previous value. Otherwise return false."""
    byte_index = np.uint64(slot_index >> 3)
    bit_mask = is_known << (slot_index & 7)
    previous_byte = seen_bitmap[byte_index]
    seen_bitmap[byte_index] = previous_byte | bit_mask
    return bool(previous_byte & bit_mask)


@inline_kernel
def clear_seen_slots(slot_indexes: SlotIndexArray, seen_bitmap: ByteArray) -> None:
    """Reset `seen_bitmap` to zeros for the next text. `slot_indexes` must include every slot that was set."""
    for slot_index in slot_indexes:
        seen_bitmap[np.uint64(slot_index >> 3)] = 0


@inline_kernel
def _compute_slot_index(key: np.uint64, pilot: int, slot_count: int) -> np.uint64:
    return reduce_hash((key ^ np.uint64(pilot) * _PILOT_MULTIPLIER) * _SLOT_MULTIPLIER, slot_count)


@inline_kernel
def _try_pilot(keys: HashArray, start: int, end: int, pilot: int, slot_rows: RowIndexArray) -> bool:
    """Assign a slot to each of `keys[start:end]`. On a collision, restore `slot_rows` and return false."""
    for index in range(start, end):
        slot_index = _compute_slot_index(keys[index], pilot, len(slot_rows))
        if slot_rows[slot_index] >= 0:
            for assigned_index in range(start, index):
                slot_rows[_compute_slot_index(keys[assigned_index], pilot, len(slot_rows))] = -1
            return False
        slot_rows[slot_index] = index
    return True


@kernel
def _assign_slots(keys: HashArray, pilots: PilotArray, slot_rows: RowIndexArray) -> bool:
    """Fill `pilots` (initially 0) and `slot_rows` (initially -1). Return false if a bucket has no valid pilot.

    The largest buckets are assigned first, while the table is nearly empty. Range reduction preserves order, so each
    bucket is a contiguous range of the sorted `keys`.
    """
    offsets = np.zeros(len(pilots) + 1, np.int64)
    for key in keys:
        offsets[reduce_hash(key, len(pilots)) + np.uint64(1)] += 1
    for bucket in range(len(pilots)):
        if offsets[bucket + 1] > MAX_BUCKET_SIZE:
            return False
        offsets[bucket + 1] += offsets[bucket]
    for bucket_size in range(MAX_BUCKET_SIZE, 0, -1):
        for bucket in range(len(pilots)):
            if offsets[bucket + 1] - offsets[bucket] == bucket_size:
                while not _try_pilot(keys, offsets[bucket], offsets[bucket + 1], pilots[bucket], slot_rows):
                    if pilots[bucket] == PILOT_COUNT - 1:
                        return False
                    pilots[bucket] += 1
    return True


@kernel
def _find_rows(
    keys: HashArray,
    offsets: Int64Array,
    pilots: PilotArray,
    slots: SlotArray,
    slot_rows: RowIndexArray,
    count_repeats: bool,
) -> RowIndexArray:
    """Implement `PerfectHashTable.find_rows`. Text i has the features `keys[offsets[i] : offsets[i + 1]]`."""
    slot_indexes = np.empty(len(keys), np.uint32)
    rows = np.empty(len(keys), np.int32)
    seen_bitmap = np.zeros(len(slots) // 8 + 1, np.uint8)
    compute_slot_indexes(keys, pilots, slots, slot_indexes)
    for text_index in range(len(offsets) - 1):
        for index in range(offsets[text_index], offsets[text_index + 1]):
            slot_index = slot_indexes[index]
            is_counted = slots[slot_index]["fingerprint"] == np.uint32(keys[index]) and (
                count_repeats or not check_and_set_seen(slot_index, True, seen_bitmap)
            )
            rows[index] = slot_rows[slot_index] if is_counted else -1
        clear_seen_slots(slot_indexes[offsets[text_index] : offsets[text_index + 1]], seen_bitmap)
    return rows
