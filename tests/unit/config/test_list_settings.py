import pytest

from moodwire.config.kafka import ClusterSettings, SchemaRegistrySettings


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("Accept=a/b,c/d", ["Accept=a/b,c/d"]),
        ("Cache-Control=no-cache, max-age=0", ["Cache-Control=no-cache, max-age=0"]),
        (r"baggage=a=1\,b=2", ["baggage=a=1,b=2"]),
        ("cluster=one,pool=two,", ["cluster=one", "pool=two"]),
    ],
)
def test_registry_header_may_contain_comma(value, expected):
    settings = SchemaRegistrySettings(schema_registry_url="http://127.0.0.1", schema_registry_header=[value])
    assert settings.schema_registry_header == expected


def test_name_value_pairs_are_split_only_before_a_name():
    assert ClusterSettings(client_option="a=1, b=x,y,c=3").client_option == ["a=1", "b=x,y", "c=3"]
