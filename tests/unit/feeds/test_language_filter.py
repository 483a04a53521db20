import pytest

from moodwire.feeds.jetstream import create_post_filter
from moodwire.parsing.message_schema import Post


@pytest.mark.parametrize(
    ("option", "declared_tags", "expected"),
    [
        ("no", ["nb"], True),
        ("nb", ["nn-NO"], True),
        ("en_GB", ["en"], True),
        ("en", ["de", "en_US"], True),
        ("ENG", ["en"], True),
        ("he", ["iw"], True),
        ("und", ["und"], True),
        ("und", ["en"], False),
        ("no", ["da"], False),
        ("en", None, False),
    ],
)
def test_language_filter_normalizes_tags(option, declared_tags, expected):
    assert create_post_filter([], [option])(Post("hello", lang=declared_tags)) is expected
