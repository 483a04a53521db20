"""The compiled JSON scanner, compared with `MessageParser` on mutated messages."""

import json
import random
from dataclasses import asdict, replace

import pytest

from moodwire.jit.columns import NULL_LENGTH, BinaryColumn
from moodwire.parsing.batch_parser import MIN_FAST_PATH_BATCH_SIZE, parse_column
from moodwire.parsing.field_paths import FieldPaths
from moodwire.parsing.json_scanner.extraction import extract_fields
from moodwire.parsing.json_scanner.plan import build_scan_plan
from moodwire.parsing.parser import MessageParser
from moodwire.parsing.placeholders import SKIP_REASON_BY_PLACEHOLDER

RECORD = {"$type": "app.bsky.feed.post", "createdAt": "2026-03-09T14:22:05.120Z", "langs": ["en"], "text": "Lovely"}
COMMIT = {"operation": "create", "collection": "app.bsky.feed.post", "rkey": "3l2", "record": RECORD}
STATUS = {"created_at": "Tue Mar 09 14:22:05 +0000 2021", "id": 12, "id_str": "12", "text": "Cut…", "lang": "en"}
STATUS |= {"user": {"id": 5, "urls": [[], {}, {"a": [1.5e3, -0, True]}]}, "extended_tweet": {"full_text": "All of it"}}
X_POST = {
    "id": "21",
    "text": "Lovely",
    "created_at": "2026-03-09T14:22:05.000Z",
    "edit_history_tweet_ids": ["20", "21"],
}
X_ORIGINAL = {"id": "9", "text": "Cut…", "note_tweet": {"text": "All of it"}, "lang": "de"}
X_RETWEET = X_POST | {"lang": "en", "referenced_tweets": [{"type": "retweeted", "id": "9"}]}
TOOT = {"id": "31", "created_at": "2026-03-09T14:22:05.000Z", "spoiler_text": "", "language": "en", "reblog": None}
TOOT |= {
    "content": '<p>Lovely <a href="https://a.example"><span class="x">#tram</span></a><br />It&#39;s</p><p>new</p>'
}
ROW = {"id": 4, "body": "Lovely", "created_at": 1700000000123456}
CHANGE = {"before": ROW | {"id": 3}, "after": ROW, "source": {"db": "shop"}, "op": "u"}
MESSAGES = {
    "x": {
        "data": X_POST | {"referenced_tweets": [{"type": "quoted", "id": "9"}]},
        "includes": {"tweets": [X_ORIGINAL]},
    },
    "x retweet": {"data": X_RETWEET, "includes": {"tweets": [X_ORIGINAL]}},
    "x retweet after itself": {"data": X_RETWEET, "includes": {"tweets": [X_RETWEET, X_ORIGINAL]}},
    "x retweet without original": {"data": X_RETWEET, "includes": {"users": []}},
    "x repost": {
        "data": X_POST | {"referenced_posts": X_RETWEET["referenced_tweets"]},
        "includes": {"posts": [X_ORIGINAL]},
    },
    "x flattened": X_RETWEET | {"referenced_tweets": [X_ORIGINAL | {"type": "retweeted"}]},
    "mastodon": TOOT,
    "mastodon boost": TOOT | {"content": "", "reblog": TOOT | {"id": "30", "spoiler_text": "Q&amp;A <br>"}},
    "reddit submission": {"id": "s1", "title": "Tea &amp; cake", "selftext": "Lovely", "created_utc": 1700000000.0},
    "reddit thing": {"kind": "t1", "data": {"id": "c1", "body": "Lovely", "created_utc": 1700000000}},
    "amazon 2014": {"asin": "B0", "summary": "Five Stars", "reviewText": "Lovely", "unixReviewTime": 1400000000},
    "amazon 2023": {"asin": "B0", "title": "<3", "text": "Lovely<br /><br />&#34;So&#34;", "timestamp": 1600000000123},
    "yelp": {"review_id": "y1", "text": "Lovely", "date": "2018-07-07 22:09:11", "stars": 5},
    "baby": {"name": "Bib", "review": "Lovely", "rating": 5},
    "debezium": CHANGE,
    "debezium in connect": {"schema": {"type": "struct", "fields": [{"field": "id"}]}, "payload": CHANGE, "id": "e"},
    "cloudevent": {"specversion": "1.0", "id": "e1", "time": "2026-03-09T14:22:05Z", "data": {"text": "Lovely"}},
    "cloudevent of status": {"specversion": "1.0", "id": "e1", "data": STATUS},
    "text object": {"id": 1, "review": {"body": "Lovely", "lang": "fr"}},
    "path into text object": {"id": 1, "review": {"body": "Lovely", "heading": "Good", "key": "k"}, "stars": 0},
    "path beside text": {"id": 1, "text": "Other", "meta": {"notes": [{"t": "No"}, {"t": "Lovely"}], "on": 1700000000}},
    "path without text": {"data": {"id": "d1", "remark": "Lovely"}},
    "path in unknown object": {"ticket": {"remark": "Lovely"}},
    "path in change": CHANGE | {"after": ROW | {"key": "k", "remark": "Fine"}},
    "copies of status": STATUS,
    "plain": {"id": "a1", "text": "Lovely"},
    "plain with field aliases": {
        "review_id": 7,
        "body": "Awful",
        "date": 1700000000,
        "tags": ["a"],
        "__deleted": "false",
    },
    "status": STATUS | {"retweeted_status": STATUS | {"lang": "de", "id": 9, "id_str": "9"}},
    "edited status": STATUS | {"edit_history": {"initial_tweet_id": "11", "edit_tweet_ids": ["11", "12"]}},
    "plain repost": {"id": 2, "text": "Lovely", "repost_of": 1},
    "reddit comment": {"id": "c1", "body": "Lovely", "created_utc": 1700000000, "lang": "english"},
    "jetstream": {"did": "did:plc:x", "time_us": 1, "kind": "commit", "commit": COMMIT},
    "jetstream 2": {
        "$type": "message",
        "payload": COMMIT | {"$type": "network.bsky.jetstream.subscribeEvents#commit", "did": "did:plc:x"},
    },
}
PARSER_ARGUMENTS = {
    "yelp": {"input_format": "yelp"},
    "baby": {"input_format": "baby"},
    "path into text object": {
        "paths": FieldPaths(text=("review.heading", "review.body"), id="review.key", copy=("stars", "review"))
    },
    "path beside text": {"paths": FieldPaths(text=("meta.notes.1.t",), time="meta.on", language="meta.lang")},
    "path without text": {"paths": FieldPaths(text=("data.remark",))},
    "path in unknown object": {"paths": FieldPaths(text=("ticket.remark",))},
    "path in change": {"paths": FieldPaths(text=("after.remark",), id="after.key")},
    "copies of status": {"paths": FieldPaths(copy=("user.urls.2", "user.id", "extended_tweet", "lang"))},
}
MARKUP_FRAGMENTS = [
    *(
        "<p>",
        "</p>",
        "<br>",
        "<br />",
        "<br  />",
        "<BR>",
        "<br",
        "</br>",
        "<b>",
        "<pre>",
        "<h1>",
        "<h7>",
        "<p-x>",
        "<p/>",
    ),
    *('<a href="x">', '<p class="quote-inline">', "<li x>", "<hR>", "<", ">", "</", "<3", "<>", "< a>", "<1>", "/>"),
    *("&amp;", "&lt;", "&gt;", "&quot;", "&#39;", "&nbsp;", "&#x200B;", "&copy;", "&", "&#", "amp;", ";", "br"),
    *("[[VIDEOID:1]]", "[", "{", " ", "\n", "\u3000", "\x1c", "\x85", "。", "😀", "NA", "null", "[removed]", "fine"),
]
TEXTS = [
    'a "b"\n\\/',
    "né 😀 好",
    "Fish &amp; chips",
    "R&D",
    "&amp;lt;&gt;&",
    "&nbsp;",
    "&#33; &lt",
    " ",
    "\u00a0\u3000",
    "\u3042",
    "\ud83d",
    "\0",
    "x" * 1025,
    *("__debezium_unavailable_value", "[removed]", " null\u00a0", "None.", "#N/A 好"),
    *('{"id": 3, "text": "Inner"}', '\u2003{"text": "Cut', '{"a": 1} and prose'),
    *("{Senior day}", "{ }", "{}", "{", '{\u00a0"text": "Inner"}', '{\x0c"text": "Cut'),
]
UNEXPECTED_VALUES = [
    None,
    True,
    False,
    0,
    -3,
    1.5,
    10**30,
    1e300,
    float("nan"),
    "",
    [],
    {},
    ["de", "en"],
    [["en"]],
    {"text": "In"},
    {"value": "In"},
    {"1": {"t": "In"}},
    {"tweet": {"id": "8"}},
]
KEYWORDS = [
    "delete",
    "update",
    "true",
    "fr",
    "2024-01-02",
    "app.bsky.feed.like",
    "retweeted",
    "quoted",
    "9",
    "d",
    "t",
    "m",
]
KEYS = ["", "text", "id", "lang", "full_text", "user", "data", "did", "__deleted", "created_at", "téxt", "record"]
KEYS += [
    "repost_of",
    "edit_history",
    "delete",
    "drop",
    "reblog",
    "title",
    "value",
    "op",
    "payload",
    "asin",
    "note_post",
]
KEYS += ["referenced_tweets", "referenced_posts", "tweets", "posts", "edit_history_post_ids"]
BYTE_FRAGMENTS = [
    *(bytes([byte]) for byte in b'"\\{}[],: \n\t\x0c01-+.eEnu\0\x7f\x80\xc0\xc3\xed\xf4\xff'),
    *(b"\\u00e9", b"\\udc00", b"\\u00g0", b"\xed\xa0\x80", b"\xe0\x80\x80", b"\xf4\x90\x80\x80", b"1e999", b"tru"),
    *(b'"text":"Twice",', b'"te\\u0078t":"Escaped",', b'"deep":%s,' % (b"[" * 130 + b"]" * 130)),
]


