"""Attributes a post's negative label to words, using the model that labelled it."""

import re
from collections.abc import Callable
from contextlib import suppress

from moodwire.errors import MoodwireError
from moodwire.events import EventView
from moodwire.model import Model, artifact

MAX_WORDS = 3
_MAX_EXPLAINED_CHARACTERS = 600  # An explanation costs many times as much as a score, and grows with the length.
_MIN_MARGIN_RATIO = 0.25  # Relative to the largest margin of any feature.
_MODEL_VERSION = re.compile("[0-9a-f]{12}")
_FEATURE_ANNOTATIONS = re.compile(r"^\(start\) | \(negated\)$| …(?= )")


class ExplanationModels:
    """A cache of the models that events name. `fallback` replaces a model that is unavailable or is a transformer."""

    def __init__(self, fallback: Model, load_stored_model: Callable[[str], Model]) -> None:
        self.fallback = fallback
        self._load_stored_model = load_stored_model
        self._models = {fallback.version: fallback}

    def get_model(self, event: EventView) -> Model:
        """Return the model that labelled `event`, or else `fallback`."""
        if event.model not in self._models:
            self._models[event.model] = self._load_model(event)
        return self._models[event.model]

    def _load_model(self, event: EventView) -> Model:
        if not _MODEL_VERSION.fullmatch(event.model):
            return self.fallback
        if pretrained := artifact.find_pretrained_model(event.model):
            return pretrained
        if event.topic:
            with suppress(MoodwireError):  # The summary reports that the fallback was used.
                return self._load_stored_model(event.model)
        return self.fallback


def find_negative_words(model: Model, text: str) -> list[str]:
    """Return up to MAX_WORDS features of `text` with no word in common, in descending order of negative margin.

    A feature's margin is its contribution to the negative logit minus its largest contribution to another logit.
    """
    margins: dict[str, float] = {}
    for contribution in model.explain(text[:_MAX_EXPLAINED_CHARACTERS]).contributions:
        logits = contribution.logits
        margin = logits.get("negative", 0) - max(logit for label, logit in logits.items() if label != "negative")
        margins[contribution.feature] = margins.get(contribution.feature, 0) + margin
    min_margin = max([0, *margins.values()]) * _MIN_MARGIN_RATIO
    selected: list[str] = []
    used_words: set[str] = set()
    for feature in sorted(margins, key=margins.__getitem__, reverse=True):
        words = _FEATURE_ANNOTATIONS.sub("", feature).split()
        display_text = feature.removeprefix("(start) ").strip(".,!? …")
        if display_text and margins[feature] > min_margin and used_words.isdisjoint(words):
            selected.append(display_text)
            used_words.update(words)
    return selected[:MAX_WORDS]
