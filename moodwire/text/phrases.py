"""Merges each occurrence of a listed phrase into one token, which a model then scores like a word.

An Aho-Corasick automaton of the reversed phrases reads each text backwards. Its state at a token identifies the longest
phrase that starts there, so the time is linear in the token count, whatever the phrases are.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from moodwire.jit.decorators import Int64Array, inline_kernel, kernel
from moodwire.jit.hashing import reduce_hash
from moodwire.text.features import IS_WORD, HashArray
from moodwire.text.scanner import ENDS_CLAUSE, TokenBatch

MAX_PHRASE_CHARACTERS = 1_000_000  # For all phrases of a model together.

_ROOT_STATE = 0  # No transition leads to it, so it also marks an empty slot.
_SLOTS_PER_TRANSITION = 4
_STATE_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class PhraseAutomaton(NamedTuple):
    """The transitions, in a hash table with linear probing, and the attributes of each state.

    Attributes:
        transition_keys: For each slot, the hash of a source state and a token.
        transition_targets: For each slot, the target state.
        failure_states: For each state, the state of its longest proper suffix.
        match_lengths: For each state, the token count of the longest phrase that it matches, or 0.
        match_hashes: For each state, the merged token of that phrase.
    """

    transition_keys: HashArray
    transition_targets: Int64Array
    failure_states: Int64Array
    match_lengths: Int64Array
    match_hashes: HashArray


def build_phrase_automaton(
    phrases: Sequence[str], scan_texts: Callable[[Sequence[str]], TokenBatch]
) -> PhraseAutomaton:
    """Build the automaton of `phrases`, whose tokens `scan_texts` returns."""
    if sum(map(len, phrases)) > MAX_PHRASE_CHARACTERS:
        raise ValueError(f"its phrases have over {MAX_PHRASE_CHARACTERS:,} characters")
    tokens = scan_texts(phrases)
    children: list[dict[int, int]] = [{}]
    match_lengths = np.zeros(len(tokens.hashes) + 1, np.int64)
    match_hashes = np.zeros(len(match_lengths), np.uint64)
    for start, end in pairwise(tokens.offsets.tolist()):
        state = _ROOT_STATE
        for token in reversed(tokens.hashes[start:end].tolist()):
            state = children[state].setdefault(token, len(children))
            if state == len(children):
                children.append({})
        match_lengths[state] = end - start
        match_hashes[state] = _hash_phrase(tokens.hashes[start:end])

    failure_states = [_ROOT_STATE] * len(children)
    queue = deque(children[_ROOT_STATE].values())
    while queue:  # Breadth first, because a failure state is shallower than its source.
        state = queue.popleft()
        if not match_lengths[state]:
            match_lengths[state] = match_lengths[failure_states[state]]
            match_hashes[state] = match_hashes[failure_states[state]]
        for token, child in children[state].items():
            suffix_state = failure_states[state]
            while suffix_state != _ROOT_STATE and token not in children[suffix_state]:
                suffix_state = failure_states[suffix_state]
            failure_states[child] = children[suffix_state].get(token, _ROOT_STATE)
            queue.append(child)

    slot_count = _SLOTS_PER_TRANSITION * len(children)
    automaton = PhraseAutomaton(
        transition_keys=np.zeros(slot_count, np.uint64),
        transition_targets=np.zeros(slot_count, np.int64),
        failure_states=np.array(failure_states, np.int64),
        match_lengths=match_lengths,
        match_hashes=match_hashes,
    )
    transitions = [(state, token, child) for state, row in enumerate(children) for token, child in row.items()]
    _insert_transitions(np.array(transitions, np.uint64).reshape(-1, 3), automaton)
    return automaton


def _hash_phrase(token_hashes: HashArray) -> np.uint64:
    """Return the merged token. It is a word, and it ends a clause if all of its tokens do."""
    digest = hashlib.blake2b(token_hashes.astype("<u8").tobytes(), digest_size=8).digest()
    token = np.uint64(int.from_bytes(digest, "little")) | IS_WORD
    return token | ENDS_CLAUSE if np.all(token_hashes & ENDS_CLAUSE) else token & ~ENDS_CLAUSE


@inline_kernel
def _find_slot(state: int, token: np.uint64, automaton: PhraseAutomaton) -> tuple[int, np.uint64]:
    """Return the slot of the transition from `state` on `token`, or an empty slot, and the transition's key."""
    key = token + np.uint64(state) * _STATE_MULTIPLIER
    slot_count = len(automaton.transition_keys)
    slot = int(np.int64(reduce_hash(key, slot_count)))
    while automaton.transition_targets[slot] != _ROOT_STATE and automaton.transition_keys[slot] != key:
        slot = slot + 1 if slot + 1 < slot_count else 0
    return slot, key


@kernel
def _insert_transitions(transitions: HashArray, automaton: PhraseAutomaton) -> None:
    """Insert each row of `transitions`: a source state, a token and a target state."""
    for row in range(len(transitions)):
        slot, key = _find_slot(transitions[row, 0], transitions[row, 1], automaton)
        automaton.transition_keys[slot] = key
        automaton.transition_targets[slot] = transitions[row, 2]


@inline_kernel
def _advance_state(state: int, token: np.uint64, automaton: PhraseAutomaton) -> int:
    while True:
        target = int(automaton.transition_targets[_find_slot(state, token, automaton)[0]])
        if target != _ROOT_STATE or state == _ROOT_STATE:
            return target
        state = automaton.failure_states[state]


@kernel
def merge_phrases(tokens: TokenBatch, automaton: PhraseAutomaton) -> tuple[TokenBatch, Int64Array]:
    """Replace each leftmost longest match in `tokens` with one token, whose span covers the match.

    Return the merged batch, and the index in it of each of `tokens`.
    """
    token_count = len(tokens.hashes)
    hashes = np.empty(token_count, np.uint64)
    spans = np.empty((token_count, 2), np.int64)
    offsets = np.zeros(len(tokens.offsets), np.int64)
    states = np.empty(token_count, np.int64)
    merged_indexes = np.empty(token_count, np.int64)
    merged_count = 0
    for row in range(len(offsets) - 1):
        start = tokens.offsets[row]
        end = tokens.offsets[row + 1]
        state = int(np.int64(_ROOT_STATE))
        for index in range(end - 1, start - 1, -1):
            state = _advance_state(state, tokens.hashes[index], automaton)
            states[index] = state
        while start < end:
            match_length = automaton.match_lengths[states[start]]
            next_start = min(start + max(match_length, 1), end)
            hashes[merged_count] = automaton.match_hashes[states[start]] if match_length else tokens.hashes[start]
            spans[merged_count, 0] = tokens.spans[start, 0]
            spans[merged_count, 1] = tokens.spans[next_start - 1, 1]
            for index in range(start, next_start):
                merged_indexes[index] = merged_count
            merged_count += 1
            start = next_start
        offsets[row + 1] = merged_count
    return TokenBatch(hashes[:merged_count], offsets, tokens.data, spans[:merged_count], tokens.starts), merged_indexes
