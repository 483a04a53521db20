"""Classification of Kafka errors as transient or fatal, and translation of fatal ones into MoodwireError."""

from collections.abc import Iterator
from contextlib import contextmanager

from kafka.errors import (
    AuthorizationError,
    GroupAuthorizationFailedError,
    InconsistentGroupProtocolError,
    InvalidSessionTimeoutError,
    InvalidTransactionTimeoutError,
    KafkaError,
    TopicAuthorizationFailedError,
    TransactionalIdAuthorizationFailedError,
    UnsupportedCompressionTypeError,
    UnsupportedForMessageFormatError,
    UnsupportedVersionError,
)

from moodwire.errors import ConfigurationError, MoodwireError, UnreachableError

# Retriable, if they propagate out of `translate_fatal_errors`.
TRANSIENT_ERRORS = (KafkaError, UnreachableError)
AT_LEAST_ONCE_HINT = "; if the cluster does not support or permit transactions, use --at-least-once"


class AuthenticationError(ConfigurationError):
    """A broker rejects the client's credentials or security protocol, or the client rejects its certificate."""


class MissingAclError(ConfigurationError):
    """The Kafka principal is not authorized for an operation."""


class KafkaOperationError(MoodwireError):
    """A Kafka operation failed with an error that may be transient, and is not retried."""


@contextmanager
def translate_fatal_errors() -> Iterator[None]:
    """Convert non-retriable Kafka errors to ConfigurationError. Other Kafka errors propagate."""
    try:
        yield
    except InconsistentGroupProtocolError:
        raise ConfigurationError("another application uses this --group-id; choose a different one") from None
    except InvalidSessionTimeoutError:
        raise ConfigurationError(
            "the broker rejected the session timeout; set --client-option session_timeout_ms=N"
        ) from None
    except UnsupportedCompressionTypeError, UnsupportedForMessageFormatError:
        raise ConfigurationError(
            "the cluster rejected the compression codec; set --client-option compression_type=gzip"
        ) from None
    except UnsupportedVersionError as error:
        raise ConfigurationError(f"the cluster does not support a required API version: {error}") from None
    except AuthorizationError as error:
        raise MissingAclError(f"an ACL is missing: {error}") from None
    except KafkaError as error:
        if InvalidTransactionTimeoutError.__name__ in str(error):  # kafka-python reports it only in a message.
            raise ConfigurationError("transaction_timeout_ms exceeds the broker's transaction.max.timeout.ms") from None
        raise


@contextmanager
def translate_kafka_errors() -> Iterator[None]:
    """Convert every Kafka error to a MoodwireError, for callers that do not retry."""
    try:
        with translate_fatal_errors():
            yield
    except KafkaError as error:
        raise KafkaOperationError(f"Kafka failed: {error}") from None


def build_missing_acl_error(operation: str, resource: str, hint: str = "") -> MissingAclError:
    """Build the error for a denied `operation`, such as "Read", on `resource`, such as "topic posts"."""
    return MissingAclError(f"an ACL is missing: this user needs {operation} on {resource}{hint}")


@contextmanager
def translate_client_acl_errors(group: str | None, transactional_id: str | None) -> Iterator[None]:
    """Name the client's `group` or `transactional_id` in authorization errors. kafka-python often omits them."""
    try:
        yield
    except GroupAuthorizationFailedError:
        if group:
            raise build_missing_acl_error("Read", f"group {group}") from None
        raise
    except TransactionalIdAuthorizationFailedError:
        if transactional_id:
            raise build_missing_acl_error("Write", f"transactional id {transactional_id}", AT_LEAST_ONCE_HINT) from None
        raise


@contextmanager
def translate_topic_acl_errors(operation: str) -> Iterator[None]:
    """Name `operation` in topic authorization errors. kafka-python's contain only a topic or a set of topics."""
    try:
        yield
    except TopicAuthorizationFailedError as error:
        raise build_missing_acl_error(operation, f"topic {', '.join(list_denied_topics(error))}") from None


def list_denied_topics(error: TopicAuthorizationFailedError) -> list[str]:
    """Return the topics that `error` names."""
    topics: list[str] = []
    for argument in error.args:
        topics += [argument] if isinstance(argument, str) else sorted(argument)
    return topics
