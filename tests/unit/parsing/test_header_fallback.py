"""Ids and times from CloudEvents record headers."""

import pytest

from moodwire.jit.columns import BinaryColumn
from moodwire.parsing.batch_parser import fill_missing_ids_and_times
from moodwire.parsing.parser import MessageParser


@pytest.mark.parametrize("other_header_id", [None, b"other"])
def test_ce_time_applies_without_ce_id(other_header_id):
    batch = MessageParser().parse_batch(
        [None, b'{"text": "a"}', b'{"text": "b", "created_at": "2026-01-01T00:00:00Z"}']
    )
    header_times = BinaryColumn.from_items([None, b"2026-03-01T12:00:00Z", b"2026-03-02T12:00:00Z"])
    fill_missing_ids_and_times(batch, BinaryColumn.from_items([None, None, other_header_id]), header_times)
    assert batch.created_at == ["2026-03-01T12:00:00Z", "2026-01-01T00:00:00Z"]
    assert batch.ids == [None, other_header_id and "other"]
