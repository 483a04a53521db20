"""The `Subjects` API, which scores each subject that a text mentions."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import override

import numpy as np
from numpy.typing import NDArray

from moodwire.errors import ConfigurationError, InputError
from moodwire.jit.decorators import Float32Array, Float64Array, Int64Array, RecordArray
from moodwire.model import Model
from moodwire.model.model import TEXT_BATCH_SIZE
from moodwire.model.predictions import Prediction, Scores, build_prediction
from moodwire.subjects.definitions import MAX_SUBJECTS, MAX_TERMS, SubjectDefinition, parse_definition, read_definitions
from moodwire.subjects.logits import (
    aggregate_occurrences,
    compute_token_weights,
    interpolate_logits,
    pool_token_logits,
    select_context_logits,
)
from moodwire.subjects.occurrences import OCCURRENCE_DTYPE, find_occurrences
from moodwire.subjects.segmentation import FULL_TEXT_SPAN, find_context_spans
from moodwire.subjects.term_index import TermIndex, check_term
from moodwire.text.scanner import TokenBatch
from moodwire_schemas.labels import CLASS_COUNT, LABELS

MAX_NAME_CHARACTERS = 100

_NO_OCCURRENCES = np.empty(0, OCCURRENCE_DTYPE)
_NO_LOGITS = np.empty((CLASS_COUNT, 0))
_NO_SPAN_INDEXES = np.empty((2, 0), np.int64)
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")


class Subjects:
    """An immutable, thread-safe set of subjects.

    Args:
        terms: The terms of each subject, by name. A subject with no terms, or only minus terms, is matched by its name.

    >>> import moodwire
    >>> subjects = Subjects({"acme": ["acme", "-acme brick"], "zenith": []})
    >>> predictions = subjects.score(moodwire.load(), "Acme is amazing, unlike Zenith which is garbage")
    >>> {name: prediction.label for name, prediction in predictions.items()}
    {'acme': 'positive', 'zenith': 'negative'}
    """

    def __init__(self, terms: Mapping[str, Iterable[str]]) -> None:
        if not isinstance(terms, Mapping) or any(isinstance(value, str) for value in terms.values()):
            raise TypeError("Subjects takes a list of terms for each name; Subjects.parse takes 'NAME=term,term'")
        terms_by_name = {name: list(subject_terms) for name, subject_terms in terms.items()}
        if not terms_by_name:
            raise ConfigurationError("at least one subject is required")
        _check_limits(len(terms_by_name), sum(map(len, terms_by_name.values())))
        normalized_terms = []
        for name, subject_terms in terms_by_name.items():
            _check_name(name)
            normalized_terms.append(_normalize_terms(name, subject_terms))
        self.names = tuple(terms_by_name)
        self._term_index = TermIndex.from_terms(normalized_terms)

    @classmethod
    def parse(cls, definitions: Iterable[str] = (), file: Path | str | None = None) -> Subjects:
        """Parse `NAME=term,term` definitions and a subjects file. Names that differ only in case are merged."""
        if isinstance(definitions, str):
            definitions = [definitions]
        parsed: Iterable[SubjectDefinition] = map(parse_definition, definitions)
        if file is not None:
            file_definitions = read_definitions(Path(file))
            if (first_definition := next(file_definitions, None)) is None:
                raise InputError(f"{file} contains no subjects")
            parsed = chain(parsed, [first_definition], file_definitions)
        term_count = 0
        canonical_names: dict[str, str] = {}
        terms_by_name: dict[str, list[str]] = {}
        for name, terms in parsed:
            canonical_name = canonical_names.setdefault(name.casefold(), name)
            terms_by_name.setdefault(canonical_name, []).extend(terms or [name])
            term_count += len(terms) or 1
            _check_limits(len(terms_by_name), term_count)
        return cls(terms_by_name)

    @override
    def __repr__(self) -> str:
        return f"<Subjects: {len(self.names):,}>"

    def score(self, model: Model, text: str, language: str | None = None) -> dict[str, Prediction]:
        """Return the prediction for each subject that `text` mentions, in order of first mention."""
        _, mentions = self.score_batch(model, [text], [language])
        return mentions[0]

    def detect_mentions(self, model: Model, texts: Sequence[str]) -> NDArray[np.bool_]:
        """Return a mask of the `texts` in which `score_batch` would find a subject, without scoring them."""
        has_mention = np.zeros(len(texts), bool)
        for first_row in range(0, len(texts), TEXT_BATCH_SIZE):
            tokens = model.scan_texts(texts[first_row : first_row + TEXT_BATCH_SIZE])
            has_mention[first_row + find_occurrences(tokens, self._term_index, len(self.names))["text"]] = True
        return has_mention

    def score_batch(
        self, model: Model, texts: Iterable[str], languages: Sequence[str | None] | None = None
    ) -> tuple[Scores, Mentions]:
        """Return the result of `model.score_batch(texts, languages)` and the mentions, tokenizing the texts once."""
        occurrence_chunks: list[RecordArray] = []
        token_logit_chunks: list[Float64Array] = []
        span_index_chunks: list[Int64Array] = []
        span_texts: list[str] = []
        text_count = 0

        def collect_occurrences(tokens: TokenBatch, token_logits: Float32Array | None) -> None:
            nonlocal text_count
            occurrences = find_occurrences(tokens, self._term_index, len(self.names))
            if len(occurrences):
                if token_logits is None:
                    span_indexes, chunk_span_texts = find_context_spans(tokens, occurrences)
                    if span_texts:  # Convert the chunk's indexes to global ones.
                        span_indexes[span_indexes != FULL_TEXT_SPAN] += len(span_texts)
                    span_index_chunks.append(span_indexes)
                    span_texts.extend(chunk_span_texts)
                else:
                    token_logit_chunks.append(pool_token_logits(occurrences, tokens.offsets, token_logits))
                occurrences["text"] += text_count
                occurrence_chunks.append(occurrences)
            text_count += len(tokens.offsets) - 1

        scores = model.score_batch(texts, languages, on_tokens=collect_occurrences)
        occurrences = _concatenate_chunks(occurrence_chunks, _NO_OCCURRENCES)
        if encoder_settings := model.card.encoder:
            logits, weights = interpolate_logits(
                _concatenate_chunks(token_logit_chunks, _NO_LOGITS),
                scores.logits.take(occurrences["text"], axis=1),
                compute_token_weights(occurrences, encoder_settings.token_head_weight),
            )
        else:
            span_scores = model.score_batch(span_texts, is_normalized=True)
            span_indexes = _concatenate_chunks(span_index_chunks, _NO_SPAN_INDEXES)
            logits, weights = select_context_logits(
                occurrences, span_indexes, scores.logits, span_scores.labels, span_scores.logits
            )
        columns = aggregate_occurrences(occurrences, logits, weights, len(self.names), scores.labels)
        return scores, Mentions(names=self.names, **columns._asdict())


def _concatenate_chunks[Scalar: np.generic](chunks: list[NDArray[Scalar]], empty: NDArray[Scalar]) -> NDArray[Scalar]:
    """Concatenate along the last axis. This has a high fixed cost for structured arrays, so one chunk is not copied."""
    return np.concatenate(chunks, axis=-1) if len(chunks) > 1 else chunks[0] if chunks else empty


def _check_limits(subject_count: int, term_count: int) -> None:
    if subject_count > MAX_SUBJECTS:
        raise ConfigurationError(f"there are more than {MAX_SUBJECTS:,} subjects, which is the limit")
    if term_count > MAX_TERMS:
        raise ConfigurationError(f"the subjects have more than {MAX_TERMS:,} terms in total, which is the limit")


def _check_name(name: str) -> None:
    is_too_long = len(name) > MAX_NAME_CHARACTERS
    if not name.strip() or is_too_long or _CONTROL_CHARACTER_PATTERN.search(name) or name.startswith("-"):
        raise ConfigurationError(
            f"a subject's name must have 1 to {MAX_NAME_CHARACTERS} printable characters and must not start with '-', "
            f"got {name[: MAX_NAME_CHARACTERS + 1]!r}"
        )


def _normalize_terms(name: str, terms: list[str]) -> list[str]:
    """Validate and deduplicate `terms`, and collapse their whitespace. Add `name` if all are minus terms."""
    if all(term.strip().startswith("-") for term in terms):
        terms = [name, *terms]
    normalized_terms = dict.fromkeys(re.sub(r"^- ", "-", " ".join(term.split())) for term in terms)
    lowercase_terms = {term.lower() for term in normalized_terms}
    try:
        for term in normalized_terms:
            check_term(term.removeprefix("-"))
            if f"-{term.lower()}" in lowercase_terms:
                raise ConfigurationError(f"{term!r} is both a term and a minus term")
    except ConfigurationError as error:
        raise ConfigurationError(f"subject {name!r}: {error}") from None
    return list(normalized_terms)


@dataclass(slots=True, eq=False, kw_only=True)
class Mentions:
    """One prediction for each subject that each text mentions. Item i maps names to the predictions of text i.

    Attributes:
        names: The names of all subjects.
        offsets: Text i has the mentions from `offsets[i]` up to `offsets[i + 1]`.
        subjects: Each mention's index into `names`.
        labels: Each mention's index into LABELS.
        scores: Each mention's score, from -1 to 1.
        confidences: The probability of each mention's most likely class.
    """

    names: tuple[str, ...]
    offsets: Int64Array
    subjects: Int64Array
    labels: Int64Array
    scores: Float64Array
    confidences: Float64Array

    def count_labels(self, text_mask: NDArray[np.bool_]) -> Int64Array:
        """Count the mentions in the texts that `text_mask` selects. The result has shape (subjects, labels)."""
        flat_indexes = (self.subjects * len(LABELS) + self.labels)[text_mask.repeat(np.diff(self.offsets))]
        return np.bincount(flat_indexes, minlength=len(self.names) * len(LABELS)).reshape(-1, len(LABELS))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> dict[str, Prediction]:
        row = range(len(self))[row]  # Resolves a negative index, or raises IndexError.
        return {
            self.names[self.subjects[index]]: build_prediction(
                self.labels.item(index), self.scores.item(index), self.confidences.item(index)
            )
            for index in range(self.offsets[row], self.offsets[row + 1])
        }

    def __iter__(self) -> Iterator[dict[str, Prediction]]:
        return (self[row] if count else {} for row, count in enumerate(np.diff(self.offsets).tolist()))
