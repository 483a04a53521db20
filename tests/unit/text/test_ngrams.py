import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moodwire.text.features import IS_WORD
from moodwire.text.ngrams import NgramTokenizer

tokenizer = NgramTokenizer(["not", "don't"], stop_words=["Welsh"])
edge_case_texts = st.text("aAotnw19 '’:;)(D<3/@#._-\n😍\ufe0fé語") | st.text()


def extract_keys(text):
    return tokenizer.extract_features([text]).keys.tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Don’t!", "don’t|!"),
        ("rating:Disappointing", "rating|:|disappointing"),
        ("worst.purchase.ever", "worst|.|purchase|.|ever"),
        ("fun:) :-D <3 </3 (: -_-", "fun|:)|:-D|<3|</3|(:|-_-"),
        ("<30 at 10:30", "<|30|at|10|:|30"),
        ("see https://t.co/x:D and www.a.org/b now", "see|and|now"),
        ("@ann.bsky.social #BestDayEver iPhone", "@ann.bsky.social|best|day|ever|iphone"),
        ("ok😍😍 9/10 and/or...", "ok|😍|😍|9/10|and|/|or|..."),
        ("'quoted' 楽しい", "'|quoted|'|楽|し|い"),
        ("not a b c d", "not|a (negated)|b (negated)|c (negated)|d"),
        ("not good, fine", "not|good (negated)|,|fine"),
        ("not cheap but fine", "not|cheap (negated)|but|fine"),
        ("not here :(", "not|here (negated)|:("),
    ],
)
def test_unigram_names(text, expected):
    unigrams = [name for name in tokenizer.get_feature_names(text) if " " not in name.removesuffix(" (negated)")]
    assert unigrams == expected.split("|")


def test_negator_is_paired_with_each_word_in_scope():
    assert tokenizer.get_feature_names("not so good")[-1] == "not … good"
    assert extract_keys("not so good")[-1] == extract_keys("not good")[-1]


def test_features_before_contrast_have_reduced_values():
    text = "Hi. Nice but slow! Bye"
    values = dict(zip(tokenizer.get_feature_names(text), tokenizer.extract_features([text]).values, strict=True))
    assert [name for name, value in values.items() if value < 1] == ["nice", ". nice"]
    assert tokenizer.extract_features(["Nice", "but slow"]).values.min() == 1


def test_version_1_ignores_markup_and_contrast():
    version_1 = NgramTokenizer(["not"], version=1)
    assert version_1.get_feature_names("<p>not so but")[::2] == ["<", "p", ">", "not", "so (negated)", "but (negated)"]
    assert version_1.extract_features(["nice but slow"]).values.min() == 1


@pytest.mark.parametrize(
    "variants",
    [
        ["good", "GOOD", "GoOoOod", "#good", "ｇｏｏｄ", "good http://a.b/c"],
        ["don't go", "don’t go", "DON`T\u00a0go"],
        ["wonderfull", "wonderfulllll", "ｗonderfull"],
        ["@ann hi", "@Bob_2 hi"],
        [":)", ":-)", ":)))"],
        ["👍 ❤", "👍🏽❤️"],
        ["été привет", "ÉTÉ ПРИВЕТ"],
        ["my friend", "my Welsh friend", "my #WELSH friend"],
        ["cut", "cut\ud83d"],
    ],
)
def test_variants_have_equal_keys(variants):
    assert all(extract_keys(variant) == extract_keys(variants[0]) for variant in variants)


def test_different_tokens_have_different_keys():
    tokens = [
        "god",
        "good",
        "100",
        "1000",
        ":(",
        ":'(",
        ":)",
        "<3",
        "</3",
        "!",
        "!!",
        "é",
        "e",
        "abcdefgh",
        "abcdefghi",
    ]
    assert len({extract_keys(token)[0] for token in tokens}) == len(tokens)
    assert extract_keys("a b")[-1] != extract_keys("b a")[-1]


def test_only_words_emoticons_and_emoji_count_as_words():
    assert np.count_nonzero(tokenizer.extract_features(["fine :) 😍 , 42 @ann"]).keys & IS_WORD) == 3


@given(st.text("abcXY", min_size=1, max_size=30))
def test_block_and_character_hashing_agree(word):
    full_width = "".join(chr(ord(letter) + 0xFEE0) for letter in word)
    assert extract_keys(word) == extract_keys(full_width)


@given(st.lists(edge_case_texts, max_size=6))
def test_features_are_batch_independent(texts):
    keys, offsets, _ = tokenizer.extract_features(texts)
    for row, text in enumerate(texts):
        assert keys[offsets[row] : offsets[row + 1]].tolist() == extract_keys(text)
        assert len(tokenizer.get_feature_names(text)) == len(extract_keys(text))


@given(st.binary())
def test_invalid_utf8_yields_bounded_feature_count(data):
    assert len(extract_keys(data)) <= 3 * len(data)
