"""Knowledge distillation: gets pseudo-labels from a transformer, caches them, and merges them with gold labels."""

import hashlib
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from moodwire.errors import OutputError
from moodwire.jit.decorators import Float64Array
from moodwire.model import Model
from moodwire.model.language_detection import is_unsupported_language
from moodwire.terminal import print_progress, show_progress
from moodwire.transformer import TransformerClassifier
from moodwire.transformer.classifier import preprocess_unique_texts
from moodwire_schemas.labels import CLASS_COUNT, LABELS, NEUTRAL
from moodwire_trainer.datasets.examples import Examples, Teacher
from moodwire_trainer.datasets.loader import Dataset
from moodwire_trainer.datasets.splitting import sample_by_hash
from moodwire_trainer.fit.optimization import compute_log_softmax
from moodwire_trainer.options import ProgressCallback

GOLD_WEIGHT = 3  # Relative to a pseudo-labelled row.

KEY_BATCH_SIZE = 900  # Below the lowest limit on bound parameters of any SQLite version.
LOCK_TIMEOUT_SECONDS = 60

LOG_INTERVAL_SECONDS = 30


def build_distillation_examples(
    transformer: TransformerClassifier,
    *,
    dataset: Dataset,
    gold_dataset: Dataset,
    base: Model | None,
    limit: int | None = None,
    languages: Sequence[str] | None = None,
) -> Examples:
    """Return all gold rows, followed by the other texts of a sample that `transformer` labels.

    Args:
        transformer: The teacher.
        dataset: Every text, with or without a gold label.
        gold_dataset: The rows of `dataset` that have a gold label.
        base: The model to adapt. It supplies the probability of neutral if the teacher has no such class.
        limit: The maximum number of texts that the teacher labels.
        languages: If set, the teacher skips texts that declare only other languages.
    """
    tag_by_text = dict(zip(dataset.texts, dataset.languages, strict=True))
    unsupported_tags = {
        tag for tag in set(dataset.languages) if languages and is_unsupported_language(tag, tuple(languages))
    }
    sample = sample_by_hash([text for text, tag in tag_by_text.items() if tag not in unsupported_tags], limit)
    gold_texts = set(gold_dataset.texts)
    unlabelled_texts = [text for text in sample if text not in gold_texts]
    texts = gold_dataset.texts + unlabelled_texts
    labels = [*gold_dataset.labels, *[None] * len(unlabelled_texts)]

    # Index -1 selects a trailing NaN row, for a text outside the sample or of a class that the teacher cannot predict.
    sample_probabilities = np.vstack([compute_teacher_probabilities(transformer, sample), np.full(CLASS_COUNT, np.nan)])
    index_by_text = {text: index for index, text in enumerate(sample)}
    sample_indexes = [
        index_by_text.get(text, -1) if label in (None, *transformer.classes) else -1
        for text, label in zip(texts, labels, strict=True)
    ]
    class_indexes = list(map(LABELS.index, transformer.classes))
    teacher = Teacher(
        name=transformer.version,
        classes=transformer.classes,
        probabilities=sample_probabilities[sample_indexes][:, class_indexes],
    )
    examples = Examples.from_texts(
        texts,
        labels,
        teacher,
        weights=[GOLD_WEIGHT] * len(gold_dataset.texts) + [1] * len(unlabelled_texts),
        languages=gold_dataset.languages + [tag_by_text[text] for text in unlabelled_texts],
    )
    if base and "neutral" in base.classes and "neutral" not in transformer.classes:
        return _preserve_neutral_probability(examples, base)
    return examples


def _preserve_neutral_probability(examples: Examples, base: Model) -> Examples:
    """Take each pseudo-labelled row's probability of neutral from `base`, and only its polarity from the teacher."""
    base_probabilities = np.exp(compute_log_softmax(base.score_batch(examples.texts).logits))
    neutral_probabilities = base_probabilities[NEUTRAL] * examples.is_pseudo_labelled
    targets = examples.targets * (1 - neutral_probabilities)
    targets[NEUTRAL] += neutral_probabilities
    return replace(examples, targets=targets.astype(np.float32))


