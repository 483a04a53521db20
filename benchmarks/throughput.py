"""Messages a second, for Moodwire and its peers alternately on one backlog: python -m benchmarks.throughput [ROW...]

The row `contextual` serves the default model, `starter`. Its `transformers.pipeline` peer runs RoBERTa-base with an
untrained three-class head, which costs the same as a fine-tuned one. The other rows serve linear models.

The rows from `x` to `text-path` use data sets other than `bench/`, on which the parser and the scorer were profiled.
"""

import argparse
import atexit
import itertools
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from benchmarks import corpus, payloads
from benchmarks.backlog import write_messages
from benchmarks.harness import (
    RUN_SECONDS,
    Measurement,
    StreamsHost,
    build_moodwire_command,
    build_peer_command,
    build_pipeline_command,
    measure_throughput,
)
from moodwire import load
from moodwire.parsing.placeholders import find_placeholders
from moodwire_cli.demo.local_broker import LocalBroker
from tests.support.pipeline import PipelineHarness
from tests.support.processes import run_command
from tests.support.registries import RealRegistry

TWEET_COUNT = 451_694
LINEAR_WORKER = "moodwire, starter-linear"
BROKER_PROPERTIES = {"log.segment.delete.delay.ms": 0}  # Each run writes gigabytes.
BRANDS = [
    "".join(syllables)
    for syllables in itertools.product(*[[f"{baseline}o" for baseline in "bdfgklmnvz"]] * 3, ["trix"])
]


def build_linear_command(*options):
    return build_moodwire_command("--model", "starter-linear", *options)


def build_contextual_command():
    load().score_batch(load_texts("bench/tweets")[:10_000])  # Compilation in the worker would raise its peak memory.
    return build_moodwire_command()


def build_transformer_command():
    return build_pipeline_command(corpus.build_transformer_model(), load_texts("bench/tweets")[:96])


def define_fasttext_worker(kind="fasttext"):
    return lambda: build_peer_command(kind, corpus.build_fasttext_model())


def define_streams_worker(input_format="plain", threads=2):
    return lambda: StreamsHost(input_format, threads)


def define_all_workers(input_format="plain"):
    kind = "fasttext" if input_format == "plain" else f"fasttext-{input_format}"
    return {
        LINEAR_WORKER: build_linear_command,
        "Kafka Streams": define_streams_worker(input_format),
        "fastText": define_fasttext_worker(kind),
    }


def define_recipe_worker(name):
    return lambda: build_moodwire_command("--model", corpus.build_recipe_model(name))


def build_shadow_command():
    store_options = ("--store", corpus.CACHE_DIRECTORY / "store")
    run_command("models", "publish", "starter-linear", *store_options)
    run_command("models", "publish", corpus.build_recipe_model("ngram"), "--shadow", *store_options)
    return build_moodwire_command(*store_options)


def build_subjects_command():
    corpus.CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    (file := corpus.CACHE_DIRECTORY / "subjects.txt").write_text(
        "".join(f"{brand}={brand},{brand} pro,-{brand} brick\n" for brand in BRANDS)
    )
    return build_linear_command("--subjects", file)


