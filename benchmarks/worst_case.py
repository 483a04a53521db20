"""The most CPU time that one message of 1 MiB costs: python -m benchmarks.worst_case [TOKENIZER|starter...]

Each text is one unit, repeated until the message is within 1 KiB of the size limit. It is read in every format by each
parser path, scored by each tokenizer with and without subjects, and encoded as an event that includes the text.
The tokenizers run with a linear model. The contextual `starter` scores only the format `text`, whose texts are longest.
"""

import base64
import json
import string
import sys
import time
from typing import get_args

import numpy as np
from google.protobuf.wrappers_pb2 import StringValue

from moodwire import Subjects, load
from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.inference.event_encoder import SourcePositions, encode_events
from moodwire.inference.scoring import score_parsed_batch
from moodwire.jit.columns import BinaryColumn
from moodwire.kafka.codec.records import RecordContents
from moodwire.model import Model
from moodwire.parsing.batch_parser import MIN_FAST_PATH_BATCH_SIZE, parse_column
from moodwire.parsing.field_paths import FieldPaths
from moodwire.parsing.parser import MessageParser
from moodwire.schema_registry.decoding import BlockingDeserializer
from moodwire.text.tokenizers import TokenizerSettings
from moodwire_schemas.messages import INPUT_FORMATS, MAX_MESSAGE_BYTES
from tests.support.registries import MockRegistry, encode_avro, encode_schema_prefix

TARGET_SECONDS = 0.25
TOKENIZERS = get_args(TokenizerSettings.model_fields["name"].annotation)
UNITS = [
    *string.punctuation,
    *["a", "A", "1", " ", "\n", "\r", "\0", "é", "日", "😍", "👍🏽", "👩‍", "\u0301", "\u3000", "\ud83d", "\ud83d\n"],
    *["&lt;", "&amp;", "&#9;", "&#x1F60D;", "&a;", "&a", "&#0", "amp;", "\\n", "\\u00e9", "\\ud83d", "NaN"],
    *["<p>", "<a>", "<br>", "<br ", "<a ", "<a =", "<!", "<script>", "[a](", "[a](/)", "](", "[[ASIN:", "[]", '{"'],
    *["*a ", "*a* ", "_a", "~~a", ":)", ":D", ":-", "<3", "-_", "a.", "a-", "a'", "1/", "1 ", ". ", "!?", "a@", "a;"],
    *["@a", "@a.", "@acme ", "#a", "#aB", "#aBcDeFgH", "#Acme", "$a", "http://", "www.", "a.co/", "http:!?", "a.co/("],
    *["a ", "de ", "la, ", "zq ", "Zq ", "not ", "not a ", "but ", "good. ", "y", "ing", "555-", "RT "],
    *["#lovedit", "#aiaiaiaiaiai", "Ã©", "â€™ é", "\x92", "𝗪", "\u0316\u0301", ":x:", ":a", "<U+0041>", "<U+"],
    *["[/", "[/b]", "[/quote]", "</blockquote", "> a\n", ">\n", "☐", "☐a☑b", "[ ]"],
    *["acme ", "acme,", "acme. ", "acme but ", "acme brick ", "acme de la ", "spam ", "it. "],
]
# Each text starts with "a", so that it is not blank. These further prefixes and suffixes enclose a run of the unit.
AFFIXES = {
    "&": [("a", ";")],
    "\n": [("\ud83d", "")],
    "1": [("&#", ";"), ("<", "")],
    "a": [("#", ""), ("@", ""), ("<a ", ""), ("[a](", "")],
    " ": [("a<br", "a")],
    "/": [(":", "a")],
    "de ": [("acme but acme ", ", good")],
    "a ": [("acme but acme ", ", good")],
}
AVRO_ID = 1
AVRO_SCHEMA = {"type": "record", "name": "Post", "fields": [{"name": "text", "type": "string"}]}
PROTOBUF_ID = 2
PROTOBUF_SCHEMA = 'syntax = "proto3"; message Post { string text = 1; }'
SUBJECT_TERMS = {"acme": ["acme", "-acme brick"], "a": ["a"]} | {
    f"brand{index}": [f"brand{index}", "-spam"] for index in range(1000)
}


