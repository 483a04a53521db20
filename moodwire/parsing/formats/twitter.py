"""Twitter API v1.1 (the format "twitter") and X API v2 (the format "x").

A v2 post is under `data` in the filtered stream, and at the top level after twarc2 flattens it. X renamed `tweet` to
`post` in its field names, and sends either name.

Each edit of a post has a new id. The post's id is that of its first version, so that an edit replaces the original.
"""

from functools import lru_cache
from typing import Any, override

from msgspec import UNSET, Raw, defstruct, field

from moodwire.parsing.markup import Markup
from moodwire.parsing.message_schema import RAW_NULL, Deletion, MessageSchema, NestedStruct, Post
from moodwire.parsing.sources import Conditions, FieldSources, SameStringAs
from moodwire_schemas.messages import SkipReason

_TEXT_PATHS = ("extended_tweet.full_text", "full_text", "text")  # Untruncated text has priority.
_ID_PATHS = ("edit_history.initial_tweet_id", "id_str", "id")  # An upstream JSON parser may have rounded `id`.

_X_TEXT_PATHS = ("note_tweet.text", "note_post.text", "text")
_X_ID_PATHS = ("edit_history_tweet_ids.0", "edit_history_post_ids.0", "id")
_X_REFERENCE_LISTS = ("referenced_tweets", "referenced_posts")
_X_INCLUDED_LISTS = ("includes.tweets", "includes.posts")
_X_COMPLIANCE_NOTICES = ("tweet_edit", "withheld", "drop", "undrop")


class TwitterExtendedTweet(NestedStruct):
    """The untruncated text of a long status."""

    full_text: Any = None


class TwitterEditHistory(NestedStruct):
    """The versions of a status."""

    initial_tweet_id: Any = None


class TwitterReferencedStatus(NestedStruct):
    """The original status of a retweet, or the status that a notice names."""

    id: Any = None
    id_str: Any = None
    edit_history: TwitterEditHistory | None = None
    text: Any = UNSET
    full_text: Any = None
    extended_tweet: TwitterExtendedTweet | None = None
    lang: Any = None


class TwitterStatus(MessageSchema, kw_only=True):
    """A v1.1 status. A retweet has the text and language of its original."""

    id_str: Any
    user: Raw
    edit_history: TwitterEditHistory | None = None
    full_text: Any = None
    extended_tweet: TwitterExtendedTweet | None = None
    retweeted_status: TwitterReferencedStatus | None = None

    sources = (
        FieldSources(
            text=(*(f"retweeted_status.{path}" for path in _TEXT_PATHS), *_TEXT_PATHS),
            lang=("retweeted_status.lang", "lang"),
            repost_of=tuple(f"retweeted_status.{path}" for path in _ID_PATHS),
            id=(_ID_PATHS,),
            markup=Markup.ENTITIES,
        ),
    )


class TwitterArchivedStatus(TwitterStatus, kw_only=True):
    """A status in an account's archive, which has no `user` key."""

    full_text: Any
    user: Raw = RAW_NULL


class TwitterNotice(MessageSchema, kw_only=True, forbid_unknown_fields=True):
    """A control message that a v1.1 stream sends between statuses."""

    ranks_below_plain = True

    @override
    def extract_post(self) -> Deletion | SkipReason:
        return "notice"


class TwitterDeletedItem(NestedStruct):
    """The subject of a delete notice, which has no `status` if it is a like or a direct message."""

    status: TwitterReferencedStatus | None = None


class TwitterDeleteNotice(TwitterNotice, kw_only=True):
    """A notice that something was deleted."""

    delete: TwitterDeletedItem

    @override
    def extract_post(self) -> Deletion | SkipReason:
        status = self.delete.status
        return Deletion(status.id_str or status.id) if status else "notice"


_TWITTER_NOTICE_KEYS = ("limit", "scrub_geo", "status_withheld", "user_withheld", "disconnect", "warning", "tweet_edit")
TWITTER_NOTICE_SCHEMAS: list[Any] = [
    TwitterDeleteNotice,
    *(defstruct(key, [(key, NestedStruct)], bases=(TwitterNotice,), kw_only=True) for key in _TWITTER_NOTICE_KEYS),
]


@lru_cache(maxsize=256)
def _build_x_sources(prefix: str, retweeted_path: str | None = None, has_original_text: bool = False) -> FieldSources:
    """Return the sources of a v2 post.

    Args:
        prefix: "data." in a response, and "" in a flattened post.
        retweeted_path: For a retweet, the path of the original, or else of the reference to it.
        has_original_text: Whether the text is taken from `retweeted_path`.
    """
    text_prefix = f"{retweeted_path}." if has_original_text else prefix
    id_paths = ("id",) if retweeted_path else _X_ID_PATHS  # A retweet's edit history is its original's.
    original_id_paths = tuple(f"{retweeted_path}.{path}" for path in _X_ID_PATHS)
    return FieldSources(
        text=tuple(text_prefix + path for path in _X_TEXT_PATHS),
        created_at=tuple(dict.fromkeys((f"{prefix}created_at", "created_at"))),
        lang=tuple(dict.fromkeys((f"{text_prefix}lang", f"{prefix}lang"))),
        repost_of=original_id_paths if retweeted_path else (f"{prefix}repost_of",),
        id=(tuple(dict.fromkeys((*(prefix + path for path in id_paths), "id"))),),
        markup=Markup.ENTITIES,
    )


