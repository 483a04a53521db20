"""The table of ACLs in docs/security.md: each row is sufficient for its command, and each ACL in it is necessary."""

import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from websockets.sync.server import serve

import moodwire_cli
from moodwire.config.kafka import ClusterSettings
from moodwire.dead_letters import replay, replay_state
from moodwire.errors import MoodwireError, UnreachableError
from moodwire.event_stream import follow_events, read_events
from moodwire.feeds.jetstream import feed_jetstream
from moodwire.feeds.producer import FeedSettings, feed_lines
from moodwire.model import artifact
from moodwire.status import read_status
from moodwire.store import open_store
from moodwire.summary.aggregation import SummaryQuery
from moodwire.summary.query import run_summary_query
from moodwire_trainer.datasets.loader import DatasetOptions
from moodwire_trainer.datasets.topic_loader import load_raw_topic
from moodwire_worker.settings import WorkerSettings
from moodwire_worker.supervisor import run_worker
from tests.support.pipeline import generate_messages
from tests.support.polling import wait_until
from tests.system.security.cluster import build_settings, to_environment

DOCS = (Path(__file__).parents[3] / "docs" / "security.md").read_text()
LABELLED_ROWS = (Path(moodwire_cli.__file__).parent / "sample" / "labelled.jsonl").read_bytes().splitlines()


def get_documented_acls(command, pipeline):
    _, _, read, write, _ = re.search(rf"^\| `{command}`.*", DOCS.partition("## ACLs")[2], re.MULTILINE)[0].split("|")
    names = {
        "input": pipeline.input_topic,
        "topic": pipeline.input_topic,
        "output": pipeline.output_topic,
        "group": pipeline.output_topic,
    }
    names |= {
        "dead-letters": pipeline.dead_letter_topic,
        "store": f"{pipeline.output_topic}.models",
        "replays": pipeline.replay_topic,
    }
    return [
        (operation, kind, re.sub("<(.+)>", lambda match: names[match[1]], name))
        for operation, cell in (("Read", read), ("Write", write))
        for kind, name in re.findall(r"(topic|group|transactional id) `(.+?)`", cell)
    ]


def create_user_settings(cluster, pipeline, acls, **overrides):
    credentials = cluster.create_scram_user()
    if acls:
        cluster.grant_acls(credentials["sasl_username"], acls)
    return build_settings(
        credentials,
        WorkerSettings,
        input_topic=pipeline.input_topic,
        output_topic=pipeline.output_topic,
        metrics_port=0,
        **overrides,
    )


def check_minimal_acls(cluster, pipeline, command, run_action):
    """Check that `run_action` fails without any one documented ACL, and return its result with all of them.

    The deletion topic's ACLs are exempt: without them, a command runs and reports what it cannot do.
    """
    acls = get_documented_acls(command, pipeline)
    assert acls
    for operation, kind, name in [acl for acl in acls if acl[2] != pipeline.deletion_topic]:
        with pytest.raises(MoodwireError) as raised:
            run_action(create_user_settings(cluster, pipeline, set(acls) - {(operation, kind, name)}))
        assert not isinstance(raised.value, UnreachableError)
        name_suffix = r"\w+" if name.endswith("*") else ""
        hint = ";.* --at-least-once" if kind == "transactional id" else ""
        assert re.search(f"needs {operation} on {kind} {name.removesuffix('*')}{name_suffix}{hint}$", str(raised.value))
    return run_action(create_user_settings(cluster, pipeline, acls))


