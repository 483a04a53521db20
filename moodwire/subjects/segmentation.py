"""Finds the context of each occurrence of a subject, for a linear model: its phrase, and the clause around that.

Clauses end at sentence ends and contrast words. Phrases also end at commas, "and", and a "with" that follows a
subject. A text that names only one subject is split at contrast words alone.
"""

from typing import NamedTuple, cast

import numpy as np

from moodwire.jit.buffers import contains_byte
from moodwire.jit.columns import BinaryColumn
from moodwire.jit.decorators import ByteArray, Int64Array, RecordArray, inline_kernel, kernel
from moodwire.subjects.term_index import HANDLE_TOKEN, continues_hashtag, starts_hashtag
from moodwire.text.characters import IS_LOWERCASE, IS_UPPERCASE
from moodwire.text.features import IS_WORD
from moodwire.text.ngrams import NO_TOKEN_CLASS, TokenClassTable, get_token_class
from moodwire.text.scanner import ENDS_CLAUSE, TokenBatch

FULL_TEXT_SPAN = -1  # The span index of a phrase or clause that is its entire text, which has already been scored.
PHRASE_ROW, CLAUSE_ROW = range(2)

_SEGMENT_DTYPE = np.dtype([("end_token", np.int64), ("span_index", np.int64)], align=True)

# The boundary before a token, in increasing strength.
NO_BOUNDARY, PHRASE_BOUNDARY, CLAUSE_BOUNDARY, SENTENCE_BOUNDARY, TEXT_BOUNDARY = range(5)
# A token's tag in BIO encoding. Tokens outside any matched term have 0.
BEGINS_TERM, INSIDE_TERM = 1, 2

# Token classes of discourse markers.
_DOT, _TERMINATOR, _SEPARATOR, _AND, _WITH, _BUT, _ALTHOUGH, _WHILE, _THAN = range(1, 10)
_QUANTIFIER, _PRONOUN, _ABBREVIATION = range(10, 13)
DISCOURSE_MARKERS = TokenClassTable.from_words(
    {
        _DOT: ["."],
        _TERMINATOR: ["! !! ? ?? ; 。 |"],
        _SEPARATOR: [", .. … : - -- ( ) 、"],
        _AND: ["and"],
        _WITH: ["with"],
        _BUT: ["but except"],
        _ALTHOUGH: ["although whereas unlike despite"],
        _WHILE: ["while though however yet"],  # These can be adverbs or nouns: "yet another scam", "for a while".
        _THAN: ["than"],
        _QUANTIFIER: ["nothing anything everything"],  # "Nothing but problems" is not a contrast.
        _PRONOUN: ["it it's its they they're they've them their"],
        _ABBREVIATION: ["mr mrs ms dr st vs"],
    }
)
_NEWLINE, _HYPHEN = b"\n-"


class ContextSpans(NamedTuple):
    """The contexts of a batch's occurrences.

    Attributes:
        span_indexes: Each occurrence's span index in the rows PHRASE_ROW and CLAUSE_ROW.
        span_texts: The text of each span index. A span occurs once, even if it mentions several subjects.
    """

    span_indexes: Int64Array
    span_texts: list[str]


def find_context_spans(tokens: TokenBatch, occurrences: RecordArray) -> ContextSpans:
    """Return the phrase and the clause of each of the OCCURRENCE_DTYPE records `occurrences`."""
    span_indexes, spans = _locate_context_spans(tokens, occurrences, DISCOURSE_MARKERS)
    return ContextSpans(span_indexes, list(map(bytes.decode, cast(list[bytes], spans.to_list()))))


