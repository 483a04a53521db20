"""Conversion of a scored batch to the table columns of `moodwire score --out`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from moodwire.events import SubjectView
from moodwire.inference.scoring import ScoredBatch
from moodwire.inference.subject_column import build_subject_column
from moodwire.jit.decorators import Float64Array
from moodwire.model import Prediction
from moodwire.parsing.batch_parser import get_text_rows
from moodwire.parsing.results import ParsedBatch
from moodwire_schemas.labels import DECIMALS, LABELS, UNKNOWN


def build_result_columns(
    batch: ParsedBatch, scored: ScoredBatch, reasons: Mapping[int, str], suffix: str
) -> dict[str, Any]:
    """Return the result columns by name, with one row for each input value of `batch`.

    `reasons` maps each skipped or rejected row to its reason. A numeric column is an array with NaN for a missing
    value, a string column is a list with None, and `subjects` is a series for a file with `suffix`.
    """
    text_rows = get_text_rows(batch)
    row_count = len(text_rows) + len(reasons)
    scores = scored.scores
    is_known = scores.labels != UNKNOWN

    def build_string_column(rows: Any, values: Any) -> list[str | None]:
        column = np.full(row_count, None)
        column[rows] = values
        return list(column.tolist())

    def build_numeric_column(values: Float64Array) -> Float64Array:
        column = np.full(row_count, np.nan)
        column[text_rows[is_known]] = values[is_known].round(DECIMALS) + 0.0  # The addition converts -0.0 to 0.0.
        return column

    columns: dict[str, Any] = {
        "label": build_string_column(text_rows, np.array(LABELS, object)[scores.labels]),
        "score": build_numeric_column(scores.scores),
        "confidence": build_numeric_column(scores.confidences),
        "model": build_string_column(text_rows, np.array(scored.model_versions, object)[scored.model_indexes]),
    }
    if scored.mentions is not None:
        subjects_by_row = dict(zip(text_rows.tolist(), map(_list_subjects, scored.mentions), strict=True))
        columns["subjects"] = build_subject_column(list(map(subjects_by_row.get, range(row_count))), suffix)
    columns["reason"] = build_string_column(list(reasons), list(reasons.values()))
    return columns


def _list_subjects(predictions: dict[str, Prediction]) -> list[SubjectView]:
    return [
        SubjectView(name, item.label, None if item.score is None else round(item.score, DECIMALS) + 0.0)
        for name, item in predictions.items()
    ]
