import json

import pytest

from moodwire_cli import subject_tracker


def encode_event(*names):
    subjects = [{"name": name, "label": "neutral"} for name in names]
    return json.dumps({"id": "1", "label": "neutral", "model": "m", "subjects": subjects}).encode()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([encode_event("zenith"), encode_event("acme")], None),
        ([], "(0 read)."),
        ([encode_event()], "(1 read). None has any subject: subjects are set with the worker's --subject."),
        ([encode_event("zenith", "orbit")], "(1 read). Their subjects are zenith, orbit."),
        ([encode_event("zenith", "ACME")], "(1 read). Did you mean 'ACME'?"),
    ],
)
def test_following_stream_reports_a_missing_subject_once(values, expected, capsys, monkeypatch):
    monkeypatch.setattr(subject_tracker, "REPORT_DELAY_SECONDS", 0)
    tracker = subject_tracker.SubjectTracker(["acme"], is_following=True)
    assert list(tracker.track_batches([values, []])) == [values, []]
    assert capsys.readouterr().err == (f"No event has had the subject 'acme' {expected}\n" if expected else "")
