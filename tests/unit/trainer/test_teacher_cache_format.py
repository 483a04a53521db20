"""The teacher cache that release 0.2.0 wrote must be found by every later release. Never regenerate the fixture."""

import json
import shutil
from pathlib import Path

import pytest

from moodwire.transformer import TransformerClassifier
from moodwire_trainer.distillation import compute_teacher_probabilities

pytestmark = pytest.mark.needs_transformers

FIXTURE_DIRECTORY = Path(__file__).with_name("release-0.2.0")


def test_cache_of_release_0_2_0_has_every_text(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(shutil.copytree(FIXTURE_DIRECTORY / "cache", tmp_path / "cache")))
    expected = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text("utf-8"))
    probabilities = compute_teacher_probabilities(
        TransformerClassifier(str(FIXTURE_DIRECTORY / "teacher")), expected["texts"]
    )
    assert "has 0 texts to label; 4 are cached" in capsys.readouterr().err
    assert probabilities.tolist() == expected["probabilities"]
