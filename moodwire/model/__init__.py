"""The model: its card, its weights, its scoring kernels and its file format."""

from moodwire.model.card import ModelCard
from moodwire.model.model import Model
from moodwire.model.predictions import Explanation, Prediction, Scores

__all__ = ["Explanation", "Model", "ModelCard", "Prediction", "Scores"]
