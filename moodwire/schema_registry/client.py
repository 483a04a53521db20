"""A client for the subset of Confluent's Schema Registry API that Moodwire needs."""

import re
from typing import Any
from urllib.parse import quote
from uuid import UUID

import msgspec

from moodwire import http_client
from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.errors import ConfigurationError, MoodwireError, UnreachableError

MAX_REFERENCES = 200
_TIMEOUT_SECONDS = 10
_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
_NOT_FOUND_CODES = (40401, 40402, 40403)  # For a subject, a version and a schema.
_SUBJECT_DENIED_CODE = 40301  # Confluent's code for a missing permission on a subject.
_REGISTRATION_FAILURES = {
    409: "it is not compatible with the subject's other schemas",
    422: "the subject may be read-only",
}
_CONTEXT_PREFIX = re.compile(r":\.[^:]*:")  # As in the qualified subject ":.context:name".
_ID_BYTES = 4
_UNUSED_ID = 2**31 - 1


class UnusableSchemaError(Exception):
    """The registry responded, but the schema is missing or invalid. The message follows a name like "schema id 7"."""


class _StatusError(UnreachableError):
    """An HTTP status other than 200 that is neither retriable nor an authentication failure."""

    def __init__(self, server_name: str, status: int, error_code: int) -> None:
        super().__init__(f"{server_name} returned HTTP {status}; check --schema-registry-url")
        self.status = status
        self.error_code = error_code


class _ForbiddenError(UnreachableError):
    """HTTP 403 without an error code that names the cause."""


class SchemaReference(msgspec.Struct, frozen=True):
    """A schema's reference to a version of another subject, which it imports as `name`."""

    name: str
    subject: str
    version: int


class RegisteredSchema(msgspec.Struct, rename={"text": "schema", "schema_type": "schemaType"}):
    """A schema as the registry returns it. A `schema_type` of None means Avro."""

    text: str
    schema_type: str | None = None
    references: list[SchemaReference] | None = None
    subject: str | None = None


class _RegistrationResponse(msgspec.Struct):
    id: int


class _ErrorResponse(msgspec.Struct):
    error_code: int = 0


def format_schema_key(key: bytes) -> str:
    """Return how messages refer to the schema with `key`, which is a 4-byte id or a 16-byte GUID."""
    return f"schema id {int.from_bytes(key)}" if len(key) == _ID_BYTES else f"schema GUID {UUID(bytes=key)}"


