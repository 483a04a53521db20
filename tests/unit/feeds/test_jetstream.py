import json
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from urllib.parse import parse_qs, urlsplit

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from moodwire.errors import ConfigurationError
from moodwire.feeds import jetstream
from moodwire.feeds.jetstream import stream_posts
from moodwire.parsing.formats.jetstream import SUBSCRIPTION

pytestmark = pytest.mark.timeout(30)

START_US = time.time_ns() // 1000 - 600_000_000
SECOND_US = 1_000_000


def build_post(second, text="hello", langs=("en",), collection="app.bsky.feed.post", rkey=None):
    record = {"text": text, "langs": langs}
    commit = {
        "rev": "r",
        "operation": "create",
        "collection": collection,
        "rkey": rkey or str(second),
        "record": record,
    }
    return json.dumps(
        {"did": "did:plc:a", "time_us": START_US + int(second * SECOND_US), "kind": "commit", "commit": commit}
    )


def get_time_us(event):
    return json.loads(event)["time_us"]


class MockJetstreamServer:
    """Sends one list of events to each connection, starting at its cursor, and closes all connections but the last."""

    def __init__(self, event_lists, error_statuses=(), honour_cursor=True, disconnect=True):
        self.event_lists = list(event_lists)
        self.error_statuses = list(error_statuses)
        self.queries = []
        self.honour_cursor = honour_cursor
        self.disconnect = disconnect

    def process_request(self, connection, request):
        return connection.respond(self.error_statuses.pop(0), "no") if self.error_statuses else None

    def send_events(self, connection):
        query = parse_qs(urlsplit(connection.request.path).query)
        self.queries.append(query)
        cursor = int(query.get("cursor", [0])[0]) if self.honour_cursor else 0
        events = self.event_lists.pop(0) if self.event_lists else []
        with suppress(ConnectionClosed):
            for event in events:
                if not cursor or get_time_us(event) >= cursor:
                    connection.send(event)
            if not (self.event_lists and self.disconnect):
                connection.recv()


@pytest.fixture
def start_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(jetstream, "INITIAL_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(jetstream, "POLL_INTERVAL_SECONDS", 0.05)
    with ExitStack() as stack:

        def start_server(*event_lists, **options):
            server = MockJetstreamServer(event_lists, **options)
            listener = stack.enter_context(
                serve(server.send_events, "127.0.0.1", 0, process_request=server.process_request)
            )
            threading.Thread(target=listener.serve_forever, daemon=True).start()
            server.url = f"ws://127.0.0.1:{listener.socket.getsockname()[1]}/subscribe"
            return server

        yield start_server
    for thread in threading.enumerate():  # A client that is still stopping would log during the next test.
        if thread.name == "jetstream":
            thread.join(1)


def read_until(last_event, url, **options):
    received = []
    with closing(stream_posts(url, **options)) as batches:
        for batch in batches:
            received += [message.decode() for message in batch.messages]
            if batch.cursor == get_time_us(last_event):
                return received
    raise AssertionError("the stream ended")


def test_posts_are_unchanged_and_other_events_only_advance_cursor(start_server):
    commit = {"collection": "app.bsky.feed.post", "operation": "delete"}
    delete = json.dumps({"did": "did:plc:a", "time_us": START_US + 2, "kind": "commit", "commit": commit})
    identity = json.dumps({"did": "did:plc:a", "time_us": START_US + 9 * SECOND_US, "kind": "identity", "identity": {}})
    server = start_server(
        [
            build_post(0),
            delete,
            build_post(1, collection="app.bsky.feed.like"),
            "{broken",
            build_post(2, "é 😍"),
            identity,
        ]
    )
    assert read_until(identity, server.url) == [build_post(0), build_post(2, "é 😍")]
    assert server.queries == [{"wantedCollections": ["app.bsky.feed.post"]}]


def test_version_2_uses_collections_parameter_and_time_cursor(start_server):
    def build_frame(kind, **payload):
        return json.dumps({"$type": "message", "payload": {"$type": f"{SUBSCRIPTION}#{kind}", **payload}})

    def to_frame(event):
        time = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=get_time_us(event))
        return build_frame("commit", did="did:plc:a", time=time.isoformat(), **json.loads(event)["commit"])

    events = [build_post(0, "kettle"), build_post(1, "other"), build_post(2, "a kettle")]
    frames = [build_frame("info", name="OutdatedCursor"), *map(to_frame, events)]
    server = start_server(frames[:3], frames, honour_cursor=False)
    url = server.url.replace("/subscribe", f"/xrpc/{SUBSCRIPTION}?wantedCollections=x")
    assert read_until(events[-1], url, keywords=["kettle"]) == [frames[1], frames[3]]
    cursor = str(get_time_us(events[1]) - jetstream.REWIND_US)
    assert server.queries[1] == {"collections": ["app.bsky.feed.post"], "cursor": [cursor]}


