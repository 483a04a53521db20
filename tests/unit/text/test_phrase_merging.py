import random

import numpy as np
import pytest

from moodwire.text.ngrams import NgramTokenizer
from moodwire.text.phrases import MAX_PHRASE_CHARACTERS, build_phrase_automaton, merge_phrases
from moodwire.text.scanner import tokenize_texts


def merge_with_reference(text, phrases):
    words, merged = text.split(), []
    while words:
        length = max((end for end in range(1, len(words) + 1) if " ".join(words[:end]) in phrases), default=1)
        merged.append(" ".join(words[:length]))
        words = words[length:]
    return merged


@pytest.mark.parametrize("seed", range(30))
def test_merging_matches_leftmost_longest_reference(seed):
    generator = random.Random(seed)
    phrases = [" ".join(generator.choices("abc", k=generator.randint(1, 5))) for _ in range(generator.randint(1, 12))]
    texts = [" ".join(generator.choices("abc", k=generator.randint(0, 20))) for _ in range(40)]
    automaton = build_phrase_automaton(phrases, tokenize_texts)
    merged, merged_indexes = merge_phrases(tokenize_texts(texts), automaton)

    expected_by_text = [merge_with_reference(text, phrases) for text in texts]
    expected = [word for words in expected_by_text for word in words]
    assert merged.get_token_strings() == expected
    assert np.diff(merged.offsets).tolist() == list(map(len, expected_by_text))
    assert merged_indexes.tolist() == [index for index, word in enumerate(expected) for _ in word.split()]
    assert np.array_equal(merged.hashes, merge_phrases(tokenize_texts(expected), automaton)[0].hashes)
    assert len(set(merged.hashes.tolist())) == len(set(expected))


def test_phrase_is_negated_like_a_word_unless_it_is_only_emoji():
    tokenizer = NgramTokenizer(["not"], phrases=["rug pull", "💀💀"])
    assert "rug pull (negated)" in tokenizer.get_feature_names("not a Rug\n pull")
    assert "💀💀" in tokenizer.get_feature_names("not a 💀💀")


def test_phrase_without_tokens_matches_nothing():
    tokenizer = NgramTokenizer(["not"], phrases=[""])
    assert np.array_equal(tokenizer.tokenize_texts(["so good"]).hashes, tokenize_texts(["so good"]).hashes)


def test_phrases_over_size_limit_are_rejected():
    with pytest.raises(ValueError, match="phrases have over"):
        build_phrase_automaton(["a" * (MAX_PHRASE_CHARACTERS + 1)], tokenize_texts)