@kernel
def _locate_context_spans(
    tokens: TokenBatch, occurrences: RecordArray, marker_table: TokenClassTable
) -> tuple[Int64Array, BinaryColumn]:
    """Return the span indexes of the phrases and of the clauses, and the spans as a column over `tokens.data`."""
    token_count = len(tokens.hashes)
    occurrence_count = len(occurrences)
    term_tags = np.zeros(token_count, np.uint8)
    markers = np.empty(token_count, np.uint8)
    boundaries = np.empty(token_count, np.uint8)
    last_phrase = np.empty(1, _SEGMENT_DTYPE)
    last_clause = np.empty(1, _SEGMENT_DTYPE)
    last_phrase[0]["end_token"] = last_clause[0]["end_token"] = 0
    spans = BinaryColumn(
        tokens.data, np.empty(2 * occurrence_count, np.int64), np.empty(2 * occurrence_count, np.int64)
    )
    span_indexes = np.empty((2, occurrence_count), np.int64)
    _tag_term_tokens(occurrences, term_tags)

    span_count = 0
    has_one_subject = False
    for index in range(occurrence_count):
        occurrence = occurrences[index]
        if index == 0 or occurrence["text"] != occurrences[index - 1]["text"]:
            has_one_subject = _has_one_subject(occurrences, index)
            _find_boundaries(tokens, occurrence["text"], has_one_subject, term_tags, marker_table, markers, boundaries)
        phrase_boundary = CLAUSE_BOUNDARY if has_one_subject else PHRASE_BOUNDARY
        span_count = _append_span(tokens, occurrence, boundaries, CLAUSE_BOUNDARY, last_clause[0], spans, span_count)
        span_count = _append_span(tokens, occurrence, boundaries, phrase_boundary, last_phrase[0], spans, span_count)
        span_indexes[PHRASE_ROW, index] = last_phrase[0]["span_index"]
        span_indexes[CLAUSE_ROW, index] = last_clause[0]["span_index"]
    return span_indexes, BinaryColumn(spans.data, spans.starts[:span_count], spans.lengths[:span_count])


@inline_kernel
def _tag_term_tokens(occurrences: RecordArray, term_tags: ByteArray) -> None:
    """Set BEGINS_TERM or INSIDE_TERM for the tokens of each occurrence."""
    for occurrence_index in range(len(occurrences)):
        occurrence = occurrences[occurrence_index]
        term_tags[occurrence["first_token"]] = max(term_tags[occurrence["first_token"]], BEGINS_TERM)
        for index in range(occurrence["first_token"] + 1, occurrence["end_token"]):
            term_tags[index] = INSIDE_TERM


@inline_kernel
def _has_one_subject(occurrences: RecordArray, first_index: int) -> bool:
    """Return whether the text of `first_index` names one subject. Of overlapping occurrences, only the first counts."""
    first_occurrence = occurrences[first_index]
    end_token = 0
    for index in range(first_index, len(occurrences)):
        occurrence = occurrences[index]
        if occurrence["text"] != first_occurrence["text"]:
            break
        if occurrence["first_token"] >= end_token and occurrence["subject"] != first_occurrence["subject"]:
            return False
        end_token = max(end_token, occurrence["end_token"])
    return True


@inline_kernel
def _append_span(
    tokens: TokenBatch,
    occurrence: np.void,
    boundaries: ByteArray,
    min_boundary: int,
    last_segment: np.void,
    spans: BinaryColumn,
    span_count: int,
) -> int:
    """Store the segment in which `occurrence` starts in `last_segment`, and append its span unless it is redundant.

    Segments are separated by boundaries of `min_boundary` or more.

    Returns:
        The new `span_count`.
    """
    text = occurrence["text"]
    first_token = occurrence["first_token"]
    if first_token < last_segment["end_token"]:
        return span_count
    text_end = tokens.offsets[text + 1]
    end_token = first_token + 1
    while boundaries[first_token] < min_boundary:
        first_token -= 1
    while end_token < text_end and boundaries[end_token] < min_boundary:
        end_token += 1
    last_segment["end_token"] = end_token
    if end_token - first_token == text_end - tokens.offsets[text]:
        last_segment["span_index"] = FULL_TEXT_SPAN
        return span_count
    start = tokens.spans[first_token, 0] - starts_hashtag(tokens, text, first_token)
    length = tokens.spans[end_token - 1, 1] - start
    if span_count and spans.starts[span_count - 1] == start and spans.lengths[span_count - 1] == length:
        last_segment["span_index"] = span_count - 1  # The phrase is its entire clause.
        return span_count
    spans.starts[span_count] = start
    spans.lengths[span_count] = length
    last_segment["span_index"] = span_count
    return span_count + 1


