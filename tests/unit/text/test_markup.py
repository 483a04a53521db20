import html
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moodwire.text.scanner import tokenize_texts

FRAGMENTS = [*"<>/&#;\\*_~[]()!= xu3é", "p", "b", "amp", "lt", "style", "\\ud83d", "\\ude0d", "&#x", "39", "<!"]
markup_texts = st.lists(st.sampled_from(FRAGMENTS), max_size=60).map("".join)


def get_tokens(text, remove_markup=True):
    return tokenize_texts([text], remove_markup).hashes.tolist()


@pytest.mark.parametrize(
    ("markup_text", "expected_text"),
    [
        ("I don&#39;t love it", "I don't love it"),
        ("don&#x2019;t, won&rsquo;t, can&apos;t, isn&amp;#39;t", "don't, won't, can't, isn't"),
        ("fish &amp; chips &lt;3 caf&eacute;&nbsp;&#128525;", "fish & chips <3 café 😍"),
        ("<p>Lovely kettle</p><br /><br />", "Lovely kettle"),
        ("one<BR>two</li><li>three&lt;br/&gt;four", "one two three four"),
        ('<span class="review">Gr<b>ea</b>t</span> <a href="/x?a=1&b=2">value</a>', "Great value"),
        ("<!-- SC_OFF --><style>p { color: red }</style><blockquote>fine</blockquote>", "fine"),
        ("**Great value** [see photo](https://example.com/p) ![a lid](/lid.png)", "Great value see photo a lid"),
        ("*so* __very__ ***good***, ~~no~~ **_really_**!", "so very good, no really!"),
        (r"It isn\'t \"good\", and won\\\'t be", "It isn't \"good\", and won't be"),
        (r"don\u2019t\ngo \ud83d\ude0d \ud83d", "don't go 😍"),
    ],
)
def test_markup_is_removed(markup_text, expected_text):
    assert get_tokens(markup_text) == get_tokens(expected_text, remove_markup=False)


@pytest.mark.parametrize(
    "text",
    [
        "love it <3 </3 >:(",
        "ready in < 5 min, and > 2 left",
        "<sigh> if a<b then bad else c>d",
        "AT&T, Q&A; R&D &c; &#; &#99999999;",
        "f**k this sh*t, 5* food, *****, 2 * 3 * 4 :*",
        "@_ann_ snake_case_name -_- ^_^",
        "[sic](so bad) [deleted] (fine)",
        "meh :\\ \\o/ \\user",
    ],
)
def test_text_resembling_markup_is_preserved(text):
    assert get_tokens(text) == get_tokens(text, remove_markup=False)


@given(st.text(st.characters(codec="utf-8", min_codepoint=1, exclude_characters="&\\")))
def test_escaping_does_not_change_tokens(text):
    numeric_entities = "".join(f"&#{ord(character)};" for character in text)
    assert get_tokens(html.escape(text)) == get_tokens(numeric_entities) == get_tokens(text)
    if text.isprintable():
        assert get_tokens(json.dumps(text)[1:-1]) == get_tokens(text)


@given(st.lists(markup_texts, max_size=5))
def test_stripping_is_batch_independent_and_preserves_utf8(texts):
    batch = tokenize_texts(texts)
    assert batch.hashes.tolist() == [token for text in texts for token in get_tokens(text)]
    assert len(batch.get_token_strings()) == len(batch.hashes)


@pytest.mark.parametrize("unit", ["<", "<a ", "<style>", "[a](", "](", "&amp;", "amp;", "&#0", "\\", " *a", "<!"])
def test_long_unclosed_markup_preserves_following_text(unit):
    assert get_tokens(f"&{unit * 250_000} good")[-1] == get_tokens("good")[0]
