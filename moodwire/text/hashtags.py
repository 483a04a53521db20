"""Splits a lower-case compound hashtag into the most probable sequence of words of one language.

The word list is independent of any model, so training, scoring and a transformer all get the same words.
"""

import unicodedata
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moodwire.jit.decorators import ByteArray, Int64Array, RecordArray, inline_kernel, kernel
from moodwire.jit.intrinsics import count_set_bits, prefetch_element
from moodwire.jit.utf8 import decode_code_point
from moodwire.text.characters import DIGIT, read_normalized_character

# Inserted between the words. It is whitespace to the scanner and to `str.split`, but subjects match across it.
WORD_SEPARATOR = 0x1F

TRIE_PATH = Path(__file__).parents[1] / "data" / "hashtag-words.npz"
LANGUAGES = ("en", "es", "fr", "de", "pt", "it")
WORD_BIT = 26
COST_SCALE = 8  # A cost is -log10(probability) times this.

# One integer has a lane for each language, so that one operation adds or compares all of them (SWAR).
LANE_BITS = 10
_MAX_COST = 255
ABSENT_COST = _MAX_COST + 1  # The sum of the two does not reach a lane's highest bit.
_LANE_MASK = (1 << LANE_BITS) - 1
_EACH_LANE = sum(1 << LANE_BITS * language for language in range(len(LANGUAGES)))
_GUARD_BITS = _EACH_LANE << LANE_BITS - 1

MIN_LETTERS = 5
MAX_LETTERS = 48
MAX_WORDS = 8
_GROUP_LETTERS = 640  # Hashtags are searched in groups of about this many letters.
_NON_ENGLISH_COST = 12  # The prior, without which "#notafan" is the Spanish "nota fan".
# The cost of the alternative, that the hashtag is one unlisted word, such as a name.
_UNLISTED_WORD_COST = 26
_UNLISTED_LETTER_COST = 8

_NO_LETTER = 32  # No mask has this bit.
_ALPHABET_END = 0x180

# The state before a letter of a hashtag, or after its last. `costs` has the lowest cost of the preceding letters in
# each language, and `word_lengths` the length of the last word on that path.
_POSITION_DTYPE = np.dtype([(name, np.int64) for name in ("letter", "offset", "costs", "word_lengths")], align=True)


def _get_letter_index(character: str) -> int:
    base = unicodedata.normalize("NFD", character.replace("ß", "s"))[0]
    return ord(base) - ord("a") if "a" <= base <= "z" else _NO_LETTER


# The index in the alphabet of each lower-case Latin letter, without its accent.
LETTER_INDEXES = np.array([_get_letter_index(chr(code_point)) for code_point in range(_ALPHABET_END + 1)], np.uint8)


class WordTrie(NamedTuple):
    """A trie of words without accents. Node 0 is the root, and groups of siblings are in depth-first order.

    Attributes:
        nodes: Shape (node_count, 2): a mask, with WORD_BIT and a bit for each letter that has a child, and the first
            child.
        costs: For each node, a lane with the cost of its word in each of LANGUAGES, or ABSENT_COST.
    """

    nodes: NDArray[np.uint32]
    costs: Int64Array


EMPTY_TRIE = WordTrie(np.empty((0, 2), np.uint32), np.empty(0, np.int64))


@cache
def load_word_trie() -> WordTrie:
    """Load the trie that scripts/hashtag_words.py wrote."""
    with np.load(TRIE_PATH) as file:
        first_children = file["child_offsets"] + np.arange(len(file["masks"]), dtype=np.uint32)
        return WordTrie(np.column_stack([file["masks"], first_children]), file["costs"])


