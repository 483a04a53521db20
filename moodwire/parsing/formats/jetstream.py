"""Bluesky's Jetstream: the events of `/subscribe`, and the frames of version 2."""

from typing import Any, Literal, override

from msgspec import UNSET, field

from moodwire.parsing.message_schema import Deletion, ExtractionResult, MessageSchema, NestedStruct
from moodwire.parsing.sources import FieldSources
from moodwire_schemas.messages import SkipReason

POST_COLLECTION = "app.bsky.feed.post"
SUBSCRIPTION = "network.bsky.jetstream.subscribeEvents"
_ID_TEMPLATE = f"at://{{}}/{POST_COLLECTION}/{{}}"


class JetstreamRecord(NestedStruct, rename="camel"):
    """The record that a commit creates or updates."""

    text: Any = UNSET
    created_at: Any = None
    langs: Any = None


class JetstreamCommit(NestedStruct):
    """An operation on one record of a repository."""

    operation: Any = None
    collection: Any = None
    rkey: Any = None
    record: JetstreamRecord | None = field(default_factory=JetstreamRecord)


def _build_sources(commit_path: str, did_path: str) -> FieldSources:
    return FieldSources(
        text=(f"{commit_path}.record.text",),
        created_at=(f"{commit_path}.record.created_at",),
        lang=(f"{commit_path}.record.langs",),
        id=((did_path,), (f"{commit_path}.rkey",)),
        id_template=_ID_TEMPLATE,
        where={f"{commit_path}.operation": ("create", "update"), f"{commit_path}.collection": (POST_COLLECTION,)},
    )


def _read_non_post(commit: JetstreamCommit, did: Any) -> Deletion | SkipReason | None:
    """Return the outcome of `commit` in the repository `did`, or None if it creates or updates a post."""
    if commit.collection != POST_COLLECTION:
        return "notice"
    if commit.operation != "delete":
        return None
    return Deletion(_ID_TEMPLATE.format(did, commit.rkey) if type(did) is type(commit.rkey) is str else None)


class JetstreamEvent(MessageSchema, kw_only=True):
    """An event of the `/subscribe` endpoint."""

    did: Any
    kind: Any
    time_us: Any = None
    commit: JetstreamCommit | None = None

    sources = (_build_sources("commit", "did"),)

    @override
    def extract_post(self) -> ExtractionResult:
        if self.commit is None:
            return "notice" if self.kind in ("identity", "account") else self
        return _read_non_post(self.commit, self.did) or super().extract_post()


class JetstreamPayload(JetstreamCommit, kw_only=True):
    """The payload of a version 2 frame. Only a commit has a collection, so all other kinds are notices."""

    kind: Literal[
        "network.bsky.jetstream.subscribeEvents#commit",
        "network.bsky.jetstream.subscribeEvents#identity",
        "network.bsky.jetstream.subscribeEvents#account",
        "network.bsky.jetstream.subscribeEvents#sync",
        "network.bsky.jetstream.subscribeEvents#info",
    ] = field(name="$type")
    did: Any = None
    time: Any = None


class JetstreamFrame(MessageSchema, kw_only=True):
    """A frame of version 2."""

    ranks_below_plain = True
    kind: Literal["message"] = field(name="$type")
    payload: JetstreamPayload

    sources = (_build_sources("payload", "payload.did"),)

    @override
    def extract_post(self) -> ExtractionResult:
        return _read_non_post(self.payload, self.payload.did) or super().extract_post()
