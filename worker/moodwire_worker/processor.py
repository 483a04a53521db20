"""Transforms one micro-batch of input records into events, deletions, dead letters and metrics."""

import random
import threading
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from moodwire.dead_letters.records import encode_dead_letters
from moodwire.inference.deletion_encoder import encode_deletions
from moodwire.inference.event_encoder import SourcePositions, encode_events
from moodwire.inference.event_matching import find_event_rows
from moodwire.inference.scoring import ScoredBatch, SecondOpinion, score_parsed_batch
from moodwire.inference.subject_filter import skip_texts_without_subjects
from moodwire.jit.columns import NULL_LENGTH, BinaryColumn, take_items
from moodwire.jit.decorators import Int64Array
from moodwire.kafka.codec import record_format
from moodwire.kafka.codec.decompression import MAX_RECORD_BYTES
from moodwire.kafka.codec.records import MicroBatch, RecordContents
from moodwire.parsing.batch_parser import fill_missing_ids_and_times, get_text_rows, parse_column
from moodwire.parsing.results import ParsedBatch, Rejection
from moodwire_schemas import dead_letter
from moodwire_schemas.messages import SkipReason
from moodwire_worker.model_watcher import ServingModels
from moodwire_worker.monitoring import metrics
from moodwire_worker.monitoring.batch_metrics import BatchMetrics
from moodwire_worker.record_keys import KeyParser, add_deletions_from_keys, fill_missing_ids_from_keys
from moodwire_worker.settings import WorkerSettings
from moodwire_worker.topics import OutputTopic, PipelineTopics

if TYPE_CHECKING:
    from moodwire.subjects import Subjects
    from moodwire_worker.schema_resolver import SchemaResolver

SECOND_OPINION_BUDGET_SECONDS = 1.5  # Far below the session timeout, since a text's cost is only an estimate.

_CLOUDEVENT_ID_HEADER = np.frombuffer(b"ce_id", np.uint8)
_CLOUDEVENT_TIME_HEADER = np.frombuffer(b"ce_time", np.uint8)
_DEAD_LETTER_GROUP_HEADER = dead_letter.GROUP.encode()
_RECORD_TOO_LARGE = Rejection("too_large", f"the record is larger than {MAX_RECORD_BYTES} bytes")
_REGISTRY_REQUIRED = Rejection("avro_or_protobuf", "a header names a schema; give --schema-registry-url to read it")


@dataclass(frozen=True, kw_only=True)
class DecodedRecords:
    """A micro-batch whose Avro and Protobuf values have been converted to JSON.

    `values` has a row for each record, which is null or empty for the rows in `skips` and `rejections`.
    `tombstone_keys` has, by row, the JSON of the tombstones' Avro and Protobuf keys.
    """

    records: MicroBatch
    values: BinaryColumn
    tombstone_keys: dict[int, bytes]
    skips: dict[int, SkipReason]
    rejections: dict[int, Rejection]


@dataclass(frozen=True, kw_only=True)
class OutputBatch:
    """Records to write. Row `i` of `contents` goes to partition `partitions[i]` of `topic`."""

    topic: OutputTopic
    partitions: Int64Array
    contents: RecordContents


@dataclass(frozen=True, kw_only=True)
class ProcessedBatch:
    """The result for one micro-batch. The keys of `rejections` are rows of `values`, the decoded input."""

    outputs: list[OutputBatch]
    rejections: dict[int, Rejection]
    batch_metrics: BatchMetrics
    values: BinaryColumn


