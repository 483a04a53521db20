"""The selection of texts for a second opinion by language."""

import pytest

from moodwire.inference.language_routing import LanguageRouter
from moodwire.model.language_detection import is_language_tag, load_frequencies

ENGLISH = "the parcel was there when we came home"
SPANISH = "No me gusta nada este producto"
DUTCH = "Dit is een heel slecht product en ik wil mijn geld terug"
JAPANESE = "今日はとても楽しかった"


@pytest.mark.parametrize(
    ("text", "tag", "languages", "expected"),
    [
        (DUTCH, None, "nl", True),
        (DUTCH, "und", "nl", True),
        (DUTCH, None, "en de", False),
        (JAPANESE, None, "ja", True),
        (JAPANESE, None, "zh", False),
        ("สินค้าดีมาก", "th-TH", "th", True),
        (DUTCH, "af,NLD", "nl", True),
        (DUTCH, "de", "nl", False),
        (DUTCH, "en", "nl", False),
        (DUTCH, "en", "en nl", True),
        (JAPANESE, "en", "en nl", False),
        # These are `unknown` for another cause than their language.
        ("@acme", None, "en ar", False),
        ("@acme", "en", "en", False),
        (ENGLISH, None, "en", False),
    ],
)
def test_unknown_text_selection(text, tag, languages, expected):
    router = LanguageRouter(frozenset(languages.split()), ("en",))
    assert router.select_unknown_texts([text], [tag]).tolist() == [expected]


@pytest.mark.parametrize(
    ("text", "tag", "model_languages", "languages", "expected"),
    [
        ("😀", None, "en es", "en es nl", True),
        ("😀", None, "en es", "en", False),
        ("😀", "en", "en es", "en", True),
        (ENGLISH, None, "en", "nl", False),
        (ENGLISH, None, "en es", "en", True),
        (ENGLISH, None, "en es", "es", False),
        (ENGLISH, "es", "en es", "en", False),
        (SPANISH, "und", "en es", "en pt", False),
        (SPANISH, "es-MX", "en es", "es", True),
        (SPANISH, "en", "en es", "en", False),
        ("สินค้าดีมาก", None, "en th", "en", False),
        (DUTCH, None, "en mis", "nl", True),
        (DUTCH, None, "en mis", "en", False),
        ("สินค้าดีมาก", "th", "mis", "th", True),
    ],
)
def test_labelled_text_selection(text, tag, model_languages, languages, expected):
    router = LanguageRouter(frozenset(languages.split()), tuple(model_languages.split()))
    assert router.select_labelled_texts([text], [tag]).tolist() == [expected]


def test_empty_batch_selects_nothing():
    router = LanguageRouter(frozenset({"en", "nl"}), ("en", "es"))
    assert router.select_unknown_texts([], []).tolist() == router.select_labelled_texts([], []).tolist() == []


def test_every_detectable_language_is_valid_tag():
    assert all(map(is_language_tag, load_frequencies()[0]))