@inline_kernel
def _find_boundaries(
    tokens: TokenBatch,
    text: int,
    has_one_subject: bool,
    term_tags: ByteArray,
    marker_table: TokenClassTable,
    markers: ByteArray,
    boundaries: ByteArray,
) -> None:
    """Write the boundary before each token of one text. All arrays have one element per token of the batch.

    Args:
        tokens: The batch.
        text: The index of the text.
        has_one_subject: If true, only a contrast ends a clause, and a sentence end is a PHRASE_BOUNDARY.
        term_tags: BEGINS_TERM, INSIDE_TERM or 0.
        marker_table: DISCOURSE_MARKERS.
        markers: Scratch space for token classes.
        boundaries: The output.
    """
    start = tokens.offsets[text]
    end = tokens.offsets[text + 1]
    for index in range(start, end):
        markers[index] = NO_TOKEN_CLASS if term_tags[index] else get_token_class(tokens.hashes[index], marker_table)
    _set_initial_boundaries(tokens, start, end, has_one_subject, term_tags, markers, boundaries)
    _merge_name_only_segments(tokens, text, term_tags, boundaries)
    _merge_coreferent_clauses(start, end, term_tags, markers, boundaries)


@inline_kernel
def _set_initial_boundaries(
    tokens: TokenBatch,
    start: int,
    end: int,
    has_one_subject: bool,
    term_tags: ByteArray,
    markers: ByteArray,
    boundaries: ByteArray,
) -> None:
    """Set boundaries from markers. Each is deferred to the next word, so trailing punctuation and emoji precede it."""
    pending_boundary = TEXT_BOUNDARY
    in_concession = False
    phrase_start = start
    last_term = -1
    for index in range(start, end):
        token = tokens.hashes[index]
        marker = markers[index]
        previous_marker = markers[index - 1] if index > start else NO_TOKEN_CLASS
        next_marker = markers[index + 1] if index + 1 < end else _TERMINATOR
        if index > start and _starts_line(tokens, index):
            pending_boundary = max(pending_boundary, SENTENCE_BOUNDARY)
        boundaries[index] = NO_BOUNDARY
        if term_tags[index]:
            last_term = index
        if token & ENDS_CLAUSE and token != HANDLE_TOKEN and term_tags[index] != BEGINS_TERM:
            if start < index < end - 1 and not term_tags[index]:
                pending_boundary = max(pending_boundary, _classify_punctuation(tokens, index, marker, previous_marker))
            continue
        boundary = pending_boundary
        pending_boundary = NO_BOUNDARY
        starts_sentence = boundary >= SENTENCE_BOUNDARY
        is_contrast = in_concession and boundary != NO_BOUNDARY  # "Although the food is good, ..." ends at its comma.
        in_concession &= not is_contrast
        if (marker == _BUT and previous_marker != _QUANTIFIER) or marker == _ALTHOUGH:
            is_contrast = True
        elif marker == _WHILE:
            is_contrast |= starts_sentence or (boundary != NO_BOUNDARY and next_marker != _SEPARATOR)
        elif marker == _THAN:
            is_contrast |= index + 1 < end and term_tags[index + 1] != 0
        in_concession |= starts_sentence and marker in (_ALTHOUGH, _WHILE) and next_marker != _SEPARATOR
        if term_tags[index] == INSIDE_TERM or boundary == TEXT_BOUNDARY:
            continue
        if has_one_subject:
            boundary = min(boundary, PHRASE_BOUNDARY)
        # "With" ends a phrase only after a term, so that "unhappy with Acme" stays one phrase.
        if marker in (_AND, _WHILE) or (marker == _WITH and last_term >= phrase_start):
            boundary = max(boundary, PHRASE_BOUNDARY)
        boundaries[index] = max(boundary, CLAUSE_BOUNDARY) if is_contrast else boundary
        if boundaries[index]:
            phrase_start = index
    boundaries[start] = TEXT_BOUNDARY