class BatchProcessor:
    """Decodes, parses, scores and encodes micro-batches.

    `decode_records` must follow `SchemaResolver.filter_decodable_records` on the same thread. Any number of threads may
    call `process_batch` concurrently.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        topics: PipelineTopics,
        *,
        second_opinion: SecondOpinion | None = None,
        subjects: Subjects | None = None,
        schema_resolver: SchemaResolver | None = None,
    ) -> None:
        self._settings = settings
        self._topics = topics
        self._second_opinion = second_opinion
        self._subjects = subjects
        self._schema_resolver = schema_resolver
        self._parser = settings.create_parser()
        self._key_parser = KeyParser(settings.id_path)
        self._parser_lock = threading.Lock()  # Each micro-batch updates the parser's format prediction.

    def limit_to_time_budget(self, records: MicroBatch, serving: ServingModels) -> MicroBatch:
        """Return the prefix of `records` that the second opinion can label within its budget. No label is affected."""
        assert self._second_opinion
        parsed = self._apply_subject_filter(self._parse_values(self.decode_records(records)), serving)
        scores = serving.current.score_batch(parsed.texts, parsed.languages)
        selected_rows = self._second_opinion.select_rows(parsed.texts, parsed.languages, serving.current, scores)
        row_count = self._second_opinion.count_rows_within_budget(
            SECOND_OPINION_BUDGET_SECONDS, parsed.texts, selected_rows
        )
        if row_count >= len(selected_rows):
            return records
        return records.take_first_rows(int(get_text_rows(parsed)[selected_rows[row_count]]))

    def decode_records(self, records: MicroBatch) -> DecodedRecords:
        """Skip other pipelines' output, and decode the values that reference a registered schema."""
        contents = records.contents
        pipeline_output_rows = find_pipeline_output_rows(contents) if self._settings.input_pattern else []
        if pipeline_output_rows:
            is_skipped = np.isin(np.arange(len(records)), pipeline_output_rows)
            lengths = np.where(is_skipped, NULL_LENGTH, contents.values.lengths)
            contents = contents._replace(values=contents.values._replace(lengths=lengths))
        values = contents.values
        rejections: dict[int, Rejection] = {}
        if self._schema_resolver:
            values, rejections = self._schema_resolver.decode_values(records, contents)
        return DecodedRecords(
            records=records,
            values=values,
            tombstone_keys=self._schema_resolver.decode_tombstone_keys(records) if self._schema_resolver else {},
            skips=dict.fromkeys(pipeline_output_rows, "moodwire_output"),
            rejections=rejections | dict.fromkeys(records.dropped_rows, _RECORD_TOO_LARGE),
        )

    def process_batch(self, decoded: DecodedRecords, serving: ServingModels) -> ProcessedBatch:
        """Label `decoded` with the models in `serving`."""
        records = decoded.records
        parsed = self._parse_values(decoded)
        deletion_outputs, deletion_counts = self._route_deletions(decoded, parsed)
        with metrics.STAGE_SECONDS.labels("second_opinion" if self._second_opinion else "score").time():
            parsed = self._apply_subject_filter(parsed, serving)
            scored = score_parsed_batch(parsed, serving.current, self._second_opinion, self._subjects)
            text_rows = get_text_rows(parsed)
            encoded_events = self._encode_events(records, text_rows, parsed, scored)

        events = self._route_events(records, text_rows, encoded_events)
        rejections = parsed.rejections
        is_emitted = events.contents.compute_batch_sizes() <= events.topic.max_batch_bytes
        if not is_emitted.all():
            rejection = Rejection(
                "too_large", f"the event is larger than topic {events.topic.name}'s max.message.bytes"
            )
            rejections = rejections | dict.fromkeys(text_rows[~is_emitted].tolist(), rejection)
            events = OutputBatch(
                topic=events.topic,
                partitions=events.partitions[is_emitted],
                contents=events.contents.take_rows(np.flatnonzero(is_emitted)),
            )

        outputs = [events, *deletion_outputs]
        if rejections:
            outputs.append(self._route_dead_letters(records, rejections))
        batch_metrics = self._collect_metrics(records, parsed, scored, serving, is_emitted, rejections, deletion_counts)
        return ProcessedBatch(
            outputs=outputs, rejections=rejections, batch_metrics=batch_metrics, values=decoded.values
        )

    def _parse_values(self, decoded: DecodedRecords) -> ParsedBatch:
        with self._parser_lock, metrics.STAGE_SECONDS.labels("read").time():
            parsed = parse_column(self._parser, decoded.values)
        if decoded.records.contents.header_counts.any():
            self._apply_headers(parsed, decoded.records.contents.headers)
        if self._topics.compacted_inputs:
            self._fill_ids_from_keys(parsed, decoded.records)
        parsed.skips.update(decoded.skips)
        for row, rejection in decoded.rejections.items():
            del parsed.skips[row]  # The parser skipped the row, since its value is null or empty.
            parsed.rejections[row] = rejection
        return parsed

    def _apply_headers(self, parsed: ParsedBatch, headers: BinaryColumn) -> None:
        """Take missing ids and times from binary-mode CloudEvents headers, and explain undecodable values."""
        fill_missing_ids_and_times(
            parsed,
            record_format.get_header_values(headers, _CLOUDEVENT_ID_HEADER),
            record_format.get_header_values(headers, _CLOUDEVENT_TIME_HEADER),
        )
        if parsed.rejections and not self._schema_resolver:
            has_schema_header = record_format.get_header_values(headers, record_format.SCHEMA_HEADER).lengths > 0
            parsed.rejections |= {row: _REGISTRY_REQUIRED for row in parsed.rejections if has_schema_header[row]}

    def _fill_ids_from_keys(self, parsed: ParsedBatch, records: MicroBatch) -> None:
        compacted_inputs = self._topics.compacted_inputs
        is_compacted = np.array([source.topic in compacted_inputs for source in records.topic_partitions], bool)
        fill_missing_ids_from_keys(
            parsed,
            records.contents.keys,
            is_compacted[records.partition_indexes],
            self._key_parser,
            accept_binary=not self._schema_resolver,  # A framed key can have the size of an integer.
        )

    def _apply_subject_filter(self, parsed: ParsedBatch, serving: ServingModels) -> ParsedBatch:
        if self._subjects and self._settings.only_subjects:
            return skip_texts_without_subjects(parsed, self._subjects, serving.current)
        return parsed

    def _encode_events(
        self, records: MicroBatch, text_rows: Int64Array, parsed: ParsedBatch, scored: ScoredBatch
    ) -> BinaryColumn:
        positions = _get_source_positions(records).take_rows(text_rows)
        json_events = encode_events(parsed, scored, positions, self._settings.include_text)
        if self._schema_resolver and self._schema_resolver.encoder:
            return self._schema_resolver.encoder.encode_events(json_events)
        return json_events

    def _route_events(self, records: MicroBatch, text_rows: Int64Array, encoded_events: BinaryColumn) -> OutputBatch:
        """Combine each event with its source record's key and trace headers."""
        source_contents = records.contents.take_rows(text_rows)
        headers, header_counts = record_format.filter_trace_headers(source_contents.headers)
        contents = RecordContents(
            keys=source_contents.keys, values=encoded_events, headers=headers, header_counts=header_counts
        )
        return _build_output_batch(self._topics.events, contents, records, text_rows)

    def _route_deletions(self, decoded: DecodedRecords, parsed: ParsedBatch) -> tuple[list[OutputBatch], Counter[str]]:
        """Return the batch of deletions, if there is one to write, and `BatchMetrics.deletion_counts`."""
        records = decoded.records
        counts = Counter(no_id=add_deletions_from_keys(parsed, records, decoded.tombstone_keys, self._key_parser))
        if not parsed.deletions:
            return [], counts
        deletions = encode_deletions(parsed.deletions, _get_source_positions(records))
        topic = self._topics.deletions
        counts["written" if topic else "dropped"] = len(deletions.ids)
        if not topic:
            return [], counts
        contents = RecordContents.from_lists(deletions.values, [post_id.encode() for post_id in deletions.ids])
        return [_build_output_batch(topic, contents, records, deletions.rows)], counts

    def _route_dead_letters(self, records: MicroBatch, rejections: dict[int, Rejection]) -> OutputBatch:
        topic = self._topics.dead_letters
        rows = sorted(rejections)
        contents = encode_dead_letters(records, rows, rejections, self._settings.group_id, topic.max_batch_bytes)
        return _build_output_batch(topic, contents, records, np.array(rows))

    def _collect_metrics(
        self,
        records: MicroBatch,
        parsed: ParsedBatch,
        scored: ScoredBatch,
        serving: ServingModels,
        is_emitted: NDArray[np.bool_],
        rejections: dict[int, Rejection],
        deletion_counts: Counter[str],
    ) -> BatchMetrics:
        """`is_emitted` has an element for each text, which is false if its event was too large."""
        shadow_labels, shadow_agreement_count = self._score_shadow_sample(parsed, scored.model_scores.labels, serving)
        subject_label_counts = None
        if scored.mentions is not None:
            # One popular post's reposts would otherwise dominate a subject's negative ratio.
            is_original = np.array([not post_id for post_id in parsed.repost_of], bool) if parsed.repost_of else True
            subject_label_counts = scored.mentions.count_labels(is_emitted & is_original)
        return BatchMetrics(
            serving=serving,
            scored=scored,
            event_labels=scored.scores.labels[is_emitted],
            subject_label_counts=subject_label_counts,
            deletion_counts=deletion_counts,
            skip_counts=Counter(parsed.skips.values()),
            dead_letter_counts=Counter(rejection.reason for rejection in rejections.values()),
            timestamps=records.timestamps,
            shadow_labels=shadow_labels,
            shadow_agreement_count=shadow_agreement_count,
        )

    def _score_shadow_sample(
        self, parsed: ParsedBatch, labels: Int64Array, serving: ServingModels
    ) -> tuple[Int64Array, int]:
        """Return the shadow model's labels for a systematic sample, and how many of them equal those in `labels`."""
        if not serving.shadow:
            return labels[:0], 0
        with metrics.STAGE_SECONDS.labels("shadow").time():
            stride = 1 / self._settings.shadow_share
            sample_rows = np.arange(random.random() * stride, len(labels) - 1e-9, stride).astype(np.int64)
            languages = parsed.languages and take_items(parsed.languages, sample_rows)
            shadow_labels = serving.shadow.score_batch(take_items(parsed.texts, sample_rows), languages).labels
        return shadow_labels, int(np.count_nonzero(shadow_labels == labels[sample_rows]))


