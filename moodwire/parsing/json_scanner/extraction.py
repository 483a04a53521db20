"""Kernels that extract fields from JSON messages into columns, with no Python object for each text or id."""

from typing import Any, NamedTuple

import numpy as np

from moodwire.jit.buffers import contains_byte, copy_bytes, is_byte_range_equal
from moodwire.jit.columns import NULL_LENGTH, BinaryColumn
from moodwire.jit.decorators import ByteArray, RecordArray, borrow_arrays, inline_kernel, kernel
from moodwire.parsing.json_scanner.lexer import (
    BACKSLASH,
    COMMA,
    NINE,
    NULL_INITIAL,
    OPEN_BRACE,
    OPEN_BRACKET,
    QUOTE,
    SPACE,
    ZERO,
    skip_digits,
    skip_whitespace,
    unescape_json_string,
)
from moodwire.parsing.json_scanner.text_writer import DECLINED, convert_line
from moodwire.parsing.json_scanner.traversal import (
    EQUALS_NODE,
    IS_NULL,
    IS_OBJECT,
    IS_PROSE,
    IS_STRING,
    LANGUAGE_FIELD,
    NO_NODE,
    ROOT_NODE,
    VISIT_DTYPE,
    ScanPlan,
    match_message,
)
from moodwire.parsing.normalization import MAX_ID_LENGTH

_TRUE_INITIAL, _NEWLINE = b"t\n"
_JSON_NULL = np.frombuffer(b"null", np.uint8)
# Whether the first byte of a JSON string's content proves that it contains no JSON object. The others may start one,
# an escape or whitespace.
_STARTS_PROSE = np.array([SPACE < byte != BACKSLASH and byte not in b"{\xc2\xe1\xe2\xe3" for byte in range(256)])


class ExtractedFields(NamedTuple):
    """The fields of a batch of messages. Each column has one row for each message."""

    texts: BinaryColumn  # Null for a declined message.
    ids: BinaryColumn  # As JSON.
    # The JSON of the metadata fields, in the input's buffer. Item `field * row_count + row` is null if it is missing.
    metadata: BinaryColumn
    conforming_count: int  # The messages that conform to the schema, including those that are declined.


def extract_fields(values: BinaryColumn, plan: ScanPlan, max_bytes: int) -> ExtractedFields:
    """Extract the fields of each value that conforms to `plan` and has at most `max_bytes` bytes."""
    row_count = len(values.starts)
    input_bytes = int(values.lengths.sum()) + row_count  # A null item has a length of -1.
    id_capacity = input_bytes + row_count * (plan.max_template_length + len(_JSON_NULL))
    texts = _create_column(np.empty(input_bytes * plan.max_line_count, np.uint8), row_count)
    ids = _create_column(np.empty(id_capacity, np.uint8), row_count)
    metadata = _create_column(values.data, plan.metadata_count * row_count)
    visits = np.zeros(len(plan.nodes), VISIT_DTYPE)
    text_bytes, id_bytes, conforming_count = extract_rows(values, plan, max_bytes, visits, texts, ids, metadata)
    return ExtractedFields(
        texts=texts._replace(data=texts.data[:text_bytes]),
        ids=ids._replace(data=ids.data[:id_bytes]),
        metadata=metadata,
        conforming_count=conforming_count,
    )


def _create_column(data: ByteArray, row_count: int) -> BinaryColumn:
    return BinaryColumn(data, np.zeros(row_count, np.int64), np.full(row_count, NULL_LENGTH))


def format_json_lines(column: BinaryColumn) -> ByteArray:
    """Return the JSON values of `column` as JSON Lines, with `null` for a null item."""
    output = np.empty(column.lengths.sum() + (len(_JSON_NULL) + 2) * len(column.starts), np.uint8)
    return output[: _write_json_lines(output, column)]


@kernel
def _write_json_lines(output: ByteArray, column: BinaryColumn) -> int:
    offset = 0
    for row in range(len(column.starts)):
        if column.lengths[row] == NULL_LENGTH:
            offset = _write_null(output, offset)
        offset = copy_bytes(output, offset, column.data, column.starts[row], column.lengths[row])
        output[offset] = _NEWLINE
        offset += 1
    return offset


@inline_kernel
def _write_null(output: ByteArray, offset: int) -> int:
    for index in range(len(_JSON_NULL)):
        output[offset + index] = _JSON_NULL[index]
    return offset + len(_JSON_NULL)


