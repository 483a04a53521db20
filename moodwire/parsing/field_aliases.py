"""Common key and column names for a text, an id, a time, a language and a label."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Literal

type FieldRole = Literal["text", "id", "time", "language", "label"]

_RATING_ALIASES = ("rating", "stars", "overall", "star_rating", "review_rating", "reviews_rating", "ratings", "score")
# In order of priority. Case, spaces and punctuation are ignored.
FIELD_ALIASES: dict[FieldRole, tuple[str, ...]] = {
    "text": (
        *("text", "full_text", "review_text", "reviews_text", "review_body", "tweet_text", "comment_text", "review"),
        *("tweet", "sentence", "content", "body", "comment", "message", "verified_reviews", "feedback", "post"),
        *("phrase", "sentiment_text", "original_tweet", "tweet_content", "review_content", "clean_text"),
        *("customer_review", "customer_feedback", "selftext", "texts", "reviews", "tweets", "comments"),
    ),
    "id": (
        *("id_str", "id", "tweet_id", "review_id", "comment_id", "post_id", "message_id", "text_id", "cid"),
        "recommendation_id",
    ),
    "time": (
        *("created_at", "unix_review_time", "created_utc", "timestamp", "date", "datetime", "created"),
        *("tweet_created", "review_date", "published_at", "time_parsed", "time", "at"),
    ),
    "language": ("lang", "language"),
    "label": (
        *(
            "label",
            "sentiment",
            "sentiment_label",
            "airline_sentiment",
            "polarity",
            "labels",
            "target",
            *_RATING_ALIASES,
        ),
        *("class", "liked", "voted_up", "recommended"),
    ),
}
# Any other name matches a role if it has one of the role's nouns, and its other words are qualifiers or message types.
# So "Text Tweet" and "Reviewer Language" match, and "Developer Reply Text" and "user_id" do not.
_ROLE_NOUNS: dict[FieldRole, set[str]] = {
    "text": {"text", "content", "body"},
    "id": {"id"},
    "time": {"date", "time", "datetime", "timestamp", "created", "published", "posted", "submitted"},
    "language": {"lang", "language"},
    "label": {"label", "sentiment", "rating", "stars"},
}
_MESSAGE_TYPES = {"review", "reviews", "tweet", "comment", "post", "message", "feedback", "status"}
_ROLE_QUALIFIERS: dict[FieldRole, set[str]] = {
    "text": {"full", "raw", "original", "clean", "cleaned", "plain", "customer"},
    "id": {"str"},
    "time": {"submit", "publish", "create", "creation", "and", "of", "at", "on", "utc", "gmt", "unix", "ms"},
    "language": {"reviewer", "code", "iso"},
    "label": {"star", "overall", "customer", "user"},
}
_LIST_NOUNS = ("texts", "reviews", "tweets", "comments", "posts", "messages", "replies", "answers", "responses")
_VOTING_SITE_FIELDS = {"subreddit", "createdutc", "ups", "upvotes", "upvoteratio"}
_WORD = re.compile(r"[A-Z]?[^\W_A-Z]+|[A-Z]+(?![a-z])")
_MAX_NAME_LENGTH = 64


def normalize_field_name(name: str) -> str:
    """Return `name` case-folded, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


_ALIAS_RANKS = {
    normalize_field_name(name): (role, rank) for role, names in FIELD_ALIASES.items() for rank, name in enumerate(names)
}


def get_field_role(name: str) -> tuple[FieldRole, int] | None:
    """Return the role of a field `name` and its rank within that role (lower is better), or None if it has none."""
    return _match_field_role(name) if len(name) <= _MAX_NAME_LENGTH else None


@lru_cache(maxsize=4096)
def _match_field_role(name: str) -> tuple[FieldRole, int] | None:
    if role_and_rank := _ALIAS_RANKS.get(normalize_field_name(name)):
        return role_and_rank
    words = {word.casefold() for word in _WORD.findall(name)}
    for role, nouns in _ROLE_NOUNS.items():
        if words & nouns and words <= nouns | _ROLE_QUALIFIERS[role] | _MESSAGE_TYPES:
            return role, len(FIELD_ALIASES[role]) + len(words)
    return None


def select_fields(names: Collection[str]) -> dict[FieldRole, str]:
    """Return the best-ranked of `names` for each role that has one. The order of `names` has no effect.

    >>> select_fields(["reviewId", "replyContent", "content", "at"])
    {'text': 'content', 'id': 'reviewId', 'time': 'at'}
    """
    ranks_by_role: dict[FieldRole, dict[str, int]] = {role: {} for role in FIELD_ALIASES}
    for name in names:
        if role_and_rank := get_field_role(name):
            role, rank = role_and_rank
            ranks_by_role[role][name] = rank
    # Among equal ranks, an exact alias wins, and then the first name in sort order.
    selected = {
        role: min(ranks, key=lambda name: (ranks[name], name not in FIELD_ALIASES[role], name))
        for role, ranks in ranks_by_role.items()
        if ranks
    }
    label_is_score = normalize_field_name(selected.get("label", "")) == "score"
    if label_is_score and not _VOTING_SITE_FIELDS.isdisjoint(map(normalize_field_name, names)):
        del selected["label"]  # On Reddit and similar sites, `score` is a vote count.
    return selected


def is_list_name(name: str) -> bool:
    """Return whether `name`, such as "reviews" or "latestComments", is that of a list of messages or texts."""
    return normalize_field_name(name[-_MAX_NAME_LENGTH:]).endswith(_LIST_NOUNS)


def is_rating_field(name: str) -> bool:
    """Return whether the `name` of a label field indicates star ratings."""
    name = normalize_field_name(name)
    return name in map(normalize_field_name, _RATING_ALIASES) or "rating" in name or "stars" in name
