"""Fills numba's cache with every kernel: in `make install`, in the image's build, and before the tests start.

The tasks run in parallel. A kernel that several of them need is compiled by the first, under a file lock.
"""

import gc
import logging
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import numpy as np

from moodwire.files.csv_parser import split_rows
from moodwire.jit.columns import BinaryColumn
from moodwire.model import Model, artifact
from moodwire.parsing.batch_parser import MIN_FAST_PATH_BATCH_SIZE, parse_column
from moodwire.parsing.parser import MessageParser
from moodwire.schema_registry.avro_events import AvroEventEncoder
from moodwire.text.tokenizers import TokenizerSettings, build_tokenizer
from moodwire_trainer.datasets.languages import detect_dataset_languages
from moodwire_worker.warm_up import warm_up_pretrained_models

SAMPLE_TEXT = "a first text"


def compile_input_kernels() -> None:
    """Compile the kernels that need no model: JSON and CSV parsing, events and the course recipes' tokenizers."""
    parse_column(MessageParser(), BinaryColumn.from_items([b'{"text": "a first text"}'] * MIN_FAST_PATH_BATCH_SIZE))
    split_rows(b"a,b\n", ",")
    AvroEventEncoder(schema_id=1)
    with suppress(ModuleNotFoundError):  # The worker's image lacks the `train` extra, which `summary` needs.
        from moodwire.summary.event_columns import concatenate_values, decode_batch

        decode_batch(concatenate_values([BinaryColumn.from_items([b"{}"])]), ["json"])
    # The kernels of `tweet-1` include those of `word-1`.
    build_tokenizer(TokenizerSettings(name="tweet-1")).extract_features([SAMPLE_TEXT])


def compile_worker_kernels() -> None:
    """Compile the kernels that a worker runs."""
    for with_subjects in (False, True):
        warm_up_pretrained_models(with_subjects)


def compile_api_kernels() -> None:
    """Compile the kernels, and the further signatures, that the trainer and the Python API use."""
    from moodwire.subjects import Subjects  # The import itself runs a kernel.

    model = artifact.load_artifact(artifact.STARTER_LINEAR)
    for name in (artifact.STARTER_LINEAR, artifact.STARTER):
        Subjects({"text": []}).score(artifact.load_artifact(name), SAMPLE_TEXT)
    model.score(SAMPLE_TEXT)
    detect_dataset_languages([SAMPLE_TEXT], [])
    # The arrays of a model that was not read from a file are writable, which is another type.
    Model(model.card, np.array(model.keys), np.array(model.weights), np.array(model.counts)).explain("not bad")
    artifact.load_artifact(artifact.STARTER).explain("not bad")
    tokenizer_with_phrases = model.card.tokenizer.model_copy(update={"phrases": (SAMPLE_TEXT,)})
    model.replace_card(model.card.model_copy(update={"tokenizer": tokenizer_with_phrases})).score(SAMPLE_TEXT)


def configure_process() -> None:
    """Hide the compilation notice, which the parent process prints once, and spend less time on garbage collection."""
    logging.disable(logging.WARNING)
    gc.set_threshold(200_000)


def compile_all_kernels() -> None:
    """Run each task in its own process."""
    print("Compiling Moodwire for this machine. It can take a minute, and is needed only once.", file=sys.stderr)
    tasks = (compile_input_kernels, compile_worker_kernels, compile_api_kernels)
    with ProcessPoolExecutor(len(tasks), initializer=configure_process) as executor:
        for future in [executor.submit(task) for task in tasks]:
            future.result()


if __name__ == "__main__":
    compile_all_kernels()
