"""Each authentication method works, and each failure is reported with its cause."""

import math
import socket
import sys

import pytest
from kafka.errors import KafkaError, SaslAuthenticationFailedError

from moodwire.errors import MoodwireError, UnreachableError
from moodwire.feeds.producer import FeedSettings, feed_lines
from moodwire.kafka.auth.connection_diagnostics import ConnectionDiagnostics
from moodwire.kafka.scan import get_offset_range, scan_partitions
from moodwire_cli.demo.local_broker import find_free_port
from tests.support.certificates import CertificateAuthority
from tests.support.pipeline import generate_messages
from tests.support.polling import wait_until
from tests.support.servers import TcpProxy, serve_in_background
from tests.system.security.cluster import PLAIN_PASSWORD, build_settings

SHORT_TIMEOUT_OPTIONS = ["bootstrap_timeout_ms=500"]


def build_mutual_tls_settings(cluster, listener="MUTUAL", authority=None, name="reader"):
    certificate, key, _ = (authority or cluster.authority).issue_certificate(name)
    return cluster.build_client_settings(listener, ssl_certfile=certificate, ssl_keyfile=key)


def build_encrypted_key_settings(cluster):
    combined_pem = cluster.authority.issue_certificate("reader", password="s3cret")[2]
    return cluster.build_client_settings("MUTUAL12", ssl_certfile=combined_pem, ssl_key_password="s3cret")


def build_plain_settings(cluster, listener="SASL"):
    return cluster.build_client_settings(
        listener, sasl_mechanism="PLAIN", sasl_username="plain", sasl_password=PLAIN_PASSWORD
    )


def get_connection_error(settings, **overrides):
    with pytest.raises(MoodwireError) as raised:
        get_offset_range(build_settings(settings, **overrides), "any")
    assert not isinstance(raised.value, UnreachableError), raised.value
    assert "s3cret" not in str(raised.value)
    return str(raised.value)


AUTHENTICATION_METHODS = {
    "tls": lambda cluster: cluster.build_client_settings("TLS"),
    "tls with no name check": lambda cluster: cluster.build_client_settings(
        "MISNAMED", client_option="ssl_check_hostname=false"
    ),
    "mutual tls": build_mutual_tls_settings,
    "mutual tls 1.2, encrypted key": build_encrypted_key_settings,
    "plain": build_plain_settings,
    "scram-sha-256 without tls": lambda cluster: cluster.create_scram_user(None, "SCRAM-SHA-256", "CLEAR"),
    "scram-sha-512": lambda cluster: cluster.create_scram_user("CN=a,O=b"),
    "oauthbearer": lambda cluster: cluster.create_oauth_client() | {"oauth_extension": "logicalCluster=one"},
}


@pytest.mark.parametrize("method", AUTHENTICATION_METHODS)
def test_authenticated_client_writes_and_reads(cluster, pipeline, method):
    settings = build_settings(
        AUTHENTICATION_METHODS[method](cluster),
        FeedSettings,
        input_topic=pipeline.create_topic(partitions=1).input_topic,
    )
    user = settings.sasl_username or settings.oauth_client_id or "CN=reader"
    cluster.grant_acls(user, [("Read", "topic", pipeline.input_topic), ("Write", "topic", pipeline.input_topic)])
    sent = generate_messages(20_000)
    feed_lines(settings, [sent])
    assert [record.value() for record in pipeline.read_records(pipeline.input_topic)] == sent
    batches = scan_partitions(settings, *get_offset_range(settings, pipeline.input_topic))
    assert [value for records in batches for value in records.contents.values.to_list()] == sent


@pytest.mark.parametrize("method", ["plain", "scram-sha-256 without tls", "scram-sha-512"])
def test_wrong_password(cluster, method):
    settings = AUTHENTICATION_METHODS[method](cluster)
    # An authentication error ends the wait, whatever the timeout.
    message = get_connection_error(settings, sasl_password="s3cret-wrong", client_option="bootstrap_timeout_ms=9000000")
    assert (
        f"broker {settings['bootstrap_servers']} rejected the password of user {settings['sasl_username']}" in message
    )


def test_authentication_error_is_never_masked_by_disconnect(cluster, monkeypatch):
    """The broker's response and its disconnect often arrive together."""
    errors = []
    record_attempt = ConnectionDiagnostics.record_attempt
    monkeypatch.setattr(
        ConnectionDiagnostics,
        "record_attempt",
        lambda *arguments: errors.append(arguments[2]) or record_attempt(*arguments),
    )
    settings = cluster.create_scram_user(None, "SCRAM-SHA-256", "CLEAR")
    for _ in range(5):
        get_connection_error(settings, sasl_password="wrong")
    assert [type(error) for error in errors] == [SaslAuthenticationFailedError] * 5


def test_authentication_error_is_reported_while_other_brokers_are_down(cluster):
    servers = f"127.0.0.1:{find_free_port()},{cluster.get_address('SASL')}"
    overrides = {"bootstrap_servers": servers, "sasl_password": "wrong", "client_option": "bootstrap_timeout_ms=2000"}
    assert "rejected the password" in get_connection_error(build_plain_settings(cluster), **overrides)


