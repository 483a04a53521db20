"""The rewrites of text normalization, other than mojibake and hashtags. Each takes linear time."""

import re
import unicodedata
from functools import cache

# Mathematical, letterlike, enclosed, superscript and small capital letters, and ligatures.
_STYLED_RANGES = [(0x262, 0x2B8), (0x2E1, 0x2E3), (0x1D00, 0x1DBF), (0x2102, 0x2149), (0x249C, 0x24E9),
                  (0xA730, 0xA731), (0xFB00, 0xFB06), (0x1D400, 0x1D7FF), (0x1F130, 0x1F189)]  # fmt: skip
_LETTER_NAME_PATTERN = re.compile(r"(?:LATIN (?:CAPITAL |SMALL )?LETTER|LETTER SMALL CAPITAL) ([A-Z])$")
_LINE_MARKS = [0x332, 0x333, 0x335, 0x336, 0x35F]  # Underlining and strikethrough.
_SMALL_CAPITAL_SUBSTITUTES = {ord("ғ"): "f", ord("ǫ"): "q"}
AMBIGUOUS_LETTERS = "ℹⓂ🅰🅱🅾🅿ғǫ"  # These are replaced only in a text that has other styled letters.

COMBINING_RANGES = [(0x300, 0x36F), (0x1161, 0x11C2), (0x3099, 0x309A)]  # Accents, Hangul jamo and kana voicing marks.
_COMBINING_CLASS = "".join(f"{chr(first)}-{chr(last)}" for first, last in COMBINING_RANGES)
# Composition sorts a run of marks, which can take quadratic time, so it is applied to chunks.
_CHUNK_PATTERN = re.compile(f".{{1,200}}[{_COMBINING_CLASS}]{{0,8}}", re.DOTALL)

_ESCAPE_PATTERN = re.compile(r"<U\+((?:000[0-9A-F]|0010|[0-9A-F]?)[0-9A-F]{4})>", re.IGNORECASE)
MAX_SHORTCODE_LENGTH = 60
_SHORTCODE_PATTERN = re.compile(rf"(:(?<!\d:)[\w+-]{{1,{MAX_SHORTCODE_LENGTH}}}+:)(?![^\W_])", re.ASCII)

_INLINE_TAGS = "b|i|u|s|strike|url|email|color|size|font|spoiler|noparse|sub|sup"
_BLOCK_TAGS = r"h[1-6]|hr|p|list|olist|ul|ol|li|\*|code|center|left|right|table|tr|th|td|img"
# The arguments start with "=" or contain one, so that "[i think]" remains text.
_TAG_END = r"(?:(?: \w++)?=[^\[\]\n]*+)?\]"
_INLINE_TAG_PATTERN = re.compile(rf"\[/?(?=[a-z*])(?:{_INLINE_TAGS}){_TAG_END}", re.IGNORECASE)
_BLOCK_TAG_PATTERN = re.compile(rf"\[/?(?=[a-z*])(?:{_BLOCK_TAGS}){_TAG_END}", re.IGNORECASE)

_QUOTE_TAG_PATTERN = re.compile(rf"(\[/?quote{_TAG_END}|</?blockquote\b[^<>]*+>)", re.IGNORECASE)
_QUOTE_MARKER = "(?:>|&gt;)"
# Not an emoticon (">:(", ">_<"), a comparison (">3 hours") or a Reddit spoiler (">!").
_QUOTED_LINE_PATTERN = re.compile(rf"^ {{0,3}}(?:{_QUOTE_MARKER} *+)++(?![\d:;._<=!]|&lt;).*", re.MULTILINE)
# Consecutive lines with no space after the marker are the author's own story.
_GREENTEXT_PATTERN = re.compile(rf"^{_QUOTE_MARKER}[^\W\d_].*+\n{_QUOTE_MARKER}[^\W\d_]", re.MULTILINE)

UNTICKED_BOXES = "☐□▢◻⬜"
_TICKED_BOXES = "☑☒✅✔✓🗹■▣◼⬛"
_TICKED_BOX_PATTERN = re.compile(rf"[{_TICKED_BOXES}]|\[[xX]\]")
_UNTICKED_OPTION_PATTERN = re.compile(rf"(?:[{UNTICKED_BOXES}]|\[ \])(?:[^{_TICKED_BOXES}\[\n]++|\[(?![xX]\]))*+")

# A line that introduces what follows, a handle or a URL is not a statement. A word or an emoji is.
_INTRODUCTION_PATTERN = re.compile(r"^.*:[ \r]*+$|@\w++|https?://\S++|</?\w[^<>]*+>", re.MULTILINE)
_STATEMENT_PATTERN = re.compile(r"[^\W\d_]|\d/\d|[:;]-?[()]|[\u2600-\u27bf\U0001f000-\U0001faff]")


