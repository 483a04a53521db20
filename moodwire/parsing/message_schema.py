"""The base classes that `formats/` declares message schemas with, and the generic schemas of plain messages.

A plain message is an object of no known format whose keys are known aliases. Its schema is generated from its keys.
"""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, ClassVar, Literal, NamedTuple, cast, override

from msgspec import UNSET, Raw, Struct, defstruct, field
from msgspec.json import Decoder, encode

from moodwire.parsing import field_aliases, nested_text
from moodwire.parsing.markup import CONVERTER_BY_MARKUP, Markup
from moodwire.parsing.normalization import join_lines, unwrap_value
from moodwire.parsing.results import Rejection
from moodwire.parsing.sources import FieldSources, PayloadSources, get_first_value
from moodwire_schemas.messages import SkipReason

RAW_NULL = Raw(b"null")
VALID_KEY_PATTERN = re.compile(r'[^"\\\x00-\x1f\ud800-\udfff]+')  # The field names that msgspec accepts.
# Makes a strict schema fail on Debezium's flattened deletes, so that format detection handles them.
NOT_DELETED_FIELD = ("deleted", Literal["false"] | None, field(name="__deleted", default=None))
PLAIN_KEYS: dict[field_aliases.FieldRole, str] = {"text": "text", "id": "id", "time": "created_at", "language": "lang"}


class NestedStruct(Struct, gc=False):
    """An object inside a message. Decoded JSON has no reference cycles, so the garbage collector need not track it."""


class Post(NestedStruct):
    """A message's raw values, which MessageParser validates and normalizes later, by column.

    Formats construct one for each message, with positional arguments because those are faster.
    """

    text: Any = UNSET
    id: Any = None
    created_at: Any = None
    lang: Any = None
    label: Any = None
    rating: Any = None
    repost_of: Any = None


class Deletion(NestedStruct):
    """The outcome of a message that deletes a post. `id` is the post's raw id, or None if the message has none."""

    id: Any = None


class WrappedMessage(NestedStruct):
    """An envelope's payload, as JSON or as a string that contains JSON, with its default id and time."""

    message: Raw
    id: Any = None
    created_at: Any = None
    may_be_text: bool = False  # Whether a string that contains no JSON object is itself the text.
    is_deleted: bool = False  # Whether the payload is a deleted post, of which only the id is used.
    is_author_text: bool = False  # Whether an author may have written the payload, which then cannot replace `id`.


type ExtractionResult = Post | Deletion | WrappedMessage | SkipReason | Rejection


class ForbiddenKey:
    """The type of a key that must be absent. msgspec cannot decode a custom class, so any value fails, even null."""


class MessageSchema(Post, kw_only=True):
    """One layout of JSON object. A message matches if it has the key of every field that has no default.

    Declare the most distinctive required key first. A schema inherits the fields of Post, and uses them unless it
    declares `sources` or overrides `extract_post`. Annotate a field as Any if an unexpected type must not cause a
    rejection.
    """

    # For schemas with common keys, such as `data`: a message that also has `text` is plain.
    ranks_below_plain: ClassVar[bool] = False
    # For schemas whose keys are all known aliases: with the format "auto", their messages are parsed as plain.
    requires_explicit_format: ClassVar[bool] = False
    # The cases that the compiled JSON scanner parses, several times as fast. If a message satisfies the `where` of one,
    # an override of `extract_post` must return the result of that case.
    sources: ClassVar[tuple[FieldSources | PayloadSources, ...]] = ()

    @classmethod
    def needs_extraction(cls) -> bool:
        """Return whether `extract_post` can return anything but the message itself."""
        return bool(cls.sources) or cls.extract_post is not MessageSchema.extract_post

    def extract_post(self) -> ExtractionResult:
        """Return this message's post, its payload if it is an envelope, or the reason why it has neither."""
        if not self.sources:
            return self
        sources = self.sources[0]
        return self.read_fields(sources) if isinstance(sources, FieldSources) else self.wrap_payload(sources)

    def read_fields(self, sources: FieldSources) -> Post:
        """Return the post at `sources`."""
        text = get_first_value(self, sources.text)
        convert = CONVERTER_BY_MARKUP[sources.markup]
        if not sources.title:
            text = convert(text)
        elif sources.markup is Markup.HTML:
            text = join_lines(get_first_value(self, sources.title), convert(text))
        else:
            text = convert(join_lines(get_first_value(self, sources.title), text))
        if sources.id_template == "{}":
            post_id = get_first_value(self, sources.id[0])
        else:
            id_components = [get_first_value(self, paths) for paths in sources.id]
            post_id = sources.id_template.format(*id_components) if set(map(type, id_components)) == {str} else None
        created_at = get_first_value(self, sources.created_at)
        repost_of = get_first_value(self, sources.repost_of) if sources.repost_of else None
        return Post(text, post_id, created_at, get_first_value(self, sources.lang), self.label, self.rating, repost_of)

    def wrap_payload(self, sources: PayloadSources, may_be_text: bool = False) -> WrappedMessage:
        """Return the payload at `sources`."""
        default_id = get_first_value(self, sources.id)
        default_time = get_first_value(self, sources.created_at)
        return WrappedMessage(getattr(self, sources.payload), default_id, default_time, may_be_text)

    def remove_rating_text(self) -> None:
        """Remove any text that was generated from the rating, so that it does not leak the label into training."""


