"""Creation of kafka-python clients, configured for exactly-once delivery and fast recovery."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.errors import KafkaConfigurationError, KafkaError, KafkaTimeoutError
from pydantic import NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from moodwire.config.kafka import ClusterSettings
from moodwire.errors import ConfigurationError
from moodwire.kafka.auth.connection_diagnostics import ConnectionDiagnostics
from moodwire.kafka.auth.security import build_security_config
from moodwire.kafka.errors import translate_client_acl_errors, translate_topic_acl_errors
from moodwire.kafka.patches.internals import patch_attribute
from moodwire.kafka.patches.kafka_consumer import enable_batch_fetching
from moodwire.kafka.patches.kafka_producer import disable_batch_splitting, force_close_producer
from moodwire.kafka.patches.network import open_client

# The timeout of one blocking operation. It exceeds transaction_timeout_ms, so the broker has aborted by then too.
OPERATION_TIMEOUT_MS = 12_000

_MAX_BOOTSTRAP_ATTEMPTS = 3

_COMMON_CONFIG = {
    "client_id": "moodwire",
    "bootstrap_timeout_ms": 3000,  # Per bootstrap server.
    "request_timeout_ms": 10_000,
    "reconnect_backoff_max_ms": 1000,
    "metadata_max_age_ms": 30_000,
}
_CONSUMER_CONFIG = {
    "isolation_level": "read_committed",
    "enable_auto_commit": False,
    "auto_offset_reset": "none",  # A reset would silently skip records.
    "session_timeout_ms": 10_000,
    "heartbeat_interval_ms": 1000,
    "max_poll_interval_ms": 30_000,
    "max_poll_records": 100_000,  # Counts FetchResult objects, of which there is one per partition.
    "fetch_max_bytes": 4 * 2**20,
    "retry_backoff_ms": 50,
    "metrics_enabled": False,
}
_PRODUCER_CONFIG = {
    "enable_idempotence": True,
    "compression_type": "lz4",
    "transaction_timeout_ms": 10_000,
    "delivery_timeout_ms": 120_000,  # Above transaction_timeout_ms: a commit can succeed although a batch expired.
    "max_request_size": 4 * 2**20,
    "retry_backoff_ms": 2,  # Each of several consecutive transactions sleeps for this long.
    "metrics_enabled": False,
}
# Azure Event Hubs does not support lz4, disconnects on requests above 1,046,528 bytes, and responds within 20 s.
_EVENT_HUBS_CONFIG = {"compression_type": "gzip", "max_request_size": 1_000_000, "request_timeout_ms": 30_000}
_EVENT_HUBS_DOMAIN = ".servicebus.windows.net"

_LIBRARY_DEFAULTS = KafkaProducer.DEFAULT_CONFIG | KafkaAdminClient.DEFAULT_CONFIG | KafkaConsumer.DEFAULT_CONFIG
# Patterns of the names that --client-option rejects, and the reason for each.
_FORBIDDEN_OPTIONS = {
    "acks|retries|enable_idempotence|transactional_id|isolation_level|enable_auto_commit|auto_commit_interval_ms"
    "|auto_offset_reset|check_crcs|api_version|allow_auto_create_topics": "it could weaken exactly-once",
    r"\w*(password|secret|jaas)\w*": "a secret must come from its environment variable or file; see --help",
    r"bootstrap_servers|group_id|group_instance_id|security_protocol|sasl_\w+|ssl_(ca|cert|key)file": (
        "a dedicated option sets it; see --help"
    ),
}
# Options whose type cannot be inferred from their default value.
_STRING_OPTIONS = ("compression_type", "proxy_url", "socks5_proxy", "ssl_ciphers", "ssl_crlfile")
_INTEGER_OPTIONS = ("receive_buffer_bytes", "send_buffer_bytes", "consumer_timeout_ms")


@contextmanager
def open_admin(settings: ClusterSettings, **options: Any) -> Iterator[KafkaAdminClient]:
    """Open an admin client. `options` are kafka-python settings, which --client-option overrides."""
    with _connect_client(KafkaAdminClient, settings, options) as admin, admin:
        yield admin


@contextmanager
def open_consumer(settings: ClusterSettings, **options: Any) -> Iterator[KafkaConsumer]:
    """Open a consumer whose `poll` returns FetchResult objects. `options` are as for `open_admin`."""
    with (
        _connect_client(KafkaConsumer, settings, _CONSUMER_CONFIG | options) as consumer,
        translate_topic_acl_errors("Read"),
    ):
        try:
            enable_batch_fetching(consumer)
            yield consumer
        finally:
            consumer.close(autocommit=False, timeout_ms=2000)


@contextmanager
def open_producer(settings: ClusterSettings, **options: Any) -> Iterator[KafkaProducer]:
    """Open a producer that discards unacknowledged batches on exit. `options` are as for `open_admin`."""
    with _connect_client(KafkaProducer, settings, _PRODUCER_CONFIG | options) as producer:
        try:
            disable_batch_splitting(producer)
            yield producer
        finally:
            force_close_producer(producer)


@contextmanager
def _connect_client(client_class: Any, settings: ClusterSettings, options: dict[str, Any]) -> Iterator[Any]:
    """Create a client, and translate its connection, authentication and authorization errors. The caller closes it."""
    config = _build_config(client_class, settings, options)
    diagnostics = ConnectionDiagnostics(settings, config)
    attempt_timeout_ms = config["bootstrap_timeout_ms"]
    config["bootstrap_timeout_ms"] *= min(len(config["bootstrap_servers"]), _MAX_BOOTSTRAP_ATTEMPTS)
    try:
        client = open_client(client_class, config, attempt_timeout_ms, diagnostics.record_attempt)
    except KafkaTimeoutError:
        raise diagnostics.diagnose_bootstrap_failure() from None
    except (KafkaConfigurationError, ValueError) as error:
        if settings.client_option:
            raise ConfigurationError(f"kafka-python rejected a --client-option: {error}") from None
        raise
    if isinstance(client, KafkaConsumer):
        patch_attribute(client, "poll", diagnostics.wrap_poll(client.poll))
    try:
        with translate_client_acl_errors(config.get("group_id"), config.get("transactional_id")):
            yield client
    except KafkaError:
        # An advertised broker can reject a client that the bootstrap server accepted.
        if authentication_error := diagnostics.get_authentication_error():
            raise authentication_error from None
        raise


def _build_config(client_class: Any, settings: ClusterSettings, options: dict[str, Any]) -> dict[str, Any]:
    user_options = parse_client_options(settings)
    overrides = _derive_timeouts(user_options) | user_options
    applicable_overrides = {name: value for name, value in overrides.items() if name in client_class.DEFAULT_CONFIG}
    security_config = build_security_config(settings, user_options)
    servers = [server.strip() for server in settings.bootstrap_servers.split(",")]
    return _COMMON_CONFIG | options | applicable_overrides | security_config | {"bootstrap_servers": servers}


def _derive_timeouts(user_options: dict[str, Any]) -> dict[str, int]:
    """Return the timeouts that must increase with the user's transaction_timeout_ms and session_timeout_ms."""
    defaults: dict[str, Any] = _CONSUMER_CONFIG | _PRODUCER_CONFIG
    transaction_timeout_ms = user_options.get("transaction_timeout_ms", defaults["transaction_timeout_ms"])
    session_timeout_ms = user_options.get("session_timeout_ms", defaults["session_timeout_ms"])
    for name in ("delivery_timeout_ms", "max_block_ms"):
        if user_options.get(name, math.inf) <= transaction_timeout_ms:
            raise ConfigurationError(
                f"--client-option {name} must be above transaction_timeout_ms, which is {transaction_timeout_ms}"
            )
    return {
        "max_block_ms": OPERATION_TIMEOUT_MS + transaction_timeout_ms - defaults["transaction_timeout_ms"],
        "delivery_timeout_ms": max(defaults["delivery_timeout_ms"], 2 * transaction_timeout_ms),
        "max_poll_interval_ms": max(defaults["max_poll_interval_ms"], session_timeout_ms),
    }