def test_misconfigured_bootstrap_server_is_skipped(cluster, pipeline):
    servers = f"{cluster.get_address('MISNAMED')},{cluster.get_address('TLS')}"
    pipeline.create_topic()
    for _ in range(8):  # They are tried in random order.
        assert get_offset_range(
            build_settings(cluster.build_client_settings("TLS"), bootstrap_servers=servers), pipeline.input_topic
        )


def test_untrusted_broker(cluster, tmp_path):
    for authorities in (None, CertificateAuthority(tmp_path, "stranger").certificate_path):
        message = get_connection_error(cluster.build_client_settings("TLS"), ssl_cafile=authorities)
        assert f"the certificate of broker {cluster.get_address('TLS')} is not trusted" in message


def test_revoked_broker(cluster):
    option = f"ssl_crlfile={cluster.authority.revoke_certificate(cluster.certificate)}"
    assert "is not trusted (certificate revoked)" in get_connection_error(
        cluster.build_client_settings("TLS"), client_option=option
    )


@pytest.mark.parametrize("listener", ["MISNAMED", "MISDIRECTED"])
def test_wrong_host_name(cluster, listener):
    expected = f"the certificate of broker {cluster.get_address('MISNAMED')} does not match host name 127.0.0.1"
    assert get_connection_error(cluster.build_client_settings(listener)) == expected


@pytest.mark.parametrize("listener", ["MUTUAL", "MUTUAL12"])
def test_missing_or_untrusted_client_certificate(cluster, tmp_path, listener):
    assert "requires a client certificate" in get_connection_error(cluster.build_client_settings(listener))
    assert "rejected the client certificate" in get_connection_error(
        build_mutual_tls_settings(cluster, listener, CertificateAuthority(tmp_path, "stranger"))
    )


def test_unsupported_sasl_mechanism(cluster):
    assert "does not offer the SASL mechanism PLAIN; it offers SCRAM-SHA-256" in get_connection_error(
        build_plain_settings(cluster, "CLEAR")
    )


@pytest.mark.parametrize(
    ("client", "listener", "expected"),
    [
        ("TLS", "OPEN", "uses PLAINTEXT, but --security-protocol is SSL"),
        ("OPEN", "TLS", "uses SSL, but --security-protocol is PLAINTEXT"),
        ("OPEN", "MUTUAL", "uses TLS; set --security-protocol"),
        ("OPEN", "MUTUAL12", "uses TLS; set --security-protocol"),
        ("OPEN", "CLEAR", "uses SASL_PLAINTEXT, but --security-protocol is PLAINTEXT; it offers SCRAM-SHA-256"),
        ("TLS", "SASL", "uses SASL_SSL, but --security-protocol is SSL; it offers OAUTHBEARER, PLAIN"),
        ("SASL", "TLS", "uses SSL, but --security-protocol is SASL_SSL"),
        ("CLEAR", "SASL", "uses SASL_SSL, but --security-protocol is SASL_PLAINTEXT"),
    ],
)
def test_wrong_protocol(cluster, client, listener, expected):
    settings = (
        build_plain_settings(cluster, client) if client in ("SASL", "CLEAR") else cluster.build_client_settings(client)
    )
    assert expected in get_connection_error(
        settings, bootstrap_servers=cluster.get_address(listener), client_option=SHORT_TIMEOUT_OPTIONS
    )


@pytest.mark.parametrize("protocol", ["PLAINTEXT", "SSL"])
def test_stopped_or_unresponsive_broker_is_unreachable(protocol):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive, serve_in_background(TcpProxy()) as proxy:
        for address in (f"127.0.0.1:{find_free_port()}", f"127.0.0.1:{unresponsive.getsockname()[1]}", proxy.address):
            settings = build_settings(
                {"bootstrap_servers": address}, security_protocol=protocol, client_option=SHORT_TIMEOUT_OPTIONS
            )
            with pytest.raises(UnreachableError, match=address):
                get_offset_range(settings, "any")


def test_aws_msk_iam_errors(cluster, monkeypatch):
    """Only Amazon's brokers have this mechanism, so authentication ends with the handshake."""
    settings = cluster.build_client_settings("SASL", sasl_mechanism="AWS_MSK_IAM")
    assert "AWS_DEFAULT_REGION" in get_connection_error(settings)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    assert "finds no AWS credentials" in get_connection_error(settings)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made-up")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s3cret")
    assert "does not offer the SASL mechanism AWS_MSK_IAM" in get_connection_error(settings)
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    assert get_connection_error(settings) == "AWS_MSK_IAM needs the botocore package; run: pip install botocore"


def test_reader_raises_after_password_change(cluster, pipeline):
    credentials = cluster.create_scram_user(listener="PROXIED")
    target = cluster.proxy.target
    cluster.grant_acls(credentials["sasl_username"], [("Read", "topic", pipeline.create_topic().input_topic)])
    settings = build_settings(credentials, bootstrap_servers=cluster.proxy.address)
    starts, _ = get_offset_range(settings, pipeline.input_topic)
    next(batches := scan_partitions(settings, starts, dict.fromkeys(starts, math.inf)))
    cluster.create_scram_user(credentials["sasl_username"], password="changed")
    cluster.proxy.drop_connections()
    cluster.proxy.target = target
    with pytest.raises(KafkaError, match="rejected the password"):
        wait_until(lambda: len(next(batches)), 15)
