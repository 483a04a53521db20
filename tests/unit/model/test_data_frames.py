"""`Model.score_batch` with pandas and Polars columns."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import moodwire

STARTER_MODEL = moodwire.load()
TEXTS = ["I love it", None, "I hate it", "I love it"]
TAGS = ["en", None, None, "nl"]
EXPECTED_LABELS = ["positive", "unknown", "negative", "unknown"]


@pytest.mark.parametrize(
    "build_column",
    [
        list,
        pl.Series,
        lambda values: pl.Series(values, dtype=pl.Categorical),
        *(lambda values, dtype=dtype: pd.Series(values, dtype=dtype) for dtype in (None, object, "string", "category")),
        lambda values: pd.Series(values).to_numpy(),
        lambda values: [value or float("nan") for value in values],
    ],
)
def test_score_batch_accepts_columns_with_missing_values(build_column):
    assert [
        prediction.label for prediction in STARTER_MODEL.score_batch(build_column(TEXTS), build_column(TAGS))
    ] == EXPECTED_LABELS


def test_result_columns_preserve_row_order():
    frame = pd.DataFrame({"text": TEXTS, "lang": TAGS}, index=[9, 3, 3, 1])
    columns = STARTER_MODEL.score_batch(frame["text"], frame["lang"]).columns()
    labelled_rows = frame.assign(**columns).query("label != 'unknown'")
    probabilities = labelled_rows[["negative", "neutral", "positive"]]
    assert list(labelled_rows["text"]) == ["I love it", "I hate it"]
    assert np.allclose(probabilities.sum(axis=1), 1)
    assert np.allclose(labelled_rows["positive"] - labelled_rows["negative"], labelled_rows["score"])
    assert np.allclose(probabilities.max(axis=1), labelled_rows["confidence"])
    polars_frame = pl.DataFrame(columns, nan_to_null=True)
    assert polars_frame["label"].to_list() == EXPECTED_LABELS
    assert polars_frame.null_count().row(0) == (0, 2, 2, 2, 2, 2)


def test_empty_batch_has_empty_columns():
    assert [len(values) for values in STARTER_MODEL.score_batch([]).columns().values()] == [0] * 6


def test_data_frame_argument_is_rejected():
    with pytest.raises(TypeError, match="one column"):
        STARTER_MODEL.score_batch(pd.DataFrame({"text": TEXTS}))