def build_message_with_brands(index, text):
    if index % 10 == 9:
        words = text.split(" ")
        words.insert(len(words) // 2, ("", "#", "@")[index % 3] + BRANDS[index // 10 % len(BRANDS)])
        text = " ".join(words)
    return payloads.build_plain_message(index, text)


def build_message_with_errors(index, text):
    return (
        payloads.build_invalid_message(index // 10, text)
        if index % 10 == 9
        else payloads.build_plain_message(index, text)
    )


@dataclass(frozen=True)
class BenchmarkCase:
    """The first worker is compared with each of the others. The messages repeat when there are too few."""

    messages: int = 30_000_000
    workers: dict[str, Callable] = field(default_factory=define_all_workers)
    texts: str = "bench/tweets"
    payload: Callable = payloads.build_plain_message
    codec: str = "lz4"
    batch_records: int = 10_000
    partitions: int = 4
    distinct: int = TWEET_COUNT
    is_skipped: Callable | None = None


@cache
def get_registry_url():
    """Start the registry on the first call, and return its URL."""
    atexit.register((registry := RealRegistry().__enter__()).__exit__)
    return registry.url


def define_registry_case(input_format, output_format):
    writer = cache(lambda: getattr(payloads, f"create_{input_format}_builder")(get_registry_url()))
    workers = {
        LINEAR_WORKER: lambda: build_linear_command(
            "--schema-registry-url", get_registry_url(), "--output-format", output_format
        ),
        "fastText": lambda: build_peer_command(
            "fasttext-registry", corpus.build_fasttext_model(), get_registry_url(), input_format, output_format
        ),
    }
    return BenchmarkCase(10_000_000, workers, payload=lambda index, text: writer()(index, text))


def define_format_case(name, messages, texts, payload, *options, is_skipped=None):
    workers = {
        LINEAR_WORKER: partial(build_linear_command, *options),
        "fastText": define_fasttext_worker(f"fasttext-{name}"),
    }
    return {name: BenchmarkCase(messages, workers, texts, payload, distinct=100_000, is_skipped=is_skipped)}


CASES = {
    "tweets": BenchmarkCase(),
    "contextual": BenchmarkCase(
        2_000_000,
        {
            "moodwire, starter": build_contextual_command,
            "fastText": define_fasttext_worker(),
            "transformers.pipeline": build_transformer_command,
        },
    ),
    "threads": BenchmarkCase(
        workers={f"Kafka Streams, {count}": define_streams_worker(threads=count) for count in (2, 1, 3)}
    ),
    "copy": BenchmarkCase(
        workers={LINEAR_WORKER: build_linear_command, "byte copy": lambda: build_peer_command("copy")}
    ),
    "reviews": BenchmarkCase(10_000_000, texts="bench/reviews", distinct=100_000),
    "statuses": BenchmarkCase(
        4_000_000, define_all_workers("status"), payload=payloads.build_twitter_status, distinct=100_000
    ),
    "jetstream": BenchmarkCase(15_000_000, define_all_workers("jetstream"), payload=payloads.build_jetstream_post),
    **define_format_case("x", 10_000_000, "tweets/brands-games-2020", payloads.build_x_response),
    **define_format_case(
        "reddit", 12_000_000, "reviews/goemotions", payloads.build_reddit_comment, is_skipped=payloads.is_deletion
    ),
    **define_format_case("mastodon", 7_000_000, "tweets/youtube-comments", payloads.build_mastodon_status),
    **define_format_case("amazon", 6_000_000, "reviews/amazon-multidomain", payloads.build_amazon_review),
    **define_format_case(
        "debezium", 12_000_000, "reviews/mcdonalds", payloads.build_debezium_change, is_skipped=payloads.is_deletion
    ),
    **define_format_case(
        "text-path", 10_000_000, "reviews/zomato", payloads.build_support_ticket, *payloads.TICKET_OPTIONS
    ),
    # A broker appends small batches slowly, so these backlogs are short.
    **{f"batches-of-{size}": BenchmarkCase(size * 2_000_000, batch_records=size) for size in (1, 3)},
    "uncompressed": BenchmarkCase(codec="none"),
    "zstd": BenchmarkCase(codec="zstd"),
    **{f"partitions-{count}": BenchmarkCase(partitions=count) for count in (1, 64)},
    # These tokenizers cache the words that they have seen, so no text may repeat.
    "counts": BenchmarkCase(
        TWEET_COUNT, {"moodwire": define_recipe_worker("counts"), "fastText": define_fasttext_worker()}
    ),
    "freq": BenchmarkCase(
        TWEET_COUNT, {"moodwire": define_recipe_worker("freq"), "fastText": define_fasttext_worker()}
    ),
    "avro": define_registry_case("avro", "json"),
    "protobuf": define_registry_case("protobuf", "json"),
    "avro-in-and-out": define_registry_case("avro", "avro"),
    "bad-records": BenchmarkCase(
        workers={"starter-linear, 10% bad": build_linear_command}, payload=build_message_with_errors
    ),
    "subjects": BenchmarkCase(
        workers={"starter-linear, 1,000 subjects": build_subjects_command, "none": build_linear_command},
        payload=build_message_with_brands,
    ),
    "shadow": BenchmarkCase(
        workers={"starter-linear with a shadow": build_shadow_command, "without": build_linear_command}
    ),
}


@cache
def load_texts(dataset):
    """Return the texts that a worker labels, without those that it skips, such as "N/A"."""
    texts = [row["text"] for row in corpus.load_rows(dataset)]
    skipped_indexes = find_placeholders(texts)
    return [text for index, text in enumerate(texts) if index not in skipped_indexes]


def write_backlog(pipeline, case, count):
    messages = list(map(case.payload, range(min(count, case.distinct)), itertools.cycle(load_texts(case.texts))))
    write_messages(pipeline, messages, count, case.partitions, case.codec, case.batch_records)


def run_cases(address, names, options):
    """Yield the table's lines for the rows `names`. Consecutive rows with equal backlogs share one."""
    for backlog, backlog_names in itertools.groupby(names, lambda name: replace(CASES[name], workers={})):
        count = int(backlog.messages * options.scale)
        with PipelineHarness(address) as pipeline:
            write_backlog(pipeline, backlog, count)
            for name in backlog_names:
                yield from run_case(pipeline, name, count, options)
            pipeline.delete_topic(pipeline.input_topic)


def run_case(pipeline, name, count, options):
    case = CASES[name]
    commands = {worker: build() for worker, build in case.workers.items() if worker not in options.without}
    results = {worker: [] for worker in commands}
    with ExitStack() as cleanup:
        for command in commands.values():
            if isinstance(command, StreamsHost):
                cleanup.callback(command.close)
                command.warm_up(pipeline, count)
        for run_index, (worker, command) in itertools.product(range(options.runs), commands.items()):
            measurement = measure_throughput(
                pipeline,
                count,
                command,
                verify_output=options.verify and run_index == 0,
                copies_input=worker == "byte copy",
                run_seconds=options.seconds,
                is_skipped=case.is_skipped,
            )
            results[worker].append(astuple(measurement))
    medians = {
        worker: Measurement(*map(statistics.median, zip(*measurement, strict=True)))
        for worker, measurement in results.items()
    }
    baseline = next(iter(medians.values()))
    for worker, median in medians.items():
        ratio = "" if median is baseline else f"{baseline.per_second / median.per_second:.2f}"
        rate = f"{median.per_second:,.0f}" if median.per_second >= 1000 else f"{median.per_second:.1f}"
        cells = f"{rate} | {median.cpu_microseconds:.2f} | {median.peak_megabytes:.0f} | {median.seconds:.0f}"
        yield f"| {name if median is baseline else ''} | {worker} | {cells} | {ratio} |"


def warm_up_broker(address):
    """Warm the broker's JIT compiler and numba's cache."""
    count = 10_000_000
    with PipelineHarness(address) as pipeline:
        write_backlog(pipeline, BenchmarkCase(distinct=50_000), count)
        measure_throughput(pipeline, count, build_linear_command(), verify_output=False)
        pipeline.delete_topic(pipeline.input_topic)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["tweets"], help=f"all, or some of: {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=5, help="the median of this many is printed")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each backlog")
    parser.add_argument(
        "--seconds", type=float, default=RUN_SECONDS, help="a run's length; its first tenth is not timed"
    )
    parser.add_argument(
        "--without", action="append", default=[], metavar="WORKER", help="omit a peer, such as fastText"
    )
    parser.add_argument("--no-verify", dest="verify", action="store_false", help="do not read the output back")
    options = parser.parse_args()
    if unknown := set(options.rows) - {"all", *CASES}:
        parser.error(f"there is no row {min(unknown)}")
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalBroker(Path(directory), properties=BROKER_PROPERTIES) as broker,
    ):
        warm_up_broker(broker.address)
        print("| Backlog | Worker | Messages/s | CPU µs/message | Peak MB | Seconds | Ratio |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for line in run_cases(broker.address, CASES if "all" in options.rows else options.rows, options):
            print(line, flush=True)


if __name__ == "__main__":
    main()
