"""A tokenizer that splits texts into whitespace-separated chunks, and caches each chunk's feature keys.

Uncached chunks are tokenized together, as one string with a line per chunk. In tokenized lines, a carriage return
separates tokens, because a token may contain any other whitespace.

Kernels take chunks as an array `edges`, in which chunk i is `data[edges[2 * i] : edges[2 * i + 1]]`.
"""

import re
import secrets
import string
import threading
from collections.abc import Callable, Sequence
from hashlib import blake2s
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moodwire.jit.buffers import copy_bytes, read_uint64_little_endian
from moodwire.jit.columns import BinaryColumn, StringColumn
from moodwire.jit.decorators import ByteArray, Int64Array, inline_kernel, kernel
from moodwire.jit.intrinsics import prefetch_element
from moodwire.jit.utf8 import decode_code_point, is_continuation_byte
from moodwire.text.characters import SPACE_BYTE, build_byte_mask
from moodwire.text.features import IS_WORD, Features, HashArray
from moodwire.text.scanner import pack_texts

type CodePointArray = NDArray[np.int32]

TOKEN_END, LINE_END, _TAB = b"\r\n\t"
KEEP_SURROGATES = "surrogatepass"  # The codec error handler that treats a lone surrogate as a character.

MAX_CHUNK_LENGTH = 120  # In characters. Longer chunks are split, which bounds the time to tokenize one.
INNER_SPACE = 0xFF  # Placeholder for a space that does not end a chunk. This byte never occurs in UTF-8.
IS_WHITESPACE = build_byte_mask("\t\n\v\f\r\x1c\x1d\x1e\x1f ")  # The ASCII separators of `str.split`.
_IS_UNICODE_WHITESPACE = np.array([chr(code_point).isspace() for code_point in range(0x3001)])

CACHE_SLOT_COUNT = 2**20  # At most half are occupied.
CHUNK_BATCH_SIZE = 2**15

# A slot is two int64 words: 96 bits of the chunk's hash, the index of its first key in 24 bits, and its key count in 8.
# A slot is identified by the index of its first word, which is 0 in an empty slot.
_KEY_RANGE_MASK = 0xFFFFFFFF
_HASH_MASK = ~_KEY_RANGE_MASK
_KEY_COUNT_BITS = 8
_KEY_COUNT_MASK = 0xFF
_PRIMARY_MULTIPLIER = 0x2545F4914F6CDD1D
_SECONDARY_MULTIPLIER = 0x5851F42D4C957F2D
_PREFETCH_DISTANCE = 16

_TOKEN_PATTERN = re.compile(b"[^%c%c]+" % (TOKEN_END, LINE_END))
_SURROGATE_PATTERN = re.compile(rb"\xed[\xa0-\xbf].")
_ASCII_PUNCTUATION = string.punctuation.encode()
_UNICODE_PUNCTUATION = "‘’“”„«»–—…¡¿"


def tokenize_words(lines: str) -> bytes:
    """Tokenize for the `counts` recipe: each chunk is one token, in lower case and without punctuation."""
    lines = lines.lower()
    for character in _UNICODE_PUNCTUATION:
        lines = lines.replace(character, "")
    return lines.encode(errors=KEEP_SURROGATES).translate(None, _ASCII_PUNCTUATION)


def to_code_points(text: str) -> CodePointArray:
    """Return the code points of `text` as a read-only array."""
    return np.frombuffer(text.encode("utf-32-le", KEEP_SURROGATES), np.int32)


def from_code_points(code_points: CodePointArray) -> str:
    """Return the string that consists of `code_points`."""
    return str(code_points.data, "utf-32-le", KEEP_SURROGATES)


class _Chunks(NamedTuple):
    """The chunks of a batch. Text i has those with indexes from `offsets[i]` up to `offsets[i + 1]`."""

    data: ByteArray
    edges: Int64Array
    offsets: Int64Array


