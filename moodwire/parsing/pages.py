"""Splits a JSON value that contains several messages: a page, a list of texts, or a message with replies.

A page is an object with no text of its own that contains lists of messages, as an API returns it.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import batched
from typing import Any

import msgspec
from msgspec import Raw

from moodwire.parsing import field_aliases, framing
from moodwire.parsing.field_paths import parse_path, resolve_path
from moodwire.parsing.normalization import unwrap_value
from moodwire.parsing.parser import MessageParser

type KeyPath = tuple[str, ...]  # The keys to a value, from the root or from the list item that contains it.

_PROBE_BATCH_SIZE = 50
_GENERIC_LIST_KEYS = ("data", "items", "results")
_IGNORED_KEYS = ("errors", "includes")
_REPLY_KEY_SUFFIXES = ("replies", "comments", "answers", "responses", "children")
# The same keys, in any case of their first letter. A pattern is several times as fast if it starts with a literal.
_REPLY_MEMBER_PATTERNS = [
    re.compile(key_end + rb'\s*+:\s*+(?:\[\s*+[{"]|\{\s*+")')
    for key_end in (rb's"(?:(?<=eplies")|(?<=omments")|(?<=nswers")|(?<=esponses"))', rb'hildren"')
]
_OBJECT_LIST_START = re.compile(rb"\[\s*+\{")
_DIGIT = re.compile(r"[0-9]")
_ID_STRING = re.compile(rb'"[A-Za-z_-]*+[0-9][\w-]*+"')

_decode_items = msgspec.json.Decoder(list[Raw]).decode
_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode


def may_have_replies(value: bytes | Raw) -> bool:
    """Return whether the JSON in `value` may have a key of replies, with a non-empty list or object."""
    return any(pattern.search(value) for pattern in _REPLY_MEMBER_PATTERNS)


class PageExtractor:
    """Finds the lists of messages in JSON values. A list is one if `parser` finds a text in any of its items.

    Attributes:
        known_paths: An ordered set of the paths at which previous values had messages.
        unread_paths: An ordered set of the paths of replies in which no text was found.
        has_pages: Whether a previous value was a page, as opposed to a message with replies.
    """

    def __init__(self, parser: MessageParser) -> None:
        self._parser = parser
        self.known_paths: dict[KeyPath, None] = {}
        self.unread_paths: dict[KeyPath, None] = {}
        self.has_pages = False

    def extract_messages(self, value: bytes) -> list[bytes] | None:
        """Return the messages in `value`, each followed by its replies, or None if `value` is at most one message."""
        is_string = value.startswith(b'"') and not value.startswith(b'"{')
        if not (is_string or b"[" in value or value.count(b"{") > 1) or framing.is_too_deep(value):
            return None
        try:
            try:
                root = msgspec.json.decode(value, type=Raw)
            except msgspec.DecodeError:
                root = msgspec.json.decode(framing.repair_json(value), type=Raw)
            parent, messages = self._split_value(root)
        except msgspec.DecodeError, ValueError:
            return None
        if messages is None:
            return None
        self.has_pages = self.has_pages or parent is None
        return list(map(bytes, messages if parent is None else [parent, *messages]))

    def _split_value(self, root: Raw) -> tuple[Raw | None, list[Raw] | None]:
        """Return `root` without replies if it is a message, and the other messages in it, or None if it has no list."""
        if _starts_with(root, '"'):
            return None, [_wrap_string(root, "text")]
        if not _starts_with(root, "{"):
            return None, self._search_value(root, ())
        parent, replies = self._detach_replies(root, ())
        members = _decode_members(parent)
        parsed = self._parser.parse_batch([bytes(parent)])
        if not parsed.rejections and ("text" in members or "id" in field_aliases.select_fields(members)):
            return parent, replies or None
        # Beside a list of messages, a text such as "message": "OK" is the page's status.
        has_content = not parsed.rejections and parsed.skips.get(0) != "empty_text"
        messages = self._search_value(parent, (), requires_list_name=has_content)
        if messages is not None:
            return None, _expand_retweets(messages, members.get("includes")) + replies
        return parent if has_content else None, replies or None

    def _search_value(self, value: Raw, path: KeyPath, requires_list_name: bool = False) -> list[Raw] | None:
        """Return the messages of all lists at or below `value`, or None if it contains no list of messages."""
        if _starts_with(value, "["):
            items = _decode_items(value)
        elif not _starts_with(value, "{"):
            return None
        elif _is_keyed_list(members := _decode_members(value)):
            items = list(members.values())
        else:
            results = [
                self._search_value(member, (*path, key), requires_list_name)
                for key, member in members.items()
                if key not in _IGNORED_KEYS
            ]
            return _concatenate_results(results)
        return None if requires_list_name and not _is_list_path(path) else self._read_list(items, path)

    def _read_list(self, items: list[Raw], path: KeyPath) -> list[Raw] | None:
        """Return `items` with their replies if they are messages or texts, and otherwise the messages inside them."""
        strings = [item for item in items if _starts_with(item, '"')]
        if not all(map(_ID_STRING.fullmatch, strings)) and (text_key := self._find_text_key(path)):
            items = [_wrap_string(item, text_key) if _starts_with(item, '"') else item for item in items]
        threads = [self._detach_replies(item, ()) for item in items]
        if path in self.known_paths or self._has_post([parent for parent, _ in threads]):
            self.known_paths[path] = None
            return [message for parent, replies in threads for message in (parent, *replies)]
        results = [
            result for parent, replies in threads for result in (self._search_value(parent, ()), replies or None)
        ]
        return _concatenate_results(results)

    def _detach_replies(self, value: Raw, path: KeyPath) -> tuple[Raw, list[Raw]]:
        """Return `value` without its lists of replies, and the messages of those."""
        if not _starts_with(value, "{") or not may_have_replies(value):
            return value, []
        members = _decode_members(value)
        if _is_keyed_list(members):
            return value, []
        replies: list[Raw] = []
        for key, member in list(members.items()):
            member_path = (*path, key)
            if not key.lower().endswith(_REPLY_KEY_SUFFIXES):
                members[key], nested_replies = self._detach_replies(member, member_path)
                replies += nested_replies
            elif messages := self._search_value(member, member_path):
                del members[key]
                replies += messages
            elif _OBJECT_LIST_START.search(member):
                self.unread_paths[member_path] = None
        return Raw(msgspec.json.encode(members)) if replies else value, replies

    def _find_text_key(self, path: KeyPath) -> str | None:
        """Return the key under which the parser reads a string of the list at `path`, or None if it is not a text."""
        keys = [*path[-1:], "text"] if _is_list_path(path) else path[-1:]
        return next((key for key in keys if self._has_post([_wrap_string("a", key)])), None)

    def _has_post(self, items: list[Raw]) -> bool:
        objects = (bytes(item) for item in items if _starts_with(item, "{"))
        results = (self._parser.parse_batch([*batch]) for batch in batched(objects, _PROBE_BATCH_SIZE, strict=False))
        return any(parsed.texts or parsed.deletions for parsed in results)


def iter_leaf_paths(value: Any, path: KeyPath = ()) -> Iterator[str]:
    """Yield the dotted paths in a decoded `value`. Any list may be a page's, so paths restart inside its items."""
    value = unwrap_value(value)
    if isinstance(value, dict) and _is_keyed_list(value):
        value = list(value.values())
    if isinstance(value, dict):
        for key, member in value.items():
            yield from iter_leaf_paths(member, (*path, key))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from iter_leaf_paths(value[0])
    elif path:
        yield path[-1] if isinstance(value, list) else ".".join(path)


