"""The workers that a team would build for itself, each exactly-once and writing the same fields as Moodwire.

python -m benchmarks.peer_worker KIND ADDRESS INPUT OUTPUT [MODEL [REGISTRY READS WRITES]]
"""

import calendar
import gc
import html
import re
import sys
import time
from datetime import UTC, datetime
from functools import partial
from itertools import compress, repeat
from operator import is_not
from pathlib import Path

import orjson

TRANSACTION_SECONDS = 0.2
MONTHS = {name: f"{number:02}" for number, name in enumerate(calendar.month_abbr)}
HTML_LINE_BREAK = re.compile(r"<br />|</p><p>")
HTML_TAG = re.compile(r"<[^>]*>")


def parse_plain_message(message):
    return {"id": str(message["id"])}, message["text"]


def parse_status(status):
    original = status.get("retweeted_status") or status
    text = original["extended_tweet"]["full_text"] if "extended_tweet" in original else original["text"]
    timestamp = status["created_at"]
    created_at = f"{timestamp[-4:]}-{MONTHS[timestamp[4:7]]}-{timestamp[8:10]}T{timestamp[11:19]}Z"
    return {"id": status["id_str"], "created_at": created_at, "lang": original["lang"]}, html.unescape(text)


def parse_jetstream_event(event):
    commit = event["commit"]
    record = event["commit"]["record"]
    uri = f"at://{event['did']}/{commit['collection']}/{commit['rkey']}"
    return {"id": uri, "created_at": record["createdAt"], "lang": record["langs"][0]}, record["text"]


def parse_x_response(response):
    post = original = response["data"]
    event = {"id": post["edit_history_tweet_ids"][0], "created_at": post["created_at"]}
    for reference in post.get("referenced_tweets", ()):
        if reference["type"] == "retweeted":
            original = next(tweet for tweet in response["includes"]["tweets"] if tweet["id"] == reference["id"])
            event["repost_of"] = reference["id"]
    event["lang"] = original["lang"]
    return event, html.unescape(original.get("note_tweet", original)["text"])


def parse_reddit_comment(comment):
    if comment["body"] in ("[removed]", "[deleted]"):
        return {"id": comment["id"]}, None
    created_at = datetime.fromtimestamp(comment["created_utc"], UTC)
    return {"id": comment["id"], "created_at": created_at}, html.unescape(comment["body"])


def parse_mastodon_status(status):
    original = status["reblog"] or status
    event = {"id": status["id"], "created_at": status["created_at"], "lang": original["language"]}
    if original is not status:
        event["repost_of"] = original["id"]
    text = html.unescape(HTML_TAG.sub("", HTML_LINE_BREAK.sub("\n", original["content"])))
    return event, f"{original['spoiler_text']}\n{text}" if original["spoiler_text"] else text


def parse_amazon_review(review):
    event = {"created_at": datetime.fromtimestamp(review["timestamp"] / 1000, UTC)}
    return event, html.unescape(f"{review['title']}\n{review['text']}".replace("<br />", "\n"))


def parse_debezium_change(change):
    if change["op"] == "d":
        return {"id": str(change["before"]["id"])}, None
    row = change["after"]
    return {"id": str(row["id"]), "created_at": row["created_at"]}, row["body"]


def parse_support_ticket(message):
    ticket = message["ticket"]
    return {"id": ticket["number"], "created_at": ticket["opened"]}, ticket["survey"]["remark"]


def preprocess_for_fasttext(text):
    return text.lower().replace("\n", " ")


def run_transactional_loop(address, input_topic, output_topic, process_records, max_records=5000):
    from confluent_kafka import Consumer, Producer

    consumer = Consumer({
        "bootstrap.servers": address, "group.id": output_topic, "enable.auto.commit": False,
        "auto.offset.reset": "earliest", "isolation.level": "read_committed",
        "fetch.queue.backoff.ms": 5,  # At its default of a second, the consumer idles in a backlog.
    })  # fmt: skip
    producer = Producer({
        "bootstrap.servers": address, "transactional.id": output_topic, "compression.type": "lz4", "linger.ms": 20,
        "batch.num.messages": 100_000, "queue.buffering.max.messages": 1_000_000, "retry.backoff.ms": 2,
    })  # fmt: skip
    producer.init_transactions(60)
    producer.list_topics(output_topic, 30)
    consumer.subscribe([input_topic])
    gc.disable()  # Nothing here makes cycles, and collections would cost it speed.
    while True:
        if not (records := consumer.consume(max_records, 0.005)):
            continue
        producer.begin_transaction()
        transaction_start = time.monotonic()
        while records:
            process_records(records, producer.produce)
            in_backlog = len(records) == max_records and time.monotonic() - transaction_start < TRANSACTION_SECONDS
            records = in_backlog and consumer.consume(max_records, 0.005)
        producer.send_offsets_to_transaction(
            consumer.position(consumer.assignment()), consumer.consumer_group_metadata()
        )
        producer.commit_transaction()


