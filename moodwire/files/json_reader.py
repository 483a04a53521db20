"""Reads JSON Lines, JSON documents and server-sent events as batches of raw messages, and parses those messages."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import msgspec
from msgspec import Raw

from moodwire.errors import InputError, format_parameter
from moodwire.files.charset import iter_complete_lines
from moodwire.files.input_file import MAX_LINE_BYTES, InputFile, PositionUnit
from moodwire.files.options import (
    MissingColumnError,
    ReadOptions,
    build_missing_label_error,
    describe_selected_fields,
    find_field_name,
    format_language_warning,
    format_names,
    format_time_warning,
)
from moodwire.jit.columns import BinaryColumn
from moodwire.parsing import field_aliases, framing, normalization, pages
from moodwire.parsing.batch_parser import parse_column
from moodwire.parsing.format_detection import FormatDetector
from moodwire.parsing.framing import decode_json_object
from moodwire.parsing.parser import MessageParser
from moodwire.parsing.results import ParsedBatch

MAX_DOCUMENT_BYTES = 2 << 30
BATCH_ROWS = 4096
SAMPLE_MESSAGE_COUNT = 1000
MAX_INSPECTED_OBJECTS = 100  # Of the sample, for format detection and diagnostics.
MAX_PROBED_VALUES = 1000
MAX_INTERPRETED_MESSAGES = 5000  # A smaller file is parsed in less time than it takes to load the compiled parser.
# A Twitter archive is a script that assigns an array to a variable.
ASSIGNMENT_PATTERN = r"\s*(?:(?:var|let|const) )?[\w.$]+ *= *(?=[\[{])"

_DEFAULT_EVENT_TYPE = b"message"
_POST_EVENT_TYPES = (_DEFAULT_EVENT_TYPE, b"update", b"status.update")
_FORMATS_WITH_REPLIES = ("plain", "reddit")  # Searching the large messages of the others would double the parse time.

_decode_concatenated_values = msgspec.json.Decoder(Raw).decode_lines
_decode_array_elements = msgspec.json.Decoder(list[Raw]).decode


def read_lines(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yield batches of lines without terminators, including blank and invalid ones, as soon as they are complete."""
    for chunk in iter_complete_lines(chunks):
        lines = chunk.removesuffix(b"\n").split(b"\n")
        yield [line.removesuffix(b"\r") for line in lines] if b"\r" in chunk else lines


