"""Distinguishes a broker that rejects the client from one that is down. kafka-python reports both as a timeout."""

import contextlib
import socket
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kafka.errors import (
    IllegalSaslStateError,
    KafkaConnectionError,
    KafkaError,
    SaslAuthenticationFailedError,
    UnsupportedSaslMechanismError,
)

from moodwire.config.kafka import ClusterSettings
from moodwire.errors import MoodwireError, UnreachableError
from moodwire.kafka.errors import AuthenticationError
from moodwire.kafka.patches.internals import request_sasl_mechanisms

type BrokerAddress = tuple[str, int]

_PROBE_TIMEOUT_SECONDS = 2
_NAME_MISMATCH_CODES = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH.
_CERTIFICATE_ALERTS = ("CERTIFICATE", "UNKNOWN_CA", "ACCESS_DENIED")


class ConnectionDiagnostics:
    """Records the connection attempts of one client, which has the kafka-python settings `config`."""

    def __init__(self, settings: ClusterSettings, config: Mapping[str, Any]) -> None:
        self._settings = settings
        self._config = config
        self._rejection_reasons: dict[BrokerAddress, str] = {}  # Since the last successful connection.
        self._addresses_to_probe: set[BrokerAddress] = set()  # Those with an attempt that did not time out.
        self._has_connected = False  # After the bootstrap.

    def record_attempt(self, address: BrokerAddress, error: BaseException | None, is_bootstrap: bool) -> bool:
        """Record a connection attempt. Return whether every bootstrap server has rejected the client."""
        if error is None:
            self._has_connected |= not is_bootstrap
            self._rejection_reasons.clear()
        elif reason := self._describe_rejection(address, error):
            self._rejection_reasons[address] = reason
        if "timed out" not in str(error).lower():
            self._addresses_to_probe.add(address)
        return len(self._rejection_reasons) >= len(set(self._config["bootstrap_servers"]))

    def wrap_poll(self, poll: Callable[..., Any]) -> Callable[..., Any]:
        """Make `poll` raise after a rejection. Otherwise, a consumer that cannot reauthenticate appears idle."""

        def poll_unless_rejected(*arguments: Any, **options: Any) -> Any:
            if reasons := list(self._rejection_reasons.values()):
                raise KafkaConnectionError(reasons[0])
            return poll(*arguments, **options)

        return poll_unless_rejected

    def get_authentication_error(self) -> AuthenticationError | None:
        """Return the error for the first rejection, or None if there is none.

        A client that has connected before also returns None: its credentials may be stale, and a new one reloads them.
        """
        rejections = list(self._rejection_reasons.items())
        if self._has_connected or not rejections:
            return None
        address, reason = rejections[0]
        return AuthenticationError(self._detect_protocol_mismatch(address) or reason)

    def diagnose_bootstrap_failure(self) -> MoodwireError:
        """Return an AuthenticationError if the security settings caused the failure, otherwise an UnreachableError."""
        if error := self.get_authentication_error():
            return error
        for address in sorted(self._addresses_to_probe):
            if mismatch := self._detect_protocol_mismatch(address):
                return AuthenticationError(mismatch)
        return UnreachableError(f"no Kafka broker responds at {self._settings.bootstrap_servers}")

    def _describe_rejection(self, address: BrokerAddress, error: BaseException) -> str | None:
        """Return a message if `error` is a SASL or TLS rejection, otherwise None."""
        if isinstance(error, SaslAuthenticationFailedError):
            return f"{_format_broker(address)} rejected {self._describe_credentials()}"
        if isinstance(error, UnsupportedSaslMechanismError | IllegalSaslStateError):
            return f"{_format_broker(address)} does not offer the SASL mechanism {self._settings.sasl_mechanism}"
        for cause in (*error.args, error.__context__):
            if isinstance(cause, ssl.SSLError):
                return self._describe_tls_error(address, cause)
        return None

    def _describe_credentials(self) -> str:
        match self._settings.sasl_mechanism:
            case "OAUTHBEARER":
                return f"the token of client {self._settings.oauth_client_id}; check its issuer, audience and scope"
            case "AWS_MSK_IAM":
                return "the AWS credentials; check their region and their kafka-cluster:Connect permission"
            case _:
                return f"the password of user {self._settings.sasl_username}, or has no such user"

    def _describe_tls_error(self, address: BrokerAddress, error: ssl.SSLError) -> str | None:
        broker = _format_broker(address)
        certificate_file = self._settings.ssl_certfile
        if isinstance(error, ssl.SSLCertVerificationError):
            if error.verify_code in _NAME_MISMATCH_CODES:
                return f"the certificate of {broker} does not match host name {address[0]}"
            return f"the certificate of {broker} is not trusted ({error.verify_message}); check --ssl-cafile"
        alert = getattr(error, "reason", None) or ""
        if "ALERT" not in alert:
            return None
        if any(name in alert for name in _CERTIFICATE_ALERTS):
            if certificate_file:
                return f"{broker} rejected the client certificate {certificate_file}: it is untrusted or expired"
            return f"{broker} requires a client certificate; set --ssl-certfile and --ssl-keyfile"
        if alert.endswith("HANDSHAKE_FAILURE") and not certificate_file:  # TLS 1.2 has one alert for both causes.
            return f"{broker} requires a client certificate (--ssl-certfile and --ssl-keyfile), or other TLS ciphers"
        if alert.endswith(("HANDSHAKE_FAILURE", "PROTOCOL_VERSION")):
            return f"{broker} rejected the TLS handshake; check the client certificate, TLS versions and ciphers"
        return None

    def _detect_protocol_mismatch(self, address: BrokerAddress) -> str | None:
        """Probe the listener. Return a message if its protocol or SASL mechanisms conflict with the settings."""
        settings = self._settings
        broker = _format_broker(address)
        if self._config.get("proxy_url") or self._config.get("socks5_proxy"):  # A probe would bypass the proxy.
            return None
        listener = _probe_listener(address, self._config.get("ssl_context"))
        if listener is None:
            return None
        if listener.mechanisms is None:
            return None if settings.uses_tls else f"{broker} uses TLS; set --security-protocol SSL or SASL_SSL"
        transport = "SSL" if listener.uses_tls else "PLAINTEXT"
        protocol = f"SASL_{transport}" if listener.mechanisms else transport
        hint = f"; it offers {', '.join(listener.mechanisms)}" if listener.mechanisms else ""
        if protocol != settings.security_protocol:
            return f"{broker} uses {protocol}, but --security-protocol is {settings.security_protocol}{hint}"
        if listener.mechanisms and settings.sasl_mechanism not in listener.mechanisms:
            return f"{broker} does not offer the SASL mechanism {settings.sasl_mechanism}{hint}"
        return None