@kernel
def extract_rows(
    values: BinaryColumn,
    plan: ScanPlan,
    max_bytes: int,
    visits: RecordArray,
    texts: BinaryColumn,
    ids: BinaryColumn,
    metadata: BinaryColumn,
) -> tuple[int, int, int]:
    """Fill the last three arguments, whose items must be null. `visits` must be zeroed.

    Returns:
        The sizes of the texts and of the ids in bytes, and the number of conforming messages.
    """
    values, plan, visits, texts, ids, metadata = borrow_arrays((values, plan, visits, texts, ids, metadata))
    data = values.data
    row_count = len(values.starts)
    text_offset = id_offset = conforming_count = 0
    position = 1
    for row in range(row_count):
        start = values.starts[row]
        length = values.lengths[row]
        is_conforming = length <= max_bytes and match_message(data, start, start + length, plan, position, visits)
        position += length + 2
        if not is_conforming:
            continue
        conforming_count += 1
        rule_index = _select_rule(data, plan, visits)
        if rule_index == DECLINED:
            continue
        rule = plan.rules[rule_index]
        text_end = _write_text(texts.data, text_offset, data, plan, rule, visits)
        id_end = _write_id(ids.data, id_offset, data, plan, rule, visits)
        if (
            text_end != DECLINED
            and id_end != DECLINED
            and _locate_metadata(metadata, row, row_count, plan, rule, visits)
        ):
            texts.starts[row] = text_offset
            texts.lengths[row] = text_end - text_offset
            text_offset = text_end
            ids.starts[row] = id_offset
            ids.lengths[row] = id_end - id_offset
            id_offset = id_end
    return text_offset, id_offset, conforming_count


@inline_kernel
def _get_first_byte(data: ByteArray, visits: RecordArray, node: int) -> int:
    """Return the first byte of the value of `node` in the last message. An absent value is like null."""
    visit = visits[np.uint64(node)]
    is_present = visit["position"] > visits[ROOT_NODE]["position"]
    return int(np.int64(data[np.uint64(visit["start"])])) if is_present else NULL_INITIAL


@inline_kernel
def _select_rule(data: ByteArray, plan: ScanPlan, visits: RecordArray) -> int:
    """Return the index of the first rule that applies, or DECLINED."""
    for rule_index in range(len(plan.rules)):
        is_satisfied = False
        for index in range(plan.rules[rule_index]["first_test"], plan.rules[rule_index]["test_end"]):
            test = plan.tests[index]
            is_satisfied = is_satisfied or _evaluate_test(data, plan, test, visits)
            if test["ends_clause"]:
                if not is_satisfied:
                    break
                is_satisfied = False
        else:
            return rule_index
    return DECLINED


@inline_kernel
def _evaluate_test(data: ByteArray, plan: ScanPlan, test: Any, visits: RecordArray) -> bool:
    kind = test["kind"]
    first_byte = _get_first_byte(data, visits, test["node"])
    if kind in (IS_NULL, IS_OBJECT):
        return first_byte == (NULL_INITIAL if kind == IS_NULL else OPEN_BRACE)
    if first_byte != QUOTE or kind == IS_STRING:
        return first_byte == QUOTE
    start = visits[test["node"]]["start"]
    length = visits[test["node"]]["end"] - start
    if kind == IS_PROSE:
        return bool(_STARTS_PROSE[data[start + 1]])
    argument = test["argument"]
    if kind == EQUALS_NODE:
        other = visits[argument]
        is_candidate = _get_first_byte(data, visits, argument) == QUOTE and other["end"] - other["start"] == length
        return bool(is_candidate and is_byte_range_equal(data, start, data, other["start"], length))
    strings = plan.strings
    has_same_length = strings.lengths[argument] == length
    return bool(has_same_length and is_byte_range_equal(data, start, strings.data, strings.starts[argument], length))


