"""Regularizers that keep an adapted model close to its base wherever the labelled rows give no evidence."""

from dataclasses import dataclass
from importlib.resources import files

import numpy as np

from moodwire.model import Model
from moodwire.text.features import HashArray
from moodwire_schemas.labels import UNKNOWN
from moodwire_trainer.fit.design_matrix import FloatArray, find_keys
from moodwire_trainer.fit.optimization import compute_log_softmax

# The total weight of the anchor texts, and of the base's frequency dictionary, per unit of labelled row weight.
ANCHOR_WEIGHT_RATIO = 1.0
DICTIONARY_WEIGHT_RATIO = 1.0
MIN_CLASS_RATIO = 0.25  # A class is underrepresented below this ratio to the weight that the base predicts for it.
MASKED_LOGIT = -1e4  # Probability 0 at every temperature. Finite, because 0 * -inf is NaN.


@dataclass(frozen=True, kw_only=True)
class Anchors:
    """Unlabelled texts whose targets are the base's probabilities, so their loss is the KL divergence from it."""

    texts: list[str]
    logits: FloatArray  # (n_classes, n_texts), for the classes of the base.
    weights: FloatArray  # (n_texts,)

    @property
    def probabilities(self) -> FloatArray:
        """The softmax of `logits`."""
        return np.exp(compute_log_softmax(self.logits))


def build_anchors(base: Model, labelled_weight: float) -> Anchors:
    """Select the anchor texts that `base` can label, with a total weight proportional to `labelled_weight`.

    The base's output for an unsupported language is noise, so those texts are excluded.
    """
    lines = files("moodwire_trainer").joinpath("data/anchor-texts.tsv").read_text("utf-8").splitlines()
    languages, texts = zip(*(line.split("\t") for line in lines), strict=True)
    scores = base.score_batch(texts, languages)
    indexes = np.flatnonzero(scores.labels != UNKNOWN)
    # A language's weight grows with the square root of its text count, so that English does not outweigh the rest.
    _, language_indexes, text_counts = np.unique(np.array(languages)[indexes], return_inverse=True, return_counts=True)
    weights = text_counts[language_indexes] ** -0.5
    weights = (ANCHOR_WEIGHT_RATIO * labelled_weight * weights / weights.sum()).astype(np.float32)
    logits = scores.logits[np.ix_(np.array(base.class_indexes), indexes)].astype(np.float32)
    return Anchors(texts=[texts[index] for index in indexes], logits=logits, weights=weights)


def compute_row_offsets(base: Model, texts: list[str], loss_targets: FloatArray) -> FloatArray:
    """Return the logits of `base` for `texts`, lowered for each class that `loss_targets` underrepresents.

    The correction explains the missing labels during the fit, and is not stored in the model. For a class with no rows
    it yields a partial-label likelihood: stars are evidence for positive against negative, and none against neutral.
    Both `loss_targets` and the result have shape (n_classes, n_texts).
    """
    logits = base.score_batch(texts).logits[base.class_indexes]
    expected_weights = (np.exp(compute_log_softmax(logits)) * loss_targets.sum(axis=0)).sum(axis=1)
    with np.errstate(divide="ignore"):
        log_ratios = np.log(loss_targets.sum(axis=1) / np.maximum(MIN_CLASS_RATIO * expected_weights, 1e-9))
    return np.asarray(logits + np.clip(log_ratios, MASKED_LOGIT, 0)[:, None], np.float32)


def compute_base_frequencies(base: Model, keys: HashArray) -> FloatArray:
    """Return, for each of `keys`, the fraction of the base's training rows that contain it."""
    indexes, is_present = find_keys(base.keys, keys)
    row_counts = base.counts.sum(axis=1, dtype=np.float64)
    # The card of an adapted base counts only the adaptation rows, while its dictionary also includes earlier ones.
    total_row_count = max(sum(base.card.data.fitted_rows.values()), row_counts.max())
    return np.asarray(row_counts[indexes] * is_present / total_row_count)
