"""`TransformerClassifier` with small generated models and a mock Hub."""

import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from moodwire.config.inference import SecondOpinionSettings
from moodwire.errors import ConfigurationError, LabelMappingError, MoodwireError
from moodwire.inference.scoring import load_second_opinion
from moodwire.transformer import TransformerClassifier
from moodwire.transformer.classifier import preprocess_text
from tests.support.transformers import MAX_POSITIONS, write_random_bert, write_word_count_model

pytestmark = pytest.mark.needs_transformers

WORD_CLASSES = {"yay": "positive", "boo": "negative", "user": "neutral", "http": "neutral"}
WORDS = list("abcdefghij")


@pytest.fixture
def model_directory(tmp_path):
    return Path(write_word_count_model(tmp_path / "counter", WORD_CLASSES))


def update_config(model_directory, **changes):
    (model_directory / "config.json").write_text(
        json.dumps(json.loads((model_directory / "config.json").read_text()) | changes)
    )


def test_import_loads_no_optional_dependency():
    optional_modules = {"torch", "transformers", "onnxruntime", "huggingface_hub"}
    subprocess.run(
        [sys.executable, "-c", f"import sys, moodwire.transformer; assert not {optional_modules} & {{*sys.modules}}"],
        check=True,
    )


@pytest.mark.parametrize(("capabilities", "tolerance"), [({}, 1e-5), ({"avx512_bf16": True}, 0.03)])
def test_batched_probabilities_match_single_text_inference(tmp_path, monkeypatch, capabilities, tolerance):
    import torch
    from transformers import AutoTokenizer

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    monkeypatch.setattr("moodwire.transformer.classifier.TOKENIZER_BATCH_SIZE", 50)
    network = write_random_bert(tmp_path, WORDS)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=rng.randrange(40))) for _ in range(120)]
    with torch.inference_mode():
        expected = np.array(
            [network(**tokenizer(text, return_tensors="pt")).logits.softmax(1)[0].numpy() for text in texts]
        )
    assert expected.std(axis=0).max() > 2 * tolerance
    assert TransformerClassifier(str(tmp_path)).predict_probabilities(texts) == pytest.approx(expected, abs=tolerance)


def test_texts_are_preprocessed_and_truncated(model_directory):
    transformer = TransformerClassifier(str(model_directory))
    equivalent_texts = {
        "<b>yay</b> &#98;oo": "yay boo",
        "@yay https://example.com/yay": "user http",
        "yay \ud83d": "yay",
        "x " * MAX_POSITIONS + "yay " * 250_000: "",
    }
    assert transformer.predict_probabilities(list(equivalent_texts)) == pytest.approx(
        transformer.predict_probabilities(list(equivalent_texts.values()))
    )
    assert transformer.predict_probabilities(["yay", "boo", "yay"]).argmax(axis=1).tolist() == [2, 0, 2]
    assert transformer.predict_probabilities([]).shape == (0, 3)


@pytest.mark.parametrize(
    ("classes", "label_map", "expected"),
    [
        (["POSITIVE", "NEGATIVE"], None, [1 / 2, 0, 1 / 2]),
        (["1 star", "2 stars", "3 stars", "4 stars", "5 stars"], "0=negative,1=positive", [2 / 5, 1 / 5, 2 / 5]),
        (["LABEL_0", "LABEL_1", "LABEL_2"], "LABEL_0=negative,LABEL_1=positive,LABEL_2=positive", [1 / 3, 0, 2 / 3]),
        (["joy", "surprise", "anger"], "joy=positive,anger=negative,surprise=skip", [1 / 2, 0, 1 / 2]),
    ],
)
def test_class_names_are_mapped_to_labels(tmp_path, classes, label_map, expected):
    transformer = TransformerClassifier(write_word_count_model(tmp_path, {"yay": classes[0]}, classes), label_map)
    assert transformer.predict_probabilities(["unrelated words"])[0] == pytest.approx(expected)
    assert ("neutral" in transformer.classes) == bool(expected[1])


