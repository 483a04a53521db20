"""Compares two models on invented, model-labelled texts that no model is fitted or anchored on."""

from collections.abc import Iterator
from importlib.resources import files

import numpy as np
from pydantic import BaseModel
from scipy.special import bdtr

from moodwire.model import Model
from moodwire_schemas.labels import LABELS

# A loss must exceed these and be significant at ALPHA. Recall can shift between classes at no cost in accuracy.
MAX_ACCURACY_LOSS = 0.05
MAX_RECALL_LOSS = 0.2
ALPHA = 0.05


class ReferenceComparison(BaseModel):
    """The fraction of one group of reference texts, a language or a class, that each model labels correctly."""

    group: str
    rows: int
    serving: float
    candidate: float
    regressed: bool


def compare_on_reference_texts(candidate: Model, serving: Model) -> list[ReferenceComparison]:
    """Compare accuracy by language and recall by class, for the languages and classes that both models have."""
    lines = files("moodwire_trainer").joinpath("data/gate-texts.tsv").read_text("utf-8").splitlines()
    languages, labels, texts = np.array([line.split("\t") for line in lines]).T
    is_serving_correct, is_candidate_correct = (
        np.array(LABELS)[model.score_batch(texts.tolist()).labels] == labels for model in (serving, candidate)
    )
    is_compared = np.isin(labels, list({*candidate.classes} & {*serving.classes}))
    # A serving model that is nearer to chance than to perfect accuracy has nothing to preserve, and differs by noise.
    min_accuracy = (1 + 1 / len(serving.classes)) / 2
    compared_languages = [
        language
        for language in {*languages.tolist()} & {*candidate.card.languages} & {*serving.card.languages}
        if is_serving_correct[is_compared & (languages == language)].mean() >= min_accuracy
    ]
    is_compared &= np.isin(languages, compared_languages)
    comparisons = []
    for column, max_loss in ((languages, MAX_ACCURACY_LOSS), (labels, MAX_RECALL_LOSS)):
        for group in np.unique(column[is_compared]).tolist():
            in_group = is_compared & (column == group)
            before = is_serving_correct[in_group]
            after = is_candidate_correct[in_group]
            is_significant = compute_sign_test_p_value(np.sum(after & ~before), np.sum(before & ~after)) < ALPHA
            regressed = bool(is_significant and before.mean() - after.mean() > max_loss)
            comparisons.append(
                ReferenceComparison(
                    group=group, rows=len(before), serving=before.mean(), candidate=after.mean(), regressed=regressed
                )
            )
    return comparisons


def check_reference_texts(candidate: Model, serving: Model, comparisons: list[ReferenceComparison]) -> Iterator[str]:
    """Yield a reason to reject `candidate` for an unexplained regression.

    A regression against a pretrained model is expected if `candidate` has no base: it was fitted on the user's rows
    alone.
    """
    if _is_pretrained(serving) and not _is_pretrained(candidate):
        return
    regressions = [
        f"{comparison.group} {comparison.serving:.0%} to {comparison.candidate:.0%}"
        for comparison in comparisons
        if comparison.regressed
    ]
    if regressions:
        yield (
            f"its accuracy falls on reference texts from outside the training data ({', '.join(regressions)});"
            " add rows of those languages or classes, or pass --force if the change is intended"
        )


def _is_pretrained(model: Model) -> bool:
    """Return whether `model` was fitted on public data sets, as the starter is, or adapted from another model."""
    return bool(model.card.data.sources) or "from" in model.card.options


def compute_sign_test_p_value(wins: int, losses: int) -> float:
    """Return the one-sided p-value: the probability of at most `wins`, if wins and losses are equally likely."""
    return float(bdtr(wins, wins + losses, 0.5))
