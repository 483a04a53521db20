"""Inference with a Hugging Face text-classification model. Its dependencies are imported only when one is loaded."""

from moodwire.transformer.classifier import TransformerClassifier

__all__ = ["TransformerClassifier"]
