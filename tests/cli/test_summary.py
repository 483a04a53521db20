import itertools
import json
import random
import re
from datetime import timedelta
from html.parser import HTMLParser

import pytest

import moodwire
from moodwire.summary import aggregation
from tests.support.models import build_constant_model
from tests.support.posts import SCORES, START, to_json_lines
from tests.support.processes import run_command

EVENT_IDS = itertools.count()
UNTRUSTED_TEXT = '<script>alert(1)</script>[bold]"\x1b]0;x\x07'


def build_event(label="negative", **overrides):
    return {"id": str(next(EVENT_IDS)), "label": label, "score": SCORES[label], "model": "gone@1"} | overrides


def run_summary(events, *options):
    return json.loads(run_command("summary", "-", "--json", *options, input=to_json_lines(events)).stdout)


def build_subject_event(name, label, time, text):
    subjects = [{"name": name, "label": label, "score": SCORES[label]}]
    return build_event(label, subjects=subjects, created_at=time.isoformat(), text=f"{text}, x{next(EVENT_IDS)}")


@pytest.fixture
def incident_events():
    """Ten posts an hour on each subject for two days. In the next hour `acme` has 30, and `gone` has none."""
    events = [
        build_subject_event(name, "positive", START + timedelta(minutes=6 * index), "a good flight")
        for name, post_count in (("acme", 490), ("zenith", 490), ("gone", 480))
        for index in range(post_count)
    ]
    incident_time = START + timedelta(days=2, minutes=30)
    texts = ["where is my bag", "so much for our bags"] * 10
    return events + [build_subject_event("acme", "negative", incident_time, text) for text in texts]


INCIDENT_WINDOW = ("--since", "2026-03-03T00:00", "--until", "2026-03-03T01:00")


def test_window_is_compared_with_baseline(incident_events):
    groups = {group["name"]: group for group in run_summary(incident_events, *INCIDENT_WINDOW)["groups"]}
    assert {name: (group["count"], group["baseline"]["count"], group["change"]) for name, group in groups.items()} == {
        "acme": (30, 480, {"volume": 2, "net": -1.3333}),
        "zenith": (10, 480, {"volume": 0, "net": 0}),
        "gone": (0, 480, {"volume": -1, "net": None}),
    }
    assert groups["acme"]["rising_phrases"] == [{"phrase": "bag", "share": 0.6667, "baseline_share": 0}]
    assert groups["zenith"]["rising_phrases"] == []
    stdout = run_command("summary", "-", *INCIDENT_WINDOW, input=to_json_lines(incident_events)).stdout
    assert re.search(r"acme .* \+200% +-1.33", stdout)
    assert "Rising, against the baseline: bag (67% vs 0%)" in stdout


def test_baseline_length(incident_events):
    assert run_summary(incident_events, *INCIDENT_WINDOW, "--baseline", "2h")["all"]["baseline"]["count"] == 60
    assert "baseline" not in run_summary(incident_events, *INCIDENT_WINDOW, "--baseline", "0d")["all"]
    assert "baseline" not in run_summary(incident_events, "--worst", 0)["all"]


def test_subject_filter_applies_to_window_and_baseline(incident_events):
    result = run_summary(incident_events, *INCIDENT_WINDOW, "--subject", "ACME", "--subject", "nobody")
    assert [group["name"] for group in result["groups"]] == ["acme"]
    assert (result["all"]["count"], result["all"]["baseline"]["count"]) == (30, 480)
    assert "has the subject 'nobody'. Their subjects: acme, gone, zenith." in result["notes"][-1]


def test_report_compares_subjects_in_periods_with_enough_posts(incident_events, tmp_path):
    result = run_summary(incident_events, "--report", tmp_path / "page.html")
    assert result["every"] == "3h"
    page = (tmp_path / "page.html").read_text()
    (net_chart,) = re.findall(r'aria-label="Net sentiment.*?</svg>', page, re.DOTALL)
    assert set(re.findall("<title>(.*?),", net_chart)) == {"acme", "zenith", "gone", "All posts"}
    assert "<span>-0.50</span></div>" in page  # The axis ends below the lowest point, and not at -1.