@inline_kernel
def _select_candidate(data: ByteArray, plan: ScanPlan, field: int, visits: RecordArray) -> tuple[int, bool]:
    """Return the first candidate of `field` that is not null, or NO_NODE, and whether that choice is certain.

    It is not if the value may be "", 0, [] or similar, for which `MessageParser` considers the next candidate.
    """
    candidate_end = plan.fields[np.uint64(field)]["candidate_end"]
    for index in range(plan.fields[np.uint64(field)]["first_candidate"], candidate_end):
        node = plan.candidates[np.uint64(index)]
        first_byte = _get_first_byte(data, visits, node)
        if first_byte == NULL_INITIAL:
            continue
        is_last = index + 1 == candidate_end
        if first_byte in (QUOTE, OPEN_BRACE, OPEN_BRACKET):
            visit = visits[np.uint64(node)]
            return node, is_last or skip_whitespace(data, visit["start"] + 1, visit["end"]) + 1 != visit["end"]
        return node, is_last or ZERO < first_byte <= NINE or first_byte == _TRUE_INITIAL
    return NO_NODE, True


@inline_kernel
def _write_text(output: ByteArray, start: int, data: ByteArray, plan: ScanPlan, rule: Any, visits: RecordArray) -> int:
    """Write the text's non-empty lines at `output[start]`. Return the offset after them, or DECLINED."""
    offset = start
    for field in range(rule["first_line_field"], rule["field_end"]):
        node, is_certain = _select_candidate(data, plan, field, visits)
        if node == NO_NODE:
            continue
        visit = visits[np.uint64(node)]
        if not is_certain or data[visit["start"]] != QUOTE:
            return DECLINED
        content_start = visit["start"] + 1
        content_end = visit["end"] - 1
        if content_start == content_end:
            continue
        if offset > start:
            output[offset] = _NEWLINE
            offset += 1
        if visit["has_escape"]:
            end = unescape_json_string(output, offset, data, content_start, content_end)
        else:
            end = copy_bytes(output, offset, data, content_start, content_end - content_start)
        offset = convert_line(output, offset, end, plan.fields[field]["markup"])
        if offset == DECLINED:
            return DECLINED
    return offset if offset > start else DECLINED


@inline_kernel
def _write_id(output: ByteArray, offset: int, data: ByteArray, plan: ScanPlan, rule: Any, visits: RecordArray) -> int:
    """Write the id as JSON at `output[offset]`. Return the offset after it, or DECLINED."""
    strings = plan.strings
    id_start = offset
    string = rule["first_id_string"]
    field_end = rule["first_line_field"]
    has_one_component = field_end - rule["first_id_field"] == 1
    is_single_value = has_one_component and not strings.lengths[string] + strings.lengths[string + 1]
    output[offset] = QUOTE
    offset += 1
    for field in range(rule["first_id_field"], field_end):
        node = _select_candidate(data, plan, field, visits)[0]
        if node == NO_NODE:
            return _write_null(output, id_start) if is_single_value else DECLINED
        start = visits[np.uint64(node)]["start"]
        end = visits[np.uint64(node)]["end"]
        if is_single_value and data[start] > ZERO and skip_digits(data, start, end) == end:
            return copy_bytes(output, id_start, data, start, end - start)
        if data[start] != QUOTE or visits[np.uint64(node)]["has_escape"] or start + 2 == end:
            return DECLINED
        offset = copy_bytes(output, offset, strings.data, strings.starts[string], strings.lengths[string])
        offset = copy_bytes(output, offset, data, start + 1, end - start - 2)
        string += 1
    offset = copy_bytes(output, offset, strings.data, strings.starts[string], strings.lengths[string])
    output[offset] = QUOTE
    return offset + 1 if offset - id_start <= MAX_ID_LENGTH else DECLINED


@inline_kernel
def _locate_metadata(
    metadata: BinaryColumn, row: int, row_count: int, plan: ScanPlan, rule: Any, visits: RecordArray
) -> bool:
    """Set the items of `row` in `ExtractedFields.metadata`. Return false if the message is declined."""
    data = metadata.data
    for index in range(plan.metadata_count):
        node, is_certain = _select_candidate(data, plan, rule["first_metadata_field"] + index, visits)
        if not is_certain:
            return False
        if node == NO_NODE:
            continue
        start = visits[np.uint64(node)]["start"]
        end = visits[np.uint64(node)]["end"]
        # Unwrap an array of one language: the string is equivalent, and is cheaper to decode.
        if index == LANGUAGE_FIELD and data[start] == OPEN_BRACKET and data[start + 1] == QUOTE:
            has_one_item = not contains_byte(data, start, end, COMMA)
            start += has_one_item
            end -= has_one_item
        metadata.starts[index * row_count + row] = start
        metadata.lengths[index * row_count + row] = end - start
    return True
