"""Network patches: connection timeouts and callbacks, faster socket I/O, and the AWS_MSK_IAM mechanism."""

import ssl
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from kafka.errors import KafkaConnectionError
from kafka.net.compat import KafkaNetClient
from kafka.net.sasl import register_sasl_mechanism
from kafka.net.sasl.msk import SaslMechanismAwsMskIam
from kafka.net.sasl.oauth import AbstractTokenProvider

from moodwire.kafka.patches.internals import patch_attribute

__all__ = ["AWS_SESSION_CONFIG_KEY", "AbstractTokenProvider", "open_client"]

type ConnectionCallback = Callable[[tuple[str, int], BaseException | None, bool], bool]

AWS_SESSION_CONFIG_KEY = "sasl_oauth_token_provider"  # The only setting that passes an object to a SASL mechanism.
_RECEIVE_BYTES = 2**18


class _SharedSessionIamMechanism(SaslMechanismAwsMskIam):  # type: ignore[misc]
    """Reuses one botocore session.

    kafka-python creates one for each authentication. An assumed role then gets a new session name, which MSK rejects.
    """

    def __init__(self, **config: Any) -> None:
        super().__init__(**config)
        patch_attribute(self, "_boto_session_cls", lambda: config[AWS_SESSION_CONFIG_KEY])


register_sasl_mechanism("AWS_MSK_IAM", _SharedSessionIamMechanism, overwrite=True)


def open_client(
    client_class: Any, config: dict[str, Any], attempt_timeout_ms: int, on_attempt: ConnectionCallback
) -> Any:
    """Create a client with a patched network layer.

    Args:
        client_class: KafkaAdminClient, KafkaConsumer or KafkaProducer.
        config: The keyword arguments of `client_class`.
        attempt_timeout_ms: The timeout of each connection attempt during the bootstrap.
        on_attempt: Called after each connection attempt with the address, the error or None, and whether the client is
            bootstrapping. If it returns true during the bootstrap, the bootstrap is aborted.
    """
    networks = []

    def create_network(**network_config: Any) -> Any:
        network = KafkaNetClient(**network_config)
        networks.append(network)
        _patch_connect(network, attempt_timeout_ms, on_attempt)
        _patch_transports(network)
        # The clients do not forward this setting, so a metadata request for a missing topic would create it.
        cluster_config = network._manager.cluster.config
        del cluster_config["allow_auto_create_topics"]  # Raises KeyError if the library has renamed it.
        cluster_config["allow_auto_create_topics"] = False
        return network

    try:
        return client_class(kafka_client=create_network, **config)
    except BaseException:
        for network in networks:  # A constructor that raises leaks its thread and sockets.
            network.close()
        raise


def _patch_connect(network: Any, attempt_timeout_ms: int, on_attempt: ConnectionCallback) -> None:
    """Report the result of each connection attempt, which kafka-python only logs, and enforce a deadline on it.

    kafka-python's TLS handshake has no timeout, and one unresponsive server could consume the entire bootstrap timeout.
    """
    manager = network._manager
    original_connect = manager._connect

    async def connect_with_deadline(node: Any, connection: Any, timeout_at: float, **options: Any) -> None:
        def abort_connection() -> None:
            if connection.initializing:
                connection.close(KafkaConnectionError("Connection timed out"))

        deadline = timeout_at if manager.bootstrapped else min(timeout_at, time.monotonic() + attempt_timeout_ms / 1000)
        timer = network._net.call_at(deadline, abort_connection)
        await original_connect(node, connection, timeout_at=deadline, **options)
        network._net.cancel(timer)
        should_abort = on_attempt((node.host, node.port), connection.init_future.exception, not manager.bootstrapped)
        if should_abort and not manager.bootstrapped:
            manager.close()

    patch_attribute(manager, "_connect", connect_with_deadline)


def _patch_transports(network: Any) -> None:
    original_build_transport = network._manager._build_transport

    async def build_transport(*arguments: Any, **options: Any) -> Any:
        transport = await original_build_transport(*arguments, **options)
        original_write = transport.write
        patch_attribute(transport, "_sock_recv", partial(_receive_available_bytes, transport._sock))
        # Without a memoryview, the unsent remainder would be copied after every 16 KiB TLS record.
        patch_attribute(transport, "write", lambda data: original_write(memoryview(data)))
        return transport

    patch_attribute(network._manager, "_build_transport", build_transport)


def _receive_available_bytes(socket: Any) -> tuple[bytes, Exception | None]:
    """Read a non-blocking socket until it would block. Return the data or, only if there is none, any error.

    kafka-python reads 4 KiB at a time, and discards an authentication failure that arrives with the disconnect.
    """
    chunks = []
    try:
        while chunk := socket.recv(_RECEIVE_BYTES):
            chunks.append(chunk)
        error = KafkaConnectionError("socket disconnected")
    except BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError:
        error = None
    except OSError as cause:
        error = KafkaConnectionError(cause)
    return b"".join(chunks), None if chunks else error  # The next read detects the disconnect again.
