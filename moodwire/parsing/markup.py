"""Removes the markup that formats put in their texts.

Each function runs in linear time, and returns a value that is not a string unchanged.
"""

import html
import re
from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache
from html.entities import html5
from typing import Any

BLOCK_TAG_NAMES = ("p", "div", "li", "ul", "ol", "blockquote", "pre", "h1", "h2", "h3", "h4", "h5", "h6")

# The semicolon is required: html.unescape alone would replace "&copy" in a URL's query string.
_ENTITY = re.compile(r"&(#[0-9]{1,7};|#[xX][0-9a-fA-F]{1,6};|[A-Za-z][A-Za-z0-9]{1,31};)")
_LINE_BREAK_TAG = re.compile(r"<br\s*+/?>", re.IGNORECASE)
_BLOCK_TAG = re.compile(rf"</?(?:{'|'.join(BLOCK_TAG_NAMES)})\b[^<>]*+>", re.IGNORECASE)
_ANY_TAG = re.compile(r"</?[A-Za-z][^<>]*+>")
_ATTACHMENT = re.compile(r"\[\[(?:VIDEOID|ASIN):[^][]*+]]")
# Mastodon's link to a quoted post, for clients that cannot display the quote.
_QUOTE_LINK = re.compile(r'\A<p class="quote-inline">.*?</p>', re.DOTALL)


class Markup(IntEnum):
    """The markup in a format's text. Each kind but NONE includes HTML entities."""

    NONE = 0
    ENTITIES = 1
    REVIEW = 2  # Also <br /> and Amazon's attachments. Other tags are text.
    HTML = 3  # It applies only to the body. A title is plain text.


def unescape_entities(text: Any) -> Any:
    """Replace HTML entities: 'Fish &amp; chips' becomes 'Fish & chips'."""
    if type(text) is not str or "&" not in text:
        return text
    segments = _ENTITY.split(text)
    segments[1::2] = map(_resolve_entity, segments[1::2])
    return "".join(segments)


@lru_cache(maxsize=1024)  # A repeated entity then costs no Python call.
def _resolve_entity(name: str) -> str:
    """Return the text of an entity. `name` excludes the ampersand."""
    return html.unescape(f"&{name}") if name[0] == "#" else html5.get(name, f"&{name}")


def _strip_review_markup(text: Any) -> Any:
    if type(text) is not str:
        return text
    text = unescape_entities(_LINE_BREAK_TAG.sub("\n", text) if "<" in text else text)
    return _ATTACHMENT.sub("", text) if "[[" in text else text


def _strip_html(text: Any) -> Any:
    """Convert HTML to text: '<p>Hi <a href="...">@joss</a></p>' becomes 'Hi @joss'."""
    if type(text) is not str:
        return text
    text = _BLOCK_TAG.sub("\n", _LINE_BREAK_TAG.sub("\n", _QUOTE_LINK.sub("", text)))
    return unescape_entities(_ANY_TAG.sub("", text)).strip()


CONVERTER_BY_MARKUP: dict[Markup, Callable[[Any], Any]] = {
    Markup.NONE: lambda text: text,
    Markup.ENTITIES: unescape_entities,
    Markup.REVIEW: _strip_review_markup,
    Markup.HTML: _strip_html,
}
