"""The distillation scripts from end to end, on invented texts and tiny random teachers."""

import gzip
import json
import lzma
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

import moodwire
from moodwire.text.scanner import tokenize_texts
from moodwire_schemas.labels import LABELS

ROOT = Path(__file__).parents[2]
PIPELINE_SCRIPT = """
import importlib, sys, torch
for module, *arguments in map(str.split, sys.argv[1:]):
    sys.argv = [module, *arguments]
    torch.set_grad_enabled(True)
    importlib.import_module(f"scripts.starter.{module}").main()
"""


def write_data(directory):
    posts = list(map(json.loads, (ROOT / "cli/moodwire_cli/sample/labelled.jsonl").read_text().splitlines()))[:120]
    rows = [[post["text"], 0 if index % 3 else -1, 3, LABELS.index(post["label"])] for index, post in enumerate(posts)]
    labelled = {
        "train": [[*row, 1, "en" if index % 2 else "es"] for index, row in enumerate(rows)],
        "tests": {"tweeteval-val": rows[::3], "umsab-val-es": rows[::3], "target-mams-val": rows[1::3]},
    }
    (directory / "corpus").mkdir(parents=True)
    (directory / "labelled.json.gz").write_bytes(gzip.compress(json.dumps(labelled).encode()))
    for name in ("en-000", "en-words", "xx-000", "xx-words"):
        texts = "\n".join(" ".join(post["text"].split()) for post in posts)
        (directory / f"corpus/{name}.txt.xz").write_bytes(lzma.compress(texts.encode()))


def write_tiny_teacher(directory):
    name = "FacebookAI/roberta-base"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.from_pretrained(name, initializer_range=1.0, **sizes)).save_pretrained(directory)
    AutoTokenizer.from_pretrained(name).save_pretrained(directory)


def test_recipe_builds_model_that_matches_pytorch(tmp_path):
    write_data(tmp_path / "distillation")
    write_tiny_teacher(tmp_path / "teacher")
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")  # The cache directory is relative to the scripts.
    teachers = "--en teacher --xx teacher"
    steps = [f"preprocess {teachers}", f"teacher en {teachers}", f"teacher xx {teachers}"]
    steps += ["student --embedding-size 8 --hidden-size 16 --layer-count 2 --minutes 0.03", "fit encoder-8-16-2", "fit"]
    env = os.environ | {"MOODWIRE_DATA": str(tmp_path), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", PIPELINE_SCRIPT, *steps], cwd=tmp_path, env=env, check=True)

    cache_directory = tmp_path / ".cache/starter"
    assert moodwire.load(cache_directory / "starter-linear.moodwire").encoder is None
    model = moodwire.load(cache_directory / "starter.moodwire")
    assert model.encoder.arrays["text_head"].any()
    assert len({model.score(f"my {word} neighbour") for word in ("Irish", "musulmana", "Frauen")}) == 1

    student = np.load(cache_directory / "encoder-8-16-2.npz")
    gru = torch.nn.GRU(8, 16, 2, bidirectional=True)
    gru.load_state_dict({name: torch.as_tensor(student[f"gru.{name}"]) for name in gru.state_dict()})
    tokens = tokenize_texts(["I love the zqxv, and it is not the"])
    row_by_hash = {token: row for row, token in enumerate(student["hashes"].tolist())}
    rows = [row_by_hash.get(token, len(row_by_hash)) for token in tokens.hashes.tolist()]
    states = (
        gru(torch.as_tensor(student["embeddings"][rows] * student["scales"][rows].astype("f4")))[0].detach().numpy()
    )
    features = model.encoder.compute_features(tokens)[0] + model.encoder.arrays["feature_means"]
    assert features == pytest.approx(np.concatenate([states.max(axis=0), states.mean(axis=0)]), abs=0.005)
