"""Parses a batch of record values into columns.

>>> MessageParser().parse_batch([b'{"id": 7, "text": "Lovely"}', None]).texts
['Lovely']
"""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

from msgspec import UNSET

from moodwire.parsing import framing, normalization
from moodwire.parsing.field_paths import FieldPaths, PathExtractor
from moodwire.parsing.format_detection import MAX_ENVELOPES, FormatDetector, MessageKind, ParseOutcome, SchemaPredictor
from moodwire.parsing.message_schema import Deletion, MessageSchema, Post, WrappedMessage, expand_text
from moodwire.parsing.placeholders import find_placeholders
from moodwire.parsing.results import ParsedBatch, Rejection
from moodwire_schemas.messages import INPUT_FORMATS, MAX_MESSAGE_BYTES, SkipReason

_JSON_TYPE_NAMES = {dict: "an object", list: "an array", bool: "true or false", int: "a number", float: "a number"}
_REJECTION_BY_TEXT_TYPE = {
    text_type: Rejection("invalid_text", f"the text is {name}, not a string")
    for text_type, name in _JSON_TYPE_NAMES.items()
}


class MessageParser:
    """Parses record values in any supported format.

    Most messages of a feed share one schema. So a batch is decoded with the schema that earlier batches predict, and
    format detection runs only on the mismatches.

    Args:
        input_format: One of INPUT_FORMATS.
        paths: Paths that override the format's fields, or that select values to copy.
        max_bytes: The size above which a value is rejected.
        labelled: Whether to extract labels and ratings, and to remove text that was generated from a rating.

    Raises:
        ValueError: An argument is invalid, or `paths` is combined with the format "text".
    """

    def __init__(
        self,
        input_format: str = "auto",
        paths: FieldPaths | None = None,
        max_bytes: int = MAX_MESSAGE_BYTES,
        labelled: bool = False,
    ) -> None:
        if input_format not in INPUT_FORMATS:
            raise ValueError(f"There is no input format {input_format!r}. Choose from {', '.join(INPUT_FORMATS)}.")
        if max_bytes < 1:
            raise ValueError(f"max_bytes must be at least 1, got {max_bytes}.")
        self._is_raw_text = input_format == "text"
        self._detector = FormatDetector("plain" if self._is_raw_text else input_format, labelled)
        self._path_extractor = PathExtractor(paths, self._detector) if paths and paths.list_paths() else None
        if self._is_raw_text and self._path_extractor:
            raise ValueError("Paths point into JSON, so they cannot be used with the input format 'text'.")
        self.paths = paths if self._path_extractor else None
        self.max_bytes = max_bytes
        self._labelled = labelled
        self._predictor = SchemaPredictor(self._detector)
        mismatch = "is of no known format" if input_format == "auto" else f"is not in the {input_format} format"
        self._missing_text_rejection = Rejection(
            "unknown_format", f"the message has no text field, or {mismatch}; see --text-path"
        )

    def get_predicted_schemas(self) -> tuple[type[MessageSchema], ...]:
        """Return the schemas predicted for the next batch's messages and for their nested payloads.

        With `paths`, they determine the result of a matching message. There are none for raw text or with labels.
        """
        return () if self._is_raw_text or self._labelled else self._predictor.get_nested_schemas()

    def update_payload_prediction(self, declined_values: list[bytes | None], fast_path_count: int) -> None:
        """Predict the payloads' schemas from a batch's values that the fast path declined. Only it needs them."""
        self._predictor.update_payload_prediction(declined_values, fast_path_count, MAX_ENVELOPES - 1)

    def parse_batch(
        self,
        values: list[bytes | None],
        indexes_to_validate: list[int] | None = None,
        fast_path_count: int = 0,
        uses_prediction: bool = True,
    ) -> ParsedBatch:
        """Parse `values`. No value raises an exception, and a value's outcome does not depend on its batch.

        Args:
            values: Record values, with None for a tombstone.
            indexes_to_validate: The indexes of all values that are too large, are not ASCII, or have more than
                MAX_DEPTH opening brackets, if the caller can find them faster. Other values skip those checks.
            fast_path_count: The number of other values in the batch, which matched the predicted schema and which the
                caller has parsed.
            uses_prediction: False if most `values` are known not to match the predicted schema.
        """
        if self._is_raw_text:
            return self._build_batch(list(map(self._parse_raw_text, values)), None)
        outcomes: list[Any]
        if not uses_prediction:
            outcomes = [None] * len(values)
            mismatch_indexes = list(range(len(values)))
            json_values = [b""] * len(values) if self._path_extractor else None
        else:
            non_null_values: list[Any] = values if all(values) else [value or b"" for value in values]
            validated_values = framing.blank_invalid_values(non_null_values, self.max_bytes, indexes_to_validate)
            outcomes, mismatch_indexes = self._parse_with_predicted_schema(validated_values)
            json_values = validated_values.copy() if self._path_extractor else None
        if kind_counts := self._parse_mismatches(values, mismatch_indexes, outcomes, json_values):
            match_count = fast_path_count + len(values) - len(mismatch_indexes)
            self._predictor.update_prediction(kind_counts, match_count)
        copied_fields = None
        if self._path_extractor and json_values:
            copied_fields = self._path_extractor.apply_paths(json_values, outcomes)
        return self._build_batch(outcomes, copied_fields)

    def _parse_raw_text(self, value: bytes | None) -> ParseOutcome:
        if value is None:
            return "tombstone"
        text = framing.unframe_value(value, self.max_bytes)
        return Post(text) if isinstance(text, str) else text

    def _parse_with_predicted_schema(self, values: list[bytes]) -> tuple[list[Any], list[int]]:
        """Return the outcomes, with None for each value that does not match the schema, and the indexes of those."""
        messages, mismatch_indexes = framing.map_or_none(self._predictor.decode, values)
        extracted: list[Any]
        if not self._predictor.needs_extraction:
            extracted = [expand_text(post) if post and "{" in (post.text or "") else post for post in messages]
        elif self._labelled:
            return [message and self._detector.read_message(message) for message in messages], mismatch_indexes
        else:
            extracted = [message and message.extract_post() for message in messages]
        outcomes = [
            self._detector.unwrap_envelope(item) if type(item) is WrappedMessage else item for item in extracted
        ]
        return outcomes, mismatch_indexes

    def _parse_mismatches(
        self,
        values: list[bytes | None],
        mismatch_indexes: list[int],
        outcomes: list[ParseOutcome],
        json_values: list[bytes] | None,
    ) -> Counter[MessageKind]:
        """Parse the values at `mismatch_indexes` with format detection, and count their kinds.

        Updates `outcomes` in place, and also `json_values`, with the unframed JSON or with b"" if it is unusable.
        """
        kinds: list[MessageKind | None] = []
        for index in mismatch_indexes:
            value = values[index]
            if value is None:
                outcomes[index] = "tombstone"
                continue
            text = framing.unframe_value(value, self.max_bytes)
            if isinstance(text, str):
                json_value = framing.unquote_json_object(text.encode())
                message, kind = self._detector.decode_message(json_value)
                kinds.append(kind)
            else:
                json_value = b""
                message = text
            outcomes[index] = self._detector.read_message(message) if isinstance(message, MessageSchema) else message
            if json_values:
                json_values[index] = b"" if message is framing.TOO_DEEP_REJECTION else json_value
        return Counter(filter(None, kinds))

    def _build_batch(self, outcomes: list[Any], copied_fields: list[dict[str, Any] | None] | None) -> ParsedBatch:
        skips: dict[int, SkipReason] = {}
        rejections: dict[int, Rejection] = {}
        deletions: dict[int, Sequence[str]] = {}
        try:
            texts = [post.text for post in outcomes]
            placeholder_reasons = find_placeholders(texts)
        except AttributeError, TypeError:
            texts = [post.text if isinstance(post, Post) and type(post.text) is str else "" for post in outcomes]
            placeholder_reasons = find_placeholders(texts)
        posts = outcomes
        if placeholder_reasons:
            is_scorable = [True] * len(outcomes)
            for index, placeholder_reason in placeholder_reasons.items():
                is_scorable[index] = False
                reason = placeholder_reason if texts[index] else self._get_exclusion_reason(outcomes[index])
                if isinstance(reason, Rejection):
                    rejections[index] = reason
                else:
                    skips[index] = reason
            deletion_indexes = [index for index, reason in skips.items() if reason == "deleted"]
            deleted_ids = normalization.format_ids([outcomes[index].id for index in deletion_indexes])
            deletions = {index: (id_,) for index, id_ in zip(deletion_indexes, deleted_ids, strict=True) if id_}
            posts = list(compress(outcomes, is_scorable))
            texts = list(compress(texts, is_scorable))
            copied_fields = copied_fields and list(compress(copied_fields, is_scorable))
        return ParsedBatch(
            texts=texts,
            ids=normalization.normalize_ids([post.id for post in posts]),
            created_at=normalization.normalize_times([post.created_at for post in posts]),
            languages=normalization.normalize_languages([post.lang for post in posts]),
            repost_of=normalization.normalize_original_ids([post.repost_of for post in posts]),
            fields=copied_fields if copied_fields and any(copied_fields) else None,
            skips=skips,
            deletions=deletions,
            rejections=rejections,
            labels=[post.label for post in posts] if self._labelled else None,
            ratings=normalization.normalize_ratings([post.rating for post in posts]) if self._labelled else None,
        )

    def _get_exclusion_reason(self, outcome: ParseOutcome) -> SkipReason | Rejection:
        """Return why `outcome`, which has no text or an empty one, is skipped or rejected."""
        if isinstance(outcome, Deletion):
            return "deleted"
        if not isinstance(outcome, Post):
            return outcome
        if outcome.text is None or outcome.text == "":
            return "empty_text"
        if outcome.text is UNSET:
            return self._missing_text_rejection
        return _REJECTION_BY_TEXT_TYPE[type(outcome.text)]
