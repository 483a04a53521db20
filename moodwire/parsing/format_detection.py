"""Detects the schema of a message, and predicts the schema of the next batch."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import cache, lru_cache
from itertools import takewhile
from typing import Any, cast

import msgspec
from msgspec import Raw
from msgspec.json import Decoder

from moodwire.parsing import framing, message_schema
from moodwire.parsing.formats import FORMATS
from moodwire.parsing.message_schema import (
    NOT_DELETED_FIELD,
    VALID_KEY_PATTERN,
    DeletedRow,
    Deletion,
    ForbiddenKey,
    MessageSchema,
    PlainMessage,
    Post,
    WrappedMessage,
)
from moodwire.parsing.results import Rejection
from moodwire_schemas.messages import SkipReason

MAX_ENVELOPES = 4

type ParseOutcome = Post | Deletion | SkipReason | Rejection
type MessageKind = type[MessageSchema] | tuple[str, ...]  # A format's schema, or the keys of a plain message.

_MAX_PREDICTED_KEYS = 256
_PAYLOAD_SAMPLE_SIZE = 4
_MAX_SAMPLED_BYTES = 64 << 10  # A sampled message is parsed again.
_INITIAL_PREDICTED_KEYS = ("id", "text", "created_at", "lang")
_EMPTY_LAYOUT = message_schema.KeyLayout()
_NOT_OBJECT_REJECTION = Rejection("unknown_format", "the message is not a JSON object")
_decode_top_level = Decoder(dict[str, Raw] | None).decode
_decode_string = Decoder(str).decode


@cache
def _get_required_keys(schema: type[MessageSchema]) -> tuple[str, ...]:
    """Return the keys that a message needs to match `schema`, the most distinctive first."""
    required_keys = [field.encode_name for field in msgspec.structs.fields(schema) if field.required]
    return tuple(sorted(required_keys, key=Post.__struct_fields__.__contains__))


class FormatDetector:
    """Decodes a message with the first schema that it matches.

    The order is fixed: schemas by descending number of required keys, then PlainMessage, then those with
    `ranks_below_plain`. A message that matches none is also plain, if its text key is a known alias.

    Args:
        input_format: A key of FORMATS, or "auto" for all formats.
        labelled: Whether to remove text that was generated from a rating.
    """

    def __init__(self, input_format: str, labelled: bool) -> None:
        is_auto = input_format == "auto"
        format_names = list(FORMATS) if is_auto else [input_format]
        # Reversed, so that a schema that two formats share is attributed to the first.
        self._format_names = {schema: name for name in reversed(format_names) for schema in FORMATS[name]}
        self.schemas: list[type[MessageSchema]] = sorted(
            (schema for schema in self._format_names if not (is_auto and schema.requires_explicit_format)),
            key=self._get_sort_key,
        )
        self._required_keys = {schema: frozenset(_get_required_keys(schema)) for schema in self.schemas}
        self._all_required_keys = frozenset[str]().union(*self._required_keys.values())
        self._find_candidates = lru_cache(maxsize=256)(self._find_candidates_uncached)
        self._decoders: dict[type[MessageSchema], Callable[[bytes], MessageSchema]] = {
            schema: Decoder(schema).decode for schema in self.schemas
        }
        self._labelled = labelled
        self._accepts_plain = PlainMessage in self._format_names
        self.payload_detector = self if is_auto else FormatDetector("auto", labelled)

    def _get_sort_key(self, schema: type[MessageSchema]) -> tuple[bool, bool, int, str]:
        required_key_count = len(_get_required_keys(schema))
        return schema.ranks_below_plain, schema is PlainMessage, -required_key_count, self._format_names[schema]

    def detect_format(self, keys: Collection[str]) -> str | None:
        """Return the name of the first format that is tried for a message with these `keys`, or None if none is."""
        candidates = self._find_candidates(self._all_required_keys.intersection(keys))
        return self._format_names.get(candidates[0] if candidates else PlainMessage)

    def _find_candidates_uncached(self, keys: frozenset[str]) -> list[type[MessageSchema]]:
        """Return the schemas that rank above a matching PlainMessage, and whose required keys are all in `keys`."""
        candidates = (schema for schema, required_keys in self._required_keys.items() if required_keys <= keys)
        return list(takewhile(lambda schema: schema is not PlainMessage, candidates))

    def build_strict_schema(self, schema: type[MessageSchema]) -> type[MessageSchema]:
        """Return a subclass of `schema` that matches a message only if `decode_message` would select `schema`.

        It forbids one required key of each higher-ranked schema, so that one pass both detects and decodes.
        """
        forbidden_keys = {
            next(key for key in _get_required_keys(higher_ranked) if key not in _get_required_keys(schema))
            for higher_ranked in self.schemas[: self.schemas.index(schema)]
        }
        attribute_names = {field.encode_name: field.name for field in msgspec.structs.fields(schema)}
        # A forbidden key that `schema` declares retains its default, which `extract_post` depends on.
        defaults = {field.encode_name: field.default for field in msgspec.structs.fields(schema)}
        guard_fields: list[Any] = [
            (
                attribute_names.get(key, f"not_{index}"),
                ForbiddenKey,
                msgspec.field(name=key, default=defaults.get(key)),
            )
            for index, key in enumerate(sorted(forbidden_keys))
        ]
        if not schema.__struct_config__.forbid_unknown_fields:
            guard_fields.append(NOT_DELETED_FIELD)
        strict_schema = msgspec.defstruct(schema.__name__, guard_fields, bases=(schema,), kw_only=True)
        return cast(type[MessageSchema], strict_schema)

    def decode_message(self, value: bytes) -> tuple[MessageSchema | SkipReason | Rejection, MessageKind | None]:
        """Decode `value`, which must be valid UTF-8, with the first schema that it matches.

        Returns:
            The message and its kind, or else a skip reason or a rejection, and None.
        """
        if not value or value.isspace():
            return "keep_alive", None
        if len(value) > framing.MAX_DEPTH and framing.is_too_deep(value):
            return framing.TOO_DEEP_REJECTION, None
        try:
            members = _decode_top_level(value)
            if members is None:
                return "tombstone", None
            # Debezium's flag on a flattened row.
            if "__deleted" in members and bytes(members["__deleted"]) in (b'"true"', b"true"):
                del members["__deleted"]
                return DeletedRow(row=Raw(msgspec.json.encode(members))), None
            return self._decode_object(value, members)
        except msgspec.DecodeError as error:
            if framing.may_need_repair(value, error) and (repaired := framing.repair_json(value)) != value:
                return self.decode_message(repaired)
            if isinstance(error, msgspec.ValidationError):
                return _NOT_OBJECT_REJECTION, None
            return Rejection("invalid_json", str(error)), None

    def _decode_object(
        self, value: bytes, members: dict[str, Raw]
    ) -> tuple[MessageSchema | Rejection, MessageKind | None]:
        first_mismatch = None
        for schema in self._find_candidates(self._all_required_keys.intersection(members)):
            try:
                return self._decoders[schema](value), schema
            except msgspec.ValidationError as error:
                if framing.is_out_of_range(error):
                    raise
                first_mismatch = first_mismatch or self._build_mismatch_rejection(error, schema)
        layout = message_schema.detect_key_layout(members) if self._accepts_plain else _EMPTY_LAYOUT
        if first_mismatch and not layout.text:
            return first_mismatch, None
        return message_schema.build_generic_decoder(layout)(value), tuple(members)

    def _build_mismatch_rejection(self, error: msgspec.ValidationError, schema: type[MessageSchema]) -> Rejection:
        cause = str(error)
        # These are the only msgspec errors that quote message content.
        if "unknown field" in cause:
            cause = "it has keys that a notice lacks"
        elif "enum value" in cause:
            cause = "a value is not one that the format has"
        format_name = self._format_names[schema]
        return Rejection("unknown_format", f"the message has keys of the {format_name} format, but: {cause}")

    def read_message(self, message: MessageSchema, envelope_depth: int = 0) -> ParseOutcome:
        """Extract the post from a decoded `message` that is inside `envelope_depth` envelopes, and may be one."""
        if self._labelled:
            message.remove_rating_text()
        outcome = message.extract_post()
        return self.unwrap_envelope(outcome, envelope_depth) if isinstance(outcome, WrappedMessage) else outcome

    def unwrap_envelope(self, wrapped: WrappedMessage, envelope_depth: int = 0) -> ParseOutcome:
        """Parse an envelope's payload in any format. A missing id or time defaults to the envelope's."""
        if envelope_depth == MAX_ENVELOPES:
            return Rejection("too_deep", f"the message is inside more than {MAX_ENVELOPES} envelopes")
        outcome = self._parse_payload(wrapped, envelope_depth)
        if wrapped.is_deleted:
            outcome = Deletion(getattr(outcome, "id", None))
        if isinstance(outcome, Post):
            outcome.created_at = outcome.created_at or wrapped.created_at
        elif not isinstance(outcome, Deletion):
            return outcome
        # An author who writes JSON must not be able to edit or delete another post.
        if outcome.id is None or (wrapped.is_author_text and wrapped.id is not None):
            outcome.id = wrapped.id
        return outcome

    def _parse_payload(self, wrapped: WrappedMessage, envelope_depth: int) -> ParseOutcome:
        payload = bytes(wrapped.message)
        if payload.startswith(b'"'):
            payload = _decode_string(payload).encode()
            if wrapped.may_be_text and not framing.OBJECT_START.match(payload):
                return Post(payload.decode())
        message, _ = self.payload_detector.decode_message(payload)
        if not isinstance(message, MessageSchema):
            return message
        return self.payload_detector.read_message(message, envelope_depth + 1)


class SchemaPredictor:
    """Predicts the kind of message in the next batch. The prediction affects parsing speed, never results.

    Attributes:
        schema: A strict schema that only messages of the predicted kind match.
        decode: The decoder of `schema`.
        needs_extraction: Whether a decoded message needs `extract_post`. If not, it is a plain message whose text
            is a string or None.
    """

    def __init__(self, detector: FormatDetector) -> None:
        self._detector = detector
        self._payload_predictor: SchemaPredictor | None = None
        self._build_strict_schema = cache(detector.build_strict_schema)
        self._set_prediction(_INITIAL_PREDICTED_KEYS if PlainMessage in detector.schemas else detector.schemas[0])

    def update_prediction(self, mismatch_counts: Counter[MessageKind], match_count: float) -> None:
        """Switch to the most common mismatched kind if the mismatches outnumber `match_count`.

        A prediction of plain messages is also extended with the additional keys of plain mismatches.
        """
        kinds = [
            kind
            for kind, _ in mismatch_counts.most_common(_MAX_PREDICTED_KEYS)
            if isinstance(kind, type) or self._is_plain_format(kind)
        ]
        mismatch_count = sum(mismatch_counts[kind] for kind in kinds)
        prediction = kinds[0] if kinds and mismatch_count > match_count else self._predicted_kind
        for kind in kinds:
            if isinstance(prediction, tuple) and isinstance(kind, tuple):
                extended_keys = tuple(dict.fromkeys(prediction + kind))
                if self._can_extend_keys(prediction, extended_keys):
                    prediction = extended_keys
        if prediction != self._predicted_kind:
            self._set_prediction(prediction)

    def get_nested_schemas(self) -> tuple[type[MessageSchema], ...]:
        """Return `schema`, followed by the predicted schemas of its nested payloads if it has had any."""
        return (self.schema, *(self._payload_predictor.get_nested_schemas() if self._payload_predictor else ()))

    def update_payload_prediction(self, values: list[bytes | None], match_count: float, max_depth: int) -> None:
        """Predict the payloads' schemas, to `max_depth` levels, from a sample of `values`.

        `match_count` is the number of other messages, whose payloads matched the prediction.
        """
        sample = values[:: len(values) // _PAYLOAD_SAMPLE_SIZE + 1]
        payloads: list[bytes | None] = []
        for value in sample:
            if not value or len(value) > _MAX_SAMPLED_BYTES:
                continue
            message, _ = self._detector.decode_message(value.decode(errors="replace").encode())
            wrapped = message.extract_post() if isinstance(message, MessageSchema) else None
            if type(wrapped) is WrappedMessage and not (wrapped.is_deleted or wrapped.is_author_text):
                payloads.append(bytes(wrapped.message))
        detector = self._detector.payload_detector
        kind_counts = Counter(filter(None, (detector.decode_message(payload or b"")[1] for payload in payloads)))
        if not kind_counts:
            return
        match_count *= len(sample) / len(values)
        predictor = self._payload_predictor or SchemaPredictor(detector)
        predictor.update_prediction(kind_counts, match_count if self._payload_predictor else 0)
        self._payload_predictor = predictor
        if max_depth > 1:
            predictor.update_payload_prediction(payloads, match_count, max_depth - 1)

    def _set_prediction(self, kind: MessageKind) -> None:
        self._predicted_kind = kind
        if isinstance(kind, type):
            self.schema = self._build_strict_schema(kind)
        else:
            self.schema = message_schema.build_strict_generic_schema(kind)
        self.decode = Decoder(self.schema).decode
        self.needs_extraction = self.schema.needs_extraction()

    def _is_plain_format(self, keys: tuple[str, ...]) -> bool:
        can_build_decoder = len(keys) <= _MAX_PREDICTED_KEYS and all(map(VALID_KEY_PATTERN.fullmatch, keys))
        return can_build_decoder and self._detector.detect_format(keys) == "plain"

    def _can_extend_keys(self, keys: tuple[str, ...], extended_keys: tuple[str, ...]) -> bool:
        layout = message_schema.detect_key_layout(keys)
        extended_layout = message_schema.detect_key_layout(extended_keys)
        preserves_layout = all(old in (None, new) for old, new in zip(layout, extended_layout, strict=True))
        return preserves_layout and self._is_plain_format(extended_keys)