def _get_source_positions(records: MicroBatch) -> SourcePositions:
    return SourcePositions(
        topic_partitions=records.topic_partitions,
        partition_indexes=records.partition_indexes,
        offsets=records.offsets,
        timestamps=records.timestamps,
    )


def _build_output_batch(
    topic: OutputTopic, contents: RecordContents, records: MicroBatch, source_rows: Int64Array
) -> OutputBatch:
    """Assign partitions of `topic` to `contents`, whose row `i` was derived from row `source_rows[i]` of `records`."""
    if topic.requires_keys:
        contents = _add_missing_keys(contents, records, source_rows)
    # Deriving the partition from the source's partition number preserves each source partition's order.
    partition_numbers = np.array([source.partition for source in records.topic_partitions], np.int64)
    partitions = partition_numbers[records.partition_indexes[source_rows]] % topic.partition_count
    return OutputBatch(topic=topic, partitions=partitions, contents=contents)


def _add_missing_keys(contents: RecordContents, records: MicroBatch, source_rows: Int64Array) -> RecordContents:
    """Replace null keys, which a compacted topic rejects, with the source position, which is unique."""
    keyless_indexes = np.flatnonzero(contents.keys.lengths == NULL_LENGTH)
    if not len(keyless_indexes):
        return contents
    keys = contents.keys.to_list()
    for index, row in zip(keyless_indexes.tolist(), source_rows[keyless_indexes].tolist(), strict=True):
        topic, partition = records.get_topic_partition(row)
        keys[index] = f"{topic}:{partition}:{records.offsets[row]}".encode()
    return contents._replace(keys=BinaryColumn.from_items(keys))


def find_pipeline_output_rows(contents: RecordContents) -> list[int]:
    """Return the rows that are events, deletions or dead letters of any pipeline.

    An --input-pattern may match their topics, and labelling them would create an infinite loop between two pipelines.
    """
    return find_event_rows(contents.values) + _find_dead_letter_rows(contents)


def _find_dead_letter_rows(contents: RecordContents) -> list[int]:
    rows = np.flatnonzero(contents.header_counts >= len(dead_letter.HEADERS) - 1)
    return [
        row
        for row, headers in zip(rows.tolist(), contents.headers.take_rows(rows).to_list(), strict=True)
        if _DEAD_LETTER_GROUP_HEADER in (headers or b"")
    ]
