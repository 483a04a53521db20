import json
import random

import numpy as np
import pytest

import moodwire
from moodwire.errors import MoodwireError
from moodwire_schemas.labels import NEGATIVE
from moodwire_trainer.overrides import apply_word_overrides, read_word_overrides
from tests.support.processes import run_command

WORDS = {"slaps": "positive", "sick": "positive", "nailed it": "positive", "rug pull": "negative", "mid": "negative"}
WORDS |= {"doesn't slap": "negative", "💀": "positive", "killer": "neutral", "Dead Space": "neutral"}
WORDS |= {"over the moon": "positive", "a-ok": "positive", "black Friday": "positive", "killer app": "positive"}


@pytest.fixture(scope="module")
def model():
    return apply_word_overrides(moodwire.load(), WORDS)


@pytest.mark.parametrize(
    ("label", "texts"),
    [
        ("positive", ["This album SLAPS", "The track from the record that came out on Tuesday slaps", "not mid"]),
        ("positive", ["this beat is sick", "so sick", "that ending 💀", "she nailed it"]),
        ("negative", ["this doesn't slap", "it never slaps", "not really sick"]),
        ("negative", ["it was mid", "another rug pull"]),
        ("positive", ["not a rug pull", "I am over the moon", "it is A-OK", "Black Friday is here", "a killer app"]),
        ("negative", ["I am not over the moon", "it isn't a-ok"]),
        ("neutral", ["The killer is in episode 4", "Dead Space is on at 9"]),
    ],
)
def test_entries_apply_in_sentences_and_under_negation(model, label, texts):
    assert [prediction.label for prediction in model.score_batch(texts)] == [label] * len(texts)


def test_other_texts_retain_scores(model):
    texts = ["a slap in the face", "pull the rug", "he is dead", "not a problem", "I nailed the shelf up", "so good"]
    texts += ["look at the moon", "over the hill", "a ok", "white Friday", "black", "Friday"]
    assert np.array_equal(model.score_batch(texts).logits, moodwire.load().score_batch(texts).logits)


def test_entry_changes_only_texts_that_contain_it(model):
    generator = random.Random(0)
    vocabulary = ["rug", "pull", "slap", "nailed", "nail", "it", "dead", "space", "a", "my", "got"]
    vocabulary += ["not", "never", "didn't", "no", "but", ",", "!"]
    texts = [
        "I never got my rug",
        "never slap a child",
        *(" ".join(generator.choices(vocabulary, k=6)) for _ in range(3000)),
    ]
    texts = [text for text in texts if not any(entry.lower() in text for entry in WORDS)]
    assert np.array_equal(model.score_batch(texts).logits, moodwire.load().score_batch(texts).logits)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("AAA", "same as 'AA'"),
        ("@acme", "same as"),
        ("#fail", "same as 'fail'"),
        ("@acme is great", "same as"),
    ],
)
def test_entry_that_would_match_other_texts_is_rejected(entry, message):
    with pytest.raises(MoodwireError, match=message):
        apply_word_overrides(moodwire.load(), {entry: "positive"})


@pytest.mark.parametrize(
    "entry", ["❤️", ":)", "AA", "10/10", "can't wait", "so  good", "Müll", "好看极了", "not bad", "black"]
)
def test_unambiguous_entry_is_accepted(entry):
    assert apply_word_overrides(moodwire.load(), {entry: "negative"}).score_batch([entry]).logits.argmax() == NEGATIVE


def test_equivalent_entries_with_different_labels_are_rejected():
    with pytest.raises(MoodwireError, match="'Rug  Pull' is tokenized the same as 'rug pull'"):
        apply_word_overrides(moodwire.load(), {"rug pull": "negative", "Rug  Pull": "positive"})


@pytest.mark.parametrize(
    "content",
    [
        "slaps,positive\nrug pull,negative",
        "Our slang\nSentiment,Phrase\npositive,slaps\nnegative,rug pull\n",
        "slang,label\nslaps,positive\nrug pull,negative",
        "\ufeffWord;Label\r\n slaps ;Pos\r\n\r\nrug pull;NEG\r\n",
        "slaps\t1\nrug pull\t-1\n",
    ],
)
def test_word_list_formats_are_read(tmp_path, content):
    (tmp_path / "words.txt").write_text(content, "utf-8")
    assert read_word_overrides(tmp_path / "words.txt") == {"slaps": "positive", "rug pull": "negative"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("slaps\n", "then a comma"),
        ("slaps,praise\n", "'praise'; a word list has"),
        ("slaps,positive\nbops,\n", "'bops' has no label"),
        ("slaps,positive\nslaps,negative\n", "both positive and negative"),
        ("https://example.com,positive\n", "finds no word"),
        ("very " * 30 + ",positive\n", "up to 100 characters"),
    ],
)
def test_invalid_word_list_is_rejected(tmp_path, content, message):
    (tmp_path / "words.csv").write_text(content)
    assert message in run_command("train", "--words", "words.csv", cwd=tmp_path, expected_status=1).stderr


def test_word_list_alone_is_applied_and_published(tmp_path):
    (tmp_path / "words.csv").write_text("slaps,positive\n")
    assert "positive   negative" in run_command("train", "--words", "words.csv", cwd=tmp_path).stdout
    assert moodwire.load(tmp_path / "model.moodwire").score("this doesn't slap").label == "negative"
    publish_arguments = ("train", "--words", "words.csv", "--publish", "--store", "store")
    assert "too few rows" in run_command(*publish_arguments, cwd=tmp_path, expected_status=3).stdout
    rows = "".join(
        f"track {index} slaps,positive\nawful {index},negative\nroom {index},neutral\n" for index in range(30)
    )
    (tmp_path / "gate.csv").write_text(f"text,label\n{rows}")
    assert "is the current model" in run_command(*publish_arguments, "--gate-data", "gate.csv", cwd=tmp_path).stdout


def test_word_list_overrides_training_rows(tmp_path, generate_dataset):
    (tmp_path / "words.csv").write_text("blarg,positive\n")
    rows = "".join(f"{text},{label}\n" for text, label in zip(*generate_dataset(600, noise=0), strict=True))
    (tmp_path / "rows.csv").write_text(f"text,label\n{rows}")
    train_arguments = ("train", "rows.csv", "--words", "words.csv", "--holdout", 0.3, "--json")
    result = json.loads(run_command(*train_arguments, cwd=tmp_path).stdout)
    assert result["options"]["words"] == 1
    assert result["by_class"]["negative"]["recall"] < 0.8
    scores = moodwire.load(tmp_path / "model.moodwire").score_batch(["the bus was blarg", "the bus was snorf"])
    assert [prediction.label for prediction in scores] == ["positive", "negative"]
