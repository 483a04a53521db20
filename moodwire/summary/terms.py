"""Converts texts in six languages to terms: words with their stems and their roles in a phrase."""

import re
import tomllib
from collections import Counter
from enum import IntEnum
from functools import cache
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple

import Stemmer

from moodwire.jit.columns import BinaryColumn
from moodwire.text.normalization import normalize_texts
from moodwire.text.scanner import tokenize_texts

_MAX_TEXT_CHARACTERS = 1000
_MAX_WORD_CHARACTERS = 40
# An elided French or Italian article or pronoun, and the English possessive.
_CLITIC = re.compile(r"^(?:[cdjlmnst]|qu|un|(?:a|da|de|ne|su)ll|quest)'(?=\w)|'s$")


class TermRole(IntEnum):
    """Where a term may occur in a phrase."""

    BOUNDARY = 0  # Nowhere: punctuation, an emoji or a handle.
    STOP_WORD = 1  # Between other words.
    MODIFIER = 2  # Anywhere but last: a negator or a number, as in "no refund" and "2 hours".
    CONTENT = 3


class Term(NamedTuple):
    """A lower-case word as it was written, with its stem and role."""

    word: str
    stem: str
    role: TermRole


_BOUNDARY = Term("", "", TermRole.BOUNDARY)


class _Language:
    """The stemmer and the word lists of one language."""

    def __init__(self, name: str, negators: str, stop_words: str) -> None:
        self._stemmer = Stemmer.Stemmer(name, maxCacheSize=0)
        self._role_by_word = dict.fromkeys(stop_words.split(), TermRole.STOP_WORD)
        self._role_by_word |= dict.fromkeys(negators.split(), TermRole.MODIFIER)
        self.function_words = frozenset(self._role_by_word)

    def build_term(self, token: str) -> Term:
        word = token if token in self._role_by_word else _CLITIC.sub("", token)
        if not word[:1].isalnum() or len(word) > _MAX_WORD_CHARACTERS:
            return _BOUNDARY
        if word.isdigit():
            return Term(word, word, TermRole.MODIFIER)
        if word in self._role_by_word or (len(word) == 1 and word.isascii()):
            return Term(word, word, self._role_by_word.get(word, TermRole.STOP_WORD))
        return Term(word, self._stemmer.stemWord(word), TermRole.CONTENT)


def extract_terms(texts: list[str]) -> list[tuple[Term, ...]]:
    """Return the terms of each text.

    A text is read in the language of which it has the most stop words, because events often declare no language and
    one language's stop word is another's topic ("car", "die", "war"). The commonest language of `texts` breaks ties.
    """
    tokens = tokenize_texts([text[:_MAX_TEXT_CHARACTERS].replace("’", "'") for text in normalize_texts(texts)])
    starts, ends = tokens.spans.T
    token_bytes = BinaryColumn(tokens.data, starts.copy(), ends - starts).to_list()
    words = list(map(cache(lambda token: token.decode().lower()), token_bytes))
    word_lists = [words[start:end] for start, end in pairwise(tokens.offsets.tolist())]

    languages = [_Language(name, **lists) for name, lists in _load_word_lists().items()]
    hit_counts = [
        [len(language.function_words & word_set) for language in languages] for word_set in map(set, word_lists)
    ]
    votes = Counter(counts.index(max(counts)) for counts in hit_counts if any(counts))
    preference_order = sorted(range(len(languages)), key=lambda index: -votes[index])
    term_builders = [cache(language.build_term) for language in languages]
    return [
        tuple(map(term_builders[max(preference_order, key=counts.__getitem__)], text_words))
        for text_words, counts in zip(word_lists, hit_counts, strict=True)
    ]


@cache
def _load_word_lists() -> dict[str, dict[str, str]]:
    return tomllib.loads(files("moodwire.summary").joinpath("stop-words.toml").read_text("utf-8"))