@contextmanager
def run_worker_in_thread(settings):
    """Yield a function that waits for a condition, and re-raises any error that stops the worker."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_worker, settings, stop)
        try:
            yield lambda condition: wait_until(lambda: (future.done() and future.result()) or condition())
        finally:
            stop.set()
    future.result()


def run_worker_until(settings, condition):
    with run_worker_in_thread(settings) as wait_for:
        wait_for(condition)


def to_feed_settings(settings):
    cluster_settings = {name: getattr(settings, name) for name in ClusterSettings.model_fields}
    return FeedSettings(**cluster_settings, input_topic=settings.input_topic[0])


def create_topics(pipeline, output_limit=2**20 + 12, dead_letter_limit=2**21):
    pipeline.create_topic(partitions=1).create_topic(pipeline.output_topic, 1, max_message_bytes=output_limit)
    pipeline.create_topic(pipeline.dead_letter_topic, 1, max_message_bytes=dead_letter_limit)
    pipeline.create_topic(pipeline.deletion_topic, 1, cleanup_policy="compact")


def create_compacted_topic(pipeline, topic, partitions=1):
    """Create a compacted topic with one record, so that reading it needs the Read ACL."""
    pipeline.create_topic(topic, partitions, cleanup_policy="compact").produce([{"key": "other", "value": "=1"}], topic)


def test_worker_acls(cluster, pipeline):
    create_topics(pipeline)
    pipeline.produce([*generate_messages(10), b'{"broken', {"key": "3", "value": None}])
    check_minimal_acls(cluster, pipeline, "worker", lambda settings: run_worker_until(settings, pipeline.read_records))
    assert [event["id"] for event in pipeline.wait_for_events()] == [str(number) for number in range(10)]
    assert len(pipeline.read_records(pipeline.dead_letter_topic)) == 1
    assert read_deleted_ids(pipeline) == ["3"]


def read_deleted_ids(pipeline):
    return [record.key().decode() for record in pipeline.read_records(pipeline.deletion_topic)]


def test_worker_runs_with_the_acls_of_release_0_2_0_and_writes_deletions_once_granted(cluster, pipeline, caplog):
    pipeline.create_topic(partitions=1).create_topic(pipeline.output_topic, 1)
    pipeline.create_topic(pipeline.dead_letter_topic, 1)
    acls = [
        ("Read", "topic", pipeline.input_topic),
        ("Read", "topic", f"{pipeline.output_topic}.models"),
        ("Read", "group", pipeline.output_topic),
        ("Write", "topic", pipeline.output_topic),
        ("Write", "topic", pipeline.dead_letter_topic),
        ("Write", "transactional id", f"{pipeline.output_topic}.*"),
    ]
    settings = create_user_settings(cluster, pipeline, acls)
    write_acl = ("Write", "topic", pipeline.deletion_topic)
    sent_count = 0

    def send_tombstone_and_post():
        """Each tombstone's key is the id of the post that follows it."""
        nonlocal sent_count
        pipeline.produce([{"key": str(sent_count), "value": None}, *generate_messages(1, first_id=sent_count)])
        sent_count += 1
        wait_for(lambda: len(pipeline.read_records()) >= sent_count)

    with run_worker_in_thread(settings) as wait_for:
        send_tombstone_and_post()
        assert f"this user needs Write on topic {pipeline.deletion_topic}" in caplog.text
        assert "1 deletions were dropped" in caplog.text
        cluster.grant_acls(settings.sasl_username, [write_acl])
        send_tombstone_and_post()  # The topic does not exist, and the worker may not create it.
        pipeline.create_topic(pipeline.deletion_topic, 1)
        wait_for(lambda: send_tombstone_and_post() or read_deleted_ids(pipeline))
        send_tombstone_and_post()
        deleted_ids = read_deleted_ids(pipeline)
        assert deleted_ids[-2:] == [str(sent_count - 2), str(sent_count - 1)]

        cluster.revoke_acl(settings.sasl_username, write_acl)
        send_tombstone_and_post()
        assert f"topic {pipeline.deletion_topic} rejected a write" in caplog.text
    assert read_deleted_ids(pipeline) == deleted_ids
    assert pipeline.wait_for_event_ids(sent_count) == list(range(sent_count))


def test_at_least_once_with_pinned_model_needs_fewer_acls(cluster, pipeline):
    create_topics(pipeline)
    pipeline.produce(generate_messages(10))
    acls = [acl for acl in get_documented_acls("worker", pipeline) if not acl[2].endswith(("*", ".models"))]
    run_worker_until(
        create_user_settings(cluster, pipeline, acls, at_least_once=True, model="starter"), pipeline.read_records
    )
    assert len(pipeline.wait_for_events()) == 10


def test_worker_reports_missing_create_acl(cluster, pipeline):
    pipeline.create_topic()
    with pytest.raises(
        MoodwireError, match=f"topic {pipeline.output_topic} does not exist, and this user has no Create ACL"
    ):
        run_worker_until(
            create_user_settings(cluster, pipeline, get_documented_acls("worker", pipeline)), lambda: False
        )


def test_worker_infers_size_limit_without_describe_acl(cluster, pipeline, caplog):
    create_topics(pipeline, output_limit=300_000)
    ids = [random.Random(number).randbytes(100).hex() for number in range(4000)]  # They do not compress.
    pipeline.produce([json.dumps({"id": name, "text": "lovely"}) for name in ids])
    run_worker_until(
        create_user_settings(cluster, pipeline, get_documented_acls("worker", pipeline)),
        lambda: len(pipeline.read_records()) >= len(ids),
    )
    assert [event["id"] for event in pipeline.wait_for_events()] == ids
    assert "max.message.bytes" in caplog.text


