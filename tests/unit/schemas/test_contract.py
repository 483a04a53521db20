import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from moodwire_schemas import contract
from moodwire_schemas.deletion import parse_deletion
from moodwire_schemas.event import parse_event

CONTRACT_DIRECTORY = Path(__file__).parents[3] / "schemas"
EVENT_SCHEMA = json.loads((CONTRACT_DIRECTORY / "event.schema.json").read_text())
EVENT = {"id": "7", "label": "positive", "score": 1, "model": "9f2c", "created_at": "2021-03-09T14:22:05Z"}


@pytest.mark.parametrize("name", ["event.schema.json", "event.avsc", "deletion.schema.json", "asyncapi.json"])
def test_committed_contract_is_current(name, tmp_path):
    contract.write_contract_files(tmp_path)
    assert (CONTRACT_DIRECTORY / name).read_text() == (tmp_path / name).read_text(), (
        "python -m moodwire_schemas.contract schemas"
    )


def test_unknown_fields_are_accepted():
    jsonschema.validate(EVENT | {"future": 1}, EVENT_SCHEMA)
    assert parse_event(json.dumps(EVENT | {"future": 1}).encode()).created_at.year == 2021


def test_unknown_subject_has_no_score():
    event = EVENT | {"subjects": [{"name": "a", "label": "negative", "score": -0.8}, {"name": "b", "label": "unknown"}]}
    jsonschema.validate(event, EVENT_SCHEMA)
    assert [subject.score for subject in parse_event(json.dumps(event)).subjects] == [-0.8, None]


@pytest.mark.parametrize(
    "invalid_fields", [{"id": 7}, {"label": "glad"}, {"score": 1.5}, {"subjects": [{"name": "acme"}]}]
)
def test_invalid_event_is_rejected(invalid_fields):
    with pytest.raises(ValueError, match=next(iter(invalid_fields))):
        parse_event(json.dumps(EVENT | invalid_fields))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(EVENT | invalid_fields, EVENT_SCHEMA)


def test_deletion_and_event_are_distinguishable():
    deletion = {"id": "7", "deleted": True}
    schema = json.loads((CONTRACT_DIRECTORY / "deletion.schema.json").read_text())
    jsonschema.validate(deletion, schema)
    assert parse_deletion(json.dumps(deletion)).offset is None
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(EVENT, schema)
    with pytest.raises(ValueError, match="deleted"):
        parse_deletion(json.dumps(EVENT))
    with pytest.raises(ValueError, match="label"):
        parse_event(json.dumps(deletion))


def test_event_module_imports_neither_numpy_nor_kafka():
    code = "import sys, moodwire_schemas.event; print({'numpy', 'kafka'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
