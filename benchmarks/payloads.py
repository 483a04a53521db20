"""Wraps a benchmark text as a feed's message. Each function takes (index, text); all but the text is invented."""

import html
import json
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.support.schemas import POST_SCHEMA, build_post_message_class

TICKET_OPTIONS = ("--text-path", "ticket.survey.remark", "--id-path", "ticket.number", "--time-path", "ticket.opened")

_START_TIME = datetime(2021, 3, 9, 14, 22, 5, tzinfo=UTC)
_MESSAGE_INTERVAL = timedelta(milliseconds=20)  # 50 a second, about the rate of Twitter's sample stream.
_FIRST_ID = 1369292408224149509
_MAX_SHORT_TWEET_LENGTH = 140
_MAX_SHORT_POST_LENGTH = 280
_HASHTAG = re.compile(r"(?<![\w&])#(\w+)")


def is_deletion(index: Any) -> Any:
    """Return whether message `index` of Reddit or Debezium is a deletion. It may be an array of indexes."""
    return index % 50 == 49


def build_plain_message(index: int, text: str) -> bytes:
    return _encode_json({"id": str(index), "text": text})


def create_avro_builder(registry_url: str) -> Callable[[int, str], bytes]:
    """Return a builder of the fields of `build_plain_message`, encoded by confluent-kafka's serializer."""
    serialize = AvroSerializer(SchemaRegistryClient({"url": registry_url}), json.dumps(POST_SCHEMA))
    context = SerializationContext("avro-posts", MessageField.VALUE)
    return lambda index, text: serialize({"id": str(index), "text": text}, context)


def create_protobuf_builder(registry_url: str) -> Callable[[int, str], bytes]:
    serialize = ProtobufSerializer(
        message_class := build_post_message_class(), SchemaRegistryClient({"url": registry_url})
    )
    context = SerializationContext("protobuf-posts", MessageField.VALUE)
    return lambda index, text: serialize(message_class(id=str(index), text=text), context)


def build_twitter_status(index: int, text: str) -> bytes:
    """A v1.1 status of 3 to 5 KB. One in three is a retweet; one in three, and any long text, is extended."""
    text = html.escape(text, quote=False)
    if index % 3 == 0:
        original = _build_status(index + 10**9, text, extended=len(text) > _MAX_SHORT_TWEET_LENGTH, photo=False)
        truncated_text = f"RT @{original['user']['screen_name']}: {text}"[:_MAX_SHORT_TWEET_LENGTH]
        status = _build_status(index, truncated_text, extended=False, photo=False) | {"retweeted_status": original}
    else:
        status = _build_status(index, text, extended=index % 3 == 1 or len(text) > _MAX_SHORT_TWEET_LENGTH, photo=True)
    status["timestamp_ms"] = str(int(_get_message_time(index).timestamp() * 1000))
    # As Twitter sent them: ASCII, with every slash escaped.
    return json.dumps(status, separators=(",", ":")).replace("/", "\\/").encode()


def build_jetstream_post(index: int, text: str) -> bytes:
    """One in three is a reply."""
    did = f"did:plc:{index * 7919:024x}"
    rkey = f"3l{index:011x}"
    cid = f"bafyrei{index * 104729:052x}"
    record: dict[str, Any] = {"$type": "app.bsky.feed.post", "createdAt": _format_time(index), "langs": ["en"]}
    if index % 3 == 0:
        parent = {"cid": cid, "uri": f"at://{did}/app.bsky.feed.post/3k{index:011x}"}
        record["reply"] = {"parent": parent, "root": parent}
    commit = {"rev": rkey, "operation": "create", "collection": "app.bsky.feed.post", "rkey": rkey}
    commit |= {"record": record | {"text": text}, "cid": cid}
    return _encode_json(
        {"did": did, "time_us": int(_get_message_time(index).timestamp() * 10**6), "kind": "commit", "commit": commit}
    )