def run_copy_worker(address, input_topic, output_topic):
    def process_records(records, produce):
        for record in records:
            produce(output_topic, record.value(), record.key(), record.partition())

    run_transactional_loop(address, input_topic, output_topic, process_records)


def run_fasttext_worker(
    address, input_topic, output_topic, model_file, read=parse_plain_message, load=orjson.loads, dump=orjson.dumps
):
    import fasttext

    model = fasttext.load_model(model_file)
    names = {f"__label__{label}": label for label in ("negative", "neutral", "positive")}

    def process_records(records, produce):
        events, texts = zip(*[read(load(record.value())) for record in records], strict=True)
        if None in texts:  # Deletions are dropped, which is less work than Moodwire's writing them.
            records, events, texts = (
                list(compress(column, map(is_not, texts, repeat(None)))) for column in (records, events, texts)
            )
        all_labels, all_probabilities = model.predict([preprocess_for_fasttext(text) for text in texts], k=3)
        for record, event, labels, probabilities in zip(records, events, all_labels, all_probabilities, strict=True):
            probabilities = probabilities.tolist()
            partition = record.partition()
            event["label"] = names[labels[0]]
            event["confidence"] = probabilities[0]
            event["model"] = "fasttext-bigram"
            event["score"] = (
                probabilities[labels.index("__label__positive")] - probabilities[labels.index("__label__negative")]
            )
            event["topic"] = input_topic
            event["partition"] = partition
            event["offset"] = record.offset()
            event["timestamp"] = record.timestamp()[1]
            produce(output_topic, dump(event), record.key(), partition)

    run_transactional_loop(address, input_topic, output_topic, process_records)


def run_pipeline_worker(address, input_topic, output_topic, model_directory, batch_size):
    """transformers.pipeline at its default precision, on texts that are masked as Moodwire masks them."""
    from transformers import pipeline

    from moodwire.transformer.classifier import preprocess_text

    classify = pipeline("text-classification", model_directory, batch_size=int(batch_size), top_k=None, truncation=True)

    def process_records(records, produce):
        events, texts = zip(*[parse_plain_message(orjson.loads(record.value())) for record in records], strict=True)
        for record, event, classes in zip(records, events, classify(list(map(preprocess_text, texts))), strict=True):
            probabilities = {each["label"]: each["score"] for each in classes}
            partition = record.partition()
            event |= {"label": classes[0]["label"], "confidence": classes[0]["score"], "model": "pipeline"}
            event |= {
                "score": probabilities["positive"] - probabilities["negative"],
                "topic": input_topic,
                "partition": partition,
            }
            event |= {"offset": record.offset(), "timestamp": record.timestamp()[1]}
            produce(output_topic, orjson.dumps(event), record.key(), partition)

    run_transactional_loop(address, input_topic, output_topic, process_records, max_records=128)


def run_registry_worker(address, input_topic, output_topic, model_file, url, input_format, output_format):
    """With confluent-kafka's own deserializers and serializer."""
    from confluent_kafka.schema_registry import SchemaRegistryClient
    from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
    from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
    from confluent_kafka.serialization import MessageField, SerializationContext

    from tests.support.schemas import build_post_message_class

    client = SchemaRegistryClient({"url": url})
    overrides = {}
    input_context, output_context = (
        SerializationContext(topic, MessageField.VALUE) for topic in (input_topic, output_topic)
    )
    if input_format == "avro":
        deserialize = AvroDeserializer(client)
    else:  # Without a client it sends no registry requests, which is its fastest mode.
        deserialize = ProtobufDeserializer(build_post_message_class())
        overrides["read"] = lambda post: ({"id": post.id}, post.text)
    if output_format == "avro":
        serialize = AvroSerializer(client, (Path(__file__).parents[1] / "schemas/event.avsc").read_text())
        overrides["dump"] = lambda event: serialize(event, output_context)
    run_fasttext_worker(
        address,
        input_topic,
        output_topic,
        model_file,
        load=lambda value: deserialize(value, input_context),
        **overrides,
    )


PARSERS_BY_FORMAT = {
    "status": parse_status,
    "jetstream": parse_jetstream_event,
    "x": parse_x_response,
    "reddit": parse_reddit_comment,
    "mastodon": parse_mastodon_status,
    "amazon": parse_amazon_review,
    "debezium": parse_debezium_change,
    "text-path": parse_support_ticket,
}
WORKERS_BY_KIND = {
    "copy": run_copy_worker,
    "fasttext": run_fasttext_worker,
    **{f"fasttext-{name}": partial(run_fasttext_worker, read=read) for name, read in PARSERS_BY_FORMAT.items()},
    "fasttext-registry": run_registry_worker,
    "pipeline": run_pipeline_worker,
}

if __name__ == "__main__":
    WORKERS_BY_KIND[sys.argv[1]](*sys.argv[2:])
