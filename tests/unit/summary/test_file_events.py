import json
import random
import re

import pytest

from moodwire.files import ReadOptions
from moodwire.inference.subject_column import parse_subjects
from moodwire.summary.file_events import read_file_events

REFERENCE_PATTERN = re.compile(r"(.+?): (negative|neutral|positive|unknown)(?: (-?[01]\.\d+))?(?:; |$)")


def test_subject_parser_matches_reference_pattern():
    rng = random.Random(0)
    fragments = ["a", " ", "\n", ": ", "; ", ": negative", ": unknown; ", ": positive 0.5; ", " -1.0", "5"]
    for _ in range(3000):
        cell = "".join(rng.choices(fragments, k=rng.randrange(10)))
        expected = [
            {"name": name, "label": label, "score": float(score) if score else None}
            for name, label, score in REFERENCE_PATTERN.findall(cell)
        ]
        assert parse_subjects(cell) == expected, cell


@pytest.mark.timeout(120)  # REFERENCE_PATTERN takes hours on these cells.
@pytest.mark.parametrize("fragment", ["x", "a: negative 0.5x"])
def test_long_malformed_subject_cell_is_parsed(tmp_path, fragment):
    cell = "acme: negative -0.5; " + fragment * (2_000_000 // len(fragment))
    row = {"text": "Awful", "label": "negative", "model": "m", "subjects": cell, "reason": None}
    path = tmp_path / "results.jsonl"
    path.write_text(json.dumps(row) + "\n")
    (event,) = [json.loads(value) for batch in read_file_events(str(path), ReadOptions()) for value in batch]
    assert event["subjects"] == [{"name": "acme", "label": "negative", "score": -0.5}]