@pytest.mark.parametrize(
    ("label_map", "message"),
    [
        (None, "LABEL_0, LABEL_1.* `label_map` 'LABEL_0=negative"),
        ("LABEL_0=sad", "should be LABEL=negative"),
        ("LABEL_0=skip,LABEL_1=positive", "fewer than two"),
    ],
)
def test_unmappable_classes_are_rejected(tmp_path, label_map, message):
    with pytest.raises(MoodwireError, match=message):
        TransformerClassifier(write_word_count_model(tmp_path, {"yay": "LABEL_1"}, ["LABEL_0", "LABEL_1"]), label_map)


@pytest.mark.parametrize(("label_map", "error_type"), [(None, LabelMappingError), ("LABEL_0=sad", ConfigurationError)])
def test_second_opinion_error_refers_to_second_opinion_map(tmp_path, label_map, error_type):
    directory = write_word_count_model(tmp_path, {"yay": "LABEL_1"}, ["LABEL_0", "LABEL_1"])
    with pytest.raises(error_type, match=r"cannot use the transformer .*`second_opinion_map`"):
        load_second_opinion(SecondOpinionSettings(second_opinion=directory, second_opinion_map=label_map))


def test_local_revision_is_content_hash(model_directory, tmp_path):
    first = TransformerClassifier(str(model_directory))
    assert first.version == f"counter@{first.revision}"
    assert TransformerClassifier(str(shutil.copytree(model_directory, tmp_path / "copy"))).revision == first.revision
    assert (
        TransformerClassifier(write_word_count_model(model_directory, WORD_CLASSES | {"yay": "neutral"})).revision
        != first.revision
    )


def test_pickle_weights_are_rejected(model_directory):
    (model_directory / "model.onnx").unlink()
    (model_directory / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(MoodwireError, match=r"pickle .* is never loaded"):
        TransformerClassifier(str(model_directory))


def test_custom_model_code_is_not_executed(model_directory):
    (model_directory / "custom.py").write_text(f"open({str(model_directory / 'ran')!r}, 'w')")
    update_config(model_directory, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(MoodwireError, match="custom code"):
        TransformerClassifier(str(model_directory))
    assert not (model_directory / "ran").exists()


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (lambda model_directory: (model_directory / "config.json").unlink(), "no config.json"),
        (lambda model_directory: (model_directory / "vocab.txt").unlink(), "tokenizer's files are missing"),
        (
            lambda model_directory: (model_directory / "model.onnx").write_text("truncated"),
            "cannot use the transformer .*rotobuf",
        ),
        (
            lambda model_directory: update_config(model_directory, architectures=["BertForMaskedLM"]),
            "not a text-classification model",
        ),
        (shutil.rmtree, "no such directory"),
    ],
)
def test_invalid_model_directory_error_states_cause(model_directory, corrupt_model, message):
    corrupt_model(model_directory)
    with pytest.raises(MoodwireError, match=message):
        TransformerClassifier(str(model_directory))


def test_untrained_classifier_is_rejected(tmp_path):
    write_random_bert(tmp_path, WORDS).bert.save_pretrained(tmp_path)
    update_config(tmp_path, architectures=None)
    with pytest.raises(MoodwireError, match="no weights for classifier"):
        TransformerClassifier(str(tmp_path))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("price<value and quality>expected", "price<value and quality>expected"),
        ("<sigh> fine <3", "<sigh> fine <3"),
        ("<td>good</td><td>bad</td><script>x()</script>", "good bad"),
        ("so <b>go</b>od &amp; **cheap**", "so good & cheap"),
    ],
)
def test_preprocess_text_removes_markup(text, expected):
    assert preprocess_text(text) == expected


def test_sharded_safetensors_match_unsharded(tmp_path):
    network = write_random_bert(tmp_path, WORDS)
    expected = TransformerClassifier(str(tmp_path)).predict_probabilities(WORDS)
    (tmp_path / "model.safetensors").unlink()
    network.save_pretrained(tmp_path, max_shard_size="4KB")
    sharded = TransformerClassifier(str(tmp_path))
    assert sharded.predict_probabilities(WORDS) == pytest.approx(expected)
    network.classifier.bias.data += 1
    network.save_pretrained(tmp_path, max_shard_size="4KB")
    assert TransformerClassifier(str(tmp_path)).revision != sharded.revision


