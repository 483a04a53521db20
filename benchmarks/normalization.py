"""What text normalization costs a worker: python -m benchmarks.normalization [TEXT_COUNT]

The worker's stages run in one thread, from fetched record batches to lz4-compressed output batches, with no broker.
The two tokenizers alternate on each micro-batch, so that a change in the machine's speed affects both.
"""

import json
import random
import sys
import time

import numpy as np
from kafka import TopicPartition
from kafka.record.default_records import DefaultRecordBatchBuilder

from benchmarks.corpus import load_texts
from moodwire.kafka.codec.records import MAX_BATCH_RECORDS, FetchResult, RecordAccumulator, iter_micro_batches
from moodwire.kafka.topics import DEFAULT_MAX_BATCH_BYTES
from moodwire.model import Model, artifact
from moodwire.text.hashtags import WORD_SEPARATOR
from moodwire.text.normalization import normalize_texts
from moodwire_worker.model_watcher import ModelSource, ServingModels
from moodwire_worker.processor import BatchProcessor
from moodwire_worker.settings import WorkerSettings
from moodwire_worker.topics import OutputTopic, PipelineTopics

RUN_COUNT = 15
DEFAULT_TEXT_COUNT = 8 * MAX_BATCH_RECORDS
TOKENIZERS = ("ngram-2", "ngram-3")
RECORDS_PER_BATCH = 128  # About 16 KiB.
TOPIC = OutputTopic(name="sentiment", partition_count=4, max_batch_bytes=DEFAULT_MAX_BATCH_BYTES)


def build_linear_model(tokenizer_name):
    starter = artifact.load_artifact("starter-linear")
    tokenizer = starter.card.tokenizer.model_copy(update={"name": tokenizer_name})
    card = starter.card.model_copy(update={"tokenizer": tokenizer})
    return Model(card, starter.keys, starter.weights, starter.counts)


def build_fetches(texts):
    """Return a fetch of one micro-batch for each MAX_BATCH_RECORDS texts."""
    record_batches = []
    for start in range(0, len(texts), RECORDS_PER_BATCH):
        builder = DefaultRecordBatchBuilder(2, DefaultRecordBatchBuilder.CODEC_LZ4, False, -1, -1, -1, 1 << 20)
        for index, text in enumerate(texts[start : start + RECORDS_PER_BATCH]):
            value = json.dumps({"id": str(start + index), "text": text}, ensure_ascii=False).encode(errors="ignore")
            builder.append(index, timestamp=0, key=None, value=value, headers=[])
        record_batches.append(start.to_bytes(8) + builder.build()[8:])
    step = MAX_BATCH_RECORDS // RECORDS_PER_BATCH
    return [
        FetchResult.from_bytes(TopicPartition("posts", 0), 0, b"".join(record_batches[start : start + step]), [])
        for start in range(0, len(record_batches), step)
    ]


def measure_microseconds(texts):
    """Return the CPU microseconds per message of each of TOKENIZERS, from each micro-batch's fastest run."""
    processor = BatchProcessor(
        WorkerSettings.model_construct(), PipelineTopics(inputs={}, events=TOPIC, dead_letters=TOPIC)
    )
    models = [ServingModels(build_linear_model(name), ModelSource.STARTER) for name in TOKENIZERS]
    fetches = build_fetches(texts)
    seconds = np.empty((len(models), len(fetches), RUN_COUNT))
    for run in range(RUN_COUNT):
        for fetch_index, fetch in enumerate(fetches):
            for model_index in random.sample(range(len(models)), len(models)):
                start_time = time.process_time()
                for records in iter_micro_batches([fetch]):
                    for output in processor.process_batch(
                        processor.decode_records(records), models[model_index]
                    ).outputs:
                        list(RecordAccumulator().add_records(output.partitions, output.contents, TOPIC.max_batch_bytes))
                seconds[model_index, fetch_index, run] = time.process_time() - start_time
    return seconds.min(axis=2).sum(axis=1) / len(texts) * 1e6


def main():
    bytes(24 * 2**20)  # As in the worker's warm-up.
    tweets = random.Random(0).sample(load_texts("tweets"), int(sys.argv[1]) if sys.argv[1:] else DEFAULT_TEXT_COUNT)
    clean_tweets = [
        text
        for text, normalized in zip(tweets, normalize_texts(tweets), strict=True)
        if text == normalized.replace(chr(WORD_SEPARATOR), "")
    ]
    # Each text gets a curly apostrophe and an emoji, so that none is ASCII.
    garbled_tweets = [f"It’s {text} 😍".encode().decode("latin-1") for text in clean_tweets[: len(tweets) // 8]]
    streams = {
        "Clean tweets, with their hashtags": clean_tweets,
        f"All tweets, {1 - len(clean_tweets) / len(tweets):.1%} of which need a repair": tweets,
        "Every text is mojibake": garbled_tweets,
        "Every text is partly mojibake": [f"{text} …" for text in garbled_tweets],
    }
    print("| Stream | `ngram-2`, CPU µs/message | `ngram-3` | Change | Messages/CPU-second |\n|---|--:|--:|--:|--:|")
    for name, texts in streams.items():
        old, new = measure_microseconds(texts)
        print(f"| {name} | {old:.2f} | {new:.2f} | {new / old - 1:+.1%} | {1e6 / new:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
