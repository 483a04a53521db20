"""The compiled baseline tokenizers return the same keys and names as the Python implementations."""

import random
import string
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from moodwire.jit.columns import BinaryColumn, StringColumn
from moodwire.text.baseline import cached_tokenizer
from moodwire.text.baseline.cached_tokenizer import CachedTokenizer, tokenize_words
from moodwire.text.baseline.tweet_tokenizer import build_tweet_tokenizer
from tests.support import reference_tokenizers

STOP_WORDS = ("a", "the", "don't", "é", "\n", "")
WHITESPACE = [chr(code) for code in range(0x3001) if chr(code).isspace()]
SUFFIXES = """s ss sses ies ied eed ed ing at bl iz y e l ll ational tional enci anci izer bli alli ally entli eli ousli
    ization ation ator alism iveness fulness ousness aliti iviti biliti fulli logi ogi icate ative alize iciti ical ful
    ness al ance ence er ic able ible ant ement ment ent sion tion ion ou ism ate iti ous ive ize"""
IRREGULAR_WORDS = (
    "sky skies dying lying tying news inning innings outing outings canning cannings howe proceed exceed succeed"
)
FRAGMENTS_BY_KIND = {
    "punctuation": [*string.punctuation, *"aDdPpOo83   ...", "co", "the", "don't", "http:", "HTTPS:", "a.com", "@ann"],
    "words": [*"aabdeiloopstwxyyzé", *"aeioubt      ", *SUFFIXES.split(), *IRREGULAR_WORDS.split()],
    "numbers": [*"0118٣²...   *()-+,/:\t\xa0a", "555", "1234", "٣٣٣"],
    "removed": [*"$$##  /:_aé²٣…😍\n\u2003", "RT", "RT ", "http://", "https://", "htt", "ps://", "@", "@abcdefghijklm"],
    "entities": [*"&;.. #a@3", *(f"&{name};" for name in ("amp", "lt", "nbsp", "zwj", "#xa", "x9", "xd", "xd800"))],
    "unicode": [*WHITESPACE, *"aAbΣΣσİıſ\u212aßé\u0301\u0345‘’“”„«»–—…¡¿.'-\0\x7f" * 2,
                *"日😍👍🏽🇬🇧🏴\u200d\ufe0f\U000e0067\U00020000" * 2],
    "surrogates": [*"a .s한", "\ud83d", "\ude0d"],
    "long": [*" é😍", "ab" * 29, "éñ" * 30, "日本" * 31, "😍!" * 30, ". " * 30, " " * 125, "1", "."],
}  # fmt: skip


def generate_texts(kind, count=600):
    generator = random.Random(kind)
    return [
        "".join(generator.choices(FRAGMENTS_BY_KIND[kind], k=generator.randrange(10 if kind == "long" else 24)))
        for _ in range(count)
    ]


@pytest.fixture(params=["counts", "freq"])
def recipe(request):
    """A factory for tokenizers with an empty cache, and the equivalent Python tokenizer."""
    if request.param == "counts":
        return partial(CachedTokenizer, tokenize_words), reference_tokenizers.tokenize_words
    return partial(build_tweet_tokenizer, STOP_WORDS), partial(
        reference_tokenizers.tokenize_tweet, stop_words=STOP_WORDS
    )


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr(cached_tokenizer, "CACHE_SLOT_COUNT", 256)
    monkeypatch.setattr(cached_tokenizer, "CHUNK_BATCH_SIZE", 32)


def extract_keys(tokenizer, texts):
    keys, offsets, values = tokenizer.extract_features(texts)
    assert values.tolist() == [1] * len(keys)
    return [text_keys.tolist() for text_keys in np.split(keys, offsets)[1:-1]]


def compute_expected_keys(reference_tokenizer, texts):
    return [list(map(reference_tokenizers.hash_token, reference_tokenizer(text))) for text in texts]


@pytest.mark.parametrize("kind", FRAGMENTS_BY_KIND)
def test_keys_and_names_match_reference(recipe, kind):
    create_tokenizer, reference_tokenizer = recipe
    tokenizer, texts = create_tokenizer(), generate_texts(kind)
    for text in texts:
        assert tokenizer.get_feature_names(text) == reference_tokenizer(text), text
    expected = compute_expected_keys(reference_tokenizer, texts)
    assert extract_keys(tokenizer, texts) == expected
    assert extract_keys(tokenizer, texts) == expected  # Cache hits.


def test_string_column_is_neither_decoded_nor_modified(recipe):
    create_tokenizer, reference_tokenizer = recipe
    texts = generate_texts("removed")
    string_column = StringColumn(BinaryColumn.from_items(texts))
    assert extract_keys(create_tokenizer(), string_column) == compute_expected_keys(reference_tokenizer, texts)
    assert list(vars(string_column)) == ["column"]
    assert list(string_column) == texts


@pytest.mark.parametrize(
    "texts", [[], [""], [" ", ""], ["a\0", "a", "a\0\0", "12345678", "12345678\0"], np.array(["so good"])]
)
def test_empty_and_nul_texts_and_numpy_strings_match_reference(recipe, texts):
    create_tokenizer, reference_tokenizer = recipe
    assert extract_keys(create_tokenizer(), texts) == compute_expected_keys(reference_tokenizer, texts)


@pytest.mark.usefixtures("small_cache")
def test_cache_overflow_is_thread_safe(recipe):
    create_tokenizer, reference_tokenizer = recipe
    tokenizer, batches = create_tokenizer(), [generate_texts(kind, 200) for kind in FRAGMENTS_BY_KIND]
    with ThreadPoolExecutor(8) as executor:
        actual = list(executor.map(partial(extract_keys, tokenizer), batches * 3))
    assert actual == [compute_expected_keys(reference_tokenizer, texts) for texts in batches] * 3


@pytest.mark.usefixtures("small_cache")
def test_cache_handles_key_buffer_overflow():
    texts = ["".join(random.Random(seed).choices("😍🎉🔥", k=120)) for seed in range(200)]
    assert extract_keys(build_tweet_tokenizer(()), texts) == compute_expected_keys(
        partial(reference_tokenizers.tokenize_tweet, stop_words=()), texts
    )


def test_interrupted_call_leaves_cache_consistent():
    interruptions = [KeyboardInterrupt]

    def tokenize(lines):
        if interruptions:
            raise interruptions.pop()
        return tokenize_words(lines)

    tokenizer = CachedTokenizer(tokenize)
    with pytest.raises(KeyboardInterrupt):
        tokenizer.extract_features(["good"])
    assert extract_keys(tokenizer, ["good"]) == [[reference_tokenizers.hash_token("good")]]