class PlainMessage(MessageSchema, kw_only=True):
    """The placeholder for plain messages in the order of schemas. `build_generic_decoder` decodes them."""

    text: Any


class GenericMessage(MessageSchema, kw_only=True):
    """The base class of the schemas of plain messages whose text may have any type."""

    text_key: ClassVar[str]

    @override
    def extract_post(self) -> Post | WrappedMessage:
        return expand_text(self, self.text_key)


class DeletedRow(MessageSchema, kw_only=True):
    """A message with Debezium's `__deleted` flag. `row` is its JSON without the flag."""

    row: Raw

    @override
    def extract_post(self) -> WrappedMessage:
        return WrappedMessage(self.row, is_deleted=True)


def expand_text(post: Post, key: str = "text") -> Post | WrappedMessage:
    """Return the message that the text of `post` contains, or else `post`, with spans and wrappers resolved in place.

    `key` is the text's key in its message, which matters only if the text is a list.
    """
    text = post.text = unwrap_value(post.text)
    if type(text) is dict:
        return WrappedMessage(Raw(encode(text)), post.id, post.created_at)
    if type(text) is str and nested_text.is_json_object(text):
        return WrappedMessage(Raw(text.encode()), post.id, post.created_at, is_author_text=True)
    if type(text) is list:
        is_one_post = any(type(unwrap_value(value)) in (str, int, float) for value in (post.id, post.created_at))
        joined_text = nested_text.join_spans(text, key, is_one_post)
        post.text = text if joined_text is None else joined_text
    return post


class KeyLayout(NamedTuple):
    """The key of each of a post's values in a plain message, or None if there is none."""

    text: str | None = None
    id: str | None = None
    created_at: str | None = None
    lang: str | None = None
    rating: str | None = None


def detect_key_layout(keys: Iterable[str]) -> KeyLayout:
    """Select the best alias among `keys` for each of a post's values."""
    return _select_key_layout(frozenset(filter(field_aliases.get_field_role, keys)))


@lru_cache(maxsize=256)
def _select_key_layout(keys: frozenset[str]) -> KeyLayout:
    keys_by_role = field_aliases.select_fields(list(filter(VALID_KEY_PATTERN.fullmatch, keys)))
    keys_by_attribute = {PLAIN_KEYS[role]: key for role, key in keys_by_role.items() if role in PLAIN_KEYS}
    rating_key = next((key for key in ("rating", "stars") if key in keys), None)
    return KeyLayout(rating=rating_key, **keys_by_attribute)


@lru_cache(maxsize=256)
def build_generic_decoder(layout: KeyLayout) -> Callable[[bytes], MessageSchema]:
    """Return a decoder of plain messages with `layout`."""
    fields: list[Any] = [(attribute, Any, field(name=key)) for attribute, key in layout._asdict().items() if key]
    schema: Any = defstruct(
        "GenericMessage", fields, bases=(GenericMessage,), namespace={"text_key": layout.text}, kw_only=True
    )
    return Decoder[MessageSchema](schema).decode


def build_strict_generic_schema(keys: tuple[str, ...]) -> type[MessageSchema]:
    """Return a schema that matches a message only if its keys are a subset of `keys` with a consistent layout."""
    layout = detect_key_layout(keys)
    other_keys = [key for key in keys if key not in (*layout, "label", "repost_of", "__deleted")]
    fallback_layout = detect_key_layout(other_keys)
    fields: list[Any] = [NOT_DELETED_FIELD]
    for attribute, key, fallback_key in zip(KeyLayout._fields, layout, fallback_layout, strict=True):
        if key and attribute == "text":
            fields.append((attribute, str | None, field(name=key)))
        elif attribute == "text":
            fields.append((attribute, ForbiddenKey, UNSET))
        elif key:  # Required if its absence would select `fallback_key`.
            fields.append((attribute, Any, field(name=key) if fallback_key else field(name=key, default=None)))
    # In message order, because msgspec tries the next declared field first.
    fields += [(f"other{index}", Raw, field(name=key, default=RAW_NULL)) for index, key in enumerate(other_keys)]
    schema = defstruct("GenericMessage", fields, bases=(MessageSchema,), kw_only=True, forbid_unknown_fields=True)
    return cast(type[MessageSchema], schema)