def build_x_response(index: int, text: str) -> bytes:
    """A filtered-stream response with authors and referenced posts. One in three is a retweet, and one a reply."""
    text = html.escape(text, quote=False)
    post = _build_x_post(index, text)
    includes: dict[str, Any] = {"users": [_build_x_user(index)]}
    if index % 3 < 2:
        is_retweet = index % 3 == 0
        original = _build_x_post(index + 10**9, text if is_retweet else "Has anyone tried it yet?")
        if is_retweet:
            post = _build_x_post(index, f"RT @orla_{index:x}: {text}"[:_MAX_SHORT_TWEET_LENGTH])
        post["referenced_tweets"] = [{"type": "retweeted" if is_retweet else "replied_to", "id": original["id"]}]
        includes = {"users": [*includes["users"], _build_x_user(index + 10**9)], "tweets": [original]}
    return _encode_json({"data": post, "includes": includes, "matching_rules": [{"id": "1166916266", "tag": "brand"}]})


def build_reddit_comment(index: int, text: str) -> bytes:
    """A comment as in the data dumps. One in fifty has been removed."""
    id_ = f"k{index:06x}"
    comment = {
        **dict.fromkeys(("all_awardings", "author_flair_richtext", "treatment_tags"), ()),
        **dict.fromkeys(("archived", "author_premium", "collapsed", "edited", "is_submitter", "locked"), False),
        "author": f"orla_{index:x}",
        **dict.fromkeys(f"author_flair_{key}" for key in ("background_color", "css_class", "template_id", "text")),
        "author_fullname": f"t2_{index * 31:07x}",
        "body": "[removed]" if is_deletion(index) else html.escape(text, quote=False),
        **dict.fromkeys(("collapsed_reason", "comment_type", "distinguished", "top_awarded_type")),
        **dict.fromkeys(("controversiality", "gilded", "total_awards_received"), 0),
        "created_utc": int(_get_message_time(index).timestamp()),
        "gildings": {},
        "id": id_,
        "link_id": f"t3_{index // 40:06x}",
        "name": f"t1_{id_}",
        "parent_id": f"t1_j{index:06x}",
        "permalink": f"/r/commuting/comments/{index // 40:06x}/the_new_tram_line/{id_}/",
        "retrieved_on": 1_700_000_000 + index,
        "score": index % 17,
        **dict.fromkeys(("can_gild", "no_follow", "send_replies"), True),
        "subreddit": "commuting",
        "subreddit_id": "t5_2qh1i",
        "subreddit_type": "public",
    }
    return _encode_json(comment)


def build_mastodon_status(index: int, text: str) -> bytes:
    """A status of about 2 KB, with HTML. One in five is a boost, and one in ten has a content warning."""
    link = r'<a href="https://social.example/tags/\1" class="mention hashtag" rel="tag">#<span>\1</span></a>'
    content = _HASHTAG.sub(link, html.escape(text).replace("&#x27;", "&#39;"))
    content = "<p>" + content.replace("\n\n", "</p><p>").replace("\n", "<br />") + "</p>"
    if index % 5 == 0:
        return _encode_json(_build_toot(index, "") | {"reblog": _build_toot(index + 10**9, content)})
    return _encode_json(_build_toot(index, content))


def build_amazon_review(index: int, text: str) -> bytes:
    """A review in the 2023 edition. Its title is the start of the text."""
    review = {
        "rating": float(index % 5 + 1),
        "title": " ".join(text.split()[:4]),
        "text": text.replace('"', "&#34;").replace("\n", "<br />").replace(". ", ".<br /><br />", index % 2),
        "images": [],
        "asin": f"B{index % 9973:09X}",
        "parent_asin": f"B{index % 997:09X}",
        "user_id": f"A{index * 7919:027X}",
        "timestamp": int(_get_message_time(index).timestamp() * 1000),
        "helpful_vote": index % 17,
        "verified_purchase": True,
    }
    return _encode_json(review)


def build_debezium_change(index: int, text: str) -> bytes:
    """A PostgreSQL change event without a schema. One in ten is an update, and one in fifty a delete."""
    milliseconds = int(_get_message_time(index).timestamp() * 1000)
    row = {"id": index + 1, "shop_id": index % 997, "rating": index % 5 + 1, "body": text}
    row["created_at"] = _format_time(index)
    operation = "d" if is_deletion(index) else "u" if index % 10 == 0 else "c"
    source = {"version": "3.3.1.Final", "connector": "postgresql", "name": "shop", "ts_ms": milliseconds}
    source |= {"snapshot": "false", "db": "shop", "sequence": f'["{index * 320}","{index * 320 + 56}"]'}
    source |= {"schema": "public", "table": "reviews", "txId": index, "lsn": index * 320 + 56, "xmin": None}
    rows = {"before": None if operation == "c" else row, "after": None if operation == "d" else row}
    return _encode_json(rows | {"source": source, "transaction": None, "op": operation, "ts_ms": milliseconds + 180})


