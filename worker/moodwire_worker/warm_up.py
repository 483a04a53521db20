"""Loads or compiles the worker's kernels before it joins its group, where the delay would stall the other members."""

import logging
import subprocess
import sys
import threading

from kafka import TopicPartition

from moodwire.inference.event_encoder import write_subjects
from moodwire.inference.scoring import load_subjects
from moodwire.jit.decorators import needs_compilation
from moodwire.kafka.codec import record_format
from moodwire.kafka.codec.records import FetchResult, RecordAccumulator, iter_micro_batches
from moodwire.kafka.patches.internals import build_single_record_batch
from moodwire.kafka.topics import DEFAULT_MAX_BATCH_BYTES
from moodwire.model import artifact
from moodwire.parsing.batch_parser import MIN_FAST_PATH_BATCH_SIZE
from moodwire_worker.model_watcher import ModelSource, ServingModels
from moodwire_worker.processor import BatchProcessor
from moodwire_worker.settings import WorkerSettings
from moodwire_worker.topics import OutputTopic, PipelineTopics

log = logging.getLogger(__name__)


def compile_if_needed(stop_event: threading.Event, with_subjects: bool) -> None:
    """Fill the kernel cache in a subprocess, because the compiler never releases the 130 MB that it allocates.

    Exits the process if `stop_event` is set during compilation.
    """
    if needs_compilation(record_format.filter_trace_headers) or (with_subjects and needs_compilation(write_subjects)):
        log.info("Compiling kernels. This is needed only once after an installation.")
        command = [sys.executable, "-m", __name__, "subjects" if with_subjects else ""]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as compiler:
            while compiler.poll() is None and not stop_event.wait(0.05):
                pass
            compiler.kill()
        if stop_event.is_set():
            sys.exit()


def warm_up_kernels(serving: ServingModels, with_subjects: bool) -> None:
    """Run sample records through the production code path, since Numba compiles once per set of argument types."""
    topic = OutputTopic(name="sentiment", partition_count=1, max_batch_bytes=DEFAULT_MAX_BATCH_BYTES)
    settings = WorkerSettings.model_construct(subject=["text"] if with_subjects else [])
    topics = PipelineTopics(inputs={}, events=topic, dead_letters=topic)
    processor = BatchProcessor(settings, topics, subjects=load_subjects(settings))
    record_batch = build_single_record_batch(b'{"text": "a first text"}')
    fetch = FetchResult.from_bytes(TopicPartition("posts", 0), 0, record_batch, aborted_transactions=[])
    # Python parses a single record, and compiled code parses a larger batch.
    for record_count in (1, MIN_FAST_PATH_BATCH_SIZE):
        for records in iter_micro_batches([fetch] * record_count):
            record_format.get_header_values(records.contents.headers, record_format.SCHEMA_HEADER)
            for output in processor.process_batch(processor.decode_records(records), serving).outputs:
                list(RecordAccumulator().add_records(output.partitions, output.contents, topic.max_batch_bytes))
    # After glibc has freed a block this large, it reuses smaller ones instead of page-faulting for each batch.
    bytes(24 * 2**20)


def warm_up_pretrained_models(with_subjects: bool) -> None:
    """Warm up a linear and a contextual model. Their kernels differ, and a hot swap can change the kind."""
    for name in artifact.PRETRAINED_PATHS:
        warm_up_kernels(ServingModels(artifact.load_artifact(name), ModelSource.STARTER), with_subjects)


if __name__ == "__main__":
    warm_up_pretrained_models(with_subjects="subjects" in sys.argv)