def encode_json(message):
    """As UTF-8, with an escape for each lone surrogate."""
    return json.dumps(message, ensure_ascii=False).encode(errors="backslashreplace")


def build_jetstream_message(text):
    commit = {"operation": "create", "collection": "app.bsky.feed.post", "rkey": "3l2", "record": {"text": text}}
    return {"did": "did:plc:a", "kind": "commit", "commit": commit}


def build_mastodon_status(text):
    return {"spoiler_text": "", "content": text}


def encode_base64(text):
    return base64.b64encode(text.encode(errors="replace")).decode()


def build_avro_message(text):
    return encode_schema_prefix(AVRO_ID) + encode_avro(AVRO_SCHEMA, {"text": text.encode(errors="replace").decode()})


def build_protobuf_message(text):
    """`StringValue` has the wire format of PROTOBUF_SCHEMA. The zero byte selects the schema's first message type."""
    return (
        encode_schema_prefix(PROTOBUF_ID) + b"\0" + StringValue(value=text.encode(errors="replace")).SerializeToString()
    )


# Each entry is a name, the reader's arguments, and a function from a text to a message.
FORMATS = [
    ("text", ["text"], lambda text: text.encode(errors="replace")),
    ("plain", ["plain"], lambda text: {"id": 1, "text": text}),
    ("plain, encoded twice", ["auto"], lambda text: encode_json({"text": text}).decode()),
    ("--text-path", ["auto", FieldPaths(text=("a.b",))], lambda text: {"a": {"b": text}}),
    ("twitter", ["twitter"], lambda text: {"id_str": "1", "user": {}, "text": text}),
    ("x", ["x"], lambda text: {"data": {"id": "1", "text": text}}),
    ("jetstream", ["jetstream"], build_jetstream_message),
    ("mastodon", ["mastodon"], build_mastodon_status),
    (
        "mastodon, streamed",
        ["mastodon"],
        lambda text: {"stream": [], "event": "update", "payload": encode_json(build_mastodon_status(text)).decode()},
    ),
    ("reddit", ["reddit"], lambda text: {"created_utc": 1, "body": text}),
    ("amazon", ["amazon"], lambda text: {"asin": "B0", "text": text}),
    ("yelp", ["yelp"], lambda text: {"review_id": "1", "text": text}),
    ("baby", ["baby"], lambda text: {"name": "Cot", "review": text}),
    ("connect", ["connect"], lambda text: {"schema": None, "payload": {"text": text}}),
    ("debezium", ["debezium"], lambda text: {"payload": {"op": "c", "after": {"text": text}}}),
    ("cloudevents", ["cloudevents"], lambda text: {"specversion": "1.0", "data": {"text": text}}),
    ("cloudevents, base64", ["cloudevents"], lambda text: {"specversion": "1.0", "data_base64": encode_base64(text)}),
    ("Avro", ["auto"], build_avro_message),
    ("Protobuf", ["auto"], build_protobuf_message),
]


def encode_message(build_message, text):
    message = build_message(text)
    return message if isinstance(message, bytes) else encode_json(message)


def build_largest_message(build_message, prefix, unit, suffix):
    """Sizes are sampled at multiples of 3 units, for which base64 grows evenly."""
    unit_bytes = (len(encode_message(build_message, unit * 6)) - len(encode_message(build_message, unit * 3))) / 3
    return encode_message(build_message, prefix + unit * int((MAX_MESSAGE_BYTES - 1024) / unit_bytes) + suffix)