def count_similar_values(message: dict[str, Any], path: str) -> int:
    """Return the size of the largest list, or object of similar objects, from which `path` selects only one item.

    >>> count_similar_values({"ann": {"said": "a"}, "bob": {"said": "b"}}, "ann.said")
    2
    """
    segments = parse_path(path)
    value_count = 0
    for depth, (_, index) in enumerate(segments):
        (container,) = resolve_path([message], segments[:depth])
        items = list(container.values()) if isinstance(container, dict) else container
        remaining_segments = segments[depth + 1 :]
        if isinstance(items, list) and (
            index is not None or (remaining_segments and msgspec.UNSET not in resolve_path(items, remaining_segments))
        ):
            value_count = max(value_count, len(items))
    return value_count


def _starts_with(value: Raw, character: str) -> bool:
    return memoryview(value)[0] == ord(character)


def _is_list_path(path: KeyPath) -> bool:
    """Return whether the key at the end of `path`, if there is one, is a usual name for a list of messages."""
    return not path or path[-1] in _GENERIC_LIST_KEYS or field_aliases.is_list_name(path[-1])


def _is_keyed_list(members: Mapping[str, Any]) -> bool:
    """Return whether an object's keys are indexes, or the ids of objects, as pandas and Firebase write a list."""
    return bool(members) and all(
        key.isdecimal()
        or (_DIGIT.search(key) and (_starts_with(member, "{") if type(member) is Raw else type(member) is dict))
        for key, member in members.items()
    )


def _wrap_string(string: str | Raw, key: str) -> Raw:
    return Raw(msgspec.json.encode({key: string}))


def _concatenate_results(results: list[list[Raw] | None]) -> list[Raw] | None:
    if all(messages is None for messages in results):
        return None
    return [message for messages in results for message in messages or ()]


def _expand_retweets(posts: list[Raw], includes: Raw | None) -> list[Raw]:
    """Copy each retweeted post from an X page's `includes` into its reference, as twarc2's flatten does."""
    if includes is None:
        return posts
    included: Any = msgspec.json.decode(includes)
    try:
        original_by_id = {post["id"]: post for post in included.get("tweets") or included.get("posts") or ()}
        return [_expand_retweet(post, original_by_id) if b'"retweeted"' in bytes(post) else post for post in posts]
    except AttributeError, LookupError, TypeError:  # The page is not from X.
        return posts


def _expand_retweet(value: Raw, original_by_id: dict[str, Any]) -> Raw:
    post = msgspec.json.decode(value)
    for reference in post.get("referenced_tweets") or post.get("referenced_posts") or ():
        if reference["type"] == "retweeted":
            reference.update(original_by_id.get(reference["id"], {}))
    return Raw(msgspec.json.encode(post))