def mutate_value(value, rng, rate):
    """Return `value` with about `rate` of its members replaced, and fewer removed, added or reordered."""
    if isinstance(value, list) and rng.random() > rate:
        items = [mutate_value(item, rng, rate) for item in value]
        return rng.choices(items, k=rng.randrange(4)) if items and rng.random() < 2 * rate else items
    if not isinstance(value, dict):
        return rng.choice(rng.choice([TEXTS, UNEXPECTED_VALUES, KEYWORDS])) if rng.random() < rate else value
    pairs = [(key, mutate_value(item, rng, rate)) for key, item in value.items() if rng.random() > rate / 3]
    pairs += [(rng.choice(KEYS), rng.choice(TEXTS + UNEXPECTED_VALUES))] * (rng.random() < rate)
    return dict(rng.sample(pairs, len(pairs))) if rng.random() > rate / 6 else rng.choice(UNEXPECTED_VALUES)


def serialize_with_corruption(message, rng):
    style = rng.choice([{"separators": (",", ":")}, {}, {"indent": 1}])
    value = json.dumps(message, ensure_ascii=rng.random() < 0.5, **style).encode(errors="surrogatepass")
    while rng.random() < 0.3:
        offset = rng.randrange(len(value) + 1)
        value = (
            value[:offset]
            + rng.choice([b"", rng.choice(BYTE_FRAGMENTS)])
            + value[offset + rng.choice([0, 0, 1, 2, len(value)]) :]
        )
    return value if rng.random() > 0.01 else None


