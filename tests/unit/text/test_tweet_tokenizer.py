import gzip
import json
import os
import re
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nltk.stem import PorterStemmer
from nltk.tokenize import TweetTokenizer

from moodwire.text.tokenizers import build_tokenizer
from moodwire_trainer.fit.recipes import select_recipe
from moodwire_trainer.options import TrainOptions

settings = select_recipe(TrainOptions(recipe="freq")).tokenizer
tokenizer = build_tokenizer(settings)
nltk_tokenizer = TweetTokenizer(preserve_case=False, strip_handles=True, reduce_len=True)
stemmer = PorterStemmer()


def tokenize_with_nltk(text):
    for pattern in (r"\$\w*", r"^RT\s+", r"https?://\S+", "#"):
        text = re.sub(pattern, "", text)
    words = [word for word in nltk_tokenizer.tokenize(text) if word not in settings.stop_words]
    return [stemmer.stem(word) for word in words if word not in string.punctuation]


def test_preprocessing_removes_metadata_and_stems_words():
    text = "RT @ann: My beautiful sunflowers, on a sunny Friday off :) $GE #happy... https://t.co/3tfYom0N1i"
    assert tokenizer.get_feature_names(text) == ["beauti", "sunflow", "sunni", "friday", ":)", "happi", "..."]


@pytest.mark.parametrize("text", ["well . . . no", "call (555) 123 4567 now", "a &lt;3 b", "Sooooo GOOD!!!!! :D"])
def test_edge_cases_match_nltk(text):
    assert tokenizer.get_feature_names(text) == tokenize_with_nltk(text)


@given(st.text("aeilnostyD8@#!?,:)('\"_- "))
def test_fast_path_matches_nltk(text):
    assert tokenizer.get_feature_names(text) == tokenize_with_nltk(text)


@given(st.text(st.characters()))
def test_each_key_has_a_name(text):
    assert len(tokenizer.extract_features([text]).keys) == len(tokenizer.get_feature_names(text))


@pytest.mark.parametrize("unit", ["a.", "1", "1 ", ". ", "a.co/(", "&#xd800;"])
def test_text_that_times_out_in_nltk_is_tokenized(unit):
    assert tokenizer.get_feature_names(unit * 40_000 + " lovely")[-1] == "love"


@pytest.mark.skipif("MOODWIRE_DATA" not in os.environ, reason="needs the benchmark tweets")
def test_agreement_with_nltk_on_real_tweets():
    with gzip.open(f"{os.environ['MOODWIRE_DATA']}/bench/tweets.jsonl.gz") as lines:
        texts = [json.loads(line)["text"] for line in list(lines)[::25]]
    assert sum(tokenizer.get_feature_names(text) == tokenize_with_nltk(text) for text in texts) >= 0.999 * len(texts)
