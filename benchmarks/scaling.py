"""One, two and four workers in a group on one backlog, with the broker's CPU time: python -m benchmarks.scaling"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from confluent_kafka import Consumer, TopicPartition

from benchmarks.corpus import PRETRAINED_MODELS
from benchmarks.harness import get_cpu_seconds, get_peak_megabytes
from benchmarks.throughput import BROKER_PROPERTIES, BenchmarkCase, warm_up_broker, write_backlog
from moodwire_cli.demo.local_broker import LocalBroker
from tests.support.pipeline import PipelineHarness
from tests.support.polling import wait_until

WORKER_COUNTS = (1, 2, 4)
BACKLOG = BenchmarkCase()
_WARM_UP_SECONDS = 3


def is_group_balanced(workers):
    expected_count = BACKLOG.partitions // len(workers)
    return all(len(worker.get_metric_samples("moodwire_lag_records")) == expected_count for worker in workers)


def measure_group(pipeline, broker, model, worker_count, options):
    """Return messages a second, the workers' and the broker's CPU µs a message, and a worker's peak MB."""
    output_topic = f"{pipeline.output_topic}-{len(pipeline.workers)}"
    workers = [pipeline.start_worker("--model", model, "--output-topic", output_topic) for _ in range(worker_count)]
    observer = Consumer(pipeline.config | {"group.id": output_topic, "isolation.level": "read_uncommitted"})
    partitions = [TopicPartition(pipeline.input_topic, index) for index in range(BACKLOG.partitions)]

    def take_sample():
        offsets = [max(partition.offset, 0) for partition in observer.committed(partitions, 30)]
        assert max(offsets) < options.messages // BACKLOG.partitions, "the backlog is too short; raise --messages"
        worker_seconds = sum(get_cpu_seconds(worker.process) for worker in workers)
        return np.array([sum(offsets), time.perf_counter(), worker_seconds, get_cpu_seconds(broker.process)])

    for worker in workers:
        worker.wait_until_ready()
    wait_until(lambda: is_group_balanced(workers))
    time.sleep(_WARM_UP_SECONDS)
    first_sample = take_sample()
    time.sleep(options.seconds)
    message_count, seconds, worker_seconds, broker_seconds = take_sample() - first_sample
    peak_megabytes = max(get_peak_megabytes(worker.process) for worker in workers)
    observer.close()
    for worker in workers:
        worker.kill()
    pipeline.delete_topic(output_topic)
    return (
        message_count / seconds,
        worker_seconds / message_count * 1e6,
        broker_seconds / message_count * 1e6,
        peak_megabytes,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="the median of this many is printed")
    parser.add_argument("--seconds", type=float, default=20, help="the length of the timed interval")
    parser.add_argument("--messages", type=int, default=BACKLOG.messages)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalBroker(Path(directory), properties=BROKER_PROPERTIES) as broker,
        PipelineHarness(broker.address) as pipeline,
    ):
        warm_up_broker(broker.address)
        write_backlog(pipeline, BACKLOG, options.messages)
        print("| Model | Workers | Messages/s | Workers' CPU µs/message | Broker's | Broker's share | Peak MB each |")
        print("|---|--:|--:|--:|--:|--:|--:|")
        for model in PRETRAINED_MODELS:
            for worker_count in WORKER_COUNTS:
                runs = [measure_group(pipeline, broker, model, worker_count, options) for _ in range(options.runs)]
                rate, worker_cpu, broker_cpu, megabytes = map(statistics.median, zip(*runs, strict=True))
                cpu_cells = f"{worker_cpu:.2f} | {broker_cpu:.2f} | {broker_cpu / (worker_cpu + broker_cpu):.0%}"
                print(f"| `{model}` | {worker_count} | {rate:,.0f} | {cpu_cells} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
