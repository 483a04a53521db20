"""Tiny transformers with fixed weights, in the two formats that Moodwire loads."""

import json

import numpy as np

THREE_CLASSES = ("negative", "neutral", "positive")
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
MAX_POSITIONS = 64


def _write_config(directory, words, classes, **config):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, *words]))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    settings = {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification"],
        "id2label": dict(enumerate(classes)),
        "vocab_size": len(SPECIAL_TOKENS) + len(words),
        "max_position_embeddings": MAX_POSITIONS,
    }
    (directory / "config.json").write_text(json.dumps(settings | sizes | config))


def write_word_count_model(directory, word_classes, classes=THREE_CLASSES, default_class=None):
    """Write an ONNX model in which each word of `word_classes` adds 4 to its class's logit, and `default_class` 2."""
    from onnx import TensorProto, helper, numpy_helper, save

    _write_config(directory, word_classes, classes)
    table = np.zeros((len(SPECIAL_TOKENS) + len(word_classes), len(classes)), np.float32)
    table[SPECIAL_TOKENS.index("[CLS]")] = [2 * (name == default_class) for name in classes]
    table[range(len(SPECIAL_TOKENS), len(table)), [classes.index(name) for name in word_classes.values()]] = 4
    graph = helper.make_graph(
        [
            helper.make_node("Gather", ["table", "input_ids"], ["rows"]),
            helper.make_node("ReduceSum", ["rows", "axes"], ["logits"], keepdims=0),
        ],
        "word_counter",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["texts", "tokens"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["texts", len(classes)])],
        [numpy_helper.from_array(table, "table"), numpy_helper.from_array(np.array([1]), "axes")],
    )
    save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), directory / "model.onnx")
    return str(directory)


def write_random_bert(directory, words, classes=THREE_CLASSES):
    """Save a BERT with random weights as safetensors, and return it."""
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification

    _write_config(directory, words, classes, initializer_range=0.3)
    torch.manual_seed(0)
    network = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(directory)).eval()
    network.save_pretrained(directory)
    return network
