"""HTTP requests to token endpoints and Schema Registries, and OAuth 2.0 access tokens.

Tokens for brokers and Schema Registries use the client credentials grant (RFC 6749, section 4.4).
"""

import base64
import http.client
import logging
import re
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import quote_plus, urlencode

import msgspec

from moodwire.errors import ConfigurationError, MoodwireError, UnreachableError

MAX_RESPONSE_BYTES = 2**23
_RETRIABLE_CLIENT_STATUSES = (408, 429)

# Fractions of a token's lifetime. Brokers require reauthentication at 85% or later, which must use a new token.
_RENEWAL_FRACTION = 0.7
_EXPIRY_FRACTION = 0.9
_TOKEN_TIMEOUT_SECONDS = 5  # A renewal blocks the Kafka client's network thread, so this is below the session timeout.
_RENEWAL_RETRY_SECONDS = 10
_REJECTED_CLIENT_STATUSES = (400, 401, 403)
_OAUTH_ERROR_CODE_PATTERN = rb"invalid_(?:request|client|grant|scope)|unauthorized_client|unsupported_grant_type"

log = logging.getLogger(__name__)


def format_basic_authorization(user_and_password: str) -> str:
    """Return the Authorization header value for credentials of the form "user:password"."""
    return f"Basic {base64.b64encode(user_and_password.encode()).decode()}"


def send_request(
    server_name: str, url: str, headers: dict[str, str], body: bytes | None, cafile: Path | None, timeout_seconds: float
) -> tuple[int, bytes]:
    """Send one request without following redirects.

    Args:
        server_name: How error messages refer to the server.
        url: An http or https URL.
        headers: The request headers.
        body: The body of a POST request, or None for a GET request.
        cafile: CA certificates to trust in addition to the system's.
        timeout_seconds: The timeout of each socket operation.

    Returns:
        The status code, and the first MAX_RESPONSE_BYTES of the response body.

    Raises:
        ConfigurationError: The server's certificate is not trusted.
        UnreachableError: The connection failed or timed out, or the status is 408, 429 or 5xx.
    """
    # There is no redirect handler, because it would send the credentials to another host.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    try:
        if url.startswith("https:"):
            context = ssl.create_default_context()
            if cafile:
                context.load_verify_locations(cafile)
            opener.add_handler(urllib.request.HTTPSHandler(context=context))
        with opener.open(urllib.request.Request(url, body, headers), timeout=timeout_seconds) as response:
            status = response.status
            response_body = response.read(MAX_RESPONSE_BYTES)
    except (OSError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(cause, ssl.SSLCertVerificationError):
            message = f"the certificate of {server_name} is not trusted: {cause.verify_message}"
            raise ConfigurationError(message) from None
        reason = getattr(cause, "strerror", None) or type(cause).__name__
        raise UnreachableError(f"{server_name} is unreachable: {reason}") from None
    if status >= 500 or status in _RETRIABLE_CLIENT_STATUSES:
        raise UnreachableError(f"{server_name} returned HTTP {status}")
    return status, response_body


@dataclass(frozen=True, kw_only=True)
class OAuthClient:
    """The settings of an OAuth 2.0 client."""

    token_url: str
    client_id: str
    get_secret: Callable[[], str | None]  # Called for each token request, so that a rotated secret takes effect.
    scope: str | None
    audience: str | None
    cafile: Path | None
    url_option: str  # The option that sets `token_url`, for error messages.


class _TokenResponse(msgspec.Struct):
    access_token: Annotated[str, msgspec.Meta(pattern=r"^[!-~]+\Z")]
    expires_in: Annotated[float, msgspec.Meta(gt=0)] = 60


class OAuthTokenCache:
    """A thread-safe cache of one client's access token."""

    def __init__(self, client: OAuthClient) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._token = ""
        self._renewal_time = 0.0
        self._expiry_time = 0.0

    def get_token(self) -> str:
        """Return the access token, renewing it when due. If renewal fails, return the cached one until it expires."""
        with self._lock:
            request_time = time.time()
            if request_time >= self._renewal_time:
                try:
                    response = _request_token(self._client)
                except MoodwireError as error:
                    if time.time() >= self._expiry_time:
                        raise
                    log.warning("The OAuth token was not renewed: %s", error)
                    self._renewal_time = min(time.time() + _RENEWAL_RETRY_SECONDS, self._expiry_time)
                else:
                    self._token = response.access_token
                    self._renewal_time = request_time + response.expires_in * _RENEWAL_FRACTION
                    self._expiry_time = request_time + response.expires_in * _EXPIRY_FRACTION
            return self._token


def _request_token(client: OAuthClient) -> _TokenResponse:
    server_name = f"the token endpoint {client.token_url.partition('?')[0]}"
    credentials = (client.client_id, client.get_secret() or "")
    raw_credentials = ":".join(credentials)
    encoded_credentials = ":".join(map(quote_plus, credentials))
    status, body = _post_token_request(client, server_name, encoded_credentials)
    # RFC 6749 requires URL-encoded credentials, but some servers accept only unencoded ones.
    if status in _REJECTED_CLIENT_STATUSES and encoded_credentials != raw_credentials:
        status, body = _post_token_request(client, server_name, raw_credentials)
    if status in _REJECTED_CLIENT_STATUSES:
        # Only a standard error code is reported, because the response may quote the request.
        error_code = re.search(_OAUTH_ERROR_CODE_PATTERN, body)
        reason = error_code[0].decode() if error_code else f"HTTP {status}"
        raise ConfigurationError(
            f"{server_name} rejected client {client.client_id} ({reason}); check its secret and scope"
        )
    try:
        return msgspec.json.decode(body, type=_TokenResponse, strict=False)
    except msgspec.DecodeError, UnicodeDecodeError:
        raise ConfigurationError(
            f"{server_name} returned no access token (HTTP {status}); check {client.url_option}"
        ) from None


def _post_token_request(client: OAuthClient, server_name: str, credentials: str) -> tuple[int, bytes]:
    parameters = {"grant_type": "client_credentials", "scope": client.scope, "audience": client.audience}
    form = urlencode({name: value for name, value in parameters.items() if value}).encode()
    headers = {"Authorization": format_basic_authorization(credentials), "Accept": "application/json"}
    return send_request(server_name, client.token_url, headers, form, client.cafile, _TOKEN_TIMEOUT_SECONDS)
