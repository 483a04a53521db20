import time

import pytest

from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.errors import MoodwireError, UnreachableError
from moodwire.schema_registry import client, decoding, schema_cache
from moodwire.schema_registry.client import SchemaRegistryClient, UnusableSchemaError
from moodwire.schema_registry.schema_cache import SchemaCache, SchemaRequest
from moodwire_cli.demo.local_broker import find_free_port
from moodwire_cli.options import load_settings
from tests.support.certificates import CertificateAuthority
from tests.support.registries import MockRegistry, encode_schema_prefix, to_guid_prefix
from tests.support.schemas import POST_SCHEMA
from tests.support.servers import TokenEndpoint, serve_in_background

TOPIC = "posts"
KEY = encode_schema_prefix(1)[1:], TOPIC


def create_client(url, **settings):
    prefixed_settings = {f"schema_registry_{name}": value for name, value in settings.items()}
    return SchemaRegistryClient(load_settings(SchemaRegistrySettings, schema_registry_url=url, **prefixed_settings))


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ((503, {}), "HTTP 503"),
        ((429, {}), "HTTP 429"),
        ((401, {}), "rejected the credentials"),
        ((403, {"error_code": 40301}), "rejected the credentials"),
        ((404, b"<html>Not found</html>"), "HTTP 404; check --schema-registry-url"),
        ((302, {}), "HTTP 302"),
        ((200, b"<html>Sign in</html>"), "returned no schema"),
    ],
)
def test_error_response_raises_unreachable(registry, response, expected):
    registry.forced_response = response
    with pytest.raises(UnreachableError, match=expected):
        create_client(registry.url).fetch_schema(*KEY)


def test_timeout_and_connection_failure_raise_unreachable(registry, monkeypatch):
    monkeypatch.setattr(client, "_TIMEOUT_SECONDS", 0.05)
    registry.delay_seconds = 0.3
    for url, reason in ((registry.url, "TimeoutError"), (f"http://127.0.0.1:{find_free_port()}", "Connection refused")):
        with pytest.raises(UnreachableError, match=f"is unreachable: {reason}"):
            create_client(url).fetch_schema(*KEY)


def test_blocking_deserializer_times_out_with_last_error(registry, decode, monkeypatch):
    monkeypatch.setattr(decoding, "REGISTRY_TIMEOUT_SECONDS", 0.1)
    registry.forced_response = (503, {})
    with pytest.raises(UnreachableError, match="HTTP 503"):
        decode(encode_schema_prefix(1) + b"\0")


def test_password_file_is_read_for_each_request(registry, tmp_path):
    registry.add_schema(POST_SCHEMA)
    password_file = tmp_path / "password"
    password_file.write_text("old\n")
    registry_client = create_client(registry.url, username="me", password_file=password_file)
    registry.required_authorization = "Basic bWU6bmV3"
    with pytest.raises(UnreachableError, match="rejected the credentials"):
        registry_client.fetch_schema(*KEY)
    password_file.write_text("new\n")
    assert "Post" in registry_client.fetch_schema(*KEY).text


def test_bearer_token_and_custom_headers_are_sent(registry):
    registry.add_schema(POST_SCHEMA)
    registry.required_authorization = "Bearer s3cret"
    assert create_client(registry.url, token="s3cret", header=["target-sr-cluster=lsrc-1"]).fetch_schema(*KEY)
    assert registry.requests[-1][1]["target-sr-cluster"] == "lsrc-1"
    with pytest.raises(UnreachableError, match="token contains") as raised:
        create_client(registry.url, token="s3cret\nmore").fetch_schema(*KEY)
    assert "s3cret" not in str(raised.value)


def test_oauth_with_private_ca(tmp_path):
    authority = CertificateAuthority(tmp_path, "authority")
    *_, key_store = authority.issue_certificate("registry")
    with MockRegistry(key_store) as registry, serve_in_background(TokenEndpoint(key_store)) as endpoint:
        registry.add_schema(POST_SCHEMA)
        with pytest.raises(UnreachableError, match="is not trusted"):
            create_client(registry.url, token="s3cret").fetch_schema(*KEY)
        assert not registry.requests
        endpoint.secrets["me"] = "s3cret"
        oauth_settings = {
            "cafile": authority.certificate_path,
            "oauth_token_url": endpoint.url,
            "oauth_client_id": "me",
        }
        registry_client = create_client(registry.url, **oauth_settings, oauth_client_secret="s3cret")
        assert registry_client.fetch_schema(*KEY) == registry_client.fetch_schema(*KEY)
        assert len(endpoint.tokens) == 1
        assert registry.requests[-1][1]["Authorization"] == f"Bearer {endpoint.tokens[0]}"
        with pytest.raises(UnreachableError, match="rejected client me"):
            create_client(registry.url, **oauth_settings, oauth_client_secret="wrong").fetch_schema(*KEY)


