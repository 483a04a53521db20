"""Resolves term matches into the occurrences of each subject: applies minus terms, and merges overlapping matches."""

import numpy as np
from numpy.typing import NDArray

from moodwire.jit.decorators import RecordArray, inline_kernel, kernel
from moodwire.subjects.term_index import (
    EXCLUDE_MENTION_ENTRY,
    EXCLUDE_TEXT_ENTRY,
    MATCH_ENTRY,
    TermIndex,
    find_term_matches,
)
from moodwire.text.scanner import TokenBatch

MAX_OCCURRENCES = 32  # Per subject and text. Later occurrences are ignored.

# The half-open range of a batch's tokens that names a subject.
OCCURRENCE_DTYPE = np.dtype(
    [("text", np.int64), ("subject", np.int64), ("first_token", np.int64), ("end_token", np.int64)], align=True
)

# Text and token indexes only increase during a batch, so this state needs no reset between texts.
_SUBJECT_STATE_DTYPE = np.dtype(
    [
        ("excluded_text", np.int64),  # The last text that a minus term excluded.
        ("excluded_end_token", np.int64),  # Matches that end at or before this token index are excluded.
        ("last_text", np.int64),
        ("last_occurrence", np.int64),
        ("occurrence_count", np.int64),  # In "last_text".
    ],
    align=True,
)
_UNSET = -1


def find_occurrences(tokens: TokenBatch, term_index: TermIndex, subject_count: int) -> RecordArray:
    """Return OCCURRENCE_DTYPE records, sorted by first token. The records of one subject do not overlap."""
    matches = find_term_matches(tokens, term_index)
    return _resolve_matches(term_index, matches, subject_count) if len(matches) else np.empty(0, OCCURRENCE_DTYPE)


@kernel
def _resolve_matches(term_index: TermIndex, matches: RecordArray, subject_count: int) -> RecordArray:
    first_tokens = matches["first_token"]
    if (first_tokens[1:] < first_tokens[:-1]).any():  # Only matches inside a hashtag can be out of order.
        matches = matches[np.argsort(first_tokens, kind="mergesort")]
    is_term_seen = np.zeros(len(term_index.entry_types), np.bool_)  # In the current text, by a term's first entry.
    states = np.empty(subject_count, _SUBJECT_STATE_DTYPE)
    capacity = len(matches)
    while True:  # Several subjects can have the same term, so there can be more occurrences than matches.
        occurrences = np.empty(capacity, OCCURRENCE_DTYPE)
        occurrence_count = _fill_occurrences(term_index, matches, is_term_seen, states, occurrences)
        if occurrence_count >= 0:
            return occurrences[:occurrence_count]
        capacity *= 4


@inline_kernel
def _fill_occurrences(
    term_index: TermIndex,
    matches: RecordArray,
    is_term_seen: NDArray[np.bool_],
    states: RecordArray,
    occurrences: RecordArray,
) -> int:
    """Fill `occurrences`, and return their count, or -1 if its capacity is insufficient."""
    for subject in range(len(states)):
        state = states[subject]
        state["excluded_text"] = state["excluded_end_token"] = state["last_text"] = _UNSET
    occurrence_count = next_exclusion = 0
    for match_index in range(len(matches)):
        match = matches[match_index]
        text = match["text"]
        end_token = match["first_token"] + match["token_count"]
        if match_index == 0 or text != matches[match_index - 1]["text"]:
            _apply_text_exclusions(term_index, matches, match_index, is_term_seen, states)
        while next_exclusion < len(matches) and matches[next_exclusion]["first_token"] <= match["first_token"]:
            _apply_exclusions(term_index, matches[next_exclusion], EXCLUDE_MENTION_ENTRY, states)
            next_exclusion += 1
        for entry in range(_find_first_entry(term_index, match, MATCH_ENTRY), match["end_entry"]):
            state = states[term_index.subjects[entry]]
            if state["excluded_text"] == text or state["excluded_end_token"] >= end_token:
                continue
            if state["last_text"] != text:
                state["last_text"] = text
                state["occurrence_count"] = 0
            elif occurrences[state["last_occurrence"]]["end_token"] > match["first_token"]:
                previous = occurrences[state["last_occurrence"]]
                previous["end_token"] = max(previous["end_token"], end_token)
                continue
            if state["occurrence_count"] == MAX_OCCURRENCES:
                continue
            if occurrence_count == len(occurrences):
                return -1
            occurrence = occurrences[occurrence_count]
            occurrence["text"] = text
            occurrence["subject"] = term_index.subjects[entry]
            occurrence["first_token"] = match["first_token"]
            occurrence["end_token"] = end_token
            state["last_occurrence"] = occurrence_count
            state["occurrence_count"] += 1
            occurrence_count += 1
    return occurrence_count


@inline_kernel
def _find_first_entry(term_index: TermIndex, match: np.void, entry_type: int) -> int:
    """Bisect for the first entry of `match` with a type of at least `entry_type`. A term can have many subjects."""
    low = match["first_entry"]
    high = match["end_entry"]
    while low < high:
        middle = (low + high) >> 1
        if term_index.entry_types[middle] < entry_type:
            low = middle + 1
        else:
            high = middle
    return int(low)


@inline_kernel
def _apply_exclusions(term_index: TermIndex, match: np.void, entry_type: int, states: RecordArray) -> None:
    """Record the exclusion for each subject that has the matched term as a minus term of `entry_type`."""
    first_entry = _find_first_entry(term_index, match, entry_type)
    for entry in range(first_entry, _find_first_entry(term_index, match, entry_type + 1)):
        state = states[term_index.subjects[entry]]
        if entry_type == EXCLUDE_TEXT_ENTRY:
            state["excluded_text"] = match["text"]
        else:
            state["excluded_end_token"] = max(state["excluded_end_token"], match["first_token"] + match["token_count"])


@inline_kernel
def _apply_text_exclusions(
    term_index: TermIndex, matches: RecordArray, first_match: int, is_term_seen: NDArray[np.bool_], states: RecordArray
) -> None:
    """Apply each distinct term's text exclusions once, for the text of `first_match`. `is_term_seen` stays false."""
    end_match = first_match
    while end_match < len(matches) and matches[end_match]["text"] == matches[first_match]["text"]:
        match = matches[end_match]
        if not is_term_seen[match["first_entry"]]:
            is_term_seen[match["first_entry"]] = True
            _apply_exclusions(term_index, match, EXCLUDE_TEXT_ENTRY, states)
        end_match += 1
    for index in range(first_match, end_match):
        is_term_seen[matches[index]["first_entry"]] = False
