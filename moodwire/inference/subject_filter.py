"""Removes the texts that mention no subject from a parsed batch, before the cost of scoring them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from moodwire.jit.columns import take_items
from moodwire.model import Model
from moodwire.parsing.batch_parser import get_text_rows
from moodwire.parsing.results import ParsedBatch

if TYPE_CHECKING:
    from moodwire.subjects import Subjects


def skip_texts_without_subjects(batch: ParsedBatch, subjects: Subjects, model: Model) -> ParsedBatch:
    """Return `batch` with a `no_subject` skip in place of each text whose event would have no `subjects`."""
    has_subject = subjects.detect_mentions(model, batch.texts)
    retained_indexes = np.flatnonzero(has_subject)

    def take_retained_items(column: Any) -> Any:
        return column and take_items(column, retained_indexes)

    return replace(
        batch,
        texts=take_retained_items(batch.texts),
        ids=take_retained_items(batch.ids),
        created_at=take_retained_items(batch.created_at),
        languages=take_retained_items(batch.languages),
        repost_of=take_retained_items(batch.repost_of),
        fields=take_retained_items(batch.fields),
        skips=batch.skips | dict.fromkeys(get_text_rows(batch)[~has_subject].tolist(), "no_subject"),
    )
