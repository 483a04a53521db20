"""The Python API against fastText's predict, on 100,000 distinct tweets: python -m benchmarks.api"""

import statistics
import time

import fasttext

import moodwire
from benchmarks import corpus
from benchmarks.peer_worker import preprocess_for_fasttext

TEXT_COUNT = 100_000
RUN_COUNT = 5


def measure_microseconds_per_text(function, arguments):
    start = time.process_time()
    for argument in arguments:
        function(argument)
    return (time.process_time() - start) / TEXT_COUNT * 1e6


def main():
    models = [moodwire.load(name) for name in corpus.PRETRAINED_MODELS]
    peer = fasttext.load_model(str(corpus.build_fasttext_model()))
    texts = corpus.load_texts("tweets")[:TEXT_COUNT]
    prepared = [preprocess_for_fasttext(text) for text in texts]  # The peer's preparation is not timed.
    print("| Texts a call | starter, µs a text | starter-linear | fastText |\n|--:|--:|--:|--:|")
    for batch_size in (1, 100, TEXT_COUNT):
        moodwire_inputs, peer_inputs = (
            [all_texts[start : start + batch_size] for start in range(0, TEXT_COUNT, batch_size)]
            for all_texts in (texts, prepared)
        )
        # fastText gets one text as a list too: under NumPy 2 it fails on a bare string.
        calls = [(model.score, texts) if batch_size == 1 else (model.score_batch, moodwire_inputs) for model in models]
        calls.append((peer.predict, peer_inputs))
        runs = [[measure_microseconds_per_text(*call) for call in calls] for _ in range(RUN_COUNT)]
        cells = " | ".join(f"{statistics.median(times):.2f}" for times in zip(*runs, strict=True))
        print(f"| {batch_size:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
