"""Decodes a batch of records to JSON. A record with no schema frame is left unchanged."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from moodwire.config.inference import ParsingSettings
from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.errors import UnreachableError
from moodwire.kafka.codec.records import RecordContents
from moodwire.parsing.results import Rejection
from moodwire.schema_registry import limits
from moodwire.schema_registry.client import SchemaRegistryClient, format_schema_key
from moodwire.schema_registry.schema_cache import RETRY_INTERVAL_SECONDS, SchemaCache, SchemaLookupResult, SchemaRequest
from moodwire.schema_registry.wire_format import SchemaFrames, SchemaKey, find_frames
from moodwire_schemas.messages import MAX_MESSAGE_BYTES

REGISTRY_TIMEOUT_SECONDS = 10  # How long a command retries an unavailable registry.

# The JSON values, with b"" for each rejected record, and the rejections by row.
type DecodedValues = tuple[list[bytes | None], dict[int, Rejection]]


def decode_frames(
    frames: SchemaFrames, keys: Sequence[SchemaKey | None], lookup_results: Mapping[SchemaKey, SchemaLookupResult]
) -> DecodedValues:
    """Decode each record's payload to JSON.

    Args:
        frames: The records.
        keys: The result of `frames.get_schema_keys`.
        lookup_results: A decoder or a rejection for each of `keys`.
    """
    values: list[Any] = frames.get_payloads()
    rejections: dict[int, Rejection] = {}
    for row, key in enumerate(keys):
        if key is None:
            continue
        lookup_result = lookup_results[key]
        if isinstance(lookup_result, Rejection):
            values[row] = b""
            rejections[row] = lookup_result
        elif len(values[row]) <= MAX_MESSAGE_BYTES:  # MessageParser rejects larger values.
            try:
                values[row] = lookup_result(values[row])
            except Exception as error:  # The libraries raise many types of exception for invalid bytes.
                values[row] = b""
                rejections[row] = _build_rejection(error, format_schema_key(key[0]))
    return values, rejections


def _build_rejection(error: Exception, schema_name: str) -> Rejection:
    """Describe `error` without its message, which may quote the record."""
    if isinstance(error, limits.TooLargeError):
        return Rejection("too_large", f"with {schema_name}, the message claims more values than its size allows")
    if isinstance(error, limits.TooDeepError):
        detail = f"with {schema_name}, the message is nested more than {limits.MAX_DEPTH} levels deep"
        return Rejection("too_deep", detail)
    return Rejection("schema_mismatch", f"the message's bytes do not fit {schema_name}")


class BlockingDeserializer:
    """Decodes records, and blocks while their schemas are fetched. Commands use it, and the worker does not."""

    def __init__(self, settings: SchemaRegistrySettings) -> None:
        id_path = settings.id_path if isinstance(settings, ParsingSettings) else None
        self._cache = SchemaCache(SchemaRegistryClient(settings), id_path)

    def decode_records(self, contents: RecordContents, topics: Sequence[str]) -> DecodedValues:
        """Decode `contents` to JSON. `topics` has the topic of each record.

        Raises:
            UnreachableError: No lookup succeeded for REGISTRY_TIMEOUT_SECONDS.
        """
        frames = find_frames(contents)
        if not frames:
            return contents.values.to_list(), {}
        lookup_results: dict[SchemaKey, SchemaLookupResult] = {}
        fetch_time = last_success_time = time.monotonic()
        keys = frames.get_schema_keys(topics)
        distinct_keys = dict.fromkeys(filter(None, keys))
        while requests := [SchemaRequest(key, fetch_time) for key in distinct_keys if key not in lookup_results]:
            if resolved := self._cache.resolve_requests(requests, RETRY_INTERVAL_SECONDS):
                lookup_results |= {request.key: result for request, result in resolved.items()}
                last_success_time = time.monotonic()
            elif self._cache.last_error:
                if time.monotonic() - last_success_time > REGISTRY_TIMEOUT_SECONDS:
                    raise UnreachableError(self._cache.last_error)
                time.sleep(RETRY_INTERVAL_SECONDS / 10)
        return decode_frames(frames, keys, lookup_results)
