"""An alert's evidence, JSON and escaping, and the command's settings."""

import json
import re

import pytest
from hypothesis import given, strategies

from moodwire.alerts.message import encode_alert, format_alert, quote_for_chat, quote_for_terminal
from tests.support.alerts import DAY_MS, MINUTE_MS, AlertSimulation, build_event
from tests.support.processes import run_command
from tests.support.public_contract import assert_json_keys

NOW = 20_000 * DAY_MS
MARKUP = [
    "<!channel>",
    "<@U1>",
    "<https://a.example|b>",
    "@here",
    "[a](b)",
    "www.a.example",
    "`",
    "\n",
    "&lt;",
    "\x1b[",
]
ACTIVE_MARKUP = re.compile(r"[<>`\n\x1b]|@\w|\]\(|://|\w\.example|&\w+;")


@pytest.fixture(scope="module")
def alert():
    simulation = AlertSimulation()
    events = [
        build_event(NOW - index * 5 * MINUTE_MS, "neutral" if index % 5 else "negative", "@acme", text=f"late n{index}")
        for index in range(3, 280)
    ]
    events += [build_event(NOW - index, subject="@acme", text=f"lost luggage n{index}") for index in range(20)]
    worst_posts = [("deleted", "call 555 0100"), ("edited", "old version"), ("markup", "".join(MARKUP))]
    events += [build_event(NOW - 9, subject="@acme", score=-1, id=name, text=text) for name, text in worst_posts]
    events.append(build_event(NOW - 5, subject="@acme", score=-1, repost_of="deleted", text="call 555 0100"))
    events.append(build_event(NOW - 5, subject="@acme", score=-0.9, id="edited", text="new version"))
    simulation.add_events(events, NOW)
    simulation.delete_posts(["deleted"], NOW)
    (record,) = simulation.evaluate_window(NOW)
    return simulation.build_alert(record)


def test_evidence_has_only_live_posts(alert):
    assert (alert.record.count, alert.record.reposts) == (22, 0)
    assert [post.text for post in alert.worst[:2]] == ["".join(MARKUP), "new version"]
    assert alert.rising_phrases[0].phrase == "lost luggage"


def test_json_keys(alert):
    assert_json_keys("alert", encode_alert(alert))


def test_text_has_no_markup_from_posts_or_subjects(alert):
    lines = json.loads(encode_alert(alert))["text"].split("\n")
    assert lines[0].startswith("Complaints about `@\u200bacme` are up: 22 of 22 posts in the last 15m are negative.")
    assert len(lines) == 5
    assert not any(ACTIVE_MARKUP.search(segment) for line in lines for segment in line.split("`"))
    assert "\x1b" not in format_alert(alert, quote_for_terminal)


@given(strategies.lists(strategies.sampled_from(MARKUP) | strategies.text(max_size=3), max_size=60).map("".join))
def test_quoted_text_is_one_inert_code_span(text):
    span = quote_for_chat(text)
    assert span[0] == span[-1] == "`"
    assert span[1:-1]
    assert not ACTIVE_MARKUP.search(span[1:-1])


def test_plain_text_is_unchanged():
    assert quote_for_chat("AT&T charged $9.99... twice. Why?") == "`AT&T charged $9.99... twice. Why?`"


@pytest.mark.parametrize(
    "url", ["chat.example/s3cr3t", "https://u:s3cr3t@chat.example/", "https://a..b/s3cr3t", "http://a:99999/s3cr3t"]
)
def test_invalid_url_is_not_printed(url):
    stderr = run_command("alert", "--once", env={"MOODWIRE_WEBHOOK_URL": url}, expected_status=1).stderr
    assert "MOODWIRE_WEBHOOK_URL or --webhook-url-file: expected https://" in stderr
    assert "s3cr3t" not in stderr


@pytest.mark.parametrize(("window", "expected_message"), [("soon", "expected a duration"), ("2d", "times --window 2d")])
def test_invalid_window_is_rejected(window, expected_message):
    assert expected_message in run_command("alert", "--window", window, expected_status=1).stderr
