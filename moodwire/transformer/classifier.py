"""`TransformerClassifier`: text preprocessing, class mapping, and the PyTorch and ONNX Runtime backends."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moodwire.errors import LabelMappingError, MoodwireError, format_parameter
from moodwire.jit.decorators import Float64Array
from moodwire.label_mapping import MappedLabel, map_labels
from moodwire.terminal import format_truncated_list
from moodwire.text.normalization import normalize_texts
from moodwire.text.scanner import pack_texts, scan_texts
from moodwire.transformer.model_files import TransformerError, locate_model_files
from moodwire_schemas.labels import CLASS_COUNT, LABELS

MAX_TOKENS = 512
MAX_CHARACTERS = 8 * MAX_TOKENS  # Texts are truncated to this before tokenization, which bounds its cost.
TOKENIZER_BATCH_SIZE = 4096
CPU_BATCH_TOKENS = 512  # Larger batches exceed the CPU cache, and are slower.
GPU_BATCH_TOKENS = 16_384
MAX_DISPLAYED_CLASSES = 8

_URL_PATTERN = re.compile(r"https?://\S+")
_HANDLE_PATTERN = re.compile(r"(?<!\w)@\w+")

type TransformerInputs = dict[str, NDArray[np.int64]]  # Padded arrays of shape (text_count, token_count), by name.


class TransformerClassifier:
    """A text-classification model whose classes are mapped to sentiment labels. It is not thread-safe.

    Args:
        name_or_directory: A local directory, or the name of a model on the Hugging Face Hub.
        label_map: Maps class names to labels, as in "LABEL_0=negative,LABEL_1=positive".
        label_map_parameter: The parameter name by which error messages refer to `label_map`.

    Attributes:
        classes: Those of negative, neutral and positive that the model can predict.
        class_matrix: The result of `build_class_matrix`.
        version: NAME@REVISION.
    """

    def __init__(
        self, name_or_directory: str, label_map: str | None = None, *, label_map_parameter: str = "label_map"
    ) -> None:
        context = f"cannot use the transformer {name_or_directory}"
        try:
            self._load_model(name_or_directory, label_map, label_map_parameter)
        except ModuleNotFoundError:
            raise
        except MoodwireError as error:
            error.add_context(context)
            raise
        except Exception as error:  # The libraries raise many unrelated types for invalid files.
            cause = str(error).strip().partition("\n")[0]
            raise TransformerError(f"{context}: {cause}") from error

    def predict_probabilities(self, texts: Sequence[str]) -> Float64Array:
        """Return the class probabilities of `texts`, with shape (len(texts), CLASS_COUNT)."""
        unique_texts, unique_indexes = preprocess_unique_texts(texts)
        probabilities = np.empty((len(unique_texts), CLASS_COUNT))
        for rows, batch_probabilities in self.predict_batches(unique_texts):
            probabilities[rows] = batch_probabilities
        return probabilities[unique_indexes]

    def predict_batches(self, texts: list[str]) -> Iterator[tuple[list[int], Float64Array]]:
        """Yield indexes into `texts` and their class probabilities, in batches of texts of similar length.

        `texts` must be results of `preprocess_text`.
        """
        for start in range(0, len(texts), TOKENIZER_BATCH_SIZE):
            tokens = self._tokenizer(
                texts[start : start + TOKENIZER_BATCH_SIZE], truncation=True, max_length=self._max_tokens
            )
            lengths = list(map(len, tokens["input_ids"]))
            pending_rows = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
            while pending_rows:
                batch_size = max(1, self._backend.batch_tokens // lengths[pending_rows[0]])
                rows = pending_rows[:batch_size]
                pending_rows = pending_rows[batch_size:]
                batch = {name: [column[row] for row in rows] for name, column in tokens.items()}
                logits = self._backend.compute_logits(dict(self._tokenizer.pad(batch, return_tensors="np")))
                yield [start + row for row in rows], self._compute_probabilities(logits.astype(float))

    def _compute_probabilities(self, logits: Float64Array) -> Float64Array:
        """Return the softmax over the classes that are not skipped, summed by label. `logits` is modified."""
        logits[:, ~self.class_matrix.any(axis=1)] = -np.inf
        probabilities: Float64Array = np.exp(logits - logits.max(axis=1, keepdims=True)) @ self.class_matrix
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        return probabilities

    def _load_model(self, name_or_directory: str, label_map: str | None, label_map_parameter: str) -> None:
        import transformers

        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        if not sys.stderr.isatty():  # Progress bars would clutter a log file.
            transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        files = locate_model_files(name_or_directory)
        self.name = files.name
        self.revision = files.revision
        self.version = f"{files.name}@{files.revision}"

        config = transformers.AutoConfig.from_pretrained(files.directory, trust_remote_code=False)
        if config.architectures and not config.architectures[0].endswith("ForSequenceClassification"):
            raise TransformerError(f"it is a {config.architectures[0]}, not a text-classification model")
        class_names = [config.id2label[index] for index in range(config.num_labels)]
        self.class_matrix = build_class_matrix(class_names, label_map, label_map_parameter)
        self.classes = tuple(LABELS[index] for index in np.flatnonzero(self.class_matrix.any(axis=0)))

        self._tokenizer = transformers.AutoTokenizer.from_pretrained(files.directory, trust_remote_code=False)
        # Without tokenizer files, the library returns a vocabulary of only special tokens.
        if len(self._tokenizer) <= len(self._tokenizer.all_special_tokens):
            raise TransformerError("its tokenizer's files are missing")
        # RoBERTa and its derivatives reserve two positions for padding.
        position_count = getattr(config, "max_position_embeddings", MAX_TOKENS + 2) - 2
        self._max_tokens = min(MAX_TOKENS, self._tokenizer.model_max_length, position_count)

        backend_class = OnnxBackend if files.weights_path.suffix == ".onnx" else TorchBackend
        self._backend = backend_class(files.weights_path)
        self.predict_probabilities(["A smoke test.", "A model that cannot run fails when it is loaded."])


class TorchBackend:
    """Runs safetensors weights with PyTorch. `batch_tokens` is the preferred number of padded tokens in a batch."""

    def __init__(self, weights_path: Path) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification

        gpu = torch.accelerator.current_accelerator(check_available=True)
        cpu_capabilities = torch.cpu.get_capabilities()
        if gpu:
            use_bfloat16 = gpu.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        else:  # Without dedicated instructions, bfloat16 is slower than float32.
            use_bfloat16 = bool(cpu_capabilities.get("avx512_bf16") or cpu_capabilities.get("amx_bf16"))
        network, loading_info = AutoModelForSequenceClassification.from_pretrained(
            weights_path.parent,
            dtype=torch.bfloat16 if use_bfloat16 else torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing_keys := loading_info["missing_keys"]:  # The library would initialize them randomly.
            raise TransformerError(f"it is not trained to classify texts: it has no weights for {min(missing_keys)}")
        self._network = network.to(gpu or "cpu").eval()
        self.batch_tokens = GPU_BATCH_TOKENS if gpu else CPU_BATCH_TOKENS

    def compute_logits(self, inputs: TransformerInputs) -> NDArray[Any]:
        """Return one row for each text, with one logit for each of the model's classes."""
        import torch

        with torch.inference_mode():
            tensors = {name: torch.from_numpy(array).to(self._network.device) for name, array in inputs.items()}
            return np.asarray(self._network(**tensors).logits.float().cpu())


