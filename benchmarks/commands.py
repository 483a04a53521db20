"""Commands from start to exit, and the CPU time of the worker's stages: python -m benchmarks.commands"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from kafka import TopicPartition

import moodwire
from benchmarks import corpus, payloads
from moodwire.kafka.codec.records import MicroBatch, RecordContents
from moodwire_worker.model_watcher import ModelSource, ServingModels
from moodwire_worker.monitoring.batch_metrics import MetricsRecorder
from moodwire_worker.processor import BatchProcessor
from moodwire_worker.settings import WorkerSettings
from moodwire_worker.topics import OutputTopic, PipelineTopics
from tests.support.processes import MOODWIRE_COMMAND

PEER_SCRIPT = """
import sys, fasttext, orjson
model, messages = fasttext.load_model(sys.argv[1]), [orjson.loads(line) for line in open(sys.argv[2], "rb")]
texts = [message["text"].lower().replace("\\n", " ") for message in messages]
for message, labels, probabilities in zip(messages, *model.predict(texts, k=3)):
    probabilities = probabilities.tolist()
    score = probabilities[labels.index("__label__positive")] - probabilities[labels.index("__label__negative")]
    event = {"id": message["id"], "label": labels[0][9:], "score": score,
             "confidence": probabilities[0], "model": "fasttext"}
    sys.stdout.buffer.write(orjson.dumps(event, option=orjson.OPT_APPEND_NEWLINE))
"""


def measure_median_seconds(*command):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_stage_costs(count=14_000):
    """Return CPU µs a message in a full micro-batch of tweets. The differences are below the noise of complete runs."""
    values = [payloads.build_plain_message(*numbered) for numbered in enumerate(corpus.load_texts("tweets")[:count])]
    zeros = np.zeros(count, np.int64)
    now = np.full(count, int(time.time() * 1000))
    records = MicroBatch(
        contents=RecordContents.from_lists(values),
        topic_partitions=[TopicPartition("posts", 0)],
        partition_indexes=zeros,
        offsets=np.arange(count),
        timestamps=now,
        dropped_rows=[],
        next_offsets={},
    )
    target = OutputTopic("sentiment", 1, 2**20)
    recorder = MetricsRecorder()
    without_shadow, with_shadow = (
        ServingModels(moodwire.load("starter-linear"), ModelSource.STARTER, shadow)
        for shadow in (None, moodwire.load("starter-linear"))
    )
    auto_processor, pinned_processor = (
        BatchProcessor(WorkerSettings(input_format=name), PipelineTopics({}, target, target))
        for name in ("auto", "plain")
    )
    batch_metrics = auto_processor.process_batch(auto_processor.decode_records(records), without_shadow).batch_metrics
    stages = {
        "labelling": lambda: auto_processor.process_batch(auto_processor.decode_records(records), without_shadow),
        "labelling with a shadow model": lambda: auto_processor.process_batch(
            auto_processor.decode_records(records), with_shadow
        ),
        "labelling with the format pinned": lambda: pinned_processor.process_batch(
            pinned_processor.decode_records(records), without_shadow
        ),
        "all metrics, drift among them": lambda: recorder.record_batch(batch_metrics),
    }
    totals = Counter()
    repeat_count = 300
    for _ in range(repeat_count):
        for name, run_stage in stages.items():
            start = time.process_time()
            run_stage()
            totals[name] += (time.process_time() - start) / repeat_count / count * 1e6
    return totals


def main():
    print("| Command | starter, s | starter-linear, s | fastText script, s |\n|---|--:|--:|--:|")
    print(f"| `moodwire --help` | {measure_median_seconds(*MOODWIRE_COMMAND, '--help'):.2f} | | |")
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "messages.jsonl"
        for kind, count in (("tweets", 100), ("tweets", None), ("reviews", None)):
            texts = corpus.load_texts(kind)[:count]
            file.write_bytes(b"".join(payloads.build_plain_message(*numbered) + b"\n" for numbered in enumerate(texts)))
            peer_seconds = measure_median_seconds(
                sys.executable, "-E", "-c", PEER_SCRIPT, corpus.build_fasttext_model(), file
            )
            cells = " | ".join(
                f"{measure_median_seconds(*MOODWIRE_COMMAND, 'score', '--model', name, file):.2f}"
                for name in corpus.PRETRAINED_MODELS
            )
            print(f"| `score`, {len(texts):,} {kind} | {cells} | {peer_seconds:.2f} |", flush=True)
    for name, microseconds in measure_stage_costs().items():
        print(f"{microseconds:.3f} µs of CPU a message with starter-linear: {name}")


if __name__ == "__main__":
    main()
