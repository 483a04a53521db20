"""The identity words of the model's six languages. All of them share one embedding, so they score alike."""

import tomllib
from pathlib import Path

from moodwire_trainer.fit.recipes import select_recipe
from moodwire_trainer.options import TrainOptions


def load_identity_words():
    words = set(select_recipe(TrainOptions()).tokenizer.stop_words)
    entries = tomllib.loads(Path(__file__).with_name("identity-words.toml").read_text("utf-8"))
    for entry in " ".join(entries.values()).split():
        stem, _, endings = entry.rstrip(")").partition("(")
        words.update(stem + ending for ending in endings.split(","))
    return sorted(words)
