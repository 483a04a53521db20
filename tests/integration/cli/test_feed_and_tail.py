import json
import os
import pty
import shlex
import signal
import subprocess
import threading
import time
from contextlib import closing, suppress
from itertools import islice
from urllib.parse import parse_qs, urlsplit

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from benchmarks import payloads
from moodwire import event_stream
from moodwire.config.pipeline import OutputSettings
from moodwire_cli.demo.local_broker import find_free_port
from tests.support.pipeline import generate_messages
from tests.support.polling import wait_until
from tests.support.processes import MOODWIRE_COMMAND, run_command


def start_command(pipeline, *arguments, **options):
    return subprocess.Popen([*MOODWIRE_COMMAND, *arguments], env=os.environ | pipeline.env, **options)


def read_input_values(pipeline):
    if not pipeline.get_partition_count(pipeline.input_topic):
        return []
    return [record.value() for record in pipeline.read_records(pipeline.input_topic)]


def test_feed_and_tail_stream_before_end_of_input(pipeline):
    feed = start_command(pipeline, "feed", "-", "--input-topic", pipeline.input_topic, stdin=subprocess.PIPE, bufsize=0)
    feed.stdin.write(b'\r\n{"id": "a", "text": "I love it"}\r\n')
    tail = start_command(pipeline, "tail", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        assert b"does not exist" in tail.stderr.readline()
        pipeline.start_worker()
        assert json.loads(tail.stdout.readline())["id"] == "a"
        feed.stdin.write(b'{"id": "b", "text": "I hate it"}\n')
        assert json.loads(tail.stdout.readline())["id"] == "b"
    finally:
        feed.stdin.close()
        tail.terminate()
    assert (feed.wait(30), tail.wait(30), len(read_input_values(pipeline))) == (0, 0, 2)


def test_live_view_shows_ratios_and_escapes_text(pipeline):
    event = {"id": "1", "label": "positive", "score": 0.5, "model": "m", "text": "[bold]hi\x1b]0;title\x07"}
    pipeline.create_topic(pipeline.output_topic).produce([json.dumps(event), b"not an event"], pipeline.output_topic)
    master_fd, slave_fd = pty.openpty()
    pipeline.env["TERM"] = "xterm"
    assert start_command(pipeline, "tail", "--until-end", stdout=slave_fd).wait(60) == 0
    os.close(slave_fd)
    output = os.read(master_fd, 10**6).decode()
    assert "100%" in output
    assert "+0.50" in output
    assert "[bold]hi ]0;title" in output


def test_feed_reports_oversized_table_row(pipeline, tmp_path):
    (tmp_path / "rows.csv").write_text(f"id;review\n1;fine\n2;{'long ' * 1000}\n3;good\n")
    pipeline.create_topic(partitions=1, max_message_bytes=2000)
    completed = pipeline.run_command(
        "feed", tmp_path / "rows.csv", "--input-topic", pipeline.input_topic, expected_status=1
    )
    assert "Line 2 exceeds" in completed.stderr
    assert [json.loads(value) for value in read_input_values(pipeline)] == [
        {"id": id_, "text": text, "review": text} for id_, text in (("1", "fine"), ("3", "good"))
    ]


def test_jetstream_feed_resumes_exactly_once_after_kill(pipeline):
    now_us = time.time_ns() // 1000
    posts = [json.loads(payloads.build_jetstream_post(n, f"post {n}")) | {"time_us": now_us + n} for n in range(20)]
    published_count = 10

    def is_last_post_produced():
        return any(b"post %d" % (published_count - 1) in value for value in read_input_values(pipeline))

    def replay_from_cursor(connection):
        cursor = int(parse_qs(urlsplit(connection.request.path).query).get("cursor", [0])[0])
        for post in posts[:published_count]:
            if post["time_us"] >= cursor:
                connection.send(json.dumps(post))
        with suppress(ConnectionClosed):
            connection.recv()

    with serve(replay_from_cursor, "127.0.0.1", port := find_free_port()) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for published_count in (10, 20):  # noqa: B007 (the closures read it)
            feed = start_command(
                pipeline, "feed", "jetstream", "--input-topic", pipeline.input_topic, "--url", f"ws://127.0.0.1:{port}"
            )
            try:
                wait_until(is_last_post_produced)
            finally:
                feed.kill()
    assert sorted(json.loads(value)["time_us"] for value in read_input_values(pipeline)) == [
        post["time_us"] for post in posts
    ]


def test_unreachable_broker_is_reported():
    assert (
        "no Kafka broker responds"
        in run_command(
            "tail", "--until-end", "--bootstrap-servers", f"127.0.0.1:{find_free_port()}", expected_status=1
        ).stderr
    )


def follow_output_topic(pipeline):
    settings = OutputSettings(bootstrap_servers=pipeline.settings.bootstrap_servers, output_topic=pipeline.output_topic)
    return closing(event_stream.follow_events(settings, from_start=True))


def take_events(batches, count):
    events = []
    wait_until(lambda: events.extend(next(batches)) or len(events) >= count)
    return events


def test_tail_repeats_no_events_after_partition_refresh(pipeline, monkeypatch):
    monkeypatch.setattr(event_stream, "_PARTITION_REFRESH_SECONDS", 0.2)
    pipeline.create_topic(pipeline.output_topic, 1).produce(generate_messages(10), pipeline.output_topic)
    with follow_output_topic(pipeline) as batches:
        assert take_events(batches, 10) == generate_messages(10)
        assert not any(islice(batches, 4))


def test_tail_reads_recreated_topic_from_start(pipeline):
    pipeline.create_topic(pipeline.output_topic, 1).produce(generate_messages(10), pipeline.output_topic)
    with follow_output_topic(pipeline) as batches:
        assert take_events(batches, 10) == generate_messages(10)
        pipeline.delete_topic(pipeline.output_topic).create_topic(pipeline.output_topic, 1).produce(
            generate_messages(30, 10), pipeline.output_topic
        )
        assert take_events(batches, 30) == generate_messages(30, 10)


def parse_resume_arguments(stderr):
    program, *arguments = shlex.split(stderr.partition("with the same input: ")[2].splitlines()[0])
    assert program == "moodwire"
    return arguments


def test_feed_prints_resume_command_after_malformed_row(pipeline, tmp_path):
    text = "fine" * 50  # The malformed row must be after the file's first chunk.
    rows = "id,text\n" + "".join(f"{number},{text}\n" for number in range(10_000))
    (file := tmp_path / "my rows.csv").write_text(rows.replace("9000,fine", "9000,well, fine"))
    stderr = pipeline.run_command(
        "feed", file, "--input-topic", pipeline.input_topic, "--skip", 0, expected_status=1
    ).stderr
    assert f"Stopped after sending {len(read_input_values(pipeline)):,} messages" in stderr
    assert "line 9,002" in stderr
    file.write_text(rows)
    pipeline.run_command(*parse_resume_arguments(stderr))
    assert sorted(int(json.loads(value)["id"]) for value in read_input_values(pipeline)) == list(range(10_000))


def test_feed_prints_resume_command_after_interrupt(pipeline, tmp_path):
    messages = generate_messages(300_000)
    file = tmp_path / "posts.jsonl"
    file.write_bytes(b"\n".join(messages))
    feed = start_command(
        pipeline.create_topic(), "feed", file, "--input-topic", pipeline.input_topic, stderr=subprocess.PIPE, text=True
    )
    consumer = pipeline.create_consumer(pipeline.input_topic)
    wait_until(lambda: consumer.poll(0.01))
    feed.send_signal(signal.SIGINT)
    stderr = feed.communicate()[1]
    assert feed.returncode == 130
    assert "may have" not in stderr
    pipeline.run_command(*parse_resume_arguments(stderr))
    assert sorted(record.value() for record in pipeline.scan_records(pipeline.input_topic)) == sorted(messages)
