"""The layout of a scan plan, and the single pass that validates a message against one and locates its values.

A plan has a tree with one node for each declared JSON key or list element, and rules. The first rule whose tests pass
names the nodes that supply the message's fields.
"""

from typing import NamedTuple

import numpy as np

from moodwire.jit.buffers import is_byte_range_equal, peek_byte
from moodwire.jit.columns import BinaryColumn
from moodwire.jit.decorators import ByteArray, Int64Array, RecordArray, inline_kernel, jitable
from moodwire.parsing.json_scanner.lexer import (
    CLOSE_BRACE,
    CLOSE_BRACKET,
    COMMA,
    EMPTY_WINDOW,
    NULL_INITIAL,
    OPEN_BRACE,
    OPEN_BRACKET,
    QUOTE,
    skip_colon,
    skip_string,
    skip_value,
    skip_whitespace,
)

# Bit flags for the values that a node accepts.
ACCEPTS_NULL = 1
ACCEPTS_STRING = 2
ACCEPTS_LITERAL = 4  # A string that equals the key of one of the node's children.
ACCEPTS_OBJECT = 8  # An object whose members are validated against the node's children.
ACCEPTS_ARRAY = 16  # An array whose elements are validated against the node's elements.
ACCEPTS_ANY = 32  # Any value other than null or a string.
ACCEPTS_ALL = ACCEPTS_ANY | ACCEPTS_STRING | ACCEPTS_NULL

# The kinds of test. IS_NULL includes an absent value, and IS_PROSE is a string that certainly contains no JSON object.
IS_NULL, IS_OBJECT, IS_STRING, IS_PROSE, EQUALS_STRING, EQUALS_NODE = range(6)
# The order of a rule's metadata fields.
TIME_FIELD, LANGUAGE_FIELD, REPOST_FIELD, FIRST_COPIED_FIELD = range(4)

ROOT_NODE = 0
NO_NODE = -1
BUCKET_COUNT = 2048

NODE_DTYPE = np.dtype(
    [
        ("parent", np.int64),
        ("next_node", np.int64),  # For a key, the next in its hash bucket. For an element, that of the next element.
        ("first_element", np.int64),
        ("accepts", np.int64),
        ("required_child_count", np.int64),
        ("is_required", bool),
        ("forbids_unknown_keys", bool),
    ],
    align=True,
)
# Ranges of `ScanPlan.tests` and `ScanPlan.fields`. The text around the id's components starts at `first_id_string`.
RULE_DTYPE = np.dtype(
    [
        ("first_test", np.int64),
        ("test_end", np.int64),
        ("first_metadata_field", np.int64),
        ("first_id_field", np.int64),
        ("first_line_field", np.int64),
        ("field_end", np.int64),
        ("first_id_string", np.int64),
    ]
)
# A rule applies if one test of each clause passes. `argument` is a node, or an index into `ScanPlan.strings`.
TEST_DTYPE = np.dtype(
    [("node", np.int64), ("kind", np.int64), ("argument", np.int64), ("ends_clause", bool)], align=True
)
# A field's value is that of its first candidate that is not null or absent.
FIELD_DTYPE = np.dtype([("first_candidate", np.int64), ("candidate_end", np.int64), ("markup", np.int64)])
# The last value of one node is `data[start:end]`.
VISIT_DTYPE = np.dtype(
    [
        ("position", np.int64),  # Increases over a batch. The value is in its parent if it exceeds the parent's.
        ("start", np.int64),
        ("end", np.int64),
        ("required_child_count", np.int64),  # The required children visited so far.
        ("next_element", np.int64),  # NO_NODE if the value is an object.
        ("has_escape", bool),
    ],
    align=True,
)


class ScanPlan(NamedTuple):
    """Message schemas and paths in the form that kernels follow."""

    nodes: RecordArray
    buckets: Int64Array  # The first node of each hash bucket, or NO_NODE.
    strings: BinaryColumn  # The JSON key of each node, then the strings of the tests and id templates.
    rules: RecordArray
    tests: RecordArray
    fields: RecordArray
    candidates: Int64Array  # Nodes.
    metadata_count: int  # The number of metadata fields in each rule.
    max_line_count: int
    max_template_length: int


@jitable
def compute_key_bucket(parent: int, length: int, first_byte: int, last_byte: int) -> int:
    """Return the hash bucket of a key with `length` bytes. Both bytes of an empty key are quotes."""
    return parent * 331 + length * 97 + first_byte * 7 + last_byte & BUCKET_COUNT - 1


