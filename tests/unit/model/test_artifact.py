"""The artifact format: stored files, atomic saving and invalid input."""

import contextlib
import hashlib
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moodwire.errors import OutputError
from moodwire.model import artifact
from moodwire.model.artifact import ArtifactError, from_bytes, to_bytes

FORMAT_1_DIRECTORY = Path(__file__).with_name("format-1")
ARTIFACT_BYTES = (FORMAT_1_DIRECTORY / "counts.moodwire").read_bytes()
MODEL = from_bytes(ARTIFACT_BYTES)


def build_artifact(content, format_version=1, size=None):
    header = struct.pack("<8sIQ", b"MOODWIRE", format_version, len(content) if size is None else size)
    return header + hashlib.sha256(content).digest() + zlib.compress(content)


def build_modified_artifact(keys=MODEL.keys, weights=MODEL.weights, **changes):
    card = json.dumps(MODEL.card.model_dump(mode="json") | changes).encode()
    return build_artifact(card + b"\n" + keys.tobytes() + weights.tobytes() + MODEL.counts.tobytes())


@pytest.mark.parametrize("recipe", ["ngram", "freq", "counts"])
def test_format_1_artifacts_keep_version_and_scores(recipe):
    expected = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text("utf-8"))
    loaded = artifact.load_artifact(FORMAT_1_DIRECTORY / f"{recipe}.moodwire")
    assert loaded.version == from_bytes(to_bytes(loaded)).version == expected[recipe]["version"]
    assert loaded.score_batch(expected["texts"]).scores == pytest.approx(expected[recipe]["scores"], abs=1e-12)


@pytest.mark.parametrize("name", ["ngram", "freq", "counts", "adapted"])
def test_artifacts_of_release_0_2_0_keep_version_scores_and_labels(name):
    """`ngram` has the ngram-2 tokenizer. `adapted` is `ngram` adapted with a teacher and a word list."""
    directory = FORMAT_1_DIRECTORY.with_name("release-0.2.0")
    expected = json.loads((directory / "expected.json").read_text("utf-8"))
    loaded = artifact.load_artifact(directory / f"{name}.moodwire")
    assert loaded.version == from_bytes(to_bytes(loaded)).version == expected[name]["version"]
    assert loaded.score_batch(expected["texts"]).scores == pytest.approx(expected[name]["scores"], abs=1e-12)
    assert [loaded.score(text).label for text in expected["texts"]] == expected[name]["labels"]


def test_save_is_atomic(tmp_path):
    artifact.save(MODEL, tmp_path / "new" / "model")
    assert artifact.load_artifact(tmp_path / "new" / "model").version == MODEL.version
    with pytest.raises(OutputError, match="cannot write"):
        artifact.save(MODEL, tmp_path / "new")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model", "new"]


def test_truncation_is_detected_at_every_length():
    for size in range(len(ARTIFACT_BYTES)):
        with pytest.raises(ArtifactError, match="truncated"):
            from_bytes(ARTIFACT_BYTES[:size])


def test_bit_flip_never_yields_different_model():
    for index in range(len(ARTIFACT_BYTES)):
        corrupted = bytearray(ARTIFACT_BYTES)
        corrupted[index] ^= 1
        with contextlib.suppress(ArtifactError):
            assert from_bytes(bytes(corrupted)).serialize_content() == MODEL.serialize_content()


@pytest.mark.parametrize(
    ("invalid_data", "message"),
    [
        (b'{"text": "hello"}', "not a Moodwire model"),
        (ARTIFACT_BYTES + b"more", "corrupt"),
        (build_artifact(MODEL.serialize_content(), format_version=3), "format 3, newer"),
        (build_artifact(MODEL.serialize_content(), size=1 << 40), "limit"),
        (build_artifact(bytes(10_000_000), size=100), "corrupt"),
        (build_artifact(MODEL.serialize_content()[:-1]), "size of its arrays"),
        (build_artifact(b"[" * 100_000 + b"\n"), "card is invalid"),
        (build_modified_artifact(keys=MODEL.keys[::-1]), "not in strictly ascending order"),
        (build_modified_artifact(keys=np.arange(len(MODEL.keys), dtype=np.uint64)), "not uniformly distributed hashes"),
        (build_modified_artifact(weights=MODEL.weights * np.nan), "not finite"),
        (build_modified_artifact(classes=["positive", "negative"]), "in that order"),
        (build_modified_artifact(intercepts=[0]), "one intercept"),
        (build_modified_artifact(tokenizer={"name": "ngram-9"}), "newer Moodwire: tokenizer.name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_artifact_error_states_cause(invalid_data, message):
    with pytest.raises(ArtifactError, match=message):
        from_bytes(invalid_data)


@given(st.binary())
def test_arbitrary_content_with_valid_checksum_is_rejected(content):
    with pytest.raises(ArtifactError):
        from_bytes(build_artifact(content))


def test_missing_file_error_includes_path():
    with pytest.raises(ArtifactError, match="nowhere: No such file"):
        artifact.load_artifact("nowhere")
