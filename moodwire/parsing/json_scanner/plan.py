"""Builds scan plans: the predicted schemas and the explicit paths, flattened into the arrays that kernels follow."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from msgspec import inspect

from moodwire.jit.columns import BinaryColumn
from moodwire.parsing.field_paths import FieldPaths, parse_path
from moodwire.parsing.json_scanner import traversal
from moodwire.parsing.json_scanner.traversal import (
    ACCEPTS_ALL,
    ACCEPTS_ANY,
    ACCEPTS_ARRAY,
    ACCEPTS_LITERAL,
    ACCEPTS_NULL,
    ACCEPTS_OBJECT,
    ACCEPTS_STRING,
    NO_NODE,
    ScanPlan,
)
from moodwire.parsing.markup import Markup
from moodwire.parsing.message_schema import MessageSchema
from moodwire.parsing.normalization import WRAPPER_KEYS
from moodwire.parsing.sources import Conditions, FieldSources, PayloadSources, SameStringAs

_MAX_RECURSION_DEPTH = 2  # Of a struct that contains itself.
_MAX_LIST_INDEX = 15
_MAX_PATH_LENGTH = 8  # With the depth of the envelopes and of a skipped value, this stays below MAX_DEPTH.
_PLAIN_SOURCES = FieldSources(repost_of=("repost_of",))
_PLAIN_PAYLOAD_SOURCES = PayloadSources("text")  # `expand_text` reads a text that is an object as a message.


class _UnsupportedPathError(Exception):
    """An explicit path has no equivalent in a plan."""


@dataclass(eq=False)
class _Node:
    key: str = ""
    accepts: int = 0
    is_required: bool = False
    forbids_unknown_keys: bool = False
    children: dict[str, _Node] = field(default_factory=dict)  # By attribute name.
    elements: list[_Node] = field(default_factory=list)  # The last one stands for all further elements.

    def resolve_declared_path(self, path: str) -> _Node:
        node = self
        for segment in path.split("."):
            if not node.accepts:  # A strict schema forbids the key, so everything below it is absent too.
                break
            node = node.get_element(int(segment)) if segment.isdecimal() else node.children[segment]
        return node

    def resolve_explicit_path(self, path: str) -> _Node:
        """Return the node at a path of JSON keys, and add the nodes that the schema does not declare."""
        node = self
        segments = parse_path(path)
        if len(segments) > _MAX_PATH_LENGTH:
            raise _UnsupportedPathError
        for key, index in segments:
            node.accepts &= ~(ACCEPTS_STRING | ACCEPTS_LITERAL)  # The path would continue in the JSON inside a string.
            node = node.get_member(key) if index is None or node.accepts & ACCEPTS_OBJECT else node.get_element(index)
        return node

    def get_member(self, key: str) -> _Node:
        if self.accepts & ACCEPTS_ANY:
            self.accepts = self.accepts & ACCEPTS_NULL | ACCEPTS_OBJECT
        if member := next((child for child in self.children.values() if child.key == key), None):
            return member
        member = self.children[f".{key}"] = _Node(key, accepts=0 if self.forbids_unknown_keys else ACCEPTS_ALL)
        return member

    def get_element(self, index: int) -> _Node:
        if not 0 <= index <= _MAX_LIST_INDEX:
            raise _UnsupportedPathError
        if self.accepts & ACCEPTS_ANY:
            self.accepts = self.accepts & ACCEPTS_NULL | ACCEPTS_ARRAY
        self.elements = self.elements or [_Node(accepts=ACCEPTS_ALL)]
        while len(self.elements) < index + 2:
            self.elements.append(deepcopy(self.elements[-1]))
        return self.elements[index]


class _Test(NamedTuple):
    node: _Node
    kind: int
    argument: _Node | str = ""


class _Line(NamedTuple):
    candidates: list[_Node]
    markup: Markup = Markup.NONE


@dataclass(kw_only=True)
class _Rule:
    """Where the values are in a message that passes one test of each clause. Each value has a list of candidates."""

    clauses: list[list[_Test]]
    lines: list[_Line]
    id_components: list[list[_Node]]
    id_template: str
    created_at: list[_Node]
    lang: list[_Node]
    repost_of: list[_Node]
    copies: list[list[_Node]] = field(default_factory=list)
    plain_text: _Node | None = None  # A plain message's text, which is itself parsed if it contains JSON.


@lru_cache(maxsize=32)
def build_scan_plan(schemas: tuple[type[MessageSchema], ...], paths: FieldPaths | None = None) -> ScanPlan | None:
    """Return the plan for a message's schema followed by those of its nested payloads, or None if none is possible."""
    root = _build_node("", inspect.type_info(schemas[0]))
    try:
        rules = _build_rules(root, schemas)
        if paths:
            rules = [_override_with_paths(rule, root, paths) for rule in rules]
    except _UnsupportedPathError:
        return None
    return _flatten_plan(root, rules) if rules else None


