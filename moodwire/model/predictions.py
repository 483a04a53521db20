"""The result types of `Model`, and the conversion of its input columns."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moodwire.jit.columns import StringColumn
from moodwire.jit.decorators import Float64Array, Int64Array
from moodwire_schemas.labels import CLASS_COUNT, LABELS, UNKNOWN, Label


class Prediction(NamedTuple):
    """One text's result. `score` is P(positive) - P(negative) and `confidence` is P(label), or None if `unknown`."""

    label: Label
    score: float | None
    confidence: float | None


class Contribution(NamedTuple):
    """The term that one feature adds to each class's logit. `known` is whether the model has weights for it."""

    feature: str
    known: bool
    logits: dict[Label, float]


class Explanation(NamedTuple):
    """A decomposed prediction. For each class, the intercept and the contributions sum to the logit."""

    prediction: Prediction
    contributions: list[Contribution]
    intercepts: dict[Label, float]
    logits: dict[Label, float]


@dataclass(slots=True, eq=False, kw_only=True)
class Scores:
    """A batch's results as arrays. Indexing and iteration return each text's `Prediction`.

    Attributes:
        labels: Indexes into LABELS, with shape (text_count,).
        scores: Shape (text_count,). Undefined where the label is UNKNOWN.
        confidences: Shape (text_count,). Undefined where the label is UNKNOWN.
        logits: Shape (CLASS_COUNT, text_count). The row of a class that the model does not have is -inf.
        token_count: The number of words in all texts.
        unknown_token_count: The number of those words that are out of vocabulary.
    """

    labels: Int64Array
    scores: Float64Array
    confidences: Float64Array
    logits: Float64Array
    token_count: int
    unknown_token_count: int

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> Prediction:
        return build_prediction(self.labels.item(row), self.scores.item(row), self.confidences.item(row))

    def __iter__(self) -> Iterator[Prediction]:
        return map(build_prediction, self.labels.tolist(), self.scores.tolist(), self.confidences.tolist(), strict=True)

    def columns(self) -> dict[str, NDArray[Any]]:
        """Return data frame columns: label, score, confidence and each class's probability (NaN if `unknown`)."""
        odds = np.exp(self.logits - self.logits.max(axis=0))
        probabilities = dict(zip(LABELS[:CLASS_COUNT], odds / odds.sum(axis=0), strict=True))
        numeric_columns = {"score": self.scores, "confidence": self.confidences, **probabilities}
        is_known = self.labels != UNKNOWN
        label_column = {"label": np.array(LABELS)[self.labels]}
        return label_column | {name: np.where(is_known, values, np.nan) for name, values in numeric_columns.items()}


def build_prediction(label: int, score: float, confidence: float) -> Prediction:
    """Return the prediction for `label`, an index into LABELS. The numbers are ignored if it is UNKNOWN."""
    return Prediction("unknown", None, None) if label == UNKNOWN else Prediction(LABELS[label], score, confidence)


def to_value_list(column: Iterable[Any]) -> Sequence[Any]:
    """Return the values of an iterable, an array, or a pandas or Polars column. A list is not copied."""
    if isinstance(column, list | StringColumn):
        return column
    if isinstance(column, str) or hasattr(column, "columns"):
        raise TypeError(
            f"score_batch expects a list or one column of texts, got {type(column).__name__}; use score for one text"
        )
    return column.to_list() if hasattr(column, "to_list") else list(column)


def to_string_list(column: Iterable[Any]) -> Sequence[str]:
    """Return `to_value_list(column)`, with an empty string for each missing value."""
    values = to_value_list(column)
    if type(values) is StringColumn or set(map(type, values)) <= {str}:
        return values
    return [value if isinstance(value, str) or not _is_missing(value) else "" for value in values]


def _is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN or `pandas.NA`."""
    return (
        value is None or type(value).__name__ == "NAType" or (isinstance(value, float | np.floating) and value != value)
    )
