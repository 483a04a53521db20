"""Real models from the hub."""

import json
from pathlib import Path

import moodwire
from moodwire.transformer import TransformerClassifier
from tests.support.processes import run_command

POSTS = Path(__file__).parents[2] / "cli/moodwire_cli/sample/labelled.jsonl"


def test_five_star_model_classifies_other_languages():
    transformer = TransformerClassifier("nlptown/bert-base-multilingual-uncased-sentiment")
    texts = ["Horrible, se rompió el primer día", "Ganz okay, mittelmäßig", "Parfait, je l'adore ! " * 50_000]
    assert transformer.predict_probabilities(texts).argmax(axis=1).tolist() == [0, 1, 2]
    assert len(transformer.revision) == 12


def test_two_class_teacher_adapts_starter_from_topic(pipeline, tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = [json.loads(line)["text"] for line in POSTS.read_text().splitlines()]
    pipeline.create_topic().produce([json.dumps({"text": text}).encode() for text in texts])
    arguments = (
        "train",
        "--topic",
        pipeline.input_topic,
        "--teacher",
        name,
        "--from",
        "starter",
        "--limit",
        300,
        "--json",
    )
    process = run_command(*arguments, env=pipeline.env | {"XDG_CACHE_HOME": str(tmp_path)}, cwd=tmp_path)
    result = json.loads(process.stdout)
    model = moodwire.load(tmp_path / "model.moodwire")
    assert "has 300 texts to label" in process.stderr
    assert result["teacher"].startswith(f"{name}@")
    assert result["agreement"] > 0.7
    assert model.score("The meeting is on Monday at 5").label == "neutral"
