"""The second opinion against its transformer alone, on TweetEval: python -m benchmarks.second_opinion DIRECTORY"""

import argparse
import itertools
import json
import random
import tempfile
from pathlib import Path

from sklearn.metrics import balanced_accuracy_score

from benchmarks import corpus, payloads
from benchmarks.harness import build_moodwire_command, build_pipeline_command, measure_throughput
from moodwire.transformer import TransformerClassifier
from moodwire_cli.demo.local_broker import LocalBroker
from moodwire_schemas.labels import LABELS
from tests.support.pipeline import PipelineHarness
from tests.support.processes import run_command

TEST_SET = "tweets/tweeteval-test"
BACKLOG_SIZE = 3000


def measure_accuracy(model_directory):
    rows = corpus.load_rows(TEST_SET)
    predictions = (
        TransformerClassifier(model_directory).predict_probabilities([row["text"] for row in rows]).argmax(axis=1)
    )
    transformer_recall = balanced_accuracy_score([LABELS.index(row["label"]) for row in rows], predictions)
    cascade_metrics = json.loads(
        run_command("evaluate", corpus.get_dataset_path(TEST_SET), "--second-opinion", model_directory, "--json").stdout
    )
    print(
        f"Macro recall: the transformer alone {100 * transformer_recall:.1f},"
        f" as a second opinion {100 * cascade_metrics['macro_recall']:.1f}"
    )
    print(f"Fraction sent to the transformer: {cascade_metrics['second_opinion_share']:.0%}", flush=True)


def measure_speed(model_directory):
    texts = random.Random(0).sample([row["text"] for row in corpus.load_rows(TEST_SET)], BACKLOG_SIZE)
    workers = {
        "moodwire": build_moodwire_command("--second-opinion", model_directory),
        "transformers.pipeline": build_pipeline_command(model_directory, texts[:192]),
    }
    with (
        tempfile.TemporaryDirectory() as data_directory,
        LocalBroker(Path(data_directory)) as broker,
        PipelineHarness(broker.address) as pipeline,
    ):
        pipeline.create_topic().produce(
            itertools.starmap(payloads.build_plain_message, enumerate(texts)), compression_type="lz4"
        )
        for name, command in workers.items():
            measurement = measure_throughput(pipeline, BACKLOG_SIZE, command)
            print(f"{name}: {measurement.per_second:.1f} messages/s, {measurement.peak_megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory", help="a transformer that is fine-tuned on three classes")
    parser.add_argument("names", nargs="*", default=["accuracy", "speed"])
    options = parser.parse_args()
    for name in options.names:
        {"accuracy": measure_accuracy, "speed": measure_speed}[name](options.model_directory)