def _build_node(key: str, type_info: Any, is_required: bool = False, outer_structs: tuple[type, ...] = ()) -> _Node:
    """Build the subtree for a msgspec type. An unsupported type accepts nothing, so its messages are declined."""
    node = _Node(key, is_required=is_required)
    for member_type in type_info.types if isinstance(type_info, inspect.UnionType) else [type_info]:
        match member_type:
            case inspect.AnyType() | inspect.RawType():
                node.accepts |= ACCEPTS_ALL
            case inspect.NoneType():
                node.accepts |= ACCEPTS_NULL
            case inspect.StrType():
                node.accepts |= ACCEPTS_STRING
            case inspect.LiteralType(values):
                node.accepts |= ACCEPTS_LITERAL
                node.children = {value: _Node(value) for value in values if isinstance(value, str)}
            case inspect.ListType(item_type):
                node.accepts |= ACCEPTS_ARRAY
                node.elements = [_build_node("", item_type, outer_structs=outer_structs)]
            case inspect.StructType(cls=struct, fields=fields) if outer_structs.count(struct) < _MAX_RECURSION_DEPTH:
                node.accepts |= ACCEPTS_OBJECT
                node.forbids_unknown_keys = member_type.forbid_unknown_fields
                node.children = {
                    child.name: _build_node(child.encode_name, child.type, child.required, (*outer_structs, struct))
                    for child in fields
                }
    return node


def _build_rules(message: _Node, schemas: tuple[type[MessageSchema], ...]) -> list[_Rule]:
    """Return the rules for `message`, the node of `schemas[0]`, and add the nodes of its payload."""
    schema = schemas[0]
    is_plain = not schema.needs_extraction()
    rules = []
    for sources in (_PLAIN_SOURCES, _PLAIN_PAYLOAD_SOURCES) if is_plain else schema.sources:
        if isinstance(sources, FieldSources):
            rules.append(_build_post_rule(message, sources))
            rules[-1].plain_text = message.children["text"] if is_plain else None
        elif schemas[1:]:
            rules = _build_payload_rules(message, sources, schemas[1:], is_plain) + rules
    return rules


def _build_post_rule(message: _Node, sources: FieldSources) -> _Rule:
    title = _Line(
        _resolve_paths(message, sources.title), Markup.NONE if sources.markup is Markup.HTML else sources.markup
    )
    text = _Line(_resolve_paths(message, sources.text), sources.markup)
    return _Rule(
        clauses=_build_clauses(message, sources.where),
        lines=[title, text] if sources.title else [text],
        id_components=[_resolve_paths(message, paths) for paths in sources.id],
        id_template=sources.id_template,
        created_at=_resolve_paths(message, sources.created_at),
        lang=_resolve_paths(message, sources.lang),
        repost_of=_resolve_paths(message, sources.repost_of),
    )


def _build_payload_rules(
    envelope: _Node, sources: PayloadSources, payload_schemas: tuple[type[MessageSchema], ...], is_plain: bool
) -> list[_Rule]:
    payload = envelope.children[sources.payload]
    if not payload.accepts:
        return []
    message = _build_node("", inspect.type_info(payload_schemas[0]))
    payload.accepts = payload.accepts & ~ACCEPTS_ANY | ACCEPTS_OBJECT
    payload.forbids_unknown_keys = message.forbids_unknown_keys
    payload.children = message.children
    if is_plain:
        for key in sorted(WRAPPER_KEYS):
            payload.get_member(key).accepts = 0
    rules = _build_rules(payload, payload_schemas)
    for rule in rules:
        rule.clauses[:0] = [[_Test(payload, traversal.IS_OBJECT)], *_build_clauses(envelope, sources.where)]
        rule.created_at += _resolve_paths(envelope, sources.created_at)
        if rule.id_template == "{}":  # Otherwise the kernel declines a message without an id.
            rule.id_components[0] += _resolve_paths(envelope, sources.id)
    return rules


def _resolve_paths(message: _Node, paths: tuple[str, ...]) -> list[_Node]:
    return list(map(message.resolve_declared_path, paths))


def _build_clauses(message: _Node, conditions: Conditions) -> list[list[_Test]]:
    clauses = []
    for path, condition in conditions.items():
        node = message.resolve_declared_path(path)
        if isinstance(condition, SameStringAs):
            clauses.append([_Test(node, traversal.EQUALS_NODE, message.resolve_declared_path(condition.path))])
        elif isinstance(condition, tuple):
            clauses.append([
                _Test(node, traversal.IS_NULL) if value is None else _Test(node, traversal.EQUALS_STRING, f'"{value}"')
                for value in condition
            ])  # fmt: skip
        else:
            clauses.append([_Test(node, traversal.IS_STRING)])
    return clauses


