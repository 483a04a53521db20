"""A cache of payload decoders. Lookups run on a background thread, so that an unavailable registry blocks no caller."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from moodwire.errors import UnreachableError
from moodwire.parsing.results import Rejection
from moodwire.schema_registry import avro, protobuf
from moodwire.schema_registry.client import SchemaRegistryClient, UnusableSchemaError, format_schema_key
from moodwire.schema_registry.wire_format import SchemaKey

MAX_SCHEMAS = 1000
MAX_SCHEMA_BYTES = 2**24  # The total length of the cached schemas' texts.
LOOKUPS_PER_SECOND = 20
RETRY_INTERVAL_SECONDS = 1.0
_MAX_LOOKUPS_PER_CALL = 20
_MAX_QUEUE_LENGTH = 2 * _MAX_LOOKUPS_PER_CALL
_MAX_DETAIL_LENGTH = 200
_TRANSIENT_ERRORS = (UnreachableError, OSError, MemoryError)  # Not specific to a schema, so the lookup is retried.

type PayloadDecoder = Callable[[bytes], bytes]  # Converts a record's payload to JSON.
type SchemaLookupResult = PayloadDecoder | Rejection


class SchemaRequest(NamedTuple):
    """A request for the schema of a record."""

    key: SchemaKey
    fetch_time: float  # The `time.monotonic()` at which the record was first fetched.


@dataclass(frozen=True)
class _DecoderEntry:
    decoder: PayloadDecoder
    schema_size: int


@dataclass(frozen=True)
class _RejectionEntry:
    rejection: Rejection
    lookup_time: float


class SchemaCache:
    """A thread-safe LRU cache of decoders, with negative caching and rate-limited lookups.

    Schemas are immutable, so a decoder never expires. A rejection applies only to records that were fetched before its
    lookup, because the producer of a later record may have registered the schema since.

    Args:
        client: The client for lookups.
        id_path: The configured path of a message's id, for `protobuf.build_decoder`.

    Attributes:
        last_error: The transient error of the latest lookup, or None if it completed.
    """

    def __init__(self, client: SchemaRegistryClient, id_path: str | None = None) -> None:
        self._client = client
        self._condition = threading.Condition()
        self._decoder_factories: dict[str, Callable[[str, dict[str, str]], PayloadDecoder]] = {
            "AVRO": avro.build_decoder,
            "PROTOBUF": partial(protobuf.build_decoder, id_path=id_path),
        }
        # Separate, so that many unknown ids evict no decoder.
        self._decoders: OrderedDict[SchemaKey, _DecoderEntry] = OrderedDict()
        self._rejections: OrderedDict[SchemaKey, _RejectionEntry] = OrderedDict()
        self._queue: list[SchemaKey] = []
        self._is_thread_running = False
        self._next_lookup_time = 0.0
        self.last_error: str | None = None

    def resolve_requests(
        self, requests: Iterable[SchemaRequest], timeout_seconds: float
    ) -> dict[SchemaRequest, SchemaLookupResult]:
        """Queue lookups for uncached `requests`, and return the results available within `timeout_seconds`.

        While `last_error` is set, this returns without waiting.
        """
        results: dict[SchemaRequest, SchemaLookupResult] = {}
        pending = list(requests)
        deadline = time.monotonic() + timeout_seconds
        with self._condition:
            while True:
                for request in pending:
                    if result := self._get_cached_result(request.key, request.fetch_time):
                        results[request] = result
                pending = [request for request in pending if request not in results]
                if not pending:
                    return results
                self._enqueue_lookups([request.key for request in pending[:_MAX_LOOKUPS_PER_CALL]])
                if self.last_error or not self._condition.wait(deadline - time.monotonic()):
                    return results

    def get_cached_results(self, keys: Iterable[SchemaKey]) -> dict[SchemaKey, SchemaLookupResult]:
        """Return the cached decoders for `keys`. This starts no lookup, and returns no rejection."""
        with self._condition:
            return {key: result for key in keys if (result := self._get_cached_result(key, math.inf))}

    def _get_cached_result(self, key: SchemaKey, fetch_time: float) -> SchemaLookupResult | None:
        if decoder_entry := self._decoders.get(key):
            self._decoders.move_to_end(key)
            return decoder_entry.decoder
        rejection_entry = self._rejections.get(key)
        return rejection_entry.rejection if rejection_entry and rejection_entry.lookup_time >= fetch_time else None

    def _enqueue_lookups(self, keys: list[SchemaKey]) -> None:
        self._queue = list(dict.fromkeys(self._queue + keys))[:_MAX_QUEUE_LENGTH]
        if not self._is_thread_running:
            self._is_thread_running = True
            threading.Thread(target=self._process_queue, name="schemas", daemon=True).start()

    def _process_queue(self) -> None:
        while True:
            with self._condition:
                if not self._queue:
                    self._is_thread_running = False
                    return
                key = self._queue[0]
            time.sleep(max(self._next_lookup_time - time.monotonic(), 0))
            lookup_time = time.monotonic()
            entry = None
            error_message = None
            try:
                entry = self._fetch_entry(key, lookup_time)
            except _TRANSIENT_ERRORS as error:
                error_message = str(error) or type(error).__name__
            self._next_lookup_time = lookup_time + (RETRY_INTERVAL_SECONDS if error_message else 1 / LOOKUPS_PER_SECOND)
            with self._condition:
                if entry:
                    self._store_entry(key, entry)
                self._queue.remove(key)  # After an error, a caller that still needs the schema requests it again.
                self.last_error = error_message
                self._condition.notify_all()

    def _fetch_entry(self, key: SchemaKey, lookup_time: float) -> _DecoderEntry | _RejectionEntry:
        schema_id, topic = key
        try:
            schema = self._client.fetch_schema(schema_id, topic)
            if schema.schema_type == "JSON":
                return _DecoderEntry(bytes, schema_size=0)
            build_decoder = self._decoder_factories.get(schema.schema_type or "AVRO")
            if not build_decoder:
                raise UnusableSchemaError("is not Avro, Protobuf or JSON Schema")
            references = self._client.fetch_references(schema)
            schema_size = len(schema.text) + sum(map(len, references.values()))
            return _DecoderEntry(build_decoder(schema.text, references), schema_size)
        except _TRANSIENT_ERRORS:
            raise
        except UnusableSchemaError as error:
            reason = str(error)
        except Exception as error:  # The libraries raise many types of exception for an invalid schema.
            reason = f"cannot be compiled: {ascii(' '.join(str(error).split()))[:_MAX_DETAIL_LENGTH]}"
        return _RejectionEntry(Rejection("unknown_schema", f"{format_schema_key(schema_id)} {reason}"), lookup_time)

    def _store_entry(self, key: SchemaKey, entry: _DecoderEntry | _RejectionEntry) -> None:
        self._rejections.pop(key, None)
        if isinstance(entry, _RejectionEntry):
            self._rejections[key] = entry
            if len(self._rejections) > MAX_SCHEMAS:
                self._rejections.popitem(last=False)
            return
        total_size = entry.schema_size + sum(cached.schema_size for cached in self._decoders.values())
        while self._decoders and (len(self._decoders) >= MAX_SCHEMAS or total_size > MAX_SCHEMA_BYTES):
            _, evicted = self._decoders.popitem(last=False)
            total_size -= evicted.schema_size
        self._decoders[key] = entry
