"""From produce to a read_committed reader, and the cost of idling: python -m benchmarks.latency [--rate N]"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import orjson

from benchmarks import corpus
from benchmarks.harness import (
    build_moodwire_command,
    build_peer_command,
    create_output_topic,
    get_cpu_seconds,
    run_benchmark_worker,
)
from moodwire_cli.demo.local_broker import LocalBroker
from tests.support.pipeline import PipelineHarness

WARM_UP_SECONDS = 5
MEASURED_SECONDS = 20


def send_messages(address, topic, rate, texts):
    """Each message's id is the time at which it was produced."""
    producer = PipelineHarness(address).create_producer(linger_ms=1, compression_type="lz4")
    sent_count = 0
    producer.list_topics(topic, 30)
    start = time.monotonic()
    while sent_count < rate * (WARM_UP_SECONDS + MEASURED_SECONDS):
        while sent_count < min(time.monotonic() - start, WARM_UP_SECONDS + MEASURED_SECONDS) * rate:
            producer.produce(topic, orjson.dumps({"id": time.monotonic_ns(), "text": texts[sent_count % len(texts)]}))
            sent_count += 1
        producer.poll(0)
        time.sleep(0.001)
    producer.flush()


def measure_latency(address, command, rate, idle_seconds=10):
    with (
        PipelineHarness(address).create_topic() as pipeline,
        create_output_topic(pipeline) as output_topic,
        run_benchmark_worker(pipeline, command, output_topic) as process,
    ):
        arguments = (address, pipeline.input_topic, rate, corpus.load_texts("tweets")[:50_000])
        sender = multiprocessing.get_context("spawn").Process(target=send_messages, args=arguments)
        reader = pipeline.create_consumer(output_topic, **{"fetch.wait.max.ms": 100})
        latencies = []
        sender.start()
        cpu_samples = []
        while len(latencies) < rate * (WARM_UP_SECONDS + MEASURED_SECONDS):
            assert process.poll() is None
            if record := reader.poll(1):
                latencies.append(time.monotonic_ns() - int(orjson.loads(record.value())["id"]))
                if len(latencies) in (rate * WARM_UP_SECONDS, rate * (WARM_UP_SECONDS + MEASURED_SECONDS)):
                    cpu_samples.append((get_cpu_seconds(process), time.monotonic()))
        sender.join()
        reader.close()
        cpu_before = get_cpu_seconds(process)
        time.sleep(idle_seconds)
        idle_cpu = (get_cpu_seconds(process) - cpu_before) / idle_seconds
    cpu_seconds, seconds = np.subtract(cpu_samples[1], cpu_samples[0])
    return *np.percentile(latencies[rate * WARM_UP_SECONDS :], [50, 99]) / 1e6, cpu_seconds / seconds, idle_cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, nargs="+", default=[10_000, 1000, 100], help="messages a second")
    rates = parser.parse_args().rate
    workers = {f"moodwire, {name}": build_moodwire_command("--model", name) for name in corpus.PRETRAINED_MODELS}
    workers["fastText"] = build_peer_command("fasttext", corpus.build_fasttext_model())
    with tempfile.TemporaryDirectory() as directory, LocalBroker(Path(directory)) as broker:
        for name in ("moodwire, starter", "fastText"):  # Warms the broker's JIT, on the requests of both clients.
            measure_latency(broker.address, workers[name], 10_000, idle_seconds=1)
        print(
            "| Messages/s | Worker | Median ms | 99th percentile ms | CPU | CPU when idle |\n|--:|---|--:|--:|--:|--:|"
        )
        for rate in rates:
            for name, command in workers.items():
                median, p99, busy_cpu, idle_cpu = measure_latency(broker.address, command, rate)
                print(f"| {rate:,} | {name} | {median:.1f} | {p99:.1f} | {busy_cpu:.1%} | {idle_cpu:.1%} |", flush=True)


if __name__ == "__main__":
    main()