def read_document(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yield batches of the elements of an array, or of concatenated values, as `jq` prints them."""
    document = bytearray()
    for chunk in chunks:
        document += chunk
        if len(document) > MAX_DOCUMENT_BYTES:
            raise InputError(
                f"the JSON document exceeds the limit of {MAX_DOCUMENT_BYTES >> 30} GiB", hint="save it as JSON Lines"
            )
    if assignment := re.match(ASSIGNMENT_PATTERN.encode(), document):
        document = document[assignment.end() :].rstrip(b"; \r\n")
    try:
        try:
            values = _decode_concatenated_values(document)
        except msgspec.DecodeError:  # Python's json module writes NaN and lone surrogates.
            values = _decode_concatenated_values(framing.repair_json(bytes(document)))
        values = [item for value in values for item in (_decode_array_elements(value) if _is_array(value) else [value])]
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"not valid JSON ({error})") from error
    for start in range(0, len(values), BATCH_ROWS):
        yield [bytes(value) for value in values[start : start + BATCH_ROWS]]


def read_server_sent_events(line_batches: Iterable[list[bytes]]) -> Iterator[list[bytes]]:
    """Yield batches of messages from a Mastodon event stream. Events other than posts get its WebSocket format."""
    event_type = _DEFAULT_EVENT_TYPE
    data_lines: list[bytes] = []
    for lines in chain(line_batches, [[b""]]):  # The added blank line terminates the last event.
        messages = []
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"event":
                event_type = value.strip()
            elif field == b"data":
                data_lines.append(value.removeprefix(b" "))
            elif not line.strip():
                if data_lines:
                    messages.append(_encode_event(event_type, b"\n".join(data_lines)))
                event_type = _DEFAULT_EVENT_TYPE
                data_lines = []
            elif field not in (b"", b"id", b"retry"):
                messages.append(line)  # The parser accepts or rejects it.
        if sum(map(len, data_lines)) > MAX_LINE_BYTES:
            raise InputError(f"an event is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
        if messages:
            yield messages


def _encode_event(event_type: bytes, data: bytes) -> bytes:
    if event_type in _POST_EVENT_TYPES:
        return data
    return msgspec.json.encode({"event": event_type.decode(errors="replace"), "payload": data.decode(errors="replace")})


def _is_array(value: Raw) -> bool:
    return memoryview(value)[0] == ord("[")


def flatten_pages(batches: Iterable[list[bytes]], parser: MessageParser, file: InputFile) -> Iterator[list[bytes]]:
    """Replace each page with its messages, and move replies out of their parents.

    If a message with a text, or more than MAX_PROBED_VALUES values, precede the first page, the file is assumed to
    contain no pages, and is searched only for replies.
    """
    extractor = pages.PageExtractor(parser)
    probed_count = 0
    may_have_pages = may_have_replies = True
    for batch in batches:
        if not may_have_pages and not (may_have_replies and pages.may_have_replies(b"".join(batch))):
            yield batch
            continue
        values: list[bytes] = []
        for value in batch:
            is_searched = may_have_pages or (may_have_replies and pages.may_have_replies(value))
            messages = extractor.extract_messages(value) if is_searched else None
            values += [value] if messages is None else messages
            if may_have_pages and not extractor.has_pages:
                probed_count += 1
                if parser.parse_batch([value]).texts or probed_count > MAX_PROBED_VALUES:
                    may_have_pages = False
                    message_format = FormatDetector("auto", labelled=False).detect_format(
                        decode_json_object(value) or ()
                    )
                    may_have_replies = message_format in _FORMATS_WITH_REPLIES
        _report_lists(extractor, file)
        yield from (values[start : start + BATCH_ROWS] for start in range(0, len(values), BATCH_ROWS))


def _report_lists(extractor: pages.PageExtractor, file: InputFile) -> None:
    if extractor.known_paths:
        file.position_unit = PositionUnit.MESSAGE
    if paths := [".".join(keys) for keys in extractor.known_paths if keys]:
        file.warn_once_per_directory(f"messages are taken from the lists at {format_names(paths)}")
    if paths := [".".join(keys) for keys in extractor.unread_paths if keys not in extractor.known_paths]:
        file.warn_once_per_directory(f"found no text in the lists at {format_names(paths)}, so they are not read")


class JsonMessageReader:
    """Parses messages with the worker's parser, after resolving the requested field names against a sample.

    Attributes:
        sample_error: The error to report if the sample has no text and more rejections than skips, otherwise None.
    """

    def __init__(self, sample: Sequence[bytes | None], options: ReadOptions) -> None:
        self._sample = list(islice(filter(None, sample), SAMPLE_MESSAGE_COUNT))
        objects = [] if options.input_format == "text" else list(filter(None, map(decode_json_object, self._sample)))
        self._keys = list(dict.fromkeys(key for message in objects for key in message))
        self._objects = objects[:MAX_INSPECTED_OBJECTS]
        self._format = self._detect_format() if options.input_format == "auto" else options.input_format
        self._options = replace(options, text=tuple(map(self._resolve_path, options.text)))
        self._label_path = self._find_label_path() if options.reads_labels else None
        copy_paths = (*options.copy, self._label_path) if self._label_path else options.copy
        self._parser = replace(self._options, copy=copy_paths).create_parser()
        self._parsed_count = 0
        self.sample_error = self._diagnose_sample(sample)

    def parse_batch(self, values: Sequence[bytes | None]) -> ParsedBatch:
        """Parse `values`. Labels are returned unmapped in `labels`, or in `ratings` if their key names a rating."""
        self._parsed_count += len(values)
        if self._parsed_count > MAX_INTERPRETED_MESSAGES:
            parsed = parse_column(self._parser, BinaryColumn.from_items(values))
        else:
            parsed = self._parser.parse_batch(list(values))
        if self._label_path:
            labels = [(fields or {}).get(self._label_path) for fields in parsed.fields or [None] * len(parsed.texts)]
            is_rating = field_aliases.is_rating_field(self._label_path.rpartition(".")[2])
            parsed.labels = None if is_rating else labels
            parsed.ratings = labels if is_rating else None
        return parsed

    def iter_warnings(self) -> Iterator[str]:
        """Yield a description of the selected fields, then warnings about values in the sample that are not parsed."""
        if self.sample_error or not self._objects:
            return
        names_by_role = self._get_selected_fields()
        format_description = "" if self._format == "plain" else f"{self._format} messages"
        if description := ", ".join(filter(None, [format_description, describe_selected_fields(names_by_role)])):
            yield description
        for path in self._options.text:
            value_count = max(pages.count_similar_values(message, path) for message in self._objects)
            if value_count > len(self._options.text):
                yield f"{path!r} reads one of {value_count:,} similar values; for a list, give the path inside an item"
        if unmatched_paths := self._find_unmatched_paths():
            yield f"the first messages have nothing at {format_names(unmatched_paths)}"
        for role, normalize, format_warning in (
            ("time", normalization.normalize_times, format_time_warning),
            ("language", normalization.normalize_languages, format_language_warning),
        ):
            values = (message.get(names_by_role[role][0] or "") for message in self._objects)
            if invalid_value := next((value for value in values if value and not normalize([value])), None):
                yield format_warning(invalid_value)

    def _detect_format(self) -> str:
        """Return the most frequent format in the sample."""
        counts = Counter(map(FormatDetector("auto", labelled=False).detect_format, self._objects))
        return max(counts, key=counts.__getitem__, default=None) or "plain"

    def _get_selected_fields(self) -> dict[str, Sequence[str | None]]:
        options = self._options
        detected_names = field_aliases.select_fields(self._keys) if self._format == "plain" else {}
        return {
            "text": options.text or [detected_names.get("text")],
            "id": [options.id or detected_names.get("id")],
            "time": [options.time or detected_names.get("time")],
            "language": [options.language or detected_names.get("language")],
            "label": [self._label_path or (detected_names.get("label") if options.reads_labels else None)],
        }

    def _find_unmatched_paths(self) -> list[str]:
        """Return the requested paths at which no message of the sample has a value."""
        options = self._options
        paths = tuple(filter(None, (*options.text, options.id, options.time, options.language, *options.copy)))
        if not paths:
            return []
        parsed = replace(options, copy=paths).create_parser().parse_batch([*self._sample])
        if not parsed.texts:
            return []
        matched_paths = {path for fields in parsed.fields or () for path in fields or ()}
        return [path for path in paths if path not in matched_paths]

    def _diagnose_sample(self, sample: Sequence[bytes | None]) -> InputError | None:
        parsed = self._parser.parse_batch(list(sample))
        skip_count = sum(reason != "keep_alive" for reason in parsed.skips.values())
        if parsed.texts or len(parsed.rejections) <= skip_count:
            return None
        index, rejection = min(parsed.rejections.items())
        cause = f"message {index + 1:,}: {rejection.reason}: {rejection.detail}"
        input_format = self._options.input_format
        if input_format == "text":
            return InputError(
                f"found no text ({cause})", hint=f"specify the encoding with {format_parameter('encoding')}"
            )
        if not self._objects:
            first_cells = format_names(self._sample[0][:1000].decode(errors="replace").split(","))
            return MissingColumnError(
                f"found no JSON object ({cause}), and no text column among {first_cells}",
                hint=f"specify one with {format_parameter('text_column')}, or for one text per line use "
                f"{format_parameter('input_format')} text or feed {format_parameter('lines')}",
            )
        missing_field = f"text at {format_names(self._options.text)}" if self._options.text else "text"
        keys = format_names(dict.fromkeys(path for message in self._objects for path in pages.iter_leaf_paths(message)))
        if input_format != "auto":
            return MissingColumnError(
                f"found no {missing_field} of the {input_format} format among the keys {keys}",
                hint=f"see {format_parameter('input_format')}",
            )
        return MissingColumnError(
            f"found no {missing_field} among the keys {keys}",
            hint=f"specify its key or path with {format_parameter('text_column')}",
        )

    def _resolve_path(self, name: str) -> str:
        """Return the path of the top-level key that `name` matches, or else `name` itself as a path."""
        is_path = "." in name and name not in self._keys
        key = None if is_path else find_field_name(name, self._keys)
        return key.replace(".", r"\.") if key else name

    def _find_label_path(self) -> str | None:
        """Return the path to the label, or None if the message format supplies the labels or there are none."""
        if self._options.label:
            return self._resolve_path(self._options.label)
        parsed = self._options.create_parser().parse_batch([*self._sample])
        label_key = field_aliases.select_fields(self._keys).get("label")
        has_labels = any(label is not None for label in parsed.labels or ())
        has_ratings = any(parsed.ratings or ()) and (
            not label_key or (field_aliases.is_rating_field(label_key) and self._format != "plain")
        )
        if not parsed.texts or has_labels or has_ratings:
            return None
        if not label_key and self._options.labels == "required":
            raise build_missing_label_error(self._keys)
        return label_key and self._resolve_path(label_key)