@pytest.mark.parametrize(
    ("url", "settings", "expected"),
    [
        ("https://me:s3cret@127.0.0.1", {}, "with no user or password"),
        (None, {"token": "s3cret"}, "only used with --schema-registry-url"),
        ("http://127.0.0.1", {"username": "me"}, "MOODWIRE_SCHEMA_REGISTRY_PASSWORD or .* is needed"),
        (
            "http://127.0.0.1",
            {"username": "me", "password": "s3cret", "token": "s3cret"},
            "only one authentication method",
        ),
        ("http://127.0.0.1", {"token": "s3cret", "token_file": "a"}, "not both"),
        ("http://127.0.0.1", {"token_file": "s3cret"}, "cannot read its file"),
        ("http://127.0.0.1", {"cafile": "missing.pem"}, "--schema-registry-cafile: cannot read"),
    ],
)
def test_invalid_settings_raise_without_secrets(url, settings, expected):
    with pytest.raises(MoodwireError, match=expected) as raised:
        create_client(url, **settings)
    assert "s3cret" not in str(raised.value)


def test_incompatible_subject_is_not_retriable(registry):
    registry.forced_response = (409, {"error_code": 409})
    with pytest.raises(MoodwireError, match="under subject out-value: it is not compatible") as raised:
        create_client(registry.url).register_schema("out-value", POST_SCHEMA)
    assert not isinstance(raised.value, UnreachableError)


def test_unknown_guid_is_unusable(registry):
    with pytest.raises(UnusableSchemaError):
        create_client(registry.url).fetch_schema(to_guid_prefix(encode_schema_prefix(1))[1:], TOPIC)


def test_cached_rejection_applies_only_to_earlier_records(registry):
    cache = SchemaCache(create_client(registry.url))
    early_request = SchemaRequest(KEY, time.monotonic())
    assert cache.resolve_requests([early_request], 30)[early_request].reason == "unknown_schema"
    registry.add_schema(POST_SCHEMA)
    assert cache.resolve_requests([early_request], 30)[early_request].reason == "unknown_schema"
    assert len(registry.requests) == 1
    late_request = SchemaRequest(KEY, time.monotonic())
    assert callable(cache.resolve_requests([late_request], 30)[late_request])


def test_unknown_ids_are_rate_limited_and_evict_no_schema(registry, monkeypatch):
    monkeypatch.setattr(schema_cache, "MAX_SCHEMAS", 3)
    cache = SchemaCache(create_client(registry.url))
    start_time = time.monotonic()
    cached_request = SchemaRequest((registry.add_schema(POST_SCHEMA)[1:], TOPIC), start_time)
    cache.resolve_requests([cached_request], 30)
    cache.resolve_requests(
        [SchemaRequest((encode_schema_prefix(number)[1:], TOPIC), start_time) for number in range(2, 10_000)], 0.5
    )
    assert len(registry.requests) <= 1 + (time.monotonic() - start_time) * schema_cache.LOOKUPS_PER_SECOND
    assert len(cache._rejections) <= 3
    assert len(cache._queue) <= 40
    registry.forced_response = (503, {})
    assert cached_request in cache.resolve_requests([cached_request], 0)


def test_cache_evicts_least_recently_used_schema(registry, monkeypatch):
    monkeypatch.setattr(schema_cache, "MAX_SCHEMAS", 2)
    cache = SchemaCache(create_client(registry.url))
    first, second, third = (SchemaRequest((registry.add_schema(POST_SCHEMA)[1:], TOPIC), 0) for _ in range(3))
    for request in (first, second, first, third):
        cache.resolve_requests([request], 30)
    registry.forced_response = (503, {})
    assert cache.resolve_requests([first, second, third], 0).keys() == {first, third}
