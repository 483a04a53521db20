"""The model file format: a fixed-size header, then the zlib-compressed content. See docs/training.md."""

import hashlib
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from moodwire.atomic_write import write_atomically
from moodwire.errors import MoodwireError, OutputError
from moodwire.model.card import EncoderSettings, ModelCard
from moodwire.model.encoder import Encoder, describe_arrays
from moodwire.model.model import VERSION_DIGITS, Model

# A linear model without phrases is written in format 1, which every release reads. Format 2 adds an encoder's arrays,
# and the tokenizer's phrases, which a reader of format 1 would silently ignore.
LINEAR_FORMAT = 1
ARTIFACT_FORMAT = 2
MAX_ARTIFACT_BYTES = 1 << 30  # Applies to the file and to its decompressed content.
STARTER = "starter"
STARTER_LINEAR = "starter-linear"
PRETRAINED_PATHS = {name: Path(__file__).with_name(f"{name}.moodwire") for name in (STARTER_LINEAR, STARTER)}

_MAGIC = b"MOODWIRE"
_HEADER = struct.Struct("<8sIQ32s")  # Magic, format version, content size, content SHA-256.
_COMPRESSION_LEVEL = 4


class ArtifactError(MoodwireError):
    """The data is not a complete artifact that this version of Moodwire can read."""


def to_bytes(model: Model) -> bytes:
    """Serialize `model` as an artifact."""
    content = model.serialize_content()
    _check_size(len(content))
    header = _HEADER.pack(_MAGIC, _get_format_version(model), len(content), hashlib.sha256(content).digest())
    return header + zlib.compress(content, _COMPRESSION_LEVEL)


def from_bytes(data: bytes) -> Model:
    """Deserialize an artifact. Raise ArtifactError if `data` is invalid."""
    content, digest = _decompress_content(data)
    try:
        model = _parse_content(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"])) or "card"
        raise ArtifactError(
            f"the model's card is invalid, or from a newer Moodwire: {field_path}: {first_error['msg']}"
        ) from None
    except ValueError as error:
        raise ArtifactError(f"the model is inconsistent: {error}") from None
    if _HEADER.unpack_from(data)[1] != _get_format_version(model):
        raise ArtifactError("the model is corrupt: it does not match its header")
    model.version = digest.hex()[:VERSION_DIGITS]
    return model


def load_artifact(source: str | os.PathLike[str] = STARTER) -> Model:
    """Load the artifact at the path `source`, or the pretrained model "starter" or "starter-linear"."""
    path = PRETRAINED_PATHS.get(str(source), Path(source))
    try:
        _check_size(path.stat().st_size)
        return from_bytes(path.read_bytes())
    except OSError as error:
        raise ArtifactError(f"{source}: {error.strerror}") from None
    except ArtifactError as error:
        error.add_context(str(source))
        raise


def find_pretrained_model(version_prefix: str) -> Model | None:
    """Load the pretrained model whose version starts with `version_prefix`, if there is one."""
    for name, path in PRETRAINED_PATHS.items():
        with path.open("rb") as file:
            digest = _HEADER.unpack(file.read(_HEADER.size))[-1]
        if digest.hex()[:VERSION_DIGITS].startswith(version_prefix):
            return load_artifact(name)
    return None


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path` atomically: a concurrent reader gets the complete old file or the complete new one."""
    try:
        write_atomically(Path(path), to_bytes(model))
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None


def _get_format_version(model: Model) -> int:
    return ARTIFACT_FORMAT if model.encoder or model.card.tokenizer.phrases else LINEAR_FORMAT


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_ARTIFACT_BYTES:
        raise ArtifactError(f"the model has {byte_count:,} bytes, which exceeds the limit of {MAX_ARTIFACT_BYTES:,}")


def _decompress_content(data: bytes) -> tuple[bytes, bytes]:
    """Return the content of an artifact and its SHA-256 digest, after verifying both against the header."""
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise ArtifactError("this is not a Moodwire model")
    if len(data) < _HEADER.size:
        raise ArtifactError("the model is truncated")
    _, format_version, content_size, digest = _HEADER.unpack_from(data)
    if format_version > ARTIFACT_FORMAT:
        raise ArtifactError(
            f"the model has format {format_version}, newer than this Moodwire's {ARTIFACT_FORMAT}",
            hint="upgrade Moodwire",
        )
    _check_size(content_size)
    decompressor = zlib.decompressobj()
    try:
        content = decompressor.decompress(memoryview(data)[_HEADER.size :], content_size + 1)
    except zlib.error:
        raise ArtifactError("the model is corrupt: it cannot be decompressed") from None
    if not decompressor.eof and len(content) <= content_size:
        raise ArtifactError("the model is truncated")
    if content_size != len(content) or digest != hashlib.sha256(content).digest() or decompressor.unused_data:
        raise ArtifactError("the model is corrupt: it does not match its header")
    return content, digest


def _parse_content(content: bytes) -> Model:
    """Invert `Model.serialize_content`."""
    keys_offset = content.find(b"\n") + 1
    card = ModelCard.model_validate_json(content[:keys_offset])
    encoder = None
    encoder_offset = len(content)
    if card.encoder:
        encoder, encoder_offset = _parse_encoder(content, keys_offset, card.encoder)
    class_count = len(card.classes)
    row_bytes = 8 + 4 * class_count + 4 * class_count  # A key, its weights and its counts.
    row_count, remainder = divmod(encoder_offset - keys_offset, row_bytes)
    if remainder:
        raise ValueError(f"the size of its arrays is not a multiple of {row_bytes} bytes, for {class_count} classes")
    keys = np.frombuffer(content, "<u8", row_count, keys_offset).copy()
    weights_offset = keys_offset + keys.nbytes
    weights = np.frombuffer(content, "<f4", row_count * class_count, weights_offset).copy()
    counts = np.frombuffer(content, "<u4", row_count * class_count, weights_offset + weights.nbytes).copy()
    if not np.isfinite(weights).all():
        raise ValueError("a weight is not finite")
    return Model(card, keys, weights.reshape(row_count, class_count), counts.reshape(row_count, class_count), encoder)


def _parse_encoder(content: bytes, min_offset: int, settings: EncoderSettings) -> tuple[Encoder, int]:
    """Return the encoder at the end of `content`, and the offset at which it starts."""
    arrays = {}
    offset = len(content)
    for name, (dtype, shape) in reversed(describe_arrays(settings).items()):
        offset -= np.dtype(dtype).itemsize * math.prod(shape)
        if offset < min_offset:
            raise ValueError("it is smaller than the encoder that its card describes")
        arrays[name] = np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape).copy()
    return Encoder(arrays), offset