def _get_plain_letters(character: str) -> str | None:
    plain = unicodedata.normalize("NFKC", character).strip("()")
    if plain.isascii() and plain.isalnum():
        return plain
    match = _LETTER_NAME_PATTERN.search(unicodedata.name(character, ""))
    return match and match[1].lower()


PLAIN_LETTERS = (
    dict.fromkeys(_LINE_MARKS, "")
    | _SMALL_CAPITAL_SUBSTITUTES
    | {
        code_point: letters
        for first, last in _STYLED_RANGES
        for code_point in range(first, last + 1)
        if chr(code_point) not in "™℠№℡℻" and (letters := _get_plain_letters(chr(code_point)))
    }
)


def decode_escapes(text: str) -> str:
    """Decode the escapes that R writes, which may be surrogate pairs.

    >>> decode_escapes("don<U+2019>t <U+0001F621><U+D83D><U+DE21>")
    'don’t 😡😡'
    """
    segments = _ESCAPE_PATTERN.split(text)
    segments[1::2] = [chr(int(digits, 16)) for digits in segments[1::2]]
    return "".join(segments).encode("utf-16", "surrogatepass").decode("utf-16", "ignore")


def replace_styled_letters(text: str) -> str:
    """Replace styled letters with plain ones. Unlike NFKC, this leaves symbols such as "…" and "™" unchanged.

    >>> replace_styled_letters("𝗪𝗼𝗿𝘀𝘁 ᴅᴀʏ ⓔⓥⓔⓡ™…")
    'Worst day ever™…'
    """
    return text.translate(PLAIN_LETTERS)


def compose_accents(text: str) -> str:
    """Convert `text` to NFC."""
    return "".join([unicodedata.normalize("NFC", chunk) for chunk in _CHUNK_PATTERN.findall(text)])


def replace_shortcodes(text: str) -> str:
    """Replace the emoji shortcodes of GitHub, Slack, Discord and Unicode's names.

    >>> replace_shortcodes(":tada::+1::skin-tone-2: :no_such_emoji:")
    '🎉👍 :no_such_emoji:'
    """
    segments = _SHORTCODE_PATTERN.split(text)
    segments[1::2] = map(_load_emoji_by_shortcode().get, segments[1::2], segments[1::2], strict=True)
    return "".join(segments)


@cache
def _load_emoji_by_shortcode() -> dict[str, str]:
    import emoji  # Imported lazily, because it loads a large table.

    emoji_by_shortcode = {f":skin-tone-{tone}:": "" for tone in range(1, 7)}
    for characters, fields in emoji.EMOJI_DATA.items():
        if fields["status"] <= emoji.STATUS["fully_qualified"]:
            emoji_by_shortcode.setdefault(fields["en"], characters)
            emoji_by_shortcode |= dict.fromkeys(fields.get("alias", ()), characters)
    return emoji_by_shortcode


def strip_bbcode(text: str) -> str:
    """Delete inline tags, and replace block tags with a line break. `remove_quotes` handles [quote].

    >>> strip_bbcode("[h1]Verdict[/h1]not [b]good[/b] [i think]").splitlines()
    ['', 'Verdict', 'not good [i think]']
    """
    return _BLOCK_TAG_PATTERN.sub("\n", _INLINE_TAG_PATTERN.sub("", text))


def remove_quotes(text: str) -> str:
    """Remove quote elements and lines that start with ">", unless the author wrote nothing else."""
    segments = _QUOTE_TAG_PATTERN.split(text)
    own_segments = segments[:1]
    depth = 0
    for tag, segment in zip(segments[1::2], segments[2::2], strict=True):
        depth = max(depth - 1, 0) if tag[1] == "/" else depth + 1
        if not depth:
            own_segments.append(segment)
    own_text = "\n".join(own_segments)
    if not _GREENTEXT_PATTERN.search(own_text):
        own_text = _QUOTED_LINE_PATTERN.sub("", own_text)
    return own_text if not depth and _has_statement(own_text) else "\n".join(segments[::2])


def remove_unticked_options(text: str) -> str:
    """Remove each unticked option of a checklist, and the ticks. Without any tick, the boxes are only bullets.

    >>> remove_unticked_options("Price ☐ Fair ☑ High").split()
    ['Price', 'High']
    """
    own_text, tick_count = _TICKED_BOX_PATTERN.subn("\n", _UNTICKED_OPTION_PATTERN.sub("", text))
    return own_text if tick_count and _has_statement(own_text) else text


def _has_statement(text: str) -> bool:
    return bool(_STATEMENT_PATTERN.search(_INTRODUCTION_PATTERN.sub("", text)))