def build_support_ticket(index: int, text: str) -> bytes:
    """A message of no known format, for TICKET_OPTIONS."""
    ticket = {"number": f"T-{index}", "opened": _format_time(index), "channel": "web", "tags": ["billing", "web"]}
    ticket["survey"] = {"stars": index % 5 + 1, "remark": text}
    customer = {"account": index * 31, "plan": "standard", "region": "eu-west"}
    return _encode_json({"type": "survey.answered", "ticket": ticket, "customer": customer})


def build_invalid_message(index: int, text: str) -> bytes:
    """Return a message that is rejected. There are seven kinds, so every tenth index still covers them all."""
    valid_message = build_plain_message(index, text)
    kinds = (
        valid_message[: len(valid_message) // 2],
        valid_message[:-2] + b'\xff"}',
        _encode_json({"id": str(index), "remark": text}),
        _encode_json({"id": str(index), "text": index}),
        _encode_json([index, text]),
        b"\x00\x00\x00\x00\x2a\x50" + text.encode(),
        valid_message[:-1] + b',"thread":' + b"[" * 200 + b"]" * 200 + b"}",
    )
    return kinds[index % len(kinds)]


def _encode_json(message: object) -> bytes:
    return json.dumps(message, ensure_ascii=False, separators=(",", ":")).encode()


def _get_message_time(index: int) -> datetime:
    return _START_TIME + index * _MESSAGE_INTERVAL


def _format_time(index: int) -> str:
    return _get_message_time(index).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _build_x_post(index: int, text: str) -> dict[str, Any]:
    id_ = str(_FIRST_ID + index * 4096)
    counts = ("retweet", "reply", "like", "quote", "bookmark", "impression")
    post = {
        "author_id": str(2932073061 + index * 31),
        "conversation_id": id_,
        "created_at": _format_time(index),
        "edit_history_tweet_ids": [id_],
        "entities": {"hashtags": [{"start": 12, "end": 20, "tag": "commute"}]},
        "id": id_,
        "lang": "en",
        "possibly_sensitive": False,
        "public_metrics": {f"{key}_count": index % 17 for key in counts},
        "text": text[:_MAX_SHORT_POST_LENGTH],
    }
    return post | {"note_tweet": {"text": text}} if len(text) > _MAX_SHORT_POST_LENGTH else post


def _build_x_user(index: int) -> dict[str, Any]:
    return {"id": str(2932073061 + index * 31), "name": f"Orla Vennick {index % 997} 🌿", "username": f"orla_{index:x}"}


def _build_toot(index: int, content: str) -> dict[str, Any]:
    id_ = str(105860000000000000 + index * 65536)
    profile_url = f"https://social.example/@orla_{index:x}"
    image_url = f"https://files.social.example/accounts/{index:09}/original/{index * 7919:016x}.png"
    account = {
        "id": str(2932073061 + index * 31),
        **dict.fromkeys(("username", "acct"), f"orla_{index:x}"),
        "display_name": f"Orla Vennick {index % 997} 🌿",
        **dict.fromkeys(("locked", "bot", "discoverable", "indexable", "group"), False),
        "created_at": "2020-03-04T00:00:00.000Z",
        "note": "<p>Gardener, night-bus regular and keeper of two loud cats. Views are my own.</p>",
        **dict.fromkeys(("url", "uri"), profile_url),
        **dict.fromkeys(("avatar", "avatar_static", "header", "header_static"), image_url),
        **{f"{key}_count": index % 9973 for key in ("followers", "following", "statuses")},
        "last_status_at": "2021-03-09",
        "emojis": [],
        "fields": [{"name": "Town", "value": "Fennimark Harbour", "verified_at": None}],
    }
    return {
        "id": id_,
        "created_at": _format_time(index),
        **dict.fromkeys(("in_reply_to_id", "in_reply_to_account_id")),
        "sensitive": False,
        "spoiler_text": "Transport news" if index % 10 == 3 else "",
        "visibility": "public",
        "language": "en",
        **dict.fromkeys(("uri", "url"), f"{profile_url}/{id_}"),
        **{f"{key}_count": index % 17 for key in ("replies", "reblogs", "favourites")},
        "edited_at": None,
        "content": content,
        "reblog": None,
        "account": account,
        **dict.fromkeys(("media_attachments", "mentions", "tags", "emojis"), ()),
        **dict.fromkeys(("card", "poll")),
    }


def _build_status(index: int, text: str, extended: bool, photo: bool) -> dict[str, Any]:
    id_ = _FIRST_ID + index * 4096
    entities = {
        "hashtags": [{"text": "commute", "indices": [12, 20]}],
        "urls": [],
        "user_mentions": [
            {"screen_name": "quillby", "name": "Quillby", "id": 24577, "id_str": "24577", "indices": [0, 8]}
        ],
        "symbols": [],
    }
    status: dict[str, Any] = {
        "created_at": _get_message_time(index).strftime("%a %b %d %H:%M:%S +0000 %Y"),
        "id": id_,
        "id_str": str(id_),
        "text": f"{text[:115]}… https://t.co/{index:010x}" if extended else text,
        "source": '<a href="https://client.example/download" rel="nofollow">Client for Android</a>',
        "truncated": extended,
        **dict.fromkeys(f"in_reply_to_{key}" for key in ("status_id", "status_id_str", "user_id", "user_id_str")),
        "in_reply_to_screen_name": None,
        "user": _build_user(index),
        **dict.fromkeys(("geo", "coordinates", "place", "contributors")),
        "is_quote_status": False,
        **dict.fromkeys(("quote_count", "reply_count", "retweet_count", "favorite_count"), index % 17),
        "entities": entities,
        **dict.fromkeys(("favorited", "retweeted"), False),
        "filter_level": "low",
        "lang": "en",
    }
    media = {"media": [_build_photo(id_)]} if photo else {}
    entity_fields = {"entities": entities | media} | ({"extended_entities": media} if photo else {})
    if extended:
        return status | {"extended_tweet": {"full_text": text, "display_text_range": [0, len(text)], **entity_fields}}
    return status | entity_fields


def _build_user(index: int) -> dict[str, Any]:
    id_ = 2932073061 + index * 31
    images = f"img.example/profile_images/{id_}/{index:08x}_normal.jpg"
    return {
        "id": id_,
        "id_str": str(id_),
        "name": f"Orla Vennick {index % 997} 🌿",
        "screen_name": f"orla_{index:x}",
        "location": "Fennimark Harbour",
        "url": None,
        "description": "Gardener, night-bus regular and keeper of two loud cats. Views are my own.",
        "translator_type": "none",
        **dict.fromkeys(("protected", "verified", "geo_enabled", "contributors_enabled", "is_translator"), False),
        **{f"{key}_count": index % 9973 for key in ("followers", "friends", "listed", "favourites", "statuses")},
        "created_at": "Tue Mar 04 08:00:00 +0000 2014",
        **dict.fromkeys(("utc_offset", "time_zone", "lang", "following", "follow_request_sent", "notifications")),
        **{
            f"profile_{key}_color": "C0DEED" for key in ("background", "link", "sidebar_border", "sidebar_fill", "text")
        },
        **dict.fromkeys(("profile_background_image_url", "profile_background_image_url_https"), ""),
        **dict.fromkeys(("profile_background_tile", "default_profile", "default_profile_image"), False),
        "profile_use_background_image": True,
        "profile_image_url": f"http://{images}",
        "profile_image_url_https": f"https://{images}",
        "profile_banner_url": f"https://img.example/profile_banners/{id_}/1599299725",
    }


def _build_photo(id_: int) -> dict[str, Any]:
    widths = {"thumb": 150, "small": 680, "medium": 1200, "large": 2048}
    return {
        "id": id_ + 1,
        "id_str": str(id_ + 1),
        "indices": [96, 119],
        "media_url": f"http://img.example/media/{id_:x}.jpg",
        "media_url_https": f"https://img.example/media/{id_:x}.jpg",
        "url": f"https://t.co/{id_ % 16**10:010x}",
        "display_url": f"pic.example/{id_ % 16**10:010x}",
        "expanded_url": f"https://posts.example/status/{id_}/photo/1",
        "type": "photo",
        "sizes": {name: {"w": width, "h": width * 3 // 4, "resize": "fit"} for name, width in widths.items()},
    }
