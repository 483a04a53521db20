"""Runs workers on a backlog, and reads what they wrote back."""

import os
import re
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from pathlib import Path

import fastavro
import jgo
import msgspec
import numpy as np
import psutil
from confluent_kafka import Consumer, KafkaException, Message, TopicPartition

from benchmarks.corpus import CACHE_DIRECTORY
from moodwire.transformer.classifier import preprocess_text
from moodwire_cli.demo.local_broker import KAFKA_VERSION
from moodwire_schemas.avro import build_avro_schema
from tests.support.processes import MOODWIRE_COMMAND

RUN_SECONDS = 22.5
WARM_UP_FRACTION = 0.1
JVM_WARM_UP_SECONDS = 60
MIN_COMMIT_COUNT = 4  # A transformer worker commits only every few seconds.
PIPELINE_BATCH_SIZES = (1, 4, 8, 16, 32)
_STREAMS_COORDINATES = f"org.apache.kafka:kafka-streams:{KAFKA_VERSION}+tools.jackson.core:jackson-core:3.3.1"


@dataclass(frozen=True)
class Measurement:
    per_second: float
    cpu_microseconds: float  # For each message.
    peak_megabytes: float
    seconds: float  # The duration of the timed interval.


class _EventPosition(msgspec.Struct):
    partition: int
    offset: int
    label: str


def get_cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def get_peak_megabytes(process):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6


def build_moodwire_command(*options):
    def command(address, source, output_topic):
        names = ["--bootstrap-servers", address, "--input-topic", source, "--output-topic", output_topic]
        return [*MOODWIRE_COMMAND, "worker", *names, "--metrics-port", "0", *map(str, options)]

    return command


def build_peer_command(kind, *model):
    return lambda *names: [sys.executable, "-m", "benchmarks.peer_worker", kind, *names, *map(str, model)]


def build_pipeline_command(model_directory, texts):
    """Return the command of the `transformers.pipeline` worker, with the batch size that is fastest on `texts`."""
    from transformers import pipeline

    classify = pipeline("text-classification", str(model_directory), truncation=True)
    texts = list(map(preprocess_text, texts))
    classify(texts[:8])

    def measure_seconds(batch_size):
        start = time.perf_counter()
        classify(texts, batch_size=batch_size)
        return time.perf_counter() - start

    batch_size = min(PIPELINE_BATCH_SIZES, key=measure_seconds)
    print(f"transformers.pipeline is fastest with batch_size={batch_size}", file=sys.stderr)
    return build_peer_command("pipeline", model_directory, batch_size)