def parse_client_options(settings: ClusterSettings) -> dict[str, Any]:
    """Convert the NAME=VALUE pairs of --client-option to kafka-python settings, over any Event Hubs defaults.

    Java's dotted names are accepted too. Error messages never include a value, which may be a secret.
    """
    is_event_hubs = settings.bootstrap_servers.split(":")[0].endswith(_EVENT_HUBS_DOMAIN)
    options: dict[str, Any] = dict(_EVENT_HUBS_CONFIG) if is_event_hubs else {}
    for pair in settings.client_option:
        raw_name, _, raw_value = pair.partition("=")
        name = re.sub(r"[.-]", "_", raw_name.lower())
        try:
            options[name] = _parse_option_value(name, raw_value)
            if name.startswith("ssl_") and not settings.uses_tls:
                raise ValueError("it is only used with --security-protocol SSL or SASL_SSL")
        except ValueError as error:
            raise ConfigurationError(f"--client-option {raw_name} is rejected: {error}") from None
    return options


def _parse_option_value(name: str, raw_value: str) -> Any:
    """Convert `raw_value` to the type of option `name`. Raise ValueError if the option or the value is invalid."""
    for pattern, reason in _FORBIDDEN_OPTIONS.items():
        if re.fullmatch(pattern, name):
            raise ValueError(reason)
    if name not in _LIBRARY_DEFAULTS:
        raise ValueError("kafka-python has no such setting")
    default = _LIBRARY_DEFAULTS[name]
    if name in _STRING_OPTIONS or isinstance(default, str):
        if "proxy" in name and not re.fullmatch(r"(socks5h?|http)://[^@/]+:\d+/?", raw_value):
            raise ValueError("expected socks5://host:port or http://host:port, with no user or password")
        return None if name == "compression_type" and raw_value == "none" else raw_value
    if name not in _INTEGER_OPTIONS and not isinstance(default, int):
        raise ValueError("it takes a Python object")
    integer_type = NonNegativeInt if default == 0 else PositiveInt
    value_type: Any = bool if isinstance(default, bool) else integer_type
    try:
        return TypeAdapter(value_type).validate_python(raw_value)
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].replace("Input", "its value")) from None
