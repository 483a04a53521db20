from itertools import islice

import pytest

from moodwire.errors import MoodwireError
from moodwire.transformer import TransformerClassifier
from moodwire_trainer.datasets.splitting import hash_to_unit_interval, sample_by_hash
from moodwire_trainer.distillation import DistillationProgress, compute_teacher_probabilities
from moodwire_trainer.options import ignore_progress
from tests.support.transformers import write_word_count_model

pytestmark = pytest.mark.needs_transformers

WORD_CLASSES = {"yay": "positive", "boo": "negative"}
TEXTS = [f"{word} secret {number}" for word in ("yay", "boo", "hm") for number in range(400)]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def teacher(tmp_path):
    return TransformerClassifier(write_word_count_model(tmp_path / "teacher", WORD_CLASSES, default_class="neutral"))


def test_interrupted_run_resumes_from_cache(teacher, cache_directory, monkeypatch, capsys):
    expected = teacher.predict_probabilities(TEXTS)
    predict_batches = teacher.predict_batches
    predicted_indexes = []

    def interrupt_after_two_batches(texts):
        for indexes, probabilities in islice(predict_batches(texts), 2):
            predicted_indexes.extend(indexes)
            yield indexes, probabilities
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(teacher, "predict_batches", interrupt_after_two_batches)
        compute_teacher_probabilities(teacher, TEXTS)
    assert compute_teacher_probabilities(teacher, TEXTS) == pytest.approx(expected)
    assert (
        f"{1200 - len(predicted_indexes):,} texts to label; {len(predicted_indexes)} are cached"
        in capsys.readouterr().err
    )
    assert compute_teacher_probabilities(teacher, TEXTS[::-1] * 2)[:1200] == pytest.approx(expected[::-1])
    assert "has 0 texts to label" in capsys.readouterr().err
    assert b"secret" not in next(cache_directory.rglob("*.sqlite")).read_bytes()


def test_changed_teacher_invalidates_cache(teacher, tmp_path):
    assert compute_teacher_probabilities(teacher, ["yay"]).argmax() == 2
    changed_teacher = TransformerClassifier(write_word_count_model(tmp_path / "teacher", {"yay": "negative"}))
    assert compute_teacher_probabilities(changed_teacher, ["yay"]).argmax() == 0


def test_corrupt_cache_error_has_hint(teacher, cache_directory):
    compute_teacher_probabilities(teacher, ["yay"])
    next(cache_directory.rglob("*.sqlite")).write_text("not a database, by any means")
    with pytest.raises(MoodwireError, match="delete it, or set XDG_CACHE_HOME"):
        compute_teacher_probabilities(teacher, ["yay"])


def test_hash_sample_is_uniform_and_stable():
    sample = sample_by_hash(TEXTS + TEXTS[:10] * 100, 300)
    assert len(set(sample)) == 300
    assert sample == sample_by_hash(TEXTS[::-1], 300) == sample_by_hash(TEXTS, 600)[:300]
    assert all(75 < sum(text.startswith(word) for text in sample) < 125 for word in ("yay", "boo", "hm"))
    assert len(set(sample_by_hash([*TEXTS, *map(str, range(120))], 300)) - set(sample)) < 50
    assert 15 < (hash_to_unit_interval(sample) < 0.1).sum() < 45


def test_remaining_time_is_weighted_by_text_length(capsys):
    timestamps = iter([0, 10, 600, 4000])
    long_texts = ["x" * 99]
    short_texts = ["x" * 49] * 28
    progress = DistillationProgress(long_texts * 2 + short_texts, ignore_progress, lambda: next(timestamps))
    for texts in (long_texts, long_texts, short_texts):
        progress.record_batch(texts)
    assert (
        capsys.readouterr().err
        == "Labelled 2 of 30 texts; about 1 h 10 min remaining.\nLabelled 30 texts in 1 h 7 min.\n"
    )
