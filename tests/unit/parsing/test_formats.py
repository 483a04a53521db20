import json
from datetime import datetime
from pathlib import Path

import pytest

from moodwire.parsing.formats import FORMATS
from moodwire.parsing.parser import MessageParser
from moodwire_schemas.messages import INPUT_FORMATS

CASES = [json.loads(line) for line in (Path(__file__).parent / "cases.jsonl").read_bytes().splitlines()]
FORMAT_BY_SOURCE = {
    "raw": "plain",
    "twitter-v1.1": "twitter",
    "x-v2": "x",
    "bluesky-jetstream": "jetstream",
    "uw-baby": "baby",
    "kafka-connect": "connect",
}


def encode_case(case):
    if case["source"] == "raw":
        return case["value"].encode()
    return None if case["value"] is None else json.dumps(case["value"]).encode()


def normalize_outcome(outcome):
    converters = {"text": str.split, "created_at": datetime.fromisoformat, "id": str}
    return {key: converters.get(key, str)(value) for key, value in outcome.items() if value is not None}


def iter_outcomes(batch, value_count):
    null_column = [None] * len(batch.texts)
    rows = zip(
        batch.texts,
        batch.ids,
        batch.created_at or null_column,
        batch.get_primary_languages() or null_column,
        strict=True,
    )
    for index in range(value_count):
        if index in batch.skips or index in batch.rejections:
            yield {"outcome": "skip" if index in batch.skips else "reject"}
        else:
            row = dict(zip(("text", "id", "created_at", "lang"), next(rows), strict=True))
            yield normalize_outcome({"outcome": "score", **row})


@pytest.mark.parametrize("is_explicit", [False, True], ids=["auto", "explicit"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case_has_expected_outcome(case, is_explicit):
    input_format = FORMAT_BY_SOURCE.get(case["source"], case["source"].split("-")[0]) if is_explicit else "auto"
    parser = MessageParser(input_format)
    for _ in ("detected schema", "predicted schema"):
        assert list(iter_outcomes(parser.parse_batch([encode_case(case)]), 1)) == [normalize_outcome(case["expect"])]


def test_batch_of_mixed_formats():
    batch = MessageParser().parse_batch([encode_case(case) for case in CASES])
    assert len(CASES) == 48
    assert list(iter_outcomes(batch, 48)) == [normalize_outcome(case["expect"]) for case in CASES]


def test_contract_lists_every_format():
    assert list(INPUT_FORMATS) == ["auto", "text", *FORMATS]
