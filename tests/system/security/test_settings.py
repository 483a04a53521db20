"""Invalid settings are rejected before any request is sent."""

import pytest
from kafka.net.sasl import get_sasl_mechanism

from moodwire.config.kafka import ClusterSettings
from moodwire.errors import MoodwireError
from moodwire.kafka.auth.security import build_security_config
from moodwire.kafka.clients import open_admin, open_consumer, open_producer, parse_client_options
from moodwire.kafka.errors import translate_fatal_errors
from moodwire.kafka.writer import open_writer
from moodwire_cli.options import load_settings
from tests.support import processes
from tests.support.certificates import CertificateAuthority
from tests.system.security.cluster import build_settings

TLS = {"security_protocol": "ssl"}
SASL = {"security_protocol": "sasl_ssl"}
PLAIN = SASL | {"sasl_mechanism": "plain", "sasl_username": "me"}
OAUTH = SASL | {"sasl_mechanism": "OAUTHBEARER", "oauth_client_id": "me", "oauth_client_secret": "s3cret"}


def get_settings_error(values):
    with pytest.raises(MoodwireError) as raised:
        settings = load_settings(ClusterSettings, **values)
        build_security_config(settings, parse_client_options(settings))
    assert "s3cret" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"sasl_password": "s3cret"}, "MOODWIRE_SASL_PASSWORD or --sasl-password-file is set, but is only used with"),
        ({"ssl_cafile": "ca.pem"}, "--ssl-cafile is set, but is only used with --security-protocol SSL"),
        (TLS | {"sasl_mechanism": "PLAIN"}, "--sasl-mechanism is set, but is only used with"),
        (TLS | {"ssl_keyfile": "key"}, "only used with --ssl-certfile"),
        (SASL, "--sasl-mechanism is needed"),
        (PLAIN, "MOODWIRE_SASL_PASSWORD or --sasl-password-file is needed"),
        (PLAIN | {"sasl_password": "s3cret", "sasl_password_file": "file"}, "not both"),
        (PLAIN | {"sasl_password": "s3cret", "oauth_client_secret": "s3cret"}, "only used with --sasl-mechanism OAUTH"),
        (PLAIN | {"sasl_password_file": "s3cret"}, "--sasl-password-file: cannot read its file: No such file"),
        (OAUTH, "--oauth-token-url is needed"),
        (OAUTH | {"oauth_token_url": "https://me:s3cret@127.0.0.1/token"}, "with no user or password"),
        (
            {"security_protocol": "SASL_PLAINTEXT", "sasl_mechanism": "AWS_MSK_IAM"},
            "needs --security-protocol SASL_SSL",
        ),
        ({"client_option": "s3cret"}, "NAME=VALUE"),
        ({"client_option": "acks=1"}, "acks is rejected: it could weaken exactly-once"),
        ({"client_option": "isolation.level=read_uncommitted"}, "isolation.level is rejected: it could weaken"),
        ({"client_option": "sasl_plain_password=s3cret"}, "sasl_plain_password is rejected: a secret"),
        ({"client_option": "proxy_url=socks5://me:s3cret@127.0.0.1:1"}, "with no user or password"),
        ({"client_option": "group_id=mine"}, "a dedicated option sets it"),
        ({"client_option": "sesion_timeout_ms=1"}, "sesion_timeout_ms is rejected: kafka-python has no such setting"),
        ({"client_option": "session_timeout_ms=s3cret"}, "its value should be a valid integer"),
        ({"client_option": "max_poll_records=0"}, "its value should be greater than 0"),
        ({"client_option": "value_deserializer=json"}, "it takes a Python object"),
        ({"client_option": "ssl_check_hostname=false"}, "only used with --security-protocol SSL"),
        (TLS | {"client_option": "ssl_ciphers=none-such"}, "no known cipher"),
    ],
)
def test_conflicting_settings(values, expected):
    assert expected in get_settings_error(values)


