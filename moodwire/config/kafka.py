"""Connection and authentication settings for a Kafka cluster and a Schema Registry."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from moodwire.config.base import CredentialSettings, EndpointUrl, Headers, KeyValuePairs

PASSWORD_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


class ClusterSettings(CredentialSettings):
    """The connection to a cluster. Every command that uses Kafka takes these settings."""

    bootstrap_servers: str = Field(
        "127.0.0.1:9092", description="The bootstrap brokers, as a comma-separated list of host:port."
    )
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = Field(
        "PLAINTEXT", description="The protocol of the brokers' listener."
    )
    ssl_cafile: Path | None = Field(None, description="The CA certificates to trust, as PEM. Default: the system's.")
    ssl_certfile: Path | None = Field(None, description="The client certificate for mutual TLS, as PEM.")
    ssl_keyfile: Path | None = Field(None, description="The certificate's private key, if it is in a separate file.")
    ssl_key_password: SecretStr | None = Field(None, description="The password of an encrypted key.")
    ssl_key_password_file: Path | None = Field(
        None, description="A file with the key's password. Or set MOODWIRE_SSL_KEY_PASSWORD."
    )
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] | None = Field(
        None, description="The authentication mechanism."
    )
    sasl_username: str | None = Field(None, description="The username, for PLAIN and SCRAM.")
    sasl_password: SecretStr | None = Field(None, description="The password, for PLAIN and SCRAM.")
    sasl_password_file: Path | None = Field(
        None, description="A file with the password. Or set MOODWIRE_SASL_PASSWORD."
    )
    oauth_token_url: EndpointUrl | None = Field(None, description="The token endpoint, for OAUTHBEARER.")
    oauth_client_id: str | None = Field(None, description="The OAuth client id.")
    oauth_client_secret: SecretStr | None = Field(None, description="The OAuth client secret.")
    oauth_client_secret_file: Path | None = Field(
        None, description="A file with the client secret. Or set MOODWIRE_OAUTH_CLIENT_SECRET."
    )
    oauth_scope: str | None = Field(None, description="The scopes to request, separated by spaces.")
    oauth_audience: str | None = Field(None, description="The audience to request. Auth0 requires one.")
    oauth_extension: KeyValuePairs = Field([], description="NAME=VALUE, sent to brokers with the token. Repeatable.")
    client_option: KeyValuePairs = Field([], description="NAME=VALUE, an additional kafka-python setting. Repeatable.")

    @property
    def uses_tls(self) -> bool:
        """Whether connections are encrypted."""
        return self.security_protocol.endswith("SSL")

    @property
    def uses_sasl(self) -> bool:
        """Whether connections are authenticated by SASL."""
        return self.security_protocol.startswith("SASL")

    @field_validator("bootstrap_servers")
    @classmethod
    def _validate_servers(cls, servers: str) -> str:
        for server in servers.split(","):
            match = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:.]+\])(?::(\d+))?", server.strip())
            if not match or int(match[1] or 0) > 65535:
                raise ValueError("expected host:port for each broker")
        return servers

    @field_validator("security_protocol", "sasl_mechanism", mode="before")
    @classmethod
    def _convert_to_upper_case(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_security(self) -> Self:
        self._validate_dependent_options(
            self.uses_tls, "--security-protocol SSL or SASL_SSL", optional=("ssl_cafile", "ssl_certfile")
        )
        self._validate_dependent_options(
            self._is_set("ssl_certfile"), "--ssl-certfile", optional=("ssl_keyfile", "ssl_key_password")
        )
        self._validate_dependent_options(
            self.uses_sasl, "--security-protocol SASL_SSL or SASL_PLAINTEXT", required=("sasl_mechanism",)
        )
        self._validate_dependent_options(
            self.sasl_mechanism in PASSWORD_MECHANISMS,
            "--sasl-mechanism PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512",
            required=("sasl_username", "sasl_password"),
        )
        self._validate_dependent_options(
            self.sasl_mechanism == "OAUTHBEARER",
            "--sasl-mechanism OAUTHBEARER",
            required=("oauth_token_url", "oauth_client_id", "oauth_client_secret"),
            optional=("oauth_scope", "oauth_audience", "oauth_extension"),
        )
        if self.sasl_mechanism == "AWS_MSK_IAM" and not self.uses_tls:
            raise ValueError("--sasl-mechanism AWS_MSK_IAM needs --security-protocol SASL_SSL")
        return self


class SchemaRegistrySettings(CredentialSettings):
    """The connection to a Schema Registry. Every command that reads a topic's records takes these settings."""

    schema_registry_url: EndpointUrl | None = Field(
        None, description="The Schema Registry, for records in Avro, Protobuf or JSON Schema."
    )
    schema_registry_cafile: Path | None = Field(
        None, description="A CA certificate to trust in addition to the system's, as PEM."
    )
    schema_registry_username: str | None = Field(None, description="The username or API key, for Basic authentication.")
    schema_registry_password: SecretStr | None = Field(None, description="The password or API secret.")
    schema_registry_password_file: Path | None = Field(
        None, description="A file with the password. Or set MOODWIRE_SCHEMA_REGISTRY_PASSWORD."
    )
    schema_registry_token: SecretStr | None = Field(None, description="A bearer token.")
    schema_registry_token_file: Path | None = Field(
        None, description="A file with a bearer token. Or set MOODWIRE_SCHEMA_REGISTRY_TOKEN."
    )
    schema_registry_oauth_token_url: EndpointUrl | None = Field(None, description="The token endpoint, for OAuth.")
    schema_registry_oauth_client_id: str | None = Field(None, description="The OAuth client id.")
    schema_registry_oauth_client_secret: SecretStr | None = Field(None, description="The OAuth client secret.")
    schema_registry_oauth_client_secret_file: Path | None = Field(
        None, description="A file with the client secret. Or set MOODWIRE_SCHEMA_REGISTRY_OAUTH_CLIENT_SECRET."
    )
    schema_registry_oauth_scope: str | None = Field(None, description="The scopes to request, separated by spaces.")
    schema_registry_oauth_audience: str | None = Field(None, description="The audience to request.")
    schema_registry_header: Headers = Field([], description="NAME=VALUE, sent with each request. Repeatable.")

    @model_validator(mode="after")
    def _validate_registry_authentication(self) -> Self:
        methods = ("schema_registry_username", "schema_registry_token", "schema_registry_oauth_token_url")
        self._validate_dependent_options(
            bool(self.schema_registry_url),
            "--schema-registry-url",
            optional=(*methods, "schema_registry_cafile", "schema_registry_header"),
        )
        self._validate_dependent_options(
            self._is_set("schema_registry_username"),
            "--schema-registry-username",
            required=("schema_registry_password",),
        )
        self._validate_dependent_options(
            self._is_set("schema_registry_oauth_token_url"),
            "--schema-registry-oauth-token-url",
            required=("schema_registry_oauth_client_id", "schema_registry_oauth_client_secret"),
            optional=("schema_registry_oauth_scope", "schema_registry_oauth_audience"),
        )
        if sum(map(self._is_set, methods)) > 1:
            raise ValueError(
                "set only one authentication method for the Schema Registry: "
                "a username and password, a token, or an OAuth client"
            )
        return self
