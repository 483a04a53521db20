"""Parsing of subject definitions, and their use by the `score` command."""

import csv
import gzip
import json
import tracemalloc

import pytest

import moodwire
from moodwire import MoodwireError, Subjects
from moodwire.subjects.definitions import MAX_SUBJECTS
from moodwire_schemas.event import parse_event
from tests.support.processes import run_command

MODEL = moodwire.load()
TEXTS = ["acme", "the ápex pro", "acme brick", "battery", "Acme is amazing, but the battery is awful", "terms, note"]
EXPECTED_NAMES = [["acme"], ["acme"], [], ["battery"], ["acme", "battery"], []]
DEFINITIONS = "acme=acme,ápex pro,-acme brick\nbattery\n"
CONTENT_BY_FORMAT = {
    "utf-8": DEFINITIONS,
    "windows": b"\xef\xbb\xbf" + DEFINITIONS.replace("\n", "\r\n").encode(),
    "utf-16": DEFINITIONS.encode("utf-16"),
    "loose": "# Brands, with their terms\n\n  acme = Acme , “ápex  pro”, – acme brick,  # note\n#old=note\nbattery=\n",
    "colons": "acme: acme; ápex pro; -'acme brick'\nbattery:\n",
    "lists": 'acme = ["acme", "ápex pro", "-acme brick"]\nbattery = []\n',
    "repeated": "acme\nbattery\nACME=ápex pro\nacme=-acme brick\n",
    "one column": 'Subject\n"acme=acme,ápex pro,-acme brick"\nbattery\n',
    "table": 'Our brands,\n,\nName,Terms\nacme,"acme, ápex pro, -acme brick"\n,\nbattery,\n',
    "unquoted table": "name,terms\nacme,acme,ápex pro,-acme brick\nbattery\n",
    "wide table": "Brand;Owner;Term 1;Term 2;Term 3\nacme;note;acme;ápex pro;-acme brick\nbattery;note;;;\n",
    "terms first": 'Search terms,Brand name\n"acme, ápex pro, -acme brick",acme\n,battery\n',
    "table of exclusions": "Subject\tKeywords\tExclude terms\nacme\tacme, ápex pro\tacme brick\nbattery\t\t\n",
}


def match_subject_names(subjects):
    return [list(predictions) for predictions in subjects.score_batch(MODEL, TEXTS)[1]]


@pytest.mark.parametrize("file_format", CONTENT_BY_FORMAT)
def test_file_formats_are_parsed(file_format, tmp_path):
    content = CONTENT_BY_FORMAT[file_format]
    (tmp_path / "subjects.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    subjects = Subjects.parse(file=tmp_path / "subjects.txt")
    assert subjects.names == ("acme", "battery")
    assert match_subject_names(subjects) == EXPECTED_NAMES


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        ("# Nothing yet\n", "contains no subjects"),
        ("battery\nacme, zenith\n", "line 2: .* one subject or several"),
        ("#acme\n", "line 1: .* comment, .* hashtag"),
        ('{"acme": ["acme"]}', "line 1: expected one subject per line"),
        ("acme:\n  - acme pro\n", "line 2: expected one subject per line"),
        ("=acme", "name must have 1 to 100 printable"),
        ("ac\x1b[2Jme=acme", r"ac\\x1b"),
        ("n" * 101, "name must have 1 to 100"),
        ("acme=" + "x" * 101, "up to 100 characters"),
        ("acme=" + "a " * 13, "from 1 to 12 words"),
        ("acme=acme,-", "from 1 to 12 words"),
        ("acme=acme,-Acme", "both a term and a minus term"),
        ("acme=acme*", "no wildcards"),
        *((f"acme={term}", "cannot match") for term in ("C#", "@acme help", "https://acme.com", "www.acme.com")),
        pytest.param(
            "\n".join(f"s{number}" for number in range(MAX_SUBJECTS + 1)), "more than 10,000 subjects", id="many"
        ),
        pytest.param("acme=" + "a," * 100_001, "100,000 terms", id="many terms"),
    ],
)
def test_ambiguous_or_invalid_definition_is_rejected(content, error_pattern, tmp_path):
    (tmp_path / "subjects.txt").write_text(content)
    with pytest.raises(MoodwireError, match=error_pattern):
        Subjects.parse(file=tmp_path / "subjects.txt")


def test_an_unreadable_file_raises_moodwire_error(tmp_path):
    with pytest.raises(MoodwireError, match=r"missing\.txt: No such file"):
        Subjects.parse(file=tmp_path / "missing.txt")


@pytest.mark.parametrize(
    ("create_content", "error_pattern"),
    [
        (lambda: b"".join(b"s%d\n" % index for index in range(1_000_000)), "more than 200,000 lines"),
        (lambda: b"acme=" + b"ab," * 2_000_000, "more than 100,000 terms"),
        (lambda: gzip.compress(b"acme\n" * 20_000_000, 1), "16 MiB"),
    ],
    ids=["lines", "terms", "compressed"],
)
def test_an_oversized_file_is_rejected_before_it_is_parsed(create_content, error_pattern, tmp_path):
    (tmp_path / "subjects.txt").write_bytes(create_content())
    tracemalloc.start()
    try:
        with pytest.raises(MoodwireError, match=error_pattern):
            Subjects.parse(file=tmp_path / "subjects.txt")
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_string_instead_of_term_list_raises_type_error():
    with pytest.raises(TypeError, match="list of terms"):
        Subjects({"acme": "acme"})


def run_score_command(*options):
    lines = "\n".join(json.dumps({"text": text}) for text in TEXTS)
    return [
        parse_event(line).subjects or []
        for line in run_command("score", "-", *options, input=lines).stdout.splitlines()
    ]


def test_options_variables_files_and_python_agree(tmp_path, monkeypatch):
    (tmp_path / "subjects.txt").write_text("battery")
    events = run_score_command("--subject", DEFINITIONS.splitlines()[0], "--subjects", tmp_path / "subjects.txt")
    expected = Subjects.parse(DEFINITIONS.splitlines()).score_batch(MODEL, TEXTS)[1]
    assert [[(subject.name, subject.label, subject.score) for subject in event] for event in events] == [
        [(name, label, score and round(score, 4)) for name, (label, score, _) in predictions.items()]
        for predictions in expected
    ]
    assert [[subject.name for subject in event] for event in events] == EXPECTED_NAMES
    for separator in ("; ", "\n"):
        monkeypatch.setenv("MOODWIRE_SUBJECT", DEFINITIONS.replace("\n", separator))
        assert run_score_command() == events


def test_event_escapes_subject_name_and_omits_absent_fields():
    name = 'a "b" \\ {model} <é>'
    lines = '{"text": "Acme is goed", "lang": "nl"}\n{"text": "fine"}'
    first, second = map(
        json.loads, run_command("score", "-", "--subject", f"{name}=acme", input=lines).stdout.splitlines()
    )
    assert first["subjects"] == [{"name": name, "label": "unknown"}]
    assert "subjects" not in second


def test_csv_output_has_subjects_column(tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n1,I love Acme. The battery is awful\n2,\n3,Good tea\n")
    run_command("score", tmp_path / "in.csv", "--subject", "+1=acme; battery", "--out", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        cells = [row["subjects"] for row in csv.DictReader(file)]
    predictions = Subjects.parse(["+1=acme", "battery"]).score(MODEL, "I love Acme. The battery is awful")
    positive_score, negative_score = (prediction.score for prediction in predictions.values())
    assert cells == [f"'+1: positive {positive_score:.4f}; battery: negative {negative_score:.4f}", "", ""]