@inline_kernel
def _find_child(data: ByteArray, start: int, end: int, plan: ScanPlan, parent: int) -> int:
    """Return the child of `parent` whose key is the quoted string `data[start:end]`, or NO_NODE."""
    length = end - start - 2
    keys = plan.strings
    bucket = compute_key_bucket(parent, length, data[np.uint64(start + 1)], data[np.uint64(end - 2)])
    node = plan.buckets[np.uint64(bucket)]
    while node != NO_NODE:
        index = np.uint64(node)
        is_candidate = plan.nodes[index]["parent"] == parent and keys.lengths[index] == length
        if is_candidate and is_byte_range_equal(data, start + 1, keys.data, keys.starts[index], length):
            break
        node = plan.nodes[index]["next_node"]
    return int(node)


@inline_kernel
def match_message(data: ByteArray, offset: int, end: int, plan: ScanPlan, position: int, visits: RecordArray) -> bool:
    """Return whether `data[offset:end]` is valid JSON that conforms to `plan`, and locate its values.

    Args:
        data: The buffer that contains the message.
        offset: The start of the message.
        end: The end of the message, exclusive.
        plan: The schema to validate against.
        position: Exceeds the position plus the length of each earlier message, so `visits` need not be cleared.
        visits: Output of shape (node count,). It is valid only if the result is true.
    """
    position -= offset
    offset = skip_whitespace(data, offset, end)
    if peek_byte(data, offset, end) != OPEN_BRACE:
        return False
    parent = ROOT_NODE
    visits[ROOT_NODE]["position"] = position + offset
    visits[ROOT_NODE]["required_child_count"] = 0
    visits[ROOT_NODE]["next_element"] = NO_NODE
    is_first_member = True
    window = EMPTY_WINDOW
    offset += 1
    while True:
        # The end of an object or array, or the separator before its next member.
        parent_node = plan.nodes[np.uint64(parent)]
        parent_visit = visits[np.uint64(parent)]
        node = parent_visit["next_element"]
        offset = skip_whitespace(data, offset, end)
        if peek_byte(data, offset, end) == (CLOSE_BRACE if node == NO_NODE else CLOSE_BRACKET):
            if parent_visit["required_child_count"] != parent_node["required_child_count"]:
                return False
            offset += 1
            if parent == ROOT_NODE:
                return skip_whitespace(data, offset, end) == end
            parent_visit["end"] = offset
            parent = parent_node["parent"]
            is_first_member = False
            continue
        if not is_first_member:
            offset = skip_whitespace(data, offset + 1, end) if peek_byte(data, offset, end) == COMMA else end + 1
        is_first_member = False

        # The member's key.
        if node != NO_NODE:
            parent_visit["next_element"] = plan.nodes[node]["next_node"]
        else:
            if peek_byte(data, offset, end) != QUOTE:
                return False
            key_end, has_escape, window = skip_string(data, offset, end, window)
            if has_escape or key_end > end:
                return False
            node = _find_child(data, offset, key_end, plan, parent)
            offset = skip_colon(data, key_end, end)
            if node == NO_NODE:
                offset, window = skip_value(data, offset, end, window)
                if offset > end or parent_node["forbids_unknown_keys"]:
                    return False
                continue
            if visits[np.uint64(node)]["position"] > parent_visit["position"]:  # A duplicate key.
                return False

        # The member's value.
        accepts = plan.nodes[np.uint64(node)]["accepts"]
        parent_visit["required_child_count"] += plan.nodes[np.uint64(node)]["is_required"]
        visit = visits[np.uint64(node)]
        visit["position"] = position + offset
        visit["start"] = offset
        first_byte = peek_byte(data, offset, end)
        is_object = first_byte == OPEN_BRACE
        if accepts & (ACCEPTS_OBJECT if is_object else ACCEPTS_ARRAY if first_byte == OPEN_BRACKET else 0):
            visit["required_child_count"] = 0
            visit["next_element"] = NO_NODE if is_object else plan.nodes[node]["first_element"]
            parent = node
            is_first_member = True
            offset += 1
            continue
        if first_byte == QUOTE:
            value_end, visit["has_escape"], window = skip_string(data, offset, end, window)
            is_accepted = accepts & ACCEPTS_STRING != 0 or (
                accepts & ACCEPTS_LITERAL != 0
                and value_end <= end
                and _find_child(data, offset, value_end, plan, node) != NO_NODE
            )
        else:
            value_end, window = skip_value(data, offset, end, window)
            is_accepted = accepts & (ACCEPTS_NULL if first_byte == NULL_INITIAL else ACCEPTS_ANY) != 0
        if not is_accepted or value_end > end:
            return False
        visit["end"] = offset = value_end