def test_keyword_and_language_filters(start_server):
    matching = [
        build_post(0, "New KETTLE!"),
        build_post(1, "#kettle", ["de", "en-GB"]),
        build_post(2, "c++ is fun"),
        build_post(3, "このkettleは"),
    ]
    others = [
        build_post(4, "kettlebell"),
        build_post(5, "kettle", ["de"]),
        build_post(6, "kettle", None),
        build_post(7, 7),
        build_post(8, "cpp"),
    ]
    server = start_server(matching + others)
    assert read_until(others[-1], server.url, keywords=["kettle", "C++"], languages=["EN"]) == matching


@pytest.mark.parametrize("honour_cursor", [True, False])
def test_reconnect_has_no_gaps_or_duplicates(start_server, caplog, honour_cursor):
    events = [build_post(number / 10) for number in range(3000)]
    server = start_server(events[:100], events[:101], events[:2500], events, honour_cursor=honour_cursor)
    assert read_until(events[-1], server.url) == events
    assert server.queries[1]["cursor"] == [str(get_time_us(events[99]) - jetstream.REWIND_US)]
    assert caplog.text.count("retrying") == 3


def test_unordered_and_simultaneous_events_are_delivered_once(start_server):
    simultaneous = build_post(3, rkey="twin")
    server = start_server(
        [build_post(0), build_post(3), build_post(1)],
        [build_post(0), build_post(1), build_post(2), build_post(3), simultaneous, build_post(4)],
    )
    assert read_until(build_post(4), server.url) == [
        build_post(0),
        build_post(3),
        build_post(1),
        build_post(2),
        simultaneous,
        build_post(4),
    ]


def test_cursor_resumes_after_its_event(start_server):
    events = [build_post(second) for second in range(10)]
    assert read_until(events[-1], start_server(events).url, cursor=get_time_us(events[6])) == events[7:]


def test_idle_connection_is_replaced(start_server, monkeypatch, caplog):
    monkeypatch.setattr(jetstream, "IDLE_TIMEOUT_SECONDS", 0.3)
    server = start_server([build_post(0)], [build_post(0), build_post(1)], disconnect=False)
    assert read_until(build_post(1), server.url) == [build_post(0), build_post(1)]
    assert "idle for 0.3 s" in caplog.text


def test_transient_http_errors_are_retried_with_backoff(start_server, caplog):
    assert read_until(build_post(0), start_server([build_post(0)], error_statuses=[503, 429, 502]).url) == [
        build_post(0)
    ]
    assert [record.args[1] for record in caplog.records if "server rejected" in record.message] == [0.01, 0.02, 0.04]


def test_empty_batches_are_yielded_while_server_is_unresponsive(start_server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        batches = stream_posts(f"ws://127.0.0.1:{listener.getsockname()[1]}", cursor=START_US)
        with closing(batches):
            assert list(islice(batches, 3)) == [jetstream.PostBatch([], START_US)] * 3


def test_invalid_urls_are_fatal(start_server):
    url = start_server().url
    causes = {
        start_server(error_statuses=[404]).url: "HTTP 404",
        start_server(["hello"]).url: "does not send Jetstream events",
        url.replace("ws:", "http:"): "scheme",
        "ws://127.0.0.1:port": "Port",
    }
    for invalid_url, cause in causes.items():
        with pytest.raises(ConfigurationError, match=cause):
            list(stream_posts(invalid_url))


def test_unknown_host_is_fatal(start_server, monkeypatch):
    def raise_unknown_host(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    url = start_server().url
    monkeypatch.setattr(socket, "getaddrinfo", raise_unknown_host)
    with pytest.raises(ConfigurationError, match="not known"):
        list(stream_posts(url))


def test_cursors_outside_the_replay_window(start_server, caplog):
    url = start_server([build_post(0)]).url
    with pytest.raises(ConfigurationError, match="future"):
        next(stream_posts(url, cursor=time.time_ns()))
    assert read_until(build_post(0), url, cursor=START_US - 48 * 3600 * SECOND_US) == [build_post(0)]
    assert "over 24 hours old" in caplog.text
