"""Constructs a tokenizer from the settings that an artifact stores."""

from functools import lru_cache
from importlib.resources import files
from typing import Literal

from pydantic import BaseModel, Field

from moodwire.text.baseline.cached_tokenizer import CachedTokenizer, tokenize_words
from moodwire.text.features import Tokenizer
from moodwire.text.ngrams import NgramTokenizer


class TokenizerSettings(BaseModel, frozen=True):
    """A tokenizer's versioned name and word lists."""

    name: Literal["ngram-1", "ngram-2", "ngram-3", "tweet-1", "word-1"]
    negators: tuple[str, ...] = ()
    stop_words: tuple[str, ...] = ()
    # Not serialized when empty, so a model that predates the field keeps its content hash.
    phrases: tuple[str, ...] = Field(default=(), exclude_if=lambda phrases: not phrases, repr=False)

    @property
    def ngram_version(self) -> int:
        """The version of an `ngram` tokenizer, or 0 for any other."""
        return int(self.name.removeprefix("ngram-")) if self.name.startswith("ngram-") else 0


@lru_cache(3)  # A retrained model reuses its predecessor's tokenizer, whose token cache is already populated.
def build_tokenizer(settings: TokenizerSettings) -> Tokenizer:
    """Return the tokenizer that `settings` describe."""
    if settings.ngram_version:
        return NgramTokenizer(settings.negators, settings.stop_words, settings.ngram_version, settings.phrases)
    if settings.name == "word-1":
        return CachedTokenizer(tokenize_words)
    # Imported lazily, because it loads NLTK and builds Unicode tables.
    from moodwire.text.baseline.tweet_tokenizer import build_tweet_tokenizer

    return build_tweet_tokenizer(settings.stop_words)


def load_english_stop_words() -> tuple[str, ...]:
    """Load the stop words of the `freq` recipe."""
    return tuple(files("moodwire").joinpath("data/stopwords-english.txt").read_text("utf-8").split())