def test_report_links_only_web_addresses(tmp_path):
    fields = {"url": 'https://example.com/1?a="><b>', "home": "javascript:alert(1)", "long": "x" * 1000}
    result = run_summary([build_event(text="awful", fields=fields)], "--report", tmp_path / "page.html")
    assert list(result["all"]["worst"][0]["fields"]) == ["url", "home"]
    page = (tmp_path / "page.html").read_text()
    assert re.findall('href="(.*?)"', page) == ["https://example.com/1?a=&#34;&gt;&lt;b&gt;"]
    assert "<bdi>javascript:alert(1)</bdi>" in page


def test_grouping_accepts_any_json_value():
    values = ["x", "x", 5, True, ["x", "y", "y"], [], {"a": 1}]
    events = [build_event(fields={"user.tag": value}) for value in values] + [build_event(lang="de")]
    counts = {group["name"]: group["count"] for group in run_summary(events, "--by", "user.tag")["groups"]}
    assert counts == {"x": 3, "5": 1, "true": 1, "y": 1, '{"a":1}': 1, None: 2}
    assert [group["name"] for group in run_summary(events, "--by", "lang")["groups"]] == [None, "de"]
    assert (
        "'user.tag'"
        in run_command("summary", "-", "--by", "tag", input=to_json_lines(events), expected_status=1).stderr
    )


def test_phrases_find_topics_and_ignore_duplicate_posts():
    rng = random.Random(0)

    def build_post(label, theme):
        return build_event(label, text=f"{rng.choice(['awful', 'worst', 'horrible', 'hate']) * (label == 'negative')}. "
                     f"the scooter {rng.random()}, {theme}")  # fmt: skip

    events = [build_post("negative", "my battery drains" if number % 4 == 0 else "") for number in range(200)]
    events += [build_post("positive", "") for _ in range(200)] + [
        build_event(text="boycott everything", score=-1)
    ] * 100
    result = run_summary(events)["all"]
    phrases = {item["phrase"]: item for item in result["phrases"]}
    assert phrases["battery drains"] == {"phrase": "battery drains", "complaints": round(50 / 201, 4), "others": 0}
    assert len(phrases) <= 3
    assert [post["text"] for post in result["worst"]].count("boycott everything") == 1


def test_words_come_from_event_model_or_reported_fallback(tmp_path):
    starter = moodwire.load()
    other = build_constant_model("neutral")
    moodwire.save(other, tmp_path / "other")
    events = [
        build_event(text="The lid is terrible", model=starter.version, score=-1),
        build_event(text="An awful lid"),
    ]
    result = run_summary(events, "--model", tmp_path / "other")
    attributions = [(post["words"][0], post["words_model"]) for post in result["all"]["worst"]]
    assert attributions == [("terrible", starter.version), ("awful", other.version)]
    assert result["notes"] == [f"Posts that gone@1 labelled show the words of model {other.version}; see --model."]


def test_table_and_html_escape_untrusted_text(tmp_path):
    subject = {"name": UNTRUSTED_TEXT, "label": "negative", "score": -1}
    untrusted_event = build_event(
        fields={UNTRUSTED_TEXT: UNTRUSTED_TEXT},
        id=UNTRUSTED_TEXT,
        text=UNTRUSTED_TEXT,
        model=UNTRUSTED_TEXT,
        subjects=[subject],
        created_at=START.isoformat(),
    )
    stdout = run_command(
        "summary", "-", "--every", "1h", "--report", tmp_path / "page", input=to_json_lines([untrusted_event])
    ).stdout
    assert "\x1b" not in stdout
    assert stdout.count('</script>[bold]" ]0;x') >= 3
    parser = HTMLParser()
    tags = []
    texts = []
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = texts.append
    page = (tmp_path / "page").read_text()
    parser.feed(page)
    assert "script" not in tags
    assert tags.count("svg") == 2
    assert texts.count(UNTRUSTED_TEXT) >= 4
    assert "://" not in page