def measure_cpu(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def measure_parsing(parser_arguments, decoder, short_message, message):
    """Yield the name, CPU seconds and result of each parser path. `message` is the last row of each batch."""
    parser = MessageParser(*parser_arguments)

    def parse_batch(messages):
        topics = ["posts"] * len(messages)
        values = (
            decoder.decode_records(RecordContents.from_lists(messages), topics)[0]
            if messages[0].startswith(b"\0")
            else messages
        )
        return parse_column(parser, BinaryColumn.from_items(values))

    yield "first message", *measure_cpu(parse_batch, [message])
    if len(parse_batch([short_message] * 2).texts) != 2:
        raise ValueError(f"MessageParser{parser_arguments} finds no text in {short_message!r}")
    yield "small batch", *measure_cpu(parse_batch, [message])
    yield "large batch", *measure_cpu(parse_batch, [*[short_message] * MIN_FAST_PATH_BATCH_SIZE, message])


def score_and_encode(parsed_batch, model, subjects):
    positions = SourcePositions.from_line_numbers(np.arange(len(parsed_batch.texts)))
    return encode_events(
        parsed_batch, score_parsed_batch(parsed_batch, model, subjects=subjects), positions, include_text=True
    )


def build_linear_model(tokenizer_name):
    """`starter-linear` behind the tokenizer `tokenizer_name`. A look-up costs the same for an unknown key."""
    starter = load("starter-linear")
    tokenizer = starter.card.tokenizer.model_copy(update={"name": tokenizer_name})
    card = starter.card.model_copy(update={"tokenizer": tokenizer})
    return Model(card, starter.keys, starter.weights, starter.counts)


def measure_text(prefix, unit, suffix, scorers, decoder):
    """Yield the CPU seconds, scorer key and description of each case. Equal texts are scored only once."""
    scoring_seconds = {}
    for format_name, parser_arguments, build_message in FORMATS:
        message = build_largest_message(build_message, prefix, unit, suffix)
        paths = list(measure_parsing(parser_arguments, decoder, encode_message(build_message, "good"), message))
        path_name, parsing_seconds, _ = max(paths, key=lambda path: path[1])
        parsed_batch = paths[0][2]
        for key, (model, subjects) in scorers.items():
            if model.encoder and format_name != "text":
                continue
            if (cache_key := (key, *parsed_batch.texts)) not in scoring_seconds:
                scoring_seconds[cache_key] = measure_cpu(score_and_encode, parsed_batch, model, subjects)[0]
            description = f"`{prefix + unit * 3 + suffix!a}` | {format_name}, {path_name} | {parsing_seconds:.3f}"
            yield parsing_seconds + scoring_seconds[cache_key], key, description


def run_benchmark(decoder):
    if missing_formats := set(INPUT_FORMATS) - {arguments[0] for _, arguments, _ in FORMATS}:
        sys.exit(f"FORMATS has no message for {sorted(missing_formats)}")
    subjects = Subjects(SUBJECT_TERMS)
    names = sys.argv[1:] or [*TOKENIZERS, "starter"]
    models = {name: load(name) if name == "starter" else build_linear_model(name) for name in names}
    scorers = {
        (name, has_subjects): (model, subjects if has_subjects else None)
        for name, model in models.items()
        for has_subjects in (False, True)
    }
    list(measure_text("", "acme is good, ", "", scorers, decoder))  # Compiles or loads every kernel.

    texts = [(prefix, unit, suffix) for unit in UNITS for prefix, suffix in [("a", ""), *AFFIXES.get(unit, [])]]
    cases = []
    for text in texts:
        cases += (text_cases := list(measure_text(*text, scorers, decoder)))
        if (slowest := max(text_cases))[0] > TARGET_SECONDS:
            print(f"Over {TARGET_SECONDS} s: {slowest[0]:.3f} {slowest[1]} {slowest[2]}", file=sys.stderr)
    print(f"{len(texts)} texts in {len(FORMATS)} message layouts\n")
    print("| Scorer | Subjects | Worst CPU s | Text | Format and path | Of which parsing |\n|---|---|--:|---|---|--:|")
    for key in scorers:
        seconds, _, description = max(case for case in cases if case[1] == key)
        print(f"| `{key[0]}` | {'yes' if key[1] else 'no'} | {seconds:.3f} | {description} |")


def main():
    with MockRegistry() as registry:
        registry.add_schema(AVRO_SCHEMA, schema_id=AVRO_ID)
        registry.add_schema(PROTOBUF_SCHEMA, "PROTOBUF", schema_id=PROTOBUF_ID)
        run_benchmark(BlockingDeserializer(SchemaRegistrySettings(schema_registry_url=registry.url)))


if __name__ == "__main__":
    main()