@pytest.mark.parametrize("acl_index", [0, 2, 3, 6], ids=["input", "group", "output", "transactional id"])
def test_revoked_acl_stops_worker(cluster, pipeline, acl_index):
    create_topics(pipeline)
    pipeline.produce(generate_messages(1))
    acls = get_documented_acls("worker", pipeline)
    settings = create_user_settings(cluster, pipeline, acls)
    (operation, kind, name) = acls[acl_index]
    expected = f"needs {operation} on {kind} {name.removesuffix('*')}"
    with pytest.raises(MoodwireError, match=expected), run_worker_in_thread(settings) as wait_for:
        wait_for(pipeline.read_records)
        cluster.revoke_acl(settings.sasl_username, acls[acl_index])
        pipeline.produce(generate_messages(1, first_id=1))
        wait_for(lambda: False)


def test_feed_acls(cluster, pipeline):
    pipeline.create_topic()
    assert (
        check_minimal_acls(
            cluster, pipeline, "feed", lambda settings: feed_lines(to_feed_settings(settings), [generate_messages(5)])
        ).sent_count
        == 5
    )
    assert len(pipeline.read_records(pipeline.input_topic)) == 5


def test_feed_jetstream_acls(cluster, pipeline, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    commit = {"operation": "create", "collection": "app.bsky.feed.post", "rkey": "1", "record": {"text": "hello"}}
    post = json.dumps({"did": "did:plc:a", "time_us": 1_700_000_000_000_000, "kind": "commit", "commit": commit})
    create_compacted_topic(pipeline.create_topic(), f"{pipeline.input_topic}.bookmarks")

    def run_action(settings):
        url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        with closing(feed_jetstream(to_feed_settings(settings), url, (), (), False)) as counts:
            return next(filter(None, counts))

    with serve(lambda connection: [connection.send(post), *connection], "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert check_minimal_acls(cluster, pipeline, "feed jetstream", run_action) == 1
    assert len(pipeline.read_records(pipeline.input_topic)) == 1


def test_tail_acls(cluster, pipeline):
    pipeline.create_topic(pipeline.output_topic, 1).produce([b"{}"], pipeline.output_topic)
    assert check_minimal_acls(cluster, pipeline, "tail", lambda settings: next(read_events(settings))) == [b"{}"]


def test_revoked_acl_stops_tail(cluster, pipeline):
    pipeline.create_topic(pipeline.output_topic, 1)
    (acl,) = get_documented_acls("tail", pipeline)
    settings = create_user_settings(cluster, pipeline, [acl], client_option="metadata_max_age_ms=100")
    next(events := follow_events(settings, True))
    cluster.revoke_acl(settings.sasl_username, acl)
    with pytest.raises(MoodwireError, match=f"needs Read on topic {pipeline.output_topic}"):
        wait_until(lambda: next(events), 30)


def test_summary_acls(cluster, pipeline):
    create_topics(pipeline)
    pipeline.produce(generate_messages(4))
    run_worker_until(
        create_user_settings(cluster, pipeline, get_documented_acls("worker", pipeline)),
        lambda: len(pipeline.read_records()) == 4,
    )

    def summarize(settings):
        return run_summary_query(settings, settings.create_parser(), "starter", SummaryQuery())

    summary = check_minimal_acls(cluster, pipeline, "summary", summarize)
    assert summary.overall.counts.total == 4
    assert f"needs Read on topic {pipeline.input_topic}" in summary.notes[0]
    acls = [*get_documented_acls("summary", pipeline), ("Read", "topic", pipeline.input_topic)]
    assert summarize(create_user_settings(cluster, pipeline, acls)).overall.worst[0].text == "worst service ever :("


def test_status_acls(cluster, pipeline):
    create_topics(pipeline)
    pipeline.produce([*generate_messages(4), b'{"broken'])
    with run_worker_in_thread(
        create_user_settings(cluster, pipeline, get_documented_acls("worker", pipeline))
    ) as wait_for:
        wait_for(lambda: pipeline.read_records(pipeline.dead_letter_topic))
        status = check_minimal_acls(cluster, pipeline, "status", read_status)
    assert not list(status.find_problems())
    assert status.dead_letters.waiting == {"invalid_json": 1}


def test_train_and_publish_acls(cluster, pipeline):
    pipeline.create_topic().produce(LABELLED_ROWS)
    create_compacted_topic(pipeline, f"{pipeline.output_topic}.models", 2)

    def read(settings):
        return load_raw_topic(settings, pipeline.input_topic, DatasetOptions())

    assert len(check_minimal_acls(cluster, pipeline, "train --topic", read).texts) == len(LABELLED_ROWS)
    credentials = cluster.create_scram_user()
    cluster.grant_acls(
        credentials["sasl_username"],
        get_documented_acls("train --topic", pipeline) + get_documented_acls("models publish", pipeline),
    )
    arguments = ("--topic", pipeline.input_topic, "--recipe", "counts", "--publish", "--force", "--json")
    assert json.loads(pipeline.run_command("train", *arguments, env=to_environment(credentials)).stdout)["published"]


def test_models_acls(cluster, pipeline):
    create_compacted_topic(pipeline, f"{pipeline.output_topic}.models", 2)
    starter = artifact.load_artifact("starter")

    def publish(settings):
        with open_store(settings) as store:
            store.publish_model(starter, keep=2, as_shadow=True)
            store.promote_version(starter.version)

    def load_current_version(settings):
        with open_store(settings) as store:
            manifest = store.read_manifest()
            return store.load_version(manifest.find_version(manifest.current)).version

    check_minimal_acls(cluster, pipeline, "models publish", publish)
    assert check_minimal_acls(cluster, pipeline, "models list", load_current_version) == starter.version


def test_dead_letters_acls(cluster, pipeline):
    create_topics(pipeline, dead_letter_limit=4096)
    create_compacted_topic(pipeline.create_topic(pipeline.replay_topic, 1), f"{pipeline.dead_letter_topic}.bookmarks")
    originals = [b'{"broken', b'{"too large to keep' + random.Random(0).randbytes(10_000).hex().encode()]
    pipeline.produce(originals)
    superuser_settings = build_settings(
        cluster.build_client_settings("OPEN"),
        WorkerSettings,
        input_topic=pipeline.input_topic,
        output_topic=pipeline.output_topic,
    )
    run_worker_until(
        superuser_settings.model_copy(update={"metrics_port": 0}),
        lambda: pipeline.read_records(pipeline.dead_letter_topic),
    )

    groups = check_minimal_acls(
        cluster, pipeline, "dead-letters list", lambda settings: replay_state.count_dead_letters_by_reason(settings, 0)
    )
    assert sum(group.waiting for group in groups.values()) == 2
    assert check_minimal_acls(cluster, pipeline, "dead-letters replay", replay.replay_dead_letters).replayed_count == 2
    assert [record.value() for record in pipeline.read_records(pipeline.replay_topic)] == originals


def test_worker_runs_without_replay_acl_and_reads_replays_once_granted(cluster, pipeline, caplog):
    create_topics(pipeline)
    pipeline.produce([{"key": b"k", "value": b'{"said": "lovely"}'}])
    run_worker_until(
        create_user_settings(cluster, pipeline, get_documented_acls("worker", pipeline)),
        lambda: pipeline.read_records(pipeline.dead_letter_topic),
    )
    pipeline.create_topic(pipeline.replay_topic, 1)
    create_compacted_topic(pipeline, f"{pipeline.dead_letter_topic}.bookmarks")
    replayer = create_user_settings(cluster, pipeline, get_documented_acls("dead-letters replay", pipeline))
    with pytest.raises(MoodwireError, match=f"DescribeConfigs on topic {pipeline.input_topic}"):
        replay.replay_dead_letters(replayer)
    cluster.grant_acls(replayer.sasl_username, [("DescribeConfigs", "topic", pipeline.input_topic)])
    assert replay.replay_dead_letters(replayer).replayed_count == 1
    settings = create_user_settings(cluster, pipeline, get_documented_acls("worker", pipeline), text_path="said")
    pipeline.produce([b'{"said": "awful"}'])
    with run_worker_in_thread(settings) as wait_for:
        wait_for(pipeline.read_records)
        assert f"until this user has Read on topic {pipeline.replay_topic}" in caplog.text
        cluster.grant_acls(settings.sasl_username, [("Read", "topic", pipeline.replay_topic)])
        wait_for(lambda: len(pipeline.read_records()) == 2)


def test_worker_infers_compacted_output(cluster, pipeline):
    pipeline.create_topic(partitions=1).create_topic(pipeline.output_topic, 1, cleanup_policy="compact").create_topic(
        pipeline.dead_letter_topic, 1
    )
    pipeline.produce(generate_messages(3))
    run_worker_until(
        create_user_settings(cluster, pipeline, get_documented_acls("worker", pipeline)), pipeline.read_records
    )
    assert pipeline.wait_for_event_ids(3) == [0, 1, 2]