class StreamsHost:
    """One JVM for all runs of Kafka Streams. On two cores, its JIT compiler needs 40 s to reach the full speed."""

    def __init__(self, input_format, thread_count):
        jars = os.pathsep.join(map(str, [*jgo.build(_STREAMS_COORDINATES).all_jars, CACHE_DIRECTORY]))
        source_path = Path(__file__).with_name("StreamsPeer.java")
        subprocess.run(["javac", "-cp", jars, "-d", CACHE_DIRECTORY, source_path], check=True)
        # Of Java's collectors, this one has the highest throughput here.
        java = ["java", "-XX:+UseParallelGC", "-XX:+UseCompactObjectHeaders", "-cp", jars]
        self._process = subprocess.Popen(
            [*java, "StreamsPeer", str(thread_count), input_format],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )

    def warm_up(self, pipeline, count):
        """Process the backlog, repeatedly if it is short, for JVM_WARM_UP_SECONDS."""
        deadline = time.perf_counter() + JVM_WARM_UP_SECONDS
        while (remaining_seconds := deadline - time.perf_counter()) > 0:
            measure_throughput(pipeline, count, self, verify_output=False, run_seconds=remaining_seconds)

    @contextmanager
    def run_application(self, *names):
        print(*names, file=self._process.stdin, flush=True)
        yield self._process
        print(file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "closed\n"

    def close(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def create_output_topic(pipeline):
    """Yield a new topic's name, which is also the worker's group. Delete the worker's topics on exit."""
    output_topic = f"{pipeline.output_topic}-{uuid.uuid4().hex[:6]}"
    pipeline.create_topic(output_topic, pipeline.get_partition_count(pipeline.input_topic))
    try:
        yield output_topic
    finally:
        for topic in (output_topic, f"{output_topic}.dead-letters", f"{output_topic}.deletions"):
            pipeline.admin.delete_topics([topic])[topic].exception(60)


@contextmanager
def run_benchmark_worker(pipeline, command, output_topic):
    """Start a worker on the pipeline's input, yield its process, and stop it gracefully."""
    names = pipeline.settings.bootstrap_servers, pipeline.input_topic, output_topic
    if isinstance(command, StreamsHost):
        with command.run_application(*names) as process:
            yield process
    else:
        with subprocess.Popen(command(*names), stderr=subprocess.DEVNULL) as process:
            try:
                yield process
            finally:
                process.terminate()


def measure_throughput(
    pipeline, count, command, verify_output=True, copies_input=False, run_seconds=RUN_SECONDS, is_skipped=None
):
    """Measure for `run_seconds` from the first commit, or to the backlog's end, excluding WARM_UP_FRACTION of that.

    The run is extended until it has MIN_COMMIT_COUNT commits. The timed interval starts and ends at a commit.
    `is_skipped` takes an array of message numbers, and returns which of them have no event.
    """
    with create_output_topic(pipeline) as output_topic:
        observer = Consumer(pipeline.config | {"group.id": output_topic, "isolation.level": "read_uncommitted"})
        with run_benchmark_worker(pipeline, command, output_topic) as process:
            samples = _sample_commits(pipeline, observer, process, count, run_seconds)
            peak_megabytes = get_peak_megabytes(process)
        if verify_output:
            time.sleep(1)  # Lets a commit in flight complete.
            _check_output(pipeline, output_topic, _get_committed_offsets(pipeline, observer), copies_input, is_skipped)
        observer.close()
    warm_up_end = samples[0][1] + WARM_UP_FRACTION * (samples[-1][1] - samples[0][1])
    assert len(samples) > 2, "the backlog is too short to time"
    messages, seconds, cpu_seconds = np.subtract(
        samples[-1], [sample for sample in samples if sample[1] <= warm_up_end][-1]
    )
    return Measurement(messages / seconds, cpu_seconds / messages * 1e6, peak_megabytes, seconds)


def _sample_commits(pipeline, observer, process, count, run_seconds):
    """Return the committed message count, the time and the process's CPU time after each commit."""
    samples = []
    while not samples or (
        samples[-1][0] < count and (len(samples) < MIN_COMMIT_COUNT or samples[-1][1] - samples[0][1] < run_seconds)
    ):
        time.sleep(0.02)
        assert process.poll() is None, f"{process.args} ended"
        try:
            committed_count = sum(_get_committed_offsets(pipeline, observer))
        except KafkaException:  # A new broker's group coordinator is still loading.
            continue
        if committed_count > (samples[-1][0] if samples else 0):
            samples.append((committed_count, time.perf_counter(), get_cpu_seconds(process)))
    return samples


def _get_committed_offsets(pipeline, observer):
    sources = [
        TopicPartition(pipeline.input_topic, index) for index in _get_partition_indexes(pipeline, pipeline.input_topic)
    ]
    return [max(source.offset, 0) for source in observer.committed(sources, 30)]


@cache
def _get_partition_indexes(pipeline, topic):
    return range(pipeline.get_partition_count(topic))


def _check_output(pipeline, output_topic, committed, copies_input, is_skipped):
    """Check that the output has exactly one record for each input record before the committed offsets."""
    if copies_input:
        assert sum(1 for _ in pipeline.scan_records(output_topic)) == sum(committed)
        return
    decode_json = msgspec.json.Decoder(_EventPosition).decode
    schema = fastavro.parse_schema(build_avro_schema())

    def decode_avro(value):
        return msgspec.convert(fastavro.schemaless_reader(BytesIO(value[5:]), schema), _EventPosition)

    values = map(Message.value, pipeline.scan_records(output_topic))
    partitions = len(committed)
    events = (decode_json(value) if value[0] else decode_avro(value) for value in values)
    positions = [np.fromiter((event.offset * partitions + event.partition for event in events), np.int64)]
    if pipeline.get_partition_count(dead_letter_topic := f"{output_topic}.dead-letters"):
        offsets = (
            (dict(record.headers())["__connect.errors.offset"], record.partition())
            for record in pipeline.scan_records(dead_letter_topic)
        )
        positions.append(np.fromiter((int(offset) * partitions + partition for offset, partition in offsets), np.int64))
    expected = [np.arange(end) * partitions + partition for partition, end in enumerate(committed)]
    if is_skipped:
        expected = [numbers[~is_skipped(numbers)] for numbers in expected]
    assert np.array_equal(*(np.sort(np.concatenate(each)) for each in (positions, expected))), "lost or repeated"