@pytest.mark.parametrize("shard_name", ["pytorch_model-00001-of-00001.bin", "../model.safetensors"])
def test_shard_index_accepts_only_sibling_safetensors(model_directory, shard_name):
    (model_directory / "model.onnx").unlink()
    (model_directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"bias": shard_name}}))
    with pytest.raises(MoodwireError, match="names the shard"):
        TransformerClassifier(str(model_directory))


def test_sentencepiece_only_tokenizer_loads(model_directory):
    import sentencepiece

    (model_directory / "vocab.txt").unlink()
    with (model_directory / "sentencepiece.bpe.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["yay", "boo"]), model_writer=file, model_type="word", vocab_size=5, minloglevel=2
        )
    update_config(model_directory, model_type="xlm-roberta", architectures=["XLMRobertaForSequenceClassification"])
    # The tokenizer assigns its two words the ids 4 and 5. The network counts 5 as positive, and ignores 4.
    probabilities = TransformerClassifier(str(model_directory)).predict_probabilities(["yay", "boo"])
    assert sorted(probabilities[:, 2]) == pytest.approx([1 / 3, np.exp(4) / (np.exp(4) + 2)])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock hub whose model has only a pickle, with a closed and an open conversion. The cache is the library's."""
    import huggingface_hub

    hub = SimpleNamespace(online=True, statuses={"refs/pr/8": "closed", "refs/pr/7": "open"})
    commits = {"main": "0" * 40, "refs/pr/8": "8" * 40, "refs/pr/7": "7" * 40}
    repository = tmp_path / "models--owner--model"
    download = huggingface_hub.snapshot_download

    def download_snapshot(name, revision, **options):
        if hub.online:
            reference = revision or "main"
            snapshot = repository / "snapshots" / commits[reference]
            write_word_count_model(snapshot, WORD_CLASSES)
            if reference == "main":
                (snapshot / "model.onnx").unlink()
            (repository / "refs" / reference).parent.mkdir(parents=True, exist_ok=True)
            (repository / "refs" / reference).write_text(snapshot.name)
        return download(name, revision=revision, **options | {"local_files_only": True})

    def list_discussions(name, author, discussion_type, discussion_status=None):
        if not hub.online:
            raise huggingface_hub.errors.OfflineModeIsEnabled("offline")
        assert author == "SFconvertbot"
        references = [reference for reference, status in hub.statuses.items() if discussion_status in (None, status)]
        return [SimpleNamespace(git_reference=reference) for reference in references]

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    monkeypatch.setattr("huggingface_hub.get_repo_discussions", list_discussions)
    return hub


def test_pickle_only_hub_model_uses_open_conversion(hub):
    assert TransformerClassifier("owner/model").version == "owner/model@777777777777"


def test_cached_conversion_loads_offline(hub):
    expected = TransformerClassifier("owner/model").version
    hub.online = False
    assert TransformerClassifier("owner/model").version == expected


def test_closed_conversion_is_not_loaded_from_cache(hub):
    TransformerClassifier("owner/model")
    hub.statuses["refs/pr/7"] = "closed"
    with pytest.raises(MoodwireError, match="never loaded"):
        TransformerClassifier("owner/model")


def test_onnx_runtime_writes_no_telemetry_files(model_directory, tmp_path):
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    # Loading an ONNX model in this process sets the variable, and the subprocess must not inherit it.
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment |= {"HOME": str(home_directory), "XDG_CACHE_HOME": str(home_directory / ".cache")}
    script = "import sys; from moodwire.transformer import TransformerClassifier; TransformerClassifier(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, model_directory], env=environment, check=True)
    assert list(home_directory.rglob("*onnxruntime*")) == []