class CachedTokenizer:
    """A thread-safe tokenizer with a token cache.

    Args:
        tokenize: Converts lines of chunks to the same number of UTF-8 lines of tokens.
        preprocess: Modifies a padded column of texts in place before they are split.

    >>> CachedTokenizer(tokenize_words).get_feature_names("Don't stop - EVER!")
    ['dont', 'stop', 'ever']
    """

    def __init__(
        self, tokenize: Callable[[str], bytes], preprocess: Callable[[BinaryColumn], None] | None = None
    ) -> None:
        self._tokenize = tokenize
        self._preprocess = preprocess
        self._cache = TokenCache(self._tokenize_lines)

    def extract_features(self, texts: Sequence[str]) -> Features:
        """Return the features of `texts`."""
        chunks = self._split_texts(texts)
        keys, key_offsets = self._cache.get_keys(chunks.data, chunks.edges)
        return Features(keys=keys, offsets=key_offsets[chunks.offsets], values=np.ones(len(keys), np.float32))

    def get_feature_names(self, text: str) -> list[str]:
        """Return the tokens of `text`, bypassing the cache."""
        chunks = self._split_texts([text])
        lines = _join_chunks(chunks.data, chunks.edges, np.arange(len(chunks.edges) // 2))
        return [token.decode(errors=KEEP_SURROGATES) for token in _TOKEN_PATTERN.findall(self._tokenize_lines(lines))]

    def _tokenize_lines(self, lines: ByteArray) -> bytes:
        return self._tokenize(str(lines.data, "utf-8", KEEP_SURROGATES))

    def _split_texts(self, texts: Sequence[str]) -> _Chunks:
        if type(texts) is not StringColumn:  # Encode here, because `pack_texts` drops lone surrogates.
            texts = StringColumn(
                BinaryColumn.from_items([str.encode(text, "utf-8", KEEP_SURROGATES) for text in texts])
            )
        column = pack_texts(texts)
        _replace_unicode_whitespace(column.data, column.starts, column.lengths)
        if self._preprocess:
            self._preprocess(column)
        edges, offsets = _split_chunks(column.data, column.starts, column.lengths)
        return _Chunks(data=column.data, edges=edges, offsets=offsets)


class TokenCache:
    """A thread-safe hash table from chunks to their feature keys. It is cleared when it is full.

    Args:
        tokenize: Converts UTF-8 lines of chunks to lines of tokens.
    """

    def __init__(self, tokenize: Callable[[ByteArray], bytes]) -> None:
        self._tokenize = tokenize
        self._lock = threading.Lock()
        # Random seeds prevent crafted collisions.
        self._primary_seed = secrets.randbits(63)
        self._secondary_seed = secrets.randbits(63)
        self._table = np.zeros(2 * CACHE_SLOT_COUNT, np.int64)
        self._keys = np.empty(CACHE_SLOT_COUNT + MAX_CHUNK_LENGTH * CHUNK_BATCH_SIZE, np.uint64)
        self._chunk_count = 0
        self._key_count = 0

    def get_keys(self, data: ByteArray, edges: Int64Array) -> tuple[HashArray, Int64Array]:
        """Return `keys` and `offsets`, such that chunk i has `keys[offsets[i] : offsets[i + 1]]`."""
        offsets = np.zeros(len(edges) // 2 + 1, np.int64)
        key_batches = []
        for start in range(0, len(offsets), CHUNK_BATCH_SIZE):
            with self._lock:
                slots = self._insert_chunks(data, edges[2 * start : 2 * (start + CHUNK_BATCH_SIZE)])
                key_batches.append(_gather_keys(self._table, self._keys, slots, offsets[start:]))
        keys = key_batches[0] if len(key_batches) == 1 else np.concatenate(key_batches)
        return keys, offsets

    def _insert_chunks(self, data: ByteArray, edges: Int64Array) -> Int64Array:
        """Tokenize and store the chunks that are not cached, and return the slots of all chunks."""
        if self._chunk_count + CHUNK_BATCH_SIZE > CACHE_SLOT_COUNT // 2 or self._key_count > CACHE_SLOT_COUNT:
            self._table.fill(0)
            self._chunk_count = 0
            self._key_count = 0
        previous_chunk_count = self._chunk_count
        self._chunk_count = CACHE_SLOT_COUNT  # If this call is interrupted, the next one clears the table.
        slots, new_chunks = _assign_slots(self._table, data, edges, self._primary_seed, self._secondary_seed)
        if len(new_chunks):
            lines = self._tokenize(_join_chunks(data, edges, new_chunks))
            keys = _hash_tokens(lines)
            self._keys[self._key_count : self._key_count + len(keys)] = keys
            line_bytes = np.frombuffer(lines, np.uint8)
            self._key_count = _store_key_ranges(self._table, self._key_count, slots[new_chunks], line_bytes)
        self._chunk_count = previous_chunk_count + len(new_chunks)
        return slots


def _hash_tokens(lines: bytes) -> HashArray:
    """Return the keys that stored models use: the 8-byte BLAKE2s digest of each token without its surrogates."""
    tokens = _TOKEN_PATTERN.findall(lines)
    if _SURROGATE_PATTERN.search(lines):
        tokens = [_SURROGATE_PATTERN.sub(b"", token) for token in tokens]
    digests = b"".join([blake2s(token, digest_size=8).digest() for token in tokens])
    return np.frombuffer(digests, np.uint64) | IS_WORD


@kernel
def _replace_unicode_whitespace(data: ByteArray, starts: Int64Array, lengths: Int64Array) -> None:
    """Overwrite non-ASCII whitespace with tabs, so that IS_WHITESPACE can classify single bytes."""
    for row in range(len(starts)):
        start = starts[row]
        end = start + lengths[row]
        combined_bits = np.uint8(0)
        for offset in range(start, end):
            combined_bits = np.uint8(combined_bits | data[np.uint64(offset)])
        if combined_bits < 0x80:
            continue
        for offset in range(start, end):
            if data[np.uint64(offset)] >= 0xC0:
                code_point, next_offset = decode_code_point(data, offset, end)
                if code_point < len(_IS_UNICODE_WHITESPACE) and _IS_UNICODE_WHITESPACE[code_point]:
                    for index in range(offset, next_offset):
                        data[index] = _TAB


@kernel
def _split_chunks(data: ByteArray, starts: Int64Array, lengths: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Split a column's texts at whitespace, and return the `edges` and `offsets` of `_Chunks`."""
    edges = np.empty(len(data) + 2 * len(starts) + 2, np.int64)
    offsets = np.zeros(len(starts) + 1, np.int64)
    edge_count = 0
    for row in range(len(starts)):
        start = starts[row]
        end = start + lengths[row]
        first_edge = edge_count
        was_whitespace = True
        for offset in range(start, end):  # Branchless, because word boundaries are unpredictable.
            is_whitespace = IS_WHITESPACE[data[np.uint64(offset)]]
            edges[np.uint64(edge_count)] = offset
            edge_count += is_whitespace != was_whitespace
            was_whitespace = is_whitespace
        edges[edge_count] = end
        edge_count += not was_whitespace
        if end - start > MAX_CHUNK_LENGTH:
            for index in range(first_edge, edge_count, 2):
                if edges[index + 1] - edges[index] > MAX_CHUNK_LENGTH:
                    edge_count = _split_with_length_limit(data, edges[index], end, edges, index)
                    break
        offsets[row + 1] = edge_count // 2
    return edges[:edge_count], offsets


@inline_kernel
def _split_with_length_limit(data: ByteArray, offset: int, end: int, edges: Int64Array, edge_count: int) -> int:
    """Append chunks of up to MAX_CHUNK_LENGTH characters from `data[offset:end]`, and return the new `edge_count`."""
    while offset < end:
        chunk_start = offset
        character_count = 0
        while (
            offset < end
            and not IS_WHITESPACE[data[offset]]
            and (character_count < MAX_CHUNK_LENGTH or is_continuation_byte(data[offset]))
        ):
            character_count += not is_continuation_byte(data[offset])
            offset += 1
        if offset == chunk_start:
            offset += 1
        else:
            edges[edge_count] = chunk_start
            edges[edge_count + 1] = offset
            edge_count += 2
    return edge_count


@kernel
def _join_chunks(data: ByteArray, edges: Int64Array, chunk_indexes: Int64Array) -> ByteArray:
    """Return one line for each of `chunk_indexes`, with INNER_SPACE converted back to a space."""
    size = 0
    for chunk in chunk_indexes:
        size += edges[2 * chunk + 1] - edges[2 * chunk] + 1
    lines = np.empty(size, np.uint8)
    offset = 0
    for chunk in chunk_indexes:
        offset = copy_bytes(lines, offset, data, edges[2 * chunk], edges[2 * chunk + 1] - edges[2 * chunk])
        lines[offset] = LINE_END
        offset += 1
    for offset in range(size):
        lines[offset] = SPACE_BYTE if lines[offset] == INNER_SPACE else lines[offset]
    return lines


@inline_kernel
def _mix_hash(state: int, multiplier: int) -> int:
    state *= multiplier
    state = (state ^ state >> 32 & 0xFFFFFFFF) * multiplier
    return state ^ state >> 32 & 0xFFFFFFFF


@kernel
def _assign_slots(
    table: Int64Array, data: ByteArray, edges: Int64Array, primary_seed: int, secondary_seed: int
) -> tuple[Int64Array, Int64Array]:
    """Find or insert each chunk's hash with linear probing. Return the slots, and the indexes of inserted chunks."""
    chunk_count = len(edges) // 2
    primary_hashes = np.zeros(chunk_count + _PREFETCH_DISTANCE, np.int64)
    secondary_hashes = np.empty(chunk_count, np.int64)
    for chunk in range(chunk_count):
        end = edges[2 * chunk + 1]
        primary = primary_seed
        secondary = secondary_seed
        for offset in range(edges[2 * chunk], end + 1, 8):
            # A terminator bit follows the last byte, because a chunk may end in NUL bytes.
            terminator = 1 << 8 * (end - offset) if end - offset < 8 else 0
            block = int(np.int64(read_uint64_little_endian(data, offset))) & terminator - 1 | terminator
            primary = _mix_hash(primary ^ block, _PRIMARY_MULTIPLIER)
            secondary = _mix_hash(secondary ^ block, _SECONDARY_MULTIPLIER)
        primary_hashes[chunk] = primary | 1
        secondary_hashes[chunk] = secondary & _HASH_MASK

    slot_mask = len(table) - 2
    slots = np.empty(chunk_count, np.int64)
    new_chunks = np.empty(chunk_count, np.int64)
    new_count = 0
    for chunk in range(chunk_count):
        prefetch_element(table, primary_hashes[chunk + _PREFETCH_DISTANCE] & slot_mask)
        primary = primary_hashes[chunk]
        secondary = secondary_hashes[chunk]
        slot = primary & slot_mask
        while table[slot] != primary or table[slot + 1] & _HASH_MASK != secondary:
            if table[slot] == 0:
                table[slot] = primary
                table[slot + 1] = secondary
                new_chunks[new_count] = chunk
                new_count += 1
            else:
                slot = slot + 2 & slot_mask
        slots[chunk] = slot
    return slots, new_chunks[:new_count]


@kernel
def _store_key_ranges(table: Int64Array, key_count: int, slots: Int64Array, lines: ByteArray) -> int:
    """Assign to `slots[i]` one key index per token of line i, starting at `key_count`. Return the new `key_count`."""
    offset = 0
    for slot in slots:
        first_key = key_count
        is_line_end = False
        while not is_line_end:
            token_start = offset
            while lines[offset] != TOKEN_END and lines[offset] != LINE_END:
                offset += 1
            key_count += offset > token_start
            is_line_end = lines[offset] == LINE_END
            offset += 1
        table[slot + 1] |= first_key << _KEY_COUNT_BITS | key_count - first_key
    return key_count


@kernel
def _gather_keys(table: Int64Array, keys: HashArray, slots: Int64Array, offsets: Int64Array) -> HashArray:
    """Concatenate the keys of `slots`, and fill `offsets[1:]` with cumulative key counts added to `offsets[0]`."""
    key_ranges = np.zeros(len(slots) + _PREFETCH_DISTANCE, np.int64)
    for chunk in range(len(slots)):
        key_ranges[chunk] = table[np.uint64(slots[chunk] + 1)] & _KEY_RANGE_MASK
        offsets[chunk + 1] = offsets[chunk] + (key_ranges[chunk] & _KEY_COUNT_MASK)
    output = np.empty(offsets[len(slots)] - offsets[0] + 1, np.uint64)
    for chunk in range(len(slots)):
        prefetch_element(keys, key_ranges[chunk + _PREFETCH_DISTANCE] >> _KEY_COUNT_BITS)
        first_key = key_ranges[chunk] >> _KEY_COUNT_BITS
        output_offset = offsets[chunk] - offsets[0]
        output[np.uint64(output_offset)] = keys[np.uint64(first_key)]  # Even for a chunk without keys: no branch.
        for index in range(1, key_ranges[chunk] & _KEY_COUNT_MASK):
            output[output_offset + index] = keys[first_key + index]
    return output[:-1]