def test_unusable_credential_files(tmp_path):
    authority = CertificateAuthority(tmp_path, "authority")
    certificate, key, _ = authority.issue_certificate("one")
    _, other_key, _ = authority.issue_certificate("other")
    _, _, encrypted_pem = authority.issue_certificate("locked", password="right")
    (empty := tmp_path / "empty").write_text("\n")
    for values, expected in [
        (TLS | {"ssl_cafile": tmp_path / "absent"}, f"--ssl-cafile: cannot read {tmp_path}/absent: No such file"),
        (TLS | {"ssl_cafile": tmp_path}, "Is a directory"),
        (TLS | {"ssl_cafile": empty}, "is not a PEM file"),
        (TLS | {"ssl_cafile": key}, "--ssl-cafile contains no certificate"),
        (TLS | {"ssl_certfile": certificate}, "its key"),
        (TLS | {"ssl_certfile": certificate, "ssl_keyfile": other_key}, "does not belong to the certificate"),
        (TLS | {"ssl_certfile": encrypted_pem}, "is encrypted; set MOODWIRE_SSL_KEY_PASSWORD"),
        (TLS | {"ssl_certfile": encrypted_pem, "ssl_key_password": "s3cret"}, "the password does not decrypt the key"),
        (PLAIN | {"sasl_password_file": empty}, "is empty"),
    ]:
        assert expected in get_settings_error(values)


def test_secret_file_keeps_spaces_and_drops_newline(tmp_path):
    (file := tmp_path / "password").write_text(" a b \r\n", "utf-8-sig")
    assert build_settings(PLAIN, sasl_password_file=file).get_secret("sasl_password") == " a b "


def test_help_exposes_no_secret():
    help_text = processes.run_command(
        "tail", "--help", env={"MOODWIRE_SASL_PASSWORD": "s3cret", "COLUMNS": "200"}
    ).stdout
    assert "--sasl-password-file" in help_text
    assert "--sasl-password " not in help_text
    assert "s3cret" not in help_text


def test_client_options_apply_to_matching_clients(cluster, monkeypatch):
    options = "client.id=mine,transaction_timeout_ms=90000,session_timeout_ms=60000,compression_type=none"
    monkeypatch.setenv("MOODWIRE_CLIENT_OPTION", options)
    settings = build_settings(cluster.build_client_settings("OPEN"))
    with open_admin(settings) as admin, open_consumer(settings) as consumer, open_producer(settings) as producer:
        assert {client.config["client_id"] for client in (admin, consumer, producer)} == {"mine"}
        assert consumer.config["max_poll_interval_ms"] >= consumer.config["session_timeout_ms"] == 60_000
        assert producer.config["transaction_timeout_ms"] == 90_000
        assert producer.config["compression_type"] is None
        assert producer.config["delivery_timeout_ms"] > producer.config["max_block_ms"] > 90_000


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("delivery_timeout_ms=10000", "must be above transaction_timeout_ms"),
        ("max_in_flight_requests_per_connection=6", "kafka-python rejected .*max_in_flight"),
        ("compression_type=zip", "kafka-python rejected .*codec"),
        ("transaction_timeout_ms=99000000", "transaction.max.timeout.ms"),
    ],
)
def test_invalid_client_options(cluster, option, expected):
    settings = build_settings(cluster.build_client_settings("OPEN"), client_option=option)
    with pytest.raises(MoodwireError, match=expected), translate_fatal_errors(), open_writer(settings, "id") as writer:
        writer.init_transactions()


def test_iam_principal_is_stable_across_reauthentication(monkeypatch):
    """With a new session, an assumed role would have a new name. Changed credentials simulate that."""
    for name, value in {"DEFAULT_REGION": "eu-west-1", "ACCESS_KEY_ID": "first", "SECRET_ACCESS_KEY": "s3cret"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    config = build_security_config(build_settings(SASL, sasl_mechanism="AWS_MSK_IAM"), {})
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "second")
    assert b"first" in get_sasl_mechanism("AWS_MSK_IAM")(host="broker", **config).auth_bytes()
