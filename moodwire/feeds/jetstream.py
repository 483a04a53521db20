"""Feeds live Bluesky posts from a Jetstream server, through `/subscribe` or the version 2 endpoint.

The client relies on this behaviour, from the README, source and bug reports of github.com/bluesky-social/jetstream:

- `wantedCollections` filters by collection; identity and account events are sent regardless. Version 2 rejects that
  parameter, and takes `collections`. The server has no filter for words or languages.
- Each event has a server timestamp. `cursor` replays from such a timestamp, in Unix microseconds, for 24 hours by
  default, or 36 in version 2. An older cursor starts at the oldest event, and one in the future starts live.
- A client should resume a few seconds early. Some servers replay from much earlier than the requested cursor.
- At the transition from replay to the live stream, events can be about a second out of order. Duplicates are therefore
  detected by identity, not by being older than the newest event.
- Clocks differ between servers, so a cursor is exact only on the server that issued it.
"""

import hashlib
import json
import logging
import queue
import re
import socket
import ssl
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import parse_qsl, urlencode, urlsplit

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import connect
from websockets.typing import Subprotocol

from moodwire.errors import ConfigurationError
from moodwire.feeds.producer import FeedProducer, FeedSettings
from moodwire.kafka.cursor_store import CursorStore
from moodwire.kafka.errors import TRANSIENT_ERRORS, translate_fatal_errors
from moodwire.kafka.writer import open_writer
from moodwire.model.language_detection import normalize_language_tag
from moodwire.parsing.format_detection import FormatDetector
from moodwire.parsing.formats.jetstream import POST_COLLECTION, SUBSCRIPTION, JetstreamEvent, JetstreamFrame
from moodwire.parsing.message_schema import Post
from moodwire.parsing.normalization import normalize_language, parse_time
from moodwire.parsing.results import Rejection

DEFAULT_URL = "wss://jetstream2.us-east.bsky.network/subscribe"
REWIND_US = 5_000_000
REPLAY_HOURS = 24
IDLE_TIMEOUT_SECONDS = 30.0  # The live stream is never idle for this long.
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30.0
POLL_INTERVAL_SECONDS = 0.5
MAX_BATCH_SIZE = 1000
MAX_EVENT_BYTES = 16 << 20
RESERVED_QUERY_PARAMETERS = {"wantedCollections", "collections", "cursor", "compress", "zstdDictionary"}
_IDLE_COMMIT_INTERVAL_SECONDS = 10
_KAFKA_RETRY_SECONDS = 2
_MICROSECONDS_PER_HOUR = 3.6e9

# The cursor after an event, and the event's message if it passes the filter; or a fatal error.
type _QueueItem = tuple[int, bytes | None] | Exception

log = logging.getLogger(__name__)
_format_detector = FormatDetector("jetstream", labelled=False)


@dataclass(frozen=True)
class PostBatch:
    """Raw Jetstream messages, and the cursor that resumes the stream after them."""

    messages: list[bytes]
    cursor: int


def feed_jetstream(
    settings: FeedSettings, url: str, keywords: Sequence[str], languages: Sequence[str], from_now: bool
) -> Iterator[int]:
    """Send live posts to the input topic indefinitely, and yield the number sent in each batch.

    The cursor is committed in the same transaction as the posts, so a restart leaves no gap. Each combination of
    `keywords` and `languages` (see `stream_posts`) has a separate cursor. `from_now` ignores the stored cursor.
    """
    filter_hash = hashlib.sha256(json.dumps([sorted(keywords), sorted(languages)]).encode()).hexdigest()
    feed_name = f"jetstream-{filter_hash[:12]}"
    topic = settings.input_topic
    cursor_store = CursorStore(settings, topic, feed_name)
    transactional_id = settings.get_transactional_id(f"{topic}.{feed_name}")
    while True:
        try:
            with translate_fatal_errors(), open_writer(settings, transactional_id) as writer:
                producer = FeedProducer(settings)
                stored_cursor = cursor_store.acquire_cursor(writer)
                cursor = int(stored_cursor) if stored_cursor and not from_now else None
                last_commit_time = 0.0
                for batch in stream_posts(url, keywords=keywords, languages=languages, cursor=cursor):
                    if batch.messages or time.monotonic() - last_commit_time > _IDLE_COMMIT_INTERVAL_SECONDS:
                        oversized_count = len(producer.send_messages(writer, batch.messages))
                        if oversized_count:
                            log.warning("%d posts exceed the size limit of topic %s.", oversized_count, topic)
                        cursor_store.commit_cursor(writer, b"%d" % batch.cursor)
                        last_commit_time = time.monotonic()
                        from_now = False
                        yield len(batch.messages) - oversized_count
        except TRANSIENT_ERRORS as error:
            log.warning("Resuming from the stored cursor in %d s: %s", _KAFKA_RETRY_SECONDS, error)
            time.sleep(_KAFKA_RETRY_SECONDS)


