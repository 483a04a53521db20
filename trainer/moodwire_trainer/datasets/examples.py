"""Training examples: texts with their target class probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moodwire.errors import InputError, format_parameter
from moodwire.jit.decorators import Float64Array, Int64Array
from moodwire_schemas.labels import CLASS_COUNT, LABELS, Label

type RowMask = NDArray[np.bool_]

_NO_LABEL = -1
_PROBABILITY_SUM_TOLERANCE = 0.02


@dataclass(frozen=True)
class Teacher:
    """Another model's predictions for the training texts.

    Attributes:
        name: The teacher's name, which is stored in the model card.
        classes: The label of each column of `probabilities`.
        probabilities: Shape (n_texts, len(classes)). The row of a text with no prediction is all NaN.
    """

    name: str
    classes: Sequence[str]
    probabilities: ArrayLike


@dataclass(frozen=True, kw_only=True)
class Examples:
    """Texts with their labels, targets and weights.

    Attributes:
        labels: Shape (n_texts,). Indexes into LABELS: the gold label, or else the teacher's most probable class.
        targets: Shape (CLASS_COUNT, n_texts). Each column sums to 1.
        weights: Shape (n_texts,). The weight of each text in the loss.
        languages: The language tags that each text declares.
        is_pseudo_labelled: Shape (n_texts,). True where the label is the teacher's.
        teacher: The teacher's name, if there is one.
    """

    texts: list[str]
    labels: Int64Array
    targets: NDArray[np.float32]
    weights: NDArray[np.float32]
    languages: list[str | None]
    is_pseudo_labelled: RowMask
    teacher: str | None
    teacher_classes: tuple[str, ...]

    @classmethod
    def from_texts(
        cls,
        texts: Sequence[str],
        labels: Sequence[str | None] | None,
        teacher: Teacher | None = None,
        weights: ArrayLike | None = None,
        languages: Sequence[str | None] | None = None,
    ) -> Examples:
        """Validate the inputs and build the targets. `labels`, `weights` and `languages` have one entry per text.

        A gold label is a one-hot target. A text that also has the teacher's probabilities gets the mean of the two.
        """
        text_count = len(texts)
        labels = [None] * text_count if labels is None else labels
        tags: list[str | None] = [None] * text_count if languages is None else list(languages)
        row_weights = np.ones(text_count, np.float32) if weights is None else np.asarray(weights, np.float32).ravel()
        for name, length in {"labels": len(labels), "weights": len(row_weights), "languages": len(tags)}.items():
            if length != text_count:
                raise InputError(f"expected {text_count:,} {name}, one per text, got {length:,}")
        if not all(isinstance(text, str) for text in texts):
            raise InputError("every text must be a string")
        if not np.all((row_weights > 0) & np.isfinite(row_weights)):
            raise InputError(f"every entry of {format_parameter('weights')} must be finite and greater than 0")

        gold_labels = _encode_labels(labels)
        targets = (gold_labels == np.arange(CLASS_COUNT)[:, None]).astype(np.float32)
        if teacher:
            targets += _build_soft_targets(teacher, text_count)
        unlabelled_indexes = np.flatnonzero(~targets.any(axis=0))
        if len(unlabelled_indexes):
            raise InputError(f"text {unlabelled_indexes[0] + 1:,} has neither a label nor a teacher's probabilities")
        return cls(
            texts=list(map(str, texts)),
            labels=np.where(gold_labels == _NO_LABEL, targets.argmax(axis=0), gold_labels),
            targets=targets / targets.sum(axis=0),
            weights=row_weights,
            languages=tags,
            is_pseudo_labelled=gold_labels == _NO_LABEL,
            teacher=teacher.name if teacher else None,
            teacher_classes=tuple(teacher.classes) if teacher else (),
        )

    def select_rows(self, row_mask: RowMask) -> Examples:
        """Return the examples for which `row_mask` is true."""
        selectors = row_mask.tolist()
        return replace(
            self,
            texts=list(compress(self.texts, selectors)),
            labels=self.labels[row_mask],
            targets=self.targets[..., row_mask],
            weights=self.weights[row_mask],
            languages=list(compress(self.languages, selectors)),
            is_pseudo_labelled=self.is_pseudo_labelled[row_mask],
        )

    def get_label_names(self) -> list[Label]:
        """Return `labels` as strings."""
        return [LABELS[label] for label in self.labels.tolist()]

    def count_classes(self) -> dict[Label, int]:
        """Return the row count of each label that occurs."""
        return {LABELS[label]: count for label, count in enumerate(np.bincount(self.labels).tolist()) if count}

    def get_class_indexes(self) -> list[int]:
        """Return the indexes of the classes that have a non-zero target in any row."""
        return np.flatnonzero(self.targets.any(axis=1)).tolist()


def _encode_labels(labels: Sequence[str | None]) -> Int64Array:
    index_by_label: dict[str | None, int] = {name: index for index, name in enumerate(LABELS[:CLASS_COUNT])}
    index_by_label[None] = _NO_LABEL
    try:
        return np.fromiter(map(index_by_label.__getitem__, labels), np.int64, len(labels))
    except KeyError as error:
        raise InputError(f"a label must be negative, neutral or positive, not {error}") from None


def _build_soft_targets(teacher: Teacher, text_count: int) -> Float64Array:
    """Convert `teacher.probabilities` to targets of shape (CLASS_COUNT, text_count).

    An all-NaN row becomes zeros. Entries of `teacher.classes` that have the same label, as star ratings do, are summed.
    """
    probabilities = np.array(teacher.probabilities, np.float64)
    expected_shape = (text_count, len(teacher.classes))
    if probabilities.shape != expected_shape:
        raise InputError(f"teacher.probabilities must have shape {expected_shape}, got {probabilities.shape}")
    is_missing = np.isnan(probabilities).all(axis=1)
    is_normalized = np.isclose(probabilities.sum(axis=1), 1, atol=_PROBABILITY_SUM_TOLERANCE)
    is_valid = is_missing | (is_normalized & (probabilities >= 0).all(axis=1))
    if not is_valid.all():
        row_index = is_valid.argmin()
        raise InputError(
            f"teacher.probabilities[{row_index}] must be non-negative and sum to 1 ± {_PROBABILITY_SUM_TOLERANCE},"
            f" got {probabilities[row_index].tolist()}"
        )
    probabilities[is_missing] = 0
    column_labels = _encode_labels(teacher.classes)
    return np.stack([probabilities[:, column_labels == label].sum(axis=1) for label in range(CLASS_COUNT)])