def test_excluded_records_are_reported():
    stdin = (
        to_json_lines([build_event(), build_event(created_at=START.isoformat()), {"text": "no event"}]) + '\n{"broken\n'
    )
    result = json.loads(
        run_command("summary", "-", "--json", "--since", "2026-01-01", "--worst", 0, input=stdin).stdout
    )
    assert result["notes"] == ["Left out 2 records that are not events.", "Left out 1 events that have no time."]
    assert result["all"]["count"] == 1
    assert "worst" not in result["all"]
    assert "--include-text" in run_summary([build_event()])["notes"][0]


def test_empty_result_is_not_an_error(tmp_path):
    completed = run_command(
        "summary", "-", "--since", "1h", "--report", tmp_path / "page", input=to_json_lines([build_event(timestamp=5)])
    )
    assert completed.stdout.startswith("No posts in standard input since")
    assert (tmp_path / "page").exists()


@pytest.mark.parametrize("name, content", [("posts.jsonl", '{"text": "hi"}\n'), ("posts.csv", "id,text\n1,hi\n")])
def test_unlabelled_file_error_suggests_score(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert "moodwire score" in run_command("summary", tmp_path / name, expected_status=1).stderr


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet", ".jsonl"])
@pytest.mark.parametrize("column", ["shop", "label"])
def test_result_file_and_events_have_equal_summaries(tmp_path, suffix, column):
    texts = ["Acme is awful but Zenith is great", "", "I love acme", "Zenith is the worst", "The train leaves at 9"]
    rows = "".join(f"r{n},2026-01-{13 + n},{text},s{n % 2}\n" for n, text in enumerate(texts))
    (tmp_path / "in.csv").write_text(f"id,date,review,{column}\n{rows}")
    score_arguments = ("score", tmp_path / "in.csv", "--subject", "acme=acme", "--subject", "zenith=zenith")
    events = run_command(*score_arguments, "--include-text", "--copy-path", column, "--copy-path", "date").stdout
    run_command(*score_arguments, "--out", result_path := tmp_path / f"out{suffix}")
    for group_by in ("subject", column):
        options = ("--json", "--by", group_by, "--every", "1d")
        from_events, from_result_file = (
            json.loads(run_command("summary", file, *options, input=events).stdout) for file in ("-", result_path)
        )
        assert from_result_file | {"source": ""} == from_events | {"source": ""}
        assert len(from_result_file["groups"]) == 2


@pytest.mark.parametrize(
    "option",
    [
        ("--since", "soon"),
        ("--since", "0001-01-01"),
        ("--until", "2h", "--since", "1h"),
        ("--baseline", "7d"),
        ("--baseline", "week", "--since", "1h"),
        ("--every", "0h"),
        ("--every", "hour"),
    ],
)
def test_invalid_time_options_are_rejected(option):
    assert option[0] in run_command("summary", "-", *option, expected_status=2).stderr


def test_group_count_limits(monkeypatch):
    events = [build_event(fields={"user": str(number)}, text="awful") for number in range(2001)]
    result = run_summary(events, "--by", "user")
    assert len(result["groups"]) == 2001
    assert ["worst" in group for group in result["groups"][:9]] == [True] * 8 + [False]
    monkeypatch.setattr(aggregation, "MAX_COUNT_ROWS", 2000)
    assert (
        "more than 2,000"
        in run_command("summary", "-", "--by", "user", input=to_json_lines(events), expected_status=1).stderr
    )


def test_csv_formula_escape_is_removed(tmp_path):
    (source := tmp_path / "posts.jsonl").write_text('{"text": "@shop what a terrible, awful day"}\n')
    run_command("score", source, "--out", results := tmp_path / "results.csv")
    assert "'@shop" in results.read_text()
    assert "  @shop what a terrible" in run_command("summary", results).stdout