def create_parser(kind):
    return MessageParser(max_bytes=1500, **PARSER_ARGUMENTS.get(kind, {}))


def create_primed_parser(kind):
    parser = create_parser(kind)
    parse_column(parser, BinaryColumn.from_items([json.dumps(MESSAGES[kind])] * MIN_FAST_PATH_BATCH_SIZE))
    return parser


def compute_extracted_ratio(parser, values):
    plan = build_scan_plan(parser.get_predicted_schemas(), parser.paths)
    fields = extract_fields(BinaryColumn.from_items(values), plan, parser.max_bytes)
    return (fields.texts.lengths != NULL_LENGTH).mean()


def to_comparable_dict(batch):
    return asdict(replace(batch, texts=list(batch.texts), ids=[(type(id_), id_) for id_ in batch.ids]))


def assert_parsers_agree(kind, values):
    parser = create_primed_parser(kind)
    assert 0.05 < compute_extracted_ratio(parser, values) < 0.95
    actual = parse_column(parser, BinaryColumn.from_items(values))
    assert to_comparable_dict(actual) == to_comparable_dict(create_parser(kind).parse_batch(values))


@pytest.mark.parametrize("kind", MESSAGES)
def test_fast_path_matches_message_parser(kind):
    rng = random.Random(kind)
    for rate in (0.04, 0.12):
        messages = [mutate_value(MESSAGES[kind], rng, rate) for _ in range(1500)]
        assert_parsers_agree(kind, [serialize_with_corruption(message, rng) for message in messages])


