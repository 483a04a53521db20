import types

import pytest

from moodwire import http_client
from moodwire.errors import MoodwireError, UnreachableError
from moodwire.kafka.auth import security
from moodwire.kafka.scan import get_offset_range
from moodwire_cli.demo.local_broker import find_free_port
from tests.support.servers import TokenEndpoint, serve_in_background
from tests.system.security.cluster import PASSWORD, build_settings


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0, time=lambda: clock.now)
    monkeypatch.setattr(http_client, "time", clock)
    return clock


def test_token_is_shared_until_renewal(cluster, clock):
    credentials = cluster.create_oauth_client(token_lifetime_seconds=100) | {"oauth_scope": "kafka write"}
    first_token = security.get_token_provider(build_settings(credentials)).get_token()
    clock.now = 69
    assert security.get_token_provider(build_settings(credentials)).get_token() == first_token
    form = {"grant_type": "client_credentials", "scope": "kafka write"}
    assert cluster.token_endpoint.get_client_requests(credentials["oauth_client_id"]) == [form]
    clock.now = 71
    assert security.get_token_provider(build_settings(credentials)).get_token() == cluster.token_endpoint.tokens[-1]
    assert cluster.token_endpoint.get_client_requests(credentials["oauth_client_id"]) == [form, form]


def test_unexpired_token_is_used_during_endpoint_outage(cluster, clock):
    settings = build_settings(cluster.create_oauth_client(token_lifetime_seconds=100))
    first_token = (provider := security.get_token_provider(settings)).get_token()
    cluster.token_endpoint.forced_responses[settings.oauth_client_id] = (503, {})
    for clock.now in (75, 76):
        assert provider.get_token() == first_token
    assert len(cluster.token_endpoint.get_client_requests(settings.oauth_client_id)) == 2
    clock.now = 91
    with pytest.raises(UnreachableError, match="HTTP 503"):
        provider.get_token()


def test_rotated_secret_is_read_on_renewal(cluster, clock, tmp_path):
    (file := tmp_path / "secret").write_text(PASSWORD, "utf-8")
    settings = build_settings(
        cluster.create_oauth_client(token_lifetime_seconds=100), oauth_client_secret=None, oauth_client_secret_file=file
    )
    (provider := security.get_token_provider(settings)).get_token()
    cluster.token_endpoint.secrets[settings.oauth_client_id] = "new"
    clock.now = 200
    file.write_text("new\n")
    assert provider.get_token() == cluster.token_endpoint.tokens[-1]


@pytest.mark.parametrize(
    ("changes", "response", "expected"),
    [
        ({"oauth_client_secret": "s3cret-wrong"}, None, r"rejected client client-\w+ \(invalid_client\)"),
        ({"oauth_scope": "another"}, None, r"broker \S+ rejected the token of client"),
        ({}, (404, {}), r"returned no access token \(HTTP 404\)"),
        ({}, (302, {}), r"returned no access token \(HTTP 302\)"),
        ({}, (200, {"access_token": "s3cret\x01"}), "returned no access token"),
    ],
)
def test_authentication_errors(cluster, changes, response, expected):
    settings = build_settings(cluster.create_oauth_client() | changes)
    if response:
        cluster.token_endpoint.forced_responses[settings.oauth_client_id] = response
    with pytest.raises(MoodwireError, match=expected) as raised:
        get_offset_range(settings, "any")
    assert not isinstance(raised.value, UnreachableError)
    assert "s3cret" not in str(raised.value)


def test_stopped_endpoint_is_unreachable(cluster):
    with pytest.raises(UnreachableError, match="is unreachable: Connection refused"):
        get_offset_range(
            build_settings(cluster.create_oauth_client(), oauth_token_url=f"http://127.0.0.1:{find_free_port()}/token"),
            "any",
        )


def test_endpoint_certificate_is_verified(cluster):
    with serve_in_background(TokenEndpoint(cluster.key_store)) as endpoint:
        settings = build_settings(cluster.create_oauth_client(), oauth_token_url=endpoint.url)
        endpoint.secrets[settings.oauth_client_id] = PASSWORD
        with pytest.raises(MoodwireError, match=r"the certificate of the token endpoint \S+ is not trusted"):
            security.BrokerTokenProvider(settings.model_copy(update={"ssl_cafile": None})).get_token()
        assert not endpoint.requests
        assert security.BrokerTokenProvider(settings).get_token() == endpoint.tokens[0]


def test_audience_and_unescaped_secret(cluster):
    settings = build_settings(cluster.create_oauth_client(), oauth_audience="kafka")
    cluster.token_endpoint.unescaped_secret_clients.add(settings.oauth_client_id)
    assert security.BrokerTokenProvider(settings).get_token() == cluster.token_endpoint.tokens[-1]
    assert cluster.token_endpoint.get_client_requests(settings.oauth_client_id)[-1]["audience"] == "kafka"