@inline_kernel
def _classify_punctuation(tokens: TokenBatch, index: int, marker: int, previous_marker: int) -> int:
    """Return the boundary after a punctuation token. "3.5", "acme.com", "J. Smith" and "well-made" have none."""
    start = tokens.spans[index, 0]
    end = tokens.spans[index, 1]
    is_inside_word = tokens.spans[index - 1, 1] == start and tokens.spans[index + 1, 0] == end
    if marker == _DOT:
        follows_initial = start - tokens.spans[index - 1, 0] == 1 and IS_UPPERCASE[tokens.data[start - 1]]
        precedes_capitalized_word = IS_UPPERCASE[tokens.data[end]] and IS_LOWERCASE[tokens.data[end + 1]]
        if follows_initial or previous_marker == _ABBREVIATION or (is_inside_word and not precedes_capitalized_word):
            return NO_BOUNDARY
        return SENTENCE_BOUNDARY
    if marker == _SEPARATOR:
        is_connector = tokens.data[start] == _HYPHEN or not tokens.hashes[index + 1] & IS_WORD
        return NO_BOUNDARY if is_inside_word and is_connector and end - start == 1 else PHRASE_BOUNDARY
    return SENTENCE_BOUNDARY if marker == _TERMINATOR else NO_BOUNDARY


@inline_kernel
def _starts_line(tokens: TokenBatch, index: int) -> bool:
    return contains_byte(tokens.data, tokens.spans[index - 1, 1], tokens.spans[index, 0], _NEWLINE)


@inline_kernel
def _merge_name_only_segments(tokens: TokenBatch, text: int, term_tags: ByteArray, boundaries: ByteArray) -> None:
    """Remove the weaker boundary of each segment that has only terms, hashtags and handles, and so no sentiment."""
    segment_start = tokens.offsets[text]
    end = tokens.offsets[text + 1]
    has_words = in_hashtag = False
    for index in range(segment_start, end):
        in_hashtag = starts_hashtag(tokens, text, index) or (in_hashtag and continues_hashtag(tokens, index))
        has_words |= bool(tokens.hashes[index] & IS_WORD) and not (term_tags[index] or in_hashtag)
        next_boundary = boundaries[index + 1] if index + 1 < end else TEXT_BOUNDARY
        if next_boundary == NO_BOUNDARY:
            continue
        if has_words or boundaries[segment_start] < next_boundary:
            if not has_words:
                boundaries[segment_start] = NO_BOUNDARY
            segment_start = index + 1
            has_words = False
        elif next_boundary != TEXT_BOUNDARY:
            boundaries[index + 1] = NO_BOUNDARY


@inline_kernel
def _merge_coreferent_clauses(
    start: int, end: int, term_tags: ByteArray, markers: ByteArray, boundaries: ByteArray
) -> None:
    """Merge a clause that has no term into the previous clause, if it refers to it with a pronoun such as "it"."""
    clause_start = start
    has_term = has_pronoun = False
    for index in range(start, end):
        has_term |= bool(term_tags[index])
        starts_sentence = boundaries[clause_start] == SENTENCE_BOUNDARY
        has_pronoun |= markers[index] == _PRONOUN and (starts_sentence or index <= clause_start + 1)
        if index + 1 < end and boundaries[index + 1] < CLAUSE_BOUNDARY:
            continue
        if clause_start > start and has_pronoun and not has_term:
            boundaries[clause_start] = PHRASE_BOUNDARY
        clause_start = index + 1
        has_term = has_pronoun = False