class OnnxBackend:
    """Runs an ONNX graph with ONNX Runtime, with the interface of `TorchBackend`."""

    def __init__(self, weights_path: Path) -> None:
        # Must precede the import. `disable_telemetry_events()` would run after the device id is written to disk.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)  # As in PyTorch. 0 is all cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 4  # Fatal only: errors are also raised as exceptions.
        gpu_providers = [name for name in onnxruntime.get_available_providers() if name == "CUDAExecutionProvider"]
        self._session = onnxruntime.InferenceSession(weights_path, options, [*gpu_providers, "CPUExecutionProvider"])
        self._input_names = [graph_input.name for graph_input in self._session.get_inputs()]
        self.batch_tokens = GPU_BATCH_TOKENS if len(self._session.get_providers()) > 1 else CPU_BATCH_TOKENS

    def compute_logits(self, inputs: TransformerInputs) -> NDArray[Any]:
        """Return one row for each text, with one logit for each of the model's classes."""
        inputs = {"token_type_ids": np.zeros_like(inputs["input_ids"])} | inputs
        return np.asarray(self._session.run(None, {name: inputs[name] for name in self._input_names})[0])


def preprocess_text(text: str) -> str:
    """Normalize `text`, truncate it, remove its markup, and replace handles and URLs, which have no sentiment.

    >>> preprocess_text("<p>@joss fish &amp; chips:  https://t.co/a1 #lovedit</p>")
    '@user fish & chips: http #loved it'
    """
    column = pack_texts([normalize_texts([text])[0][:MAX_CHARACTERS]])
    scan_texts(column, True)  # Removes the markup in place, by the same rule as for the linear model.
    stripped_text = column.data[column.starts[0] :][: column.lengths[0]].tobytes().decode(errors="ignore")
    return " ".join(_HANDLE_PATTERN.sub("@user", _URL_PATTERN.sub("http", stripped_text)).split())


def preprocess_unique_texts(texts: Sequence[str]) -> tuple[list[str], list[int]]:
    """Return the distinct results of `preprocess_text`, and the index among them of each of `texts`."""
    index_by_text: dict[str, int] = {}
    indexes = [index_by_text.setdefault(preprocess_text(text), len(index_by_text)) for text in texts]
    return list(index_by_text), indexes


def build_class_matrix(class_names: Sequence[str], label_map: str | None, label_map_parameter: str) -> Float64Array:
    """Return a one-hot matrix of shape (len(class_names), CLASS_COUNT). The row of a skipped class is zero.

    `label_map` applies only if the names cannot be mapped without it, because it may be intended for a data set.
    """
    try:
        label_by_name = _map_class_names(class_names, None, label_map_parameter)
    except LabelMappingError:
        label_by_name = _map_class_names(class_names, label_map, label_map_parameter)
    matrix = np.array([[label_by_name[name] == label for label in LABELS[:CLASS_COUNT]] for name in class_names], float)
    if np.count_nonzero(matrix.any(axis=0)) < 2:
        raise LabelMappingError(
            f"its classes ({format_truncated_list(class_names, MAX_DISPLAYED_CLASSES)}) "
            "map to fewer than two of negative, neutral and positive"
        )
    return matrix


def _map_class_names(names: Sequence[str], label_map: str | None, label_map_parameter: str) -> dict[str, MappedLabel]:
    try:
        return map_labels(
            names,
            [names],
            is_rating_column=False,
            label_map=label_map,
            neutral_stars=True,
            label_map_parameter=label_map_parameter,
        )
    except LabelMappingError:
        raise LabelMappingError(
            f"cannot map its classes to sentiment labels: {format_truncated_list(names, MAX_DISPLAYED_CLASSES)}",
            hint="see its model card, and map each class to negative, neutral, positive or skip, as in "
            f"{format_parameter(label_map_parameter)} '{names[0]}=negative,...,{names[-1]}=positive'",
        ) from None
