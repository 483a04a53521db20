"""How workers start, recover, scale and swap models, and a soak test: python -m benchmarks.operations [NAME...]"""

import argparse
import itertools
import statistics
import tempfile
import threading
import time
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import orjson
import psutil

from benchmarks import corpus, payloads
from benchmarks.harness import get_cpu_seconds
from moodwire.model import artifact
from moodwire_cli.demo.local_broker import LocalBroker
from tests.support.models import build_constant_model
from tests.support.pipeline import PipelineHarness, generate_messages
from tests.support.polling import wait_until
from tests.support.registries import RealRegistry
from tests.system.faults.audit import OutputAuditor
from tests.system.registry.outage import run_outage

LINEAR_OPTIONS = ("--model", "starter-linear")  # For `recovery` and `group`, whose loads would saturate `starter`.


@contextmanager
def generate_audited_load(pipeline, per_second):
    """Produce at a constant rate, and on exit wait until every message is delivered."""
    stop = threading.Event()
    texts = corpus.load_texts("tweets")
    sent_count = 0

    def send_messages():
        nonlocal sent_count
        producer = pipeline.create_producer(compression_type="lz4")
        start = time.monotonic()
        while not stop.wait(0.01):
            while sent_count < (time.monotonic() - start) * per_second:
                value = orjson.dumps({"id": str(sent_count), "text": texts[sent_count % len(texts)]})
                producer.produce(pipeline.input_topic, value, partition=sent_count % 4)
                sent_count += 1
            producer.poll(0)
        producer.flush()

    with OutputAuditor(pipeline, capacity=per_second * 2000) as auditor:
        (feeder := threading.Thread(target=send_messages)).start()
        try:
            yield auditor
        finally:
            stop.set()
            feeder.join()
        wait_until(lambda: not auditor.count_lost(sent_count))
    print(
        f"  {sent_count:,} messages: {auditor.count_lost(sent_count)} lost, {auditor.count_duplicates()} duplicated,"
        f" {auditor.out_of_order} out of order"
    )


def measure_swap_seconds(version, workers):
    start = time.monotonic()
    wait_until(lambda: all(worker.get_metric("moodwire_model_events_total", model=version) for worker in workers))
    return time.monotonic() - start


def format_resource_usage(worker):
    process = psutil.Process(worker.process.pid)
    return f"{process.memory_info().rss / 1e6:.0f} MB, {process.num_threads()} threads, {process.num_fds()} descriptors"


def measure_startup(pipeline):
    pipeline.produce(generate_messages(100))
    for model_name in corpus.PRETRAINED_MODELS:
        times = []
        for run in range(6):
            pipeline.create_topic(output := f"{pipeline.output_topic}-{model_name}-{run}")
            reader = pipeline.create_consumer(output)
            start = time.monotonic()
            worker = pipeline.start_worker("--model", model_name, "--output-topic", output)
            while not reader.poll(0.01):
                assert worker.process.poll() is None
            times.append(time.monotonic() - start)
            worker.stop()
            reader.close()
        print(
            f"  {model_name}: first event {statistics.median(times[1:]):.2f} s after the process starts (median of 5)"
        )


def measure_recovery(pipeline):
    for options in (("--instance-id", "stable"), ()):
        with PipelineHarness(pipeline.settings.bootstrap_servers).create_topic() as pipeline:
            worker = pipeline.start_worker(*LINEAR_OPTIONS, *options).wait_until_ready()
            after_kill = []
            after_join = []
            with generate_audited_load(pipeline, 20_000) as auditor:
                for _ in range(5):
                    time.sleep(2)
                    worker.kill()
                    kill_time = time.time()
                    worker = pipeline.start_worker(*LINEAR_OPTIONS, "--log-format", "json", *options)
                    time.sleep(0.5)  # The reader gets what was committed before the kill.
                    wait_until(lambda before=auditor.models.total(): auditor.models.total() > before)  # noqa: B008
                    after_kill.append(time.time() - kill_time)
                    # The line that names the model comes just before the clients open, and so before the first poll.
                    line = next(line for line in worker.log.splitlines() if "Serving model" in line)
                    after_join.append(time.time() - datetime.fromisoformat(orjson.loads(line)["time"]).timestamp())
            print(
                f"  {' '.join(options) or 'defaults'}: output resumes {max(after_kill):.1f} s after kill -9, ", end=""
            )
            print(f"{max(after_join):.1f} s after the new worker connects (the worst of 5)")


