"""Selects the texts for a second opinion by language, from their tags and their words."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from moodwire.jit.decorators import Int64Array
from moodwire.model.language_detection import (
    TAG_OVERRIDE_MARGIN,
    UNIDENTIFIED_LANGUAGE,
    UNSUPPORTED_LANGUAGE_MARGIN,
    compute_language_evidence,
    find_max_evidence,
    is_unsupported_language,
    load_frequencies,
    normalize_language_tag,
    parse_language_tags,
)
from moodwire.text.normalization import normalize_texts
from moodwire.text.scanner import tokenize_texts

type RowMask = NDArray[np.bool_]


class LanguageRouter:
    """Decides which texts a transformer that supports `transformer_languages` may take from a model."""

    def __init__(self, transformer_languages: frozenset[str], model_languages: tuple[str, ...]) -> None:
        self._transformer_languages = transformer_languages
        self._model_languages = model_languages
        self._model_codes = frozenset(map(normalize_language_tag, model_languages))

    def select_unknown_texts(self, texts: Sequence[str], tags: Sequence[str | None]) -> RowMask:
        """Mask the `unknown` texts that are in a language that the transformer supports and the model does not.

        A tag for one of the model's languages cannot be the cause of `unknown`, so the words must then show the
        language, as they must for an untagged text.
        """
        is_untagged, has_matching_tag = _match_tags(tags, self._transformer_languages)
        has_unsupported_tag = np.array([is_unsupported_language(tag, self._model_languages) for tag in tags], bool)
        evidence = _compute_evidence(texts)
        max_evidence = evidence.max(axis=1)
        is_detected: RowMask = (find_max_evidence(evidence, self._transformer_languages) == max_evidence) & (
            max_evidence - find_max_evidence(evidence, self._model_codes) >= UNSUPPORTED_LANGUAGE_MARGIN
        )
        return np.where(is_untagged, is_detected, has_matching_tag & (has_unsupported_tag | is_detected))

    def select_labelled_texts(self, texts: Sequence[str], tags: Sequence[str | None]) -> RowMask:
        """Mask the texts that the model labelled and that are in a language that the transformer supports too."""
        model_codes = self._model_codes
        if model_codes <= self._transformer_languages:
            return np.ones(len(texts), bool)
        if UNIDENTIFIED_LANGUAGE in model_codes:  # Such a model supports every language.
            model_codes = self._transformer_languages.union(load_frequencies()[0])
        shared_codes = model_codes & self._transformer_languages
        if not shared_codes:
            return np.zeros(len(texts), bool)
        is_untagged, has_matching_tag = _match_tags(tags, shared_codes)
        evidence = _compute_evidence(texts)
        margins = find_max_evidence(evidence, model_codes - shared_codes) - find_max_evidence(evidence, shared_codes)
        # Clients send `en` by default, so the words can override a tag.
        return np.where(is_untagged, margins < 0, has_matching_tag & (margins < TAG_OVERRIDE_MARGIN))


def _match_tags(tags: Sequence[str | None], languages: Collection[str]) -> tuple[RowMask, RowMask]:
    """Return a mask of the `tags` that declare no language, and a mask of those that declare one of `languages`."""
    codes_by_tag = {tag: parse_language_tags(tag) for tag in set(tags)}
    is_untagged = np.array([not codes_by_tag[tag] for tag in tags], bool)
    return is_untagged, np.array([not codes_by_tag[tag].isdisjoint(languages) for tag in tags], bool)


def _compute_evidence(texts: Sequence[str]) -> Int64Array:
    codes, frequencies = load_frequencies()
    return compute_language_evidence(tokenize_texts(normalize_texts(texts)), frequencies, len(codes))
