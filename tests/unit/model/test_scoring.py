"""Scoring with a linear model, and its perfect hash table."""

import csv
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moodwire
from moodwire.jit.columns import BinaryColumn, StringColumn
from moodwire.model import model as model_module
from moodwire.model.perfect_hash import PerfectHashTable
from moodwire.text.features import Features

LINEAR_MODEL = moodwire.load("starter-linear")
WORDING_CASES = [json.loads(line) for line in Path(__file__).with_name("wording.jsonl").read_text("utf-8").splitlines()]
sentences = st.lists(st.sampled_from(["not", "good", "bad", "the", "zxqv", ":)", "!", "😡", "é"])).map(" ".join)


def test_markup_and_escapes_do_not_affect_score():
    for name in ("markup.csv", "backslash-apostrophe.csv"):
        rows = csv.DictReader(Path(__file__).with_name(name).read_text("utf-8").splitlines())
        predictions = [LINEAR_MODEL.score(row["review"]) for row in rows]
        assert predictions[:-1:2] == predictions[1::2]
        assert predictions[-1].label == ("positive" if name == "markup.csv" else "negative")


@given(sentences)
def test_contributions_and_intercept_sum_to_logit(text):
    explanation = LINEAR_MODEL.explain(text)
    for name, logit in explanation.logits.items():
        terms = [contribution.logits[name] for contribution in explanation.contributions]
        assert explanation.intercepts[name] + sum(terms) == pytest.approx(logit, abs=1e-9)
    odds = np.exp(list(explanation.logits.values()))
    if explanation.prediction.label != "unknown":
        expected = LINEAR_MODEL.classes[odds.argmax()], (odds[2] - odds[0]) / odds.sum(), odds.max() / odds.sum()
        assert explanation.prediction == pytest.approx(expected)


@given(st.lists(sentences | st.text(), max_size=8))
def test_results_are_independent_of_batch(texts):
    assert list(LINEAR_MODEL.score_batch(texts)) == [LINEAR_MODEL.score(text) for text in texts]


@pytest.mark.parametrize("tokenizer", ["ngram-1", "ngram-2", "word-1"])
@pytest.mark.parametrize("languages", [("en",), ("mis",)])
def test_all_scoring_paths_agree(tokenizer, languages):
    settings = LINEAR_MODEL.card.tokenizer.model_copy(update={"name": tokenizer})
    card = LINEAR_MODEL.card.model_copy(update={"tokenizer": settings, "languages": languages, "min_known_share": 1})
    model = LINEAR_MODEL.replace_card(card)
    texts = [case["text"] for case in WORDING_CASES] + [
        "<b>good</b> &amp; bad",
        "Der Akku ist leider kaputt",
        "",
        "\ud83d",
    ]
    expected = list(map(model.score, texts))
    assert list(model.score_batch(texts)) == expected
    assert list(model.score_batch(StringColumn(BinaryColumn.from_items(texts)))) == expected
    assert list(model.score_batch(texts, on_tokens=lambda tokens, token_logits: None)) == expected
    assert [model.score("great", tag) for tag in ("en", "de")] == list(model.score_batch(["great"] * 2, ["en", "de"]))


def test_string_column_is_not_modified_or_decoded():
    texts = StringColumn(BinaryColumn.from_items(["<b>good</b>", None, "bad &amp; sad"]))
    original_values = texts.column.to_list()
    with mock.patch.object(BinaryColumn, "to_list", side_effect=AssertionError):
        assert [prediction.label for prediction in LINEAR_MODEL.score_batch(texts)] == [
            "positive",
            "unknown",
            "negative",
        ]
    assert texts.column.to_list() == original_values


def test_model_is_picklable():
    assert LINEAR_MODEL.score("good") == pickle.loads(pickle.dumps(LINEAR_MODEL)).score("good")


def test_chunked_scoring_is_thread_safe(monkeypatch):
    monkeypatch.setattr(model_module, "PACKED_BATCH_SIZE", 5000)
    texts = [case["text"] for case in WORDING_CASES]
    repeat_count = model_module.TEXT_BATCH_SIZE // 5
    baseline = LINEAR_MODEL.score_batch(texts)
    with ThreadPoolExecutor(4) as pool:
        for scores in pool.map(LINEAR_MODEL.score_batch, [texts * repeat_count] * 8):
            assert list(scores) == list(baseline) * repeat_count
            assert scores.token_count == baseline.token_count * repeat_count
            assert scores.unknown_token_count == baseline.unknown_token_count * repeat_count


def test_token_counts_include_only_words():
    scores = LINEAR_MODEL.score_batch(["good zxqv, @ann 42", "😍"])
    assert (scores.token_count, scores.unknown_token_count) == (3, 1)


@pytest.mark.parametrize(
    "text", ["", "?!", "@ann 12", "zxqv", "https://example.org", "Der Akku ist leider kaputt, man"]
)
def test_text_without_supported_words_is_unknown(text):
    assert LINEAR_MODEL.score(text) == ("unknown", None, None)


def test_one_out_of_vocabulary_word_is_tolerated():
    assert LINEAR_MODEL.score("terrible zxqv").label == "negative"


def test_confident_score_overrides_low_vocabulary_coverage():
    names = "zxqv qwpl vvbk jjxt ggrz"
    assert [LINEAR_MODEL.score(f"{words} {names}").label for words in ("terrible", "the")] == ["negative", "unknown"]


def test_unsupported_language_tag_is_unknown():
    supported_tags = [None, "", "en", "EN-gb", "en_US", "und", "zxx", "qme"]
    unsupported_tags = ["de", "pt-BR", "qu"]
    scores = LINEAR_MODEL.score_batch(["great"] * 11, supported_tags + unsupported_tags)
    assert [prediction.label for prediction in scores] == ["positive"] * 8 + ["unknown"] * 3


@pytest.mark.parametrize("unit", ["a", "a.", ":", "#aB", "@a.", "not ", "😍", "http://"])
def test_megabyte_text_has_finite_logits(unit):
    assert np.isfinite(LINEAR_MODEL.score_batch([unit * 1_000_000]).logits).all()


def test_score_batch_accepts_only_iterables_of_strings():
    assert (
        LINEAR_MODEL.score_batch(np.array(["good"]))[0]
        == LINEAR_MODEL.score_batch(iter(["good"]))[0]
        == LINEAR_MODEL.score("good")
    )
    assert LINEAR_MODEL.score_batch([np.str_("good")])[0] == LINEAR_MODEL.score("good")
    for invalid_texts in ("good", [1.5], [["good"]]):
        with pytest.raises(TypeError):
            LINEAR_MODEL.score_batch(invalid_texts)


@pytest.mark.parametrize("size", [0, 1, 2, 7, 50_000])
def test_perfect_hash_table_finds_only_stored_keys(size):
    keys = np.random.default_rng(size).integers(2**64, size=size + 1000, dtype=np.uint64)
    stored_keys = np.sort(keys[:size])
    query_keys = np.concatenate([stored_keys, keys[size:]])
    features = Features(keys=query_keys, offsets=np.array([0, len(query_keys)]), values=np.ones(len(query_keys)))
    rows = PerfectHashTable(stored_keys).find_rows(features, count_repeats=False)
    assert rows.tolist() == [*range(size), *[-1] * 1000]


def test_imports_are_lazy():
    script = (
        "import sys, moodwire.errors, moodwire_trainer; assert not {'numpy', 'numba'} & set(sys.modules);"
        "moodwire.load().score('hi'); assert not {'nltk', 'wordfreq', 'moodwire_trainer.training'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