def compute_teacher_probabilities(teacher: TransformerClassifier, texts: Sequence[str]) -> Float64Array:
    """Return probabilities of shape (n_texts, CLASS_COUNT), running `teacher` only on texts that are not cached.

    Each batch is cached when it completes, so an interrupted run can resume. Progress is written to standard error.
    """
    unique_texts, unique_indexes = preprocess_unique_texts(texts)
    keys = list(map(_compute_cache_key, unique_texts))
    with _open_teacher_cache(teacher) as cache, show_progress() as update_status_line:
        probabilities = cache.read_probabilities(keys)
        pending_indexes = np.flatnonzero(np.isnan(probabilities[:, 0]))
        pending_texts = [unique_texts[index] for index in pending_indexes]
        cached_count = len(keys) - len(pending_texts)
        print_progress(f"{teacher.version} has {len(pending_texts):,} texts to label; {cached_count:,} are cached.")
        progress = DistillationProgress(pending_texts, update_status_line)
        for batch_indexes, batch_probabilities in teacher.predict_batches(pending_texts):
            completed_indexes = pending_indexes[batch_indexes]
            probabilities[completed_indexes] = batch_probabilities
            cache.write_probabilities([keys[index] for index in completed_indexes], batch_probabilities)
            progress.record_batch([unique_texts[index] for index in completed_indexes])
    return probabilities[unique_indexes]


def _compute_cache_key(text: str) -> bytes:
    return hashlib.blake2s(text.encode(), digest_size=16).digest()


class _TeacherCache:
    """Maps the hash of a text, never the text itself, to CLASS_COUNT little-endian float64 probabilities."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.execute("CREATE TABLE IF NOT EXISTS taught (key BLOB PRIMARY KEY, probabilities BLOB) WITHOUT ROWID")

    def read_probabilities(self, keys: Sequence[bytes]) -> Float64Array:
        """Return an array of shape (len(keys), CLASS_COUNT), with NaNs for each cache miss."""
        cached_rows: dict[bytes, bytes] = {}
        for start in range(0, len(keys), KEY_BATCH_SIZE):
            batch = keys[start : start + KEY_BATCH_SIZE]
            placeholders = ",".join("?" * len(batch))
            cached_rows.update(self._connection.execute(f"SELECT * FROM taught WHERE key IN ({placeholders})", batch))
        nan_row = np.full(CLASS_COUNT, np.nan, "<f8").tobytes()
        buffer = b"".join([cached_rows.get(key, nan_row) for key in keys])
        return np.frombuffer(buffer, "<f8").reshape(-1, CLASS_COUNT).copy()

    def write_probabilities(self, keys: Sequence[bytes], probabilities: Float64Array) -> None:
        """Insert one row of `probabilities` per key, in one transaction."""
        with self._connection:
            rows = zip(keys, map(bytes, probabilities.astype("<f8")), strict=True)
            self._connection.executemany("INSERT OR IGNORE INTO taught VALUES (?, ?)", rows)


@contextmanager
def _open_teacher_cache(teacher: TransformerClassifier) -> Iterator[_TeacherCache]:
    """Open the cache file for the revision and class mapping of `teacher`. Concurrent runs may use the same file."""
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "moodwire", "taught")
    class_mapping_hash = _compute_cache_key(str(teacher.class_matrix.tolist())).hex()[:8]
    path = directory / f"{teacher.revision}-{class_mapping_hash}.sqlite"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT_SECONDS)) as connection:
            yield _TeacherCache(connection)
    except (sqlite3.Error, OSError) as error:
        raise OutputError(
            f"cannot use the teacher cache {path}: {error}",
            hint="delete it, or set XDG_CACHE_HOME to another directory",
        ) from None


class DistillationProgress:
    """Reports the number of labelled texts, and the remaining time as estimated from their character counts.

    A terminal gets an update per batch through `update_status_line`. A log gets a line every LOG_INTERVAL_SECONDS.
    """

    def __init__(
        self, texts: Sequence[str], update_status_line: ProgressCallback, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._update_status_line = update_status_line
        self._clock = clock
        self._total_texts = len(texts)
        self._total_characters = _count_characters(texts)
        self._completed_texts = 0
        self._completed_characters = 0
        self._start_time = clock()
        self._last_log_time = self._start_time

    def record_batch(self, texts: Sequence[str]) -> None:
        """Count `texts` as labelled, and report the progress."""
        self._completed_texts += len(texts)
        self._completed_characters += _count_characters(texts)
        now = self._clock()
        elapsed_seconds = now - self._start_time
        if self._completed_texts == self._total_texts:
            print_progress(f"Labelled {self._total_texts:,} texts in {_format_duration(elapsed_seconds)}.")
            return
        remaining = _format_duration(elapsed_seconds * (self._total_characters / self._completed_characters - 1))
        message = f"Labelled {self._completed_texts:,} of {self._total_texts:,} texts; about {remaining} remaining."
        if sys.stderr.isatty():
            self._update_status_line(message)
        elif now - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            print_progress(message)


def _count_characters(texts: Sequence[str]) -> int:
    """Return the total length, plus 1 per text so that an empty text also has a cost."""
    return sum(map(len, texts)) + len(texts)


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