@kernel
def find_hashtag_splits(data: ByteArray, starts: Int64Array, trie: WordTrie) -> Int64Array:
    """Return the ascending offsets in `data` at which a hashtag's second and later words start.

    Args:
        data: Texts from `copy_with_padding`, each of which is followed by a space.
        starts: The ascending offsets of the hashtags' first letters.
        trie: The words.
    """
    position_count = min(len(starts) * (MAX_LETTERS + 1), _GROUP_LETTERS + MAX_LETTERS + 1)
    positions = np.empty(position_count + 1, _POSITION_DTYPE)
    children = np.empty(position_count, np.int64)
    ends = np.empty(position_count, np.int64)
    # A hashtag has at most one search item for each pair of its positions.
    queue = np.empty(position_count * (MAX_LETTERS // 2 + 1) + 1, np.int64)
    words = np.empty_like(queue)
    splits = np.empty(len(starts) * MAX_WORDS, np.int64)
    split_count = next_index = 0
    while next_index < len(starts):
        hashtag_count, next_index = _read_hashtags(data, starts, next_index, positions, queue, ends)
        for index in range(_find_words(hashtag_count, trie, positions, queue, children, words)):
            _relax_word(words[index], trie, positions)
        for index in range(hashtag_count):
            split_count = _append_splits(_unpack_item(queue[index])[1], ends[index], positions, splits, split_count)
    return splits[:split_count]


@inline_kernel
def _pack_item(node: int, start: int, end: int) -> int:
    """Pack a search item: the letters from position `start` to `end` lead to `node`."""
    return node << 32 | start << 16 | end


@inline_kernel
def _unpack_item(item: int) -> tuple[int, int, int]:
    return item >> 32, item >> 16 & 0xFFFF, item & 0xFFFF


@inline_kernel
def _read_hashtags(
    data: ByteArray, starts: Int64Array, next_index: int, positions: RecordArray, queue: Int64Array, ends: Int64Array
) -> tuple[int, int]:
    """Read a group of hashtags from `starts[next_index]` on. Return the count of eligible ones, and the next index.

    Each eligible hashtag gets its `positions`, a search item in `queue` and an end position in `ends`.
    """
    hashtag_count = start = 0
    while next_index < len(starts) and start < _GROUP_LETTERS:
        offset = starts[next_index]
        next_index += 1
        for end in range(start, start + MAX_LETTERS + 1):
            code_point, next_offset = decode_code_point(data, offset, len(data))
            position = positions[np.uint64(end)]
            position["letter"] = LETTER_INDEXES[np.uint64(min(code_point, _ALPHABET_END))]
            position["offset"] = offset
            position["costs"] = _MAX_COST * _EACH_LANE
            if position["letter"] == _NO_LETTER:
                if end - start >= MIN_LETTERS and read_normalized_character(data, offset, len(data))[1] > DIGIT:
                    positions[start]["costs"] = _NON_ENGLISH_COST * (_EACH_LANE - 1)
                    queue[hashtag_count] = _pack_item(0, start, start)
                    ends[hashtag_count] = end
                    hashtag_count += 1
                    start = end + 1
                break
            offset = next_offset
    return hashtag_count, next_index


@inline_kernel
def _find_words(
    item_count: int, trie: WordTrie, positions: RecordArray, queue: Int64Array, children: Int64Array, words: Int64Array
) -> int:
    """Write to `words` each word that starts a hashtag or follows another word, and return their count.

    The search is breadth-first over all hashtags, so that cache misses overlap, and a hashtag's words are sorted by
    their end. Within a level, the items' ends ascend. The loops are branchless: an item that is not counted is
    overwritten.
    """
    level_start = word_count = 0
    while level_start < item_count:
        child_count = _find_children(queue[level_start:item_count], trie, positions, children)
        level_start = item_count
        last_word_end = 0
        for item in children[:child_count]:
            node, _, end = _unpack_item(item)
            is_word = int(np.int64(trie.nodes[np.uint64(node), 0])) >> WORD_BIT
            words[np.uint64(word_count)] = queue[np.uint64(item_count)] = item
            word_count += is_word
            prefetch_element(trie.costs, node * is_word)
            queue[np.uint64(item_count + 1)] = _pack_item(0, end, end)  # Counted after the first word with this end.
            item_count += 1 + (is_word & (end != last_word_end))
            last_word_end = max(last_word_end, end * is_word)
    return word_count


@inline_kernel
def _find_children(items: Int64Array, trie: WordTrie, positions: RecordArray, children: Int64Array) -> int:
    """Write to `children` each of `items` that its next letter extends, prefetch their nodes, and return the count."""
    child_count = 0
    for item in items:
        node, start, end = _unpack_item(item)
        letter = positions[np.uint64(end)]["letter"]
        mask = np.int64(trie.nodes[np.uint64(node), 0])
        has_child = mask >> letter & 1
        child = trie.nodes[np.uint64(node), 1] + count_set_bits(mask & (1 << letter) - 1)
        prefetch_element(trie.nodes, 2 * child * has_child)
        children[np.uint64(child_count)] = _pack_item(child, start, end + 1)
        child_count += has_child
    return child_count


@inline_kernel
def _relax_word(word: int, trie: WordTrie, positions: RecordArray) -> None:
    """Make `word` the last word before its end in each language in which that is cheaper (a Viterbi step)."""
    node, start, end = _unpack_item(word)
    position = positions[np.uint64(end)]
    costs = positions[np.uint64(start)]["costs"] + trie.costs[np.uint64(node)]
    is_cheaper = ((position["costs"] | _GUARD_BITS) - costs & _GUARD_BITS) >> LANE_BITS - 1
    lane_mask = is_cheaper * _LANE_MASK
    position["costs"] = costs & lane_mask | position["costs"] & ~lane_mask
    position["word_lengths"] = (end - start) * is_cheaper | position["word_lengths"] & ~lane_mask


@inline_kernel
def _append_splits(start: int, end: int, positions: RecordArray, splits: Int64Array, split_count: int) -> int:
    """Append the splits of the hashtag from position `start` to `end`, and return the new `split_count`."""
    best = _MAX_COST << 8  # A cost, and in the low byte the shift of its lane.
    for shift in range(0, len(LANGUAGES) * LANE_BITS, LANE_BITS):
        best = min(best, (positions[end]["costs"] >> shift & _LANE_MASK) << 8 | shift)
    if best >> 8 >= min(_UNLISTED_WORD_COST + _UNLISTED_LETTER_COST * (end - start), _MAX_COST):
        return split_count
    for count in range(MAX_WORDS):
        end -= positions[end]["word_lengths"] >> (best & 0xFF) & _LANE_MASK
        if end == start:
            for index in range(count // 2):
                first, last = split_count + index, split_count + count - 1 - index
                splits[first], splits[last] = splits[last], splits[first]
            return split_count + count
        splits[split_count + count] = positions[end]["offset"]
    return split_count