def stream_posts(
    url: str = DEFAULT_URL, *, keywords: Sequence[str] = (), languages: Sequence[str] = (), cursor: int | None = None
) -> Iterator[PostBatch]:
    """Yield new and edited posts indefinitely. A batch, possibly empty, is yielded at least once a second.

    Args:
        url: The server's WebSocket endpoint.
        keywords: If not empty, a post must contain one of these at word boundaries, ignoring case.
        languages: If not empty, a post must declare one of these language tags.
        cursor: The Unix time in microseconds after which to start. None starts at the live stream.

    Raises:
        ConfigurationError: `url` is not a Jetstream endpoint, or `cursor` is in the future.
    """
    now_us = time.time_ns() // 1000
    current_cursor = now_us if cursor is None else cursor
    lag_hours = (now_us - current_cursor) / _MICROSECONDS_PER_HOUR
    if lag_hours < -1:
        raise ConfigurationError(f"cursor {cursor} is in the future; expected a Unix time in microseconds")
    if lag_hours > REPLAY_HOURS:
        log.warning("the cursor is over %d hours old; Jetstream may no longer retain all later posts", REPLAY_HOURS)
    client = JetstreamClient(url, create_post_filter(keywords, languages), cursor)
    # It runs on a thread, because resolving a host name and connecting can block for many seconds.
    threading.Thread(target=client.run, name="jetstream", daemon=True).start()
    try:
        while True:
            messages = []
            with suppress(queue.Empty):
                for _ in range(max(1, client.event_queue.qsize())):
                    item = client.event_queue.get(timeout=POLL_INTERVAL_SECONDS)
                    if isinstance(item, Exception):
                        raise item
                    current_cursor, message = item
                    if message:
                        messages.append(message)
            yield PostBatch(messages, current_cursor)
    finally:
        client.stop_event.set()


def create_post_filter(keywords: Sequence[str], languages: Sequence[str]) -> Callable[[Post], bool]:
    """Return a predicate for the `keywords` and `languages` of `stream_posts`."""
    alternatives = "|".join(re.escape(keyword.strip().casefold()) for keyword in keywords)
    # Only Latin letters and digits extend a word, because scripts such as Japanese have no spaces between words.
    keyword_pattern = re.compile(rf"(?<![0-9a-zß-ɏ])(?:{alternatives})(?![0-9a-zß-ɏ])" if alternatives else "")
    requested_languages = set(map(normalize_language_tag, languages))

    def matches_filter(post: Post) -> bool:
        if type(post.text) is not str:  # Anyone can publish a malformed record. The worker validates those.
            return not (alternatives or requested_languages)
        if not keyword_pattern.search(post.text.casefold()):
            return False
        declared_tags = (normalize_language(post.lang) or "").split(",")
        return not requested_languages or not requested_languages.isdisjoint(map(normalize_language_tag, declared_tags))

    return matches_filter


def parse_jetstream_event(message: bytes) -> tuple[int | None, Post | None]:
    """Return the event's server time in Unix microseconds (None for a server notice), and its post if it has one.

    Raises:
        ValueError: `message` is not a Jetstream event.
    """
    event, _ = _format_detector.decode_message(message)
    if isinstance(event, JetstreamFrame):
        event_time = parse_time(str(event.payload.time))
        time_us = round(event_time.timestamp() * 10**6) if event_time else None
    elif isinstance(event, JetstreamEvent) and type(event.time_us) is int:
        time_us = event.time_us
    else:
        raise ValueError(event.detail if isinstance(event, Rejection) else "time_us is missing or not an integer")
    post = event.extract_post()
    return time_us, post if type(post) is Post else None