def test_results_do_not_depend_on_earlier_formats():
    rng = random.Random(0)
    for paths in (None, FieldPaths(text=("after.body", "text"), id="id", copy=("data.id",))):
        parser = MessageParser(paths=paths)
        for kinds in (rng.choices(list(MESSAGES), k=2) for _ in range(30)):
            for _ in range(2):
                messages = [mutate_value(MESSAGES[kind], rng, 0.03) for kind in rng.choices(kinds, (4, 1), k=80)]
                values = [json.dumps(message).encode() for message in messages]
                actual = parse_column(parser, BinaryColumn.from_items(values))
                assert to_comparable_dict(actual) == to_comparable_dict(MessageParser(paths=paths).parse_batch(values))


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("mastodon", ("spoiler_text", "content")),
        ("amazon 2023", ("title", "text")),
        ("reddit submission", ("title", "selftext")),
    ],
)
def test_markup_is_removed_as_by_message_parser(kind, keys):
    rng = random.Random(kind)
    messages = [
        MESSAGES[kind] | {key: "".join(rng.choices(MARKUP_FRAGMENTS, k=rng.randrange(5))) for key in keys}
        for _ in range(10_000)
    ]
    assert_parsers_agree(kind, [json.dumps(message).encode() for message in messages])


@pytest.mark.parametrize(
    ("kind", "deletion", "post_id"),
    [
        ("x", {"data": {"delete": {"tweet": {"id": "21"}}, "note_tweet": {"text": "Lovely"}}}, "21"),
        ("status", {"delete": {"status": {"id_str": "12"}}}, "12"),
        ("mastodon", {"event": "delete", "payload": "31"}, "31"),
        ("reddit submission", MESSAGES["reddit submission"] | {"selftext": "[removed]"}, "s1"),
        ("debezium", CHANGE | {"op": "d"}, "3"),
        ("path in change", MESSAGES["path in change"] | {"op": "d", "before": {"key": "k"}}, "k"),
        ("plain", MESSAGES["plain"] | {"__deleted": "true"}, "a1"),
    ],
)
def test_deletion_among_extracted_messages_is_reported(kind, deletion, post_id):
    values = list(map(json.dumps, [deletion, *[MESSAGES[kind]] * MIN_FAST_PATH_BATCH_SIZE]))
    batch = parse_column(create_primed_parser(kind), BinaryColumn.from_items(values))
    assert (batch.deletions, len(batch.texts)) == ({0: (post_id,)}, MIN_FAST_PATH_BATCH_SIZE)


@pytest.mark.parametrize("kind", MESSAGES)
def test_typical_messages_use_fast_path(kind):
    message = json.dumps(MESSAGES[kind], indent=1).replace("Lovely", 'S\\u00f6 \\"good\\" \\ud83d\\ude00 好')
    assert compute_extracted_ratio(create_primed_parser(kind), [message.encode()] * 3) == 1


def test_every_placeholder_is_declined():
    values = [json.dumps({"id": 1, "text": f" {text}\n"}).encode() for text in SKIP_REASON_BY_PLACEHOLDER]
    assert compute_extracted_ratio(MessageParser(), values) == 0


def test_minority_format_does_not_change_predicted_schema():
    parser = create_primed_parser("status")
    values = [json.dumps(MESSAGES[kind]).encode() for kind in ["status"] * MIN_FAST_PATH_BATCH_SIZE + ["jetstream"] * 3]
    assert len(parse_column(parser, BinaryColumn.from_items(values)).texts) == len(values)
    assert compute_extracted_ratio(parser, values[:1]) == 1


@pytest.mark.parametrize("path", ["notes.-1", "notes.99", "notes" + ".0" * 200])
def test_path_without_plan_falls_back_to_message_parser(path):
    parser = MessageParser(paths=FieldPaths(text=(path, "text")))
    values = [json.dumps({"text": "Lovely", "notes": []})] * MIN_FAST_PATH_BATCH_SIZE
    for _ in range(2):
        assert list(parse_column(parser, BinaryColumn.from_items(values)).texts) == ["Lovely"] * len(values)
    assert build_scan_plan(parser.get_predicted_schemas(), parser.paths) is None


def test_text_key_is_read_after_messages_without_one():
    parser = MessageParser()
    parser.parse_batch([b'{"id": 1, "remark": "Lovely"}'] * 2)
    assert parser.parse_batch([b'{"id": 1, "text": 5}']).rejections[0].reason == "invalid_text"