def measure_group_scaling(pipeline):
    """Both groups stabilize while an open transaction hides the backlog. Its commit starts the measurement."""
    count = 20 * 451_694
    workers_by_size = {}
    for size in (1, 4):
        workers_by_size[size] = [
            pipeline.start_worker(*LINEAR_OPTIONS, "--output-topic", f"{pipeline.output_topic}-{size}")
            for _ in range(size)
        ]
        for worker in workers_by_size[size]:
            worker.wait_until(lambda: len(worker.get_metric_samples("moodwire_lag_records")) == 4 // size)  # noqa: B023
    blocking_producer = pipeline.create_producer(transactional_id=pipeline.input_topic, transaction_timeout_ms=600_000)
    blocking_producer.init_transactions(60)
    blocking_producer.begin_transaction()
    for partition in range(4):
        blocking_producer.produce(pipeline.input_topic, None, partition=partition)
    blocking_producer.flush()
    texts = itertools.islice(itertools.cycle(corpus.load_texts("tweets")), count)
    pipeline.produce(
        itertools.starmap(payloads.build_plain_message, enumerate(texts)), compression_type="lz4", batch_size=16_384
    )
    before = {
        size: sum(get_cpu_seconds(worker.process) for worker in workers) for size, workers in workers_by_size.items()
    }
    blocking_producer.commit_transaction(60)
    for size, workers in sorted(workers_by_size.items(), reverse=True):
        while sum(event_counts := [worker.get_metric("moodwire_events_total") for worker in workers]) < count:
            time.sleep(1)
        cpu = (sum(get_cpu_seconds(worker.process) for worker in workers) - before[size]) / count * 1e6
        fractions = [f"{event_count / count:.1%}" for event_count in event_counts]
        print(f"  {size} workers: {cpu:.2f} µs of CPU a message; fractions {fractions}")


def measure_model_swaps(pipeline):
    with tempfile.TemporaryDirectory() as directory:
        workers = [pipeline.start_worker(), pipeline.start_worker()]
        delays = []
        starter_version = artifact.load_artifact("starter").version
        pipeline.run_command("models", "publish", "starter")
        for worker in workers:
            worker.wait_until(lambda: len(worker.get_metric_samples("moodwire_lag_records")) == 2)  # noqa: B023
        with generate_audited_load(pipeline, 5000) as auditor:
            for round_index in range(10):
                artifact.save(model := build_constant_model("positive", round_index), file := Path(directory) / "model")
                if round_index == 9:  # Or the tenth publish would prune it.
                    pipeline.run_command("models", "publish", "starter")
                for command, version in (
                    (["publish", file], model.version),
                    (["promote", starter_version], starter_version),
                    (["rollback"], model.version),
                ):
                    pipeline.run_command("models", *command)
                    delays.append(measure_swap_seconds(version, workers))
                if round_index in (0, 1, 4, 9):
                    print(f"  after round {round_index + 1}: {'; '.join(map(format_resource_usage, workers))}")
    print(f"  {len(delays)} swaps took at most {max(delays):.1f} s; events name {len(auditor.models)} models")


def run_soak_test(pipeline):
    """Run for 15 minutes. Fencing the worker's producer forces it to reopen its clients."""
    worker = pipeline.start_worker("--instance-id", "soak").wait_until_ready()
    with generate_audited_load(pipeline, 5000):
        for round_index in range(21):
            time.sleep(43)
            print(
                f"  {worker.get_metric('moodwire_restarts_total'):2.0f} restarts: {format_resource_usage(worker)}",
                flush=True,
            )
            if round_index < 20:
                pipeline.create_producer(transactional_id=f"{pipeline.output_topic}.soak").init_transactions(60)


def measure_registry_outage(pipeline):
    """The registry is stopped for a minute in the middle of a backlog, and then a new schema arrives."""
    with RealRegistry() as registry:
        outage = run_outage(pipeline, registry, corpus.load_texts("tweets"), count=200_000, seconds=60)
    print(f"  stopped at {outage.labelled_before:,} events; {outage.labelled_during:,} more came while it was down")
    print(
        f"  /readyz said: {outage.unready_reason}; all was labelled {outage.seconds_to_finish:.1f} s after its return"
    )
    print("  no dead letter, no restart or rebalance, and nothing lost, repeated or out of order")


BENCHMARKS = {
    "start-up": measure_startup,
    "recovery": measure_recovery,
    "group": measure_group_scaling,
    "swaps": measure_model_swaps,
    "registry-outage": measure_registry_outage,
    "soak": run_soak_test,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS), help=f"some of: {', '.join(BENCHMARKS)}")
    with tempfile.TemporaryDirectory() as directory, LocalBroker(Path(directory)) as broker:
        for name in parser.parse_args().names:
            print(name, flush=True)
            with PipelineHarness(broker.address).create_topic() as pipeline:
                BENCHMARKS[name](pipeline)


if __name__ == "__main__":
    main()