def _format_broker(address: BrokerAddress) -> str:
    host, port = address
    return f"broker {host}:{port}"


@dataclass(frozen=True, kw_only=True)
class _ListenerInfo:
    uses_tls: bool
    mechanisms: list[str] | None  # Empty without SASL. None if the listener requires a client certificate first.


def _probe_listener(address: BrokerAddress, context: ssl.SSLContext | None) -> _ListenerInfo | None:
    """Detect the security protocol of a listener, without SASL credentials. Return None if no broker responds.

    A broker closes a connection that uses the wrong protocol, and so does a proxy whose broker is down. Only a
    response in another protocol distinguishes the two cases.
    """
    if context is None:  # The probe sends no secret and only affects an error message, so it needs no verification.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    with (
        contextlib.suppress(OSError, KafkaError),
        socket.create_connection(address, _PROBE_TIMEOUT_SECONDS) as tcp_socket,
    ):
        return _ListenerInfo(uses_tls=False, mechanisms=request_sasl_mechanisms(tcp_socket))
    with (
        contextlib.suppress(OSError, KafkaError),
        socket.create_connection(address, _PROBE_TIMEOUT_SECONDS) as tcp_socket,
        context.wrap_socket(tcp_socket, server_hostname=address[0], do_handshake_on_connect=False) as tls_socket,
    ):
        try:
            tls_socket.do_handshake()
            return _ListenerInfo(uses_tls=True, mechanisms=request_sasl_mechanisms(tls_socket))
        except OSError as error:
            if tls_socket.cipher() or "ALERT" in str(error):
                return _ListenerInfo(uses_tls=True, mechanisms=None)
    return None