def _override_with_paths(rule: _Rule, root: _Node, paths: FieldPaths) -> _Rule:
    """Return the equivalent of `PathExtractor.apply_paths` after `rule`."""

    def resolve_optional_path(path: str | None) -> list[_Node]:
        return [root.resolve_explicit_path(path)] if path else []

    if paths.id and rule.id_template != "{}":
        raise _UnsupportedPathError
    lines = [_Line(resolve_optional_path(path)) for path in paths.text] or rule.lines
    clauses = rule.clauses
    if rule.plain_text and [line.candidates for line in lines] != [[rule.plain_text]]:
        clauses = [*clauses, [_Test(rule.plain_text, traversal.IS_NULL), _Test(rule.plain_text, traversal.IS_PROSE)]]
    return replace(
        rule,
        clauses=clauses,
        lines=lines,
        id_components=[resolve_optional_path(paths.id) + rule.id_components[0], *rule.id_components[1:]],
        created_at=resolve_optional_path(paths.time) + rule.created_at,
        lang=resolve_optional_path(paths.language) + rule.lang,
        copies=list(map(resolve_optional_path, paths.copy)),
    )


def _flatten_plan(root: _Node, rules: list[_Rule]) -> ScanPlan:
    nodes = [root]
    for node in nodes:  # Breadth-first: the loop appends to the list that it iterates.
        nodes += [*node.children.values(), *node.elements]
    indexes = {node: index for index, node in enumerate(nodes)}
    strings = [node.key for node in nodes]
    tests: list[tuple[int, int, int, bool]] = []
    fields: list[tuple[int, int, int]] = []
    candidates: list[int] = []
    rule_records = []

    def add_fields(candidate_lists: list[list[_Node]], markup: Markup = Markup.NONE) -> None:
        for field_nodes in candidate_lists:
            fields.append((len(candidates), len(candidates) + len(field_nodes), markup))
            candidates.extend(indexes[node] for node in field_nodes)

    for rule in rules:
        first_test = len(tests)
        for clause in rule.clauses:
            for test in clause:
                if isinstance(test.argument, _Node):
                    argument = indexes[test.argument]
                else:
                    argument = len(strings)
                    strings.append(test.argument)
                tests.append((indexes[test.node], test.kind, argument, test is clause[-1]))
        first_metadata_field = len(fields)
        add_fields([rule.created_at, rule.lang, rule.repost_of, *rule.copies])
        first_id_field = len(fields)
        add_fields(rule.id_components)
        first_line_field = len(fields)
        for line in rule.lines:
            add_fields([line.candidates], line.markup)
        rule_records.append(
            (first_test, len(tests), first_metadata_field, first_id_field, first_line_field, len(fields), len(strings))
        )
        strings += rule.id_template.split("{}")

    node_records, buckets = _flatten_nodes(indexes)
    return ScanPlan(
        nodes=node_records,
        buckets=buckets,
        strings=BinaryColumn.from_items(strings),
        rules=np.array(rule_records, traversal.RULE_DTYPE),
        tests=np.array(tests, traversal.TEST_DTYPE),
        fields=np.array(fields, traversal.FIELD_DTYPE),
        candidates=np.array(candidates, np.int64),
        metadata_count=traversal.FIRST_COPIED_FIELD + len(rules[0].copies),
        max_line_count=max(len(rule.lines) for rule in rules),
        max_template_length=max(len(rule.id_template.encode()) for rule in rules),
    )


def _flatten_nodes(indexes: dict[_Node, int]) -> tuple[Any, Any]:
    """Return `ScanPlan.nodes` and `ScanPlan.buckets`."""
    records = np.zeros(len(indexes), traversal.NODE_DTYPE)
    records["accepts"] = [node.accepts for node in indexes]
    records["is_required"] = [node.is_required for node in indexes]
    records["forbids_unknown_keys"] = [node.forbids_unknown_keys for node in indexes]
    records["required_child_count"] = [sum(child.is_required for child in node.children.values()) for node in indexes]
    records["first_element"] = [indexes[node.elements[0]] if node.elements else NO_NODE for node in indexes]
    buckets = np.full(traversal.BUCKET_COUNT, NO_NODE)
    for node, parent in indexes.items():
        for child in node.children.values():
            quoted_key = f'"{child.key}"'.encode()
            bucket = traversal.compute_key_bucket(parent, len(quoted_key) - 2, quoted_key[1], quoted_key[-2])
            records["parent"][indexes[child]] = parent
            records["next_node"][indexes[child]] = buckets[bucket]
            buckets[bucket] = indexes[child]
        for element, next_element in zip(node.elements, node.elements[1:] + node.elements[-1:], strict=True):
            records["parent"][indexes[element]] = parent
            records["next_node"][indexes[element]] = indexes[next_element]
    return records, buckets
