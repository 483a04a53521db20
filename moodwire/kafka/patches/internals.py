"""Protocol helpers that kafka-python implements but does not export, and a checked `setattr` for patching it."""

import socket
import struct
from typing import Any

from kafka.codec import snappy_decode
from kafka.errors import UnsupportedSaslMechanismError
from kafka.protocol.parser import KafkaProtocol
from kafka.protocol.sasl import SaslHandshakeRequest
from kafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder
from kafka.record.util import decode_varint, encode_varint

__all__ = [
    "build_single_record_batch",
    "decode_varint",
    "encode_varint",
    "is_abort_marker",
    "patch_attribute",
    "request_sasl_mechanisms",
    "snappy_decode",
]


def patch_attribute(target: Any, name: str, replacement: Any) -> None:
    """Replace an existing attribute. Setting one that the library has renamed would silently have no effect."""
    if not hasattr(target, name):
        raise RuntimeError(
            f"kafka-python's {type(target).__name__} has no {name}; install the version that Moodwire pins"
        )
    setattr(target, name, replacement)


def is_abort_marker(control_batch: memoryview) -> bool:
    """Return whether `control_batch`, which includes its header, aborts a transaction."""
    return any(marker.abort for marker in DefaultRecordBatch(control_batch))


def build_single_record_batch(value: bytes) -> bytes:
    """Encode an uncompressed batch with one record, which has offset 0, timestamp 0 and a null key."""
    builder = DefaultRecordBatchBuilder(
        magic=2,
        compression_type=0,
        is_transactional=False,
        producer_id=-1,
        producer_epoch=-1,
        base_sequence=-1,
        batch_size=0,
    )
    builder.append(offset=0, timestamp=0, key=None, value=value, headers=[])
    return bytes(builder.build())


def request_sasl_mechanisms(connection: socket.socket) -> list[str]:
    """Return the mechanisms of a SASL listener, or an empty list for a listener without SASL.

    The request names an unsupported mechanism, to which a SASL listener responds with the supported ones.

    Raises:
        ConnectionError: The peer sent no valid Kafka response.
    """
    protocol = KafkaProtocol(client_id="moodwire")
    protocol.send_request(SaslHandshakeRequest(mechanism="", version=1))
    connection.sendall(protocol.send_bytes())
    while data := connection.recv(4096):
        try:
            responses = protocol.receive_bytes(data)
        except ValueError, struct.error:
            break
        for _, response in responses:
            return sorted(response.mechanisms) if response.error_code == UnsupportedSaslMechanismError.errno else []
    raise ConnectionError