def _declare_x_cases(prefix: str, included_lists: tuple[str, ...], where: Conditions) -> tuple[FieldSources, ...]:
    """Return the common results of `_find_x_sources`, each with conditions that prove it, in addition to `where`."""
    reference_lists = [prefix + name for name in _X_REFERENCE_LISTS]
    not_retweet: Conditions = {
        **{f"{path}.{index}.type": (None, "replied_to", "quoted") for path in reference_lists for index in (0, 1)},
        **{f"{path}.2": (None,) for path in reference_lists},
    }
    cases = [(_build_x_sources(prefix), not_retweet)]
    for list_index, reference_list in enumerate(reference_lists):
        reference = f"{reference_list}.0"
        retweet: Conditions = {
            f"{reference}.type": ("retweeted",),
            **dict.fromkeys(reference_lists[:list_index], (None,)),
        }
        cases.append((_build_x_sources(prefix, reference, True), {**retweet, f"{reference}.text": str}))
        retweet = {**retweet, f"{reference}.text": (None,)}
        cases.append((_build_x_sources(prefix, reference), {**retweet, **dict.fromkeys(included_lists, (None,))}))
        for included_list in included_lists[list_index : list_index + 1]:
            for index in (0, 1):
                original = f"{included_list}.{index}"
                is_last_included: Conditions = {
                    **dict.fromkeys((*included_lists[:list_index], f"{included_list}.{index + 1}"), (None,)),
                    f"{original}.id": SameStringAs(f"{reference}.id"),
                    f"{original}.text": str,
                }
                cases.append((_build_x_sources(prefix, original, True), {**retweet, **is_last_included}))
    return tuple(sources._replace(where={**conditions, **where}) for sources, conditions in cases)


def _find_x_sources(post: XPost, prefix: str, includes: XIncludes | None) -> FieldSources:
    """Return the sources of `post`. A retweet's original is merged into the reference, or is in `includes`."""
    for index, reference in enumerate(post.referenced_tweets or post.referenced_posts or ()):
        if reference.type != "retweeted":
            continue
        reference_path = f"{prefix}{_X_REFERENCE_LISTS[not post.referenced_tweets]}.{index}"
        if reference.has_text():
            return _build_x_sources(prefix, reference_path, True)
        if includes:
            included_list = _X_INCLUDED_LISTS[not includes.tweets]
            for included_index, included in reversed(list(enumerate(includes.tweets or includes.posts or ()))):
                if included.id == reference.id and included.has_text():
                    return _build_x_sources(prefix, f"{included_list}.{included_index}", True)
        return _build_x_sources(prefix, reference_path)
    return _build_x_sources(prefix)


class XLongText(NestedStruct):
    """The untruncated text of a long post."""

    text: Any = None


class XPost(MessageSchema, kw_only=True):
    """A v2 post, or a reference to one."""

    type: Any = None  # Set only on a reference, into which twarc2 merges the referenced post.
    note_tweet: XLongText | None = None
    note_post: XLongText | None = None
    referenced_tweets: list[XPost] | None = None
    referenced_posts: list[XPost] | None = None
    edit_history_tweet_ids: Any = None
    edit_history_post_ids: Any = None

    sources = _declare_x_cases("", included_lists=(), where={})

    @override
    def extract_post(self) -> Post:
        return self.read_fields(_find_x_sources(self, "", None))

    def has_text(self) -> bool:
        """Return whether the text is present and not null."""
        return self.text is not UNSET and self.text is not None


class XComplianceEvent(NestedStruct):
    """An event of the compliance stream."""

    tweet: XPost | None = None
    post: XPost | None = None


class XData(XPost, kw_only=True):
    """The `data` of a response: a post, or one compliance event."""

    delete: XComplianceEvent | None = None
    tweet_edit: Any = None
    withheld: Any = None
    drop: Any = None
    undrop: Any = None


class XIncludes(NestedStruct):
    """The posts that a response's `data` refers to."""

    tweets: list[XPost] | None = None
    posts: list[XPost] | None = None


class XResponse(MessageSchema, kw_only=True):
    """A v2 response with one post."""

    ranks_below_plain = True
    data: XData
    includes: XIncludes | None = None

    sources = _declare_x_cases(
        "data.", _X_INCLUDED_LISTS, where={f"data.{key}": (None,) for key in ("delete", *_X_COMPLIANCE_NOTICES)}
    )

    @override
    def extract_post(self) -> Post | Deletion | SkipReason:
        data = self.data
        if data.text is UNSET:
            if deleted_post := data.delete and (data.delete.tweet or data.delete.post):
                return Deletion(deleted_post.id)
            if any(getattr(data, key) is not None for key in _X_COMPLIANCE_NOTICES):
                return "notice"
        return self.read_fields(_find_x_sources(data, "data.", self.includes))


class XNotice(MessageSchema, kw_only=True, forbid_unknown_fields=True):
    """A v2 response with no post."""

    ranks_below_plain = True

    @override
    def extract_post(self) -> SkipReason:
        return "notice"


class XErrors(XNotice, kw_only=True):
    """A response that contains only errors."""

    errors: list[NestedStruct]


class XPageMetadata(NestedStruct):
    """The metadata of a page of results."""

    result_count: int


class XEmptyPage(XNotice, kw_only=True):
    """A page with no results."""

    meta: XPageMetadata
    errors: Any = None
    twarc: Any = field(name="__twarc", default=None)


# A flattened post needs a schema only if it has one of these keys: it may be truncated, a retweet or an edit.
_X_DISTINCTIVE_FIELDS: dict[str, Any] = {
    "note_tweet": XLongText | None,
    "note_post": XLongText | None,
    "referenced_tweets": list[XPost] | None,
    "referenced_posts": list[XPost] | None,
    "edit_history_tweet_ids": Any,
    "edit_history_post_ids": Any,
}
X_FLATTENED_POST_SCHEMAS: list[Any] = [
    defstruct(key, [(key, field_type), ("text", Any)], bases=(XPost,), kw_only=True)
    for key, field_type in _X_DISTINCTIVE_FIELDS.items()
]
