"""TLS and SASL settings for kafka-python. Files are read for each new client, so rotated credentials take effect."""

import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kafka.errors import KafkaConnectionError

from moodwire.config.kafka import PASSWORD_MECHANISMS, ClusterSettings
from moodwire.errors import ConfigurationError, MoodwireError, UnreachableError
from moodwire.http_client import OAuthClient, OAuthTokenCache
from moodwire.kafka.patches.network import AWS_SESSION_CONFIG_KEY, AbstractTokenProvider


def build_security_config(settings: ClusterSettings, client_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return kafka-python's security settings. `client_options` is the result of `parse_client_options`."""
    config: dict[str, Any] = {
        "security_protocol": settings.security_protocol,
        "sasl_mechanism": settings.sasl_mechanism,
    }
    if settings.uses_tls:
        config["ssl_context"] = _create_tls_context(settings, client_options)
    if settings.sasl_mechanism in PASSWORD_MECHANISMS:
        username = settings.sasl_username or ""
        if settings.sasl_mechanism != "PLAIN":  # kafka-python omits SCRAM's escaping (RFC 5802).
            username = username.replace("=", "=3D").replace(",", "=2C")
        config |= {"sasl_plain_username": username, "sasl_plain_password": settings.get_secret("sasl_password")}
    elif settings.sasl_mechanism == "OAUTHBEARER":
        token_provider = get_token_provider(settings)
        token_provider.get_token()  # On this thread, a failure propagates to the caller.
        config["sasl_oauth_token_provider"] = token_provider
    elif settings.sasl_mechanism == "AWS_MSK_IAM":
        config[AWS_SESSION_CONFIG_KEY] = _create_aws_session()
    return config


def _create_tls_context(settings: ClusterSettings, client_options: Mapping[str, Any]) -> ssl.SSLContext:
    settings.check_pem_files("ssl_cafile", "ssl_certfile", "ssl_keyfile")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = client_options.get("ssl_check_hostname", True)
    with _translate_os_errors("--ssl-cafile contains no certificate"):
        if settings.ssl_cafile:
            context.load_verify_locations(settings.ssl_cafile)
        else:
            context.load_default_certs()
    if crl_file := client_options.get("ssl_crlfile"):
        with _translate_os_errors("--client-option ssl_crlfile is not a readable certificate revocation list"):
            context.load_verify_locations(crl_file)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
    if ciphers := client_options.get("ssl_ciphers"):
        with _translate_os_errors("--client-option ssl_ciphers selects no known cipher"):
            context.set_ciphers(ciphers)
    if settings.ssl_certfile:
        _load_client_certificate(context, settings)
    return context


@contextmanager
def _translate_os_errors(message: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise ConfigurationError(message) from None


def _load_client_certificate(context: ssl.SSLContext, settings: ClusterSettings) -> None:
    certificate_file = settings.ssl_certfile
    key_file = settings.ssl_keyfile or certificate_file
    is_key_encrypted = False

    def get_password() -> str:
        """OpenSSL calls this only for an encrypted key. Without a callback, it would prompt on the terminal."""
        nonlocal is_key_encrypted
        is_key_encrypted = True
        password = settings.get_secret("ssl_key_password")
        if not password:
            raise ConfigurationError(
                f"{key_file} is encrypted; set MOODWIRE_SSL_KEY_PASSWORD or --ssl-key-password-file"
            )
        return password

    try:
        context.load_cert_chain(str(certificate_file), key_file, get_password)
    except (ssl.SSLError, ValueError) as error:
        if getattr(error, "reason", None) == "KEY_VALUES_MISMATCH":
            message = f"the key in {key_file} does not belong to the certificate in {certificate_file}"
        elif is_key_encrypted:
            message = f"the password does not decrypt the key in {key_file}"
        else:
            message = (
                f"{certificate_file} must contain a certificate, and {key_file} its key;"
                " see --ssl-certfile and --ssl-keyfile"
            )
        raise ConfigurationError(message) from None


def _create_aws_session() -> Any:
    """Return a botocore session whose credentials are already resolved.

    kafka-python would resolve them on its network thread, where a failure looks like an unreachable broker.
    """
    try:
        from botocore import exceptions
        from botocore.session import Session
    except ImportError:
        raise ConfigurationError("AWS_MSK_IAM needs the botocore package; run: pip install botocore") from None
    try:
        session = Session()
        if not session.get_config_variable("region"):
            raise ConfigurationError("AWS_MSK_IAM needs the cluster's region; set AWS_DEFAULT_REGION")
        credentials = session.get_credentials()
        if not credentials:
            raise ConfigurationError("AWS_MSK_IAM finds no AWS credentials in the environment, a profile or a role")
        credentials.get_frozen_credentials()
    except (exceptions.ConnectionError, exceptions.CredentialRetrievalError) as error:
        raise UnreachableError(f"AWS credentials cannot be fetched now: {type(error).__name__}") from None
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise ConfigurationError(f"AWS_MSK_IAM cannot get AWS credentials: {error}") from None
    return session


class BrokerTokenProvider(OAuthTokenCache, AbstractTokenProvider):  # type: ignore[misc]
    """Implements kafka-python's OAUTHBEARER token provider with the client credentials grant."""

    def __init__(self, settings: ClusterSettings) -> None:
        self._settings = settings
        client = OAuthClient(
            token_url=str(settings.oauth_token_url),
            client_id=str(settings.oauth_client_id),
            get_secret=lambda: settings.get_secret("oauth_client_secret"),
            scope=settings.oauth_scope,
            audience=settings.oauth_audience,
            cafile=settings.ssl_cafile,
            url_option="--oauth-token-url",
        )
        super().__init__(client)

    def token(self) -> str:
        """Return an access token. kafka-python handles only KafkaError; the next client raises the original error."""
        try:
            return self.get_token()
        except MoodwireError as error:
            raise KafkaConnectionError(str(error)) from None

    def extensions(self) -> dict[str, str]:
        """Return the SASL extensions of --oauth-extension."""
        return dict(pair.split("=", 1) for pair in self._settings.oauth_extension)


_token_providers: dict[tuple[object, ...], BrokerTokenProvider] = {}


def get_token_provider(settings: ClusterSettings) -> BrokerTokenProvider:
    """Return the process-wide provider for the `oauth_*` fields of `settings`, so that all clients use one token."""
    oauth_values = (value for name, value in settings if name.startswith("oauth_"))
    key = tuple(tuple(value) if isinstance(value, list) else value for value in oauth_values)
    return _token_providers.setdefault(key, BrokerTokenProvider(settings))
