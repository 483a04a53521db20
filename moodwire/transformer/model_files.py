"""Locates a transformer's files in a local directory or on the Hugging Face Hub.

Only safetensors and ONNX weights are accepted, because loading a pickle can execute code.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from moodwire.errors import MoodwireError

SAFETENSORS_FILE_NAME = "model.safetensors"
SHARD_INDEX_FILE_NAME = f"{SAFETENSORS_FILE_NAME}.index.json"
SHARD_PATTERN = "model*.safetensors"
ONNX_FILE_NAMES = ("model.onnx", "onnx/model.onnx", "model_quantized.onnx", "onnx/model_quantized.onnx")
# In order of preference: the file that a backend opens, and the pattern of all the files that contain its weights.
WEIGHT_PATTERNS = {
    **{name: f"{name}*" for name in (SAFETENSORS_FILE_NAME, *ONNX_FILE_NAMES)},
    SHARD_INDEX_FILE_NAME: SHARD_PATTERN,
}
CONFIG_PATTERNS = ("*.json", "*.txt", "*.model", "*.codes")  # The configuration, and the files of any tokenizer.
CONVERSION_BOT = "SFconvertbot"  # The Hub account whose pull requests convert a model's pickle to safetensors.
REVISION_DIGITS = 12


class TransformerError(MoodwireError):
    """A transformer cannot be located or loaded."""


class UnsupportedWeightsError(TransformerError):
    """A transformer has neither safetensors nor ONNX weights."""

    def __init__(self) -> None:
        super().__init__(
            f"it has no {SAFETENSORS_FILE_NAME} or model.onnx, and a pickle such as pytorch_model.bin is never loaded, "
            "because it can execute code",
            hint="if you trust the model, load it with transformers and call save_pretrained with a new directory",
        )


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    """The local files of one revision of a transformer."""

    name: str
    revision: str  # The Hub commit, or a hash of a local directory's files.
    directory: Path
    weights_path: Path


def locate_model_files(name_or_directory: str) -> ModelFiles:
    """Return the files in the directory `name_or_directory` if it exists, else download the model of that name."""
    directory = Path(name_or_directory).expanduser()
    if not directory.is_dir():
        return _download_model(name_or_directory)
    if not (directory / "config.json").is_file():
        raise TransformerError("the directory has no config.json, so it is not a Hugging Face model")
    for weights_name in WEIGHT_PATTERNS:
        if _has_weights(directory, weights_name):
            return ModelFiles(
                name=directory.resolve().name,
                revision=_compute_content_hash(directory, weights_name),
                directory=directory,
                weights_path=directory / weights_name,
            )
    raise UnsupportedWeightsError


def _has_weights(directory: Path, weights_name: str) -> bool:
    """Return whether `directory` contains `weights_name`.

    Raise if a shard index refers to any file other than a shard in `directory`: transformers would unpickle it.
    """
    path = directory / weights_name
    if not path.is_file():
        return False
    if weights_name == SHARD_INDEX_FILE_NAME:
        shard_names = {shard.name for shard in directory.glob(SHARD_PATTERN)}
        if invalid_names := set(json.loads(path.read_bytes())["weight_map"].values()) - shard_names:
            raise TransformerError(
                f"{SHARD_INDEX_FILE_NAME} names the shard {min(invalid_names)!r}, "
                f"which is missing or is not {SHARD_PATTERN}"
            )
    return True


def _compute_content_hash(directory: Path, weights_name: str) -> str:
    patterns = (*CONFIG_PATTERNS, WEIGHT_PATTERNS[weights_name])
    digest = hashlib.sha256()
    for path in sorted({path for pattern in patterns for path in directory.glob(pattern)}):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:REVISION_DIGITS]


def _download_model(name: str) -> ModelFiles:
    """Download the default branch or, if it has no supported weights, a safetensors conversion."""
    from huggingface_hub import errors

    try:
        if files := _download_snapshot(name, None):
            return files
        for reference in _list_conversions(name):
            if files := _download_snapshot(name, reference):
                return files
    except errors.HFValidationError:
        raise TransformerError("there is no such directory, and it is not a model name such as OWNER/MODEL") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        cause = str(error).strip().partition("\n")[0]
        raise TransformerError(
            f"there is no such directory, and the Hub returned no safetensors or ONNX model of that name ({cause})",
            hint="a private model needs HF_TOKEN",
        ) from None
    raise UnsupportedWeightsError


def _list_conversions(name: str) -> list[str | None]:
    """Return the git references of CONVERSION_BOT's open pull requests, or the cached ones if the Hub is offline."""
    from huggingface_hub import constants, get_repo_discussions
    from huggingface_hub.file_download import repo_folder_name

    try:
        requests = get_repo_discussions(
            name, author=CONVERSION_BOT, discussion_type="pull_request", discussion_status="open"
        )
        return [request.git_reference for request in requests]
    except Exception:  # Offline mode, HTTP statuses and transport errors have no other common base class.
        references = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"), "refs")
        cached_paths = sorted(references.glob("refs/pr/*"), key=lambda path: path.stat().st_mtime, reverse=True)
        if not cached_paths:
            raise
        return [path.relative_to(references).as_posix() for path in cached_paths]


def _download_snapshot(name: str, revision: str | None) -> ModelFiles | None:
    """Download `revision` of the model `name`. Return None if it has no supported weights."""
    from huggingface_hub import snapshot_download

    # One format at a time, because many models are published in several.
    for weights_name, pattern in WEIGHT_PATTERNS.items():
        directory = Path(snapshot_download(name, revision=revision, allow_patterns=[*CONFIG_PATTERNS, pattern]))
        if _has_weights(directory, weights_name):
            return ModelFiles(
                name=name,
                revision=directory.name[:REVISION_DIGITS],
                directory=directory,
                weights_path=directory / weights_name,
            )
    return None