class JetstreamClient:
    """Maintains a connection, and puts each new event on `event_queue` once, until `stop_event` is set."""

    def __init__(self, url: str, post_filter: Callable[[Post], bool], cursor: int | None) -> None:
        self.event_queue: queue.Queue[_QueueItem] = queue.Queue(MAX_BATCH_SIZE)
        self.stop_event = threading.Event()
        self._url = url
        self._post_filter = post_filter
        self._is_version_2 = SUBSCRIPTION in url
        self._has_connected = False
        self._newest_time_us = cursor
        # Events up to the watermark are duplicates. Later ones are looked up by (time, post id) in `_recent_events`.
        self._watermark_us = cursor or 0
        self._recent_events: OrderedDict[tuple[int, str | None], None] = OrderedDict()

    def run(self) -> None:
        """Receive events until stopped. A fatal error is enqueued instead of raised."""
        try:
            self._receive_with_retries()
        except Exception as error:
            self._enqueue_item(error)

    def _receive_with_retries(self) -> None:
        backoff_seconds = INITIAL_BACKOFF_SECONDS
        while not self.stop_event.is_set():
            previous_time_us = self._newest_time_us
            try:
                self._receive_events()
            except (OSError, WebSocketException, ValueError) as error:
                if not self._has_connected and not _is_transient(error):
                    raise ConfigurationError(
                        f"cannot use the Jetstream URL ({error})", hint=f"try {DEFAULT_URL}"
                    ) from error
                if self._newest_time_us != previous_time_us:
                    backoff_seconds = INITIAL_BACKOFF_SECONDS
                log.warning("no connection to Jetstream (%s); retrying in %g s", error, backoff_seconds)
                self.stop_event.wait(backoff_seconds)
                backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)

    def _receive_events(self) -> None:
        subprotocols = [Subprotocol("xrpc.v1.json")] if self._is_version_2 else None
        with connect(
            self._build_url(), subprotocols=subprotocols, max_size=MAX_EVENT_BYTES, ping_interval=None, close_timeout=1
        ) as connection:
            self._has_connected = True
            log.info("connected to Jetstream")
            last_message_time = time.monotonic()
            while not self.stop_event.is_set():
                try:
                    self._handle_message(connection.recv(POLL_INTERVAL_SECONDS, decode=False))
                    last_message_time = time.monotonic()
                except TimeoutError:
                    if time.monotonic() - last_message_time > IDLE_TIMEOUT_SECONDS:
                        raise TimeoutError(f"idle for {IDLE_TIMEOUT_SECONDS:g} s") from None

    def _build_url(self) -> str:
        url = urlsplit(self._url)
        query = [(name, value) for name, value in parse_qsl(url.query) if name not in RESERVED_QUERY_PARAMETERS]
        query.append(("collections" if self._is_version_2 else "wantedCollections", POST_COLLECTION))
        if self._newest_time_us is not None:
            query.append(("cursor", str(max(0, self._newest_time_us - REWIND_US))))
        return url._replace(path=url.path.rstrip("/") or "/subscribe", query=urlencode(query)).geturl()

    def _handle_message(self, message: bytes) -> None:
        try:
            time_us, post = parse_jetstream_event(message)
        except ValueError as error:
            if not self._recent_events and not self._watermark_us:
                raise ConfigurationError(f"this server does not send Jetstream events ({error})") from error
            log.warning("skipped a message that is not a Jetstream event (%s)", error)
            return
        if time_us is None:
            return
        event_key = (time_us, post.id if post else None)
        if time_us <= self._watermark_us or event_key in self._recent_events:
            return
        self._recent_events[event_key] = None
        self._newest_time_us = max(time_us, self._newest_time_us or 0)
        # Without an initial cursor, the first event sets the watermark, so that a rewind replays no earlier post.
        self._watermark_us = max(self._watermark_us or time_us - 1, self._newest_time_us - REWIND_US)
        while next(iter(self._recent_events))[0] <= self._watermark_us:
            self._recent_events.popitem(last=False)
        self._enqueue_item((self._newest_time_us, message if post and self._post_filter(post) else None))

    def _enqueue_item(self, item: _QueueItem) -> None:
        while not self.stop_event.is_set():
            with suppress(queue.Full):
                self.event_queue.put(item, timeout=POLL_INTERVAL_SECONDS)
                return


def _is_transient(error: Exception) -> bool:
    """Return whether `error` can occur with a correct URL, so that a retry may succeed."""
    if isinstance(error, InvalidStatus):
        status = error.response.status_code
        return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS
    if isinstance(error, socket.gaierror):
        return error.errno == socket.EAI_AGAIN
    if isinstance(error, ssl.SSLError):
        return isinstance(error, ssl.SSLEOFError)
    return isinstance(error, OSError) or isinstance(error.__cause__, EOFError | OSError)