class SchemaRegistryClient:
    """Fetches and registers schemas.

    Every failure that is not specific to a schema raises UnreachableError, including rejected credentials.
    """

    def __init__(self, settings: SchemaRegistrySettings) -> None:
        self._settings = settings
        self._url = str(settings.schema_registry_url).rstrip("/")
        self.name = f"the Schema Registry {self._url.partition('?')[0]}"
        self._token_cache = None
        if settings.schema_registry_oauth_token_url:
            oauth_client = http_client.OAuthClient(
                token_url=settings.schema_registry_oauth_token_url,
                client_id=str(settings.schema_registry_oauth_client_id),
                get_secret=lambda: settings.get_secret("schema_registry_oauth_client_secret"),
                scope=settings.schema_registry_oauth_scope,
                audience=settings.schema_registry_oauth_audience,
                cafile=settings.schema_registry_cafile,
                url_option="--schema-registry-oauth-token-url",
            )
            self._token_cache = http_client.OAuthTokenCache(oauth_client)
        # A missing file is a configuration error at startup. Later it is retried, since a rotation may be in progress.
        settings.check_pem_files("schema_registry_cafile")
        for name in ("password", "token", "oauth_client_secret"):
            settings.get_secret(f"schema_registry_{name}")

    def fetch_schema(self, key: bytes, topic: str) -> RegisteredSchema:
        """Fetch a schema.

        Args:
            key: A 4-byte id or a 16-byte GUID.
            topic: The record's topic. An id is unique only within a schema context, which the registry derives from
                the topic's subject.

        Raises:
            UnusableSchemaError: The registry has no such schema.
        """
        if len(key) == _ID_BYTES:
            path = f"ids/{int.from_bytes(key, signed=True)}?subject={quote(topic, safe='')}-value"
        else:
            path = f"guids/{UUID(bytes=key)}"
        try:
            try:
                return self._send_request(f"/schemas/{path}", RegisteredSchema)
            except _StatusError as error:
                # A registry without GUID support responds as a wrong URL does. A request by id distinguishes the two.
                if error.error_code not in _NOT_FOUND_CODES:
                    self._find_resource(f"/schemas/ids/{_UNUSED_ID}", RegisteredSchema)
                raise UnusableSchemaError("is not in the registry") from None
        except _ForbiddenError:
            # With ACLs, Redpanda returns 403 for an id that does not exist. Credentials that can list a subject work.
            if not self._send_request("/subjects", list[str]):
                raise
            raise UnusableSchemaError("is not in the registry, or no ACL allows reading it (HTTP 403)") from None

    def fetch_references(self, schema: RegisteredSchema) -> dict[str, str]:
        """Return the text of each transitive reference of `schema` by name, with dependencies first.

        Raises:
            UnusableSchemaError: A reference is missing, or there are more than MAX_REFERENCES.
        """
        texts: dict[str, str] = {}
        visited_names: set[str] = set()

        def visit_references(parent: RegisteredSchema) -> None:
            for reference in parent.references or ():
                if reference.name in visited_names:
                    continue
                visited_names.add(reference.name)
                if len(visited_names) > MAX_REFERENCES:
                    raise UnusableSchemaError(f"refers to more than {MAX_REFERENCES} others")
                subject = _qualify_subject(reference.subject, parent.subject)
                path = f"{_format_subject_path(subject)}/versions/{reference.version}?deleted=true"
                referenced_schema = self._find_resource(path, RegisteredSchema)
                if not referenced_schema:
                    raise UnusableSchemaError("refers to a schema that is not in the registry")
                visit_references(referenced_schema)
                texts[reference.name] = referenced_schema.text

        visit_references(schema)
        return texts

    def register_schema(self, subject: str, schema: dict[str, Any]) -> int:
        """Return the id of an Avro `schema` under `subject`. It is looked up first, which needs no write permission.

        Raises:
            ConfigurationError: `schema` is incompatible with the subject, or the subject is read-only.
        """
        path = _format_subject_path(subject)
        body = msgspec.json.encode({"schema": msgspec.json.encode(schema).decode()})
        try:
            existing = self._find_resource(path, _RegistrationResponse, body)
            return (existing or self._send_request(f"{path}/versions", _RegistrationResponse, body)).id
        except _StatusError as error:
            if error.status not in _REGISTRATION_FAILURES:
                raise
            reason = _REGISTRATION_FAILURES[error.status]
            raise ConfigurationError(
                f"{self.name} rejected the event schema under subject {subject}: {reason}"
            ) from None

    def _find_resource[Response](
        self, path: str, response_type: type[Response], body: bytes | None = None
    ) -> Response | None:
        """Send a request, and return None if the subject, version or schema does not exist."""
        try:
            return self._send_request(path, response_type, body)
        except _StatusError as error:
            if error.error_code not in _NOT_FOUND_CODES:
                raise
            return None

    def _send_request[Response](self, path: str, response_type: type[Response], body: bytes | None = None) -> Response:
        cafile = self._settings.schema_registry_cafile
        try:
            status, response_body = http_client.send_request(
                self.name, self._url + path, self._build_headers(), body, cafile, _TIMEOUT_SECONDS
            )
        except MoodwireError as error:
            raise UnreachableError(str(error)) from None
        try:
            if status == 200:
                return msgspec.json.decode(response_body, type=response_type)
            error_code = msgspec.json.decode(response_body, type=_ErrorResponse).error_code
        except ValueError, RecursionError:
            if status == 200:
                raise UnreachableError(f"{self.name} returned no schema; check --schema-registry-url") from None
            error_code = 0
        if status in (401, 403):
            error_type = _ForbiddenError if status == 403 and error_code != _SUBJECT_DENIED_CODE else UnreachableError
            raise error_type(f"{self.name} rejected the credentials (HTTP {status})")
        raise _StatusError(self.name, status, error_code)

    def _build_headers(self) -> dict[str, str]:
        settings = self._settings
        headers = {"Accept": f"{_MEDIA_TYPE}, application/json", "Content-Type": _MEDIA_TYPE}
        headers |= dict(pair.split("=", 1) for pair in settings.schema_registry_header)
        if username := settings.schema_registry_username:
            password = settings.get_secret("schema_registry_password")
            headers["Authorization"] = http_client.format_basic_authorization(f"{username}:{password}")
            return headers
        token = self._token_cache.get_token() if self._token_cache else settings.get_secret("schema_registry_token")
        if token:
            if not re.fullmatch(r"[!-~]+", token):  # The HTTP library's error would quote the token.
                raise ConfigurationError("the Schema Registry token contains whitespace or is not printable ASCII")
            headers["Authorization"] = f"Bearer {token}"
        return headers


def _qualify_subject(subject: str, parent_subject: str | None) -> str:
    """Prefix an unqualified `subject` in a reference with the context of `parent_subject`."""
    context = _CONTEXT_PREFIX.match(parent_subject or "")
    return context[0] + subject if context and not _CONTEXT_PREFIX.match(subject) else subject


def _format_subject_path(subject: str) -> str:
    return f"/subjects/{quote(subject, safe='')}"
