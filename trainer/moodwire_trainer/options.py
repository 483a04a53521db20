"""Training options and their validation."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from moodwire.errors import ConfigurationError, format_parameter
from moodwire_schemas.labels import Label

type ProgressCallback = Callable[[str], None]

_LANGUAGE_TAG = re.compile(r"[A-Za-z]{2,3}([-_]\w+)*")


def ignore_progress(message: str) -> None:
    """Discard `message`. This is the default `ProgressCallback`."""


@dataclass(frozen=True)
class TrainOptions:
    """The `moodwire train` options of the same names. None selects the recipe's default.

    Attributes:
        recipe: "ngram", "freq" or "counts".
        holdout: The fraction of rows that is held out for evaluation.
        balanced: Whether each class has the same total weight in the loss.
        languages: The model's language codes. By default they are inferred from the rows.
        vocabulary: The words that the `counts` recipe counts.
        pooling: "presence" counts a repeated feature once per text, and "counts" once per occurrence.
        penalty: The L2 penalty. By default it is tuned on validation folds.
        step: The step size of gradient descent, which then replaces L-BFGS.
        steps: The number of gradient descent iterations.
        max_features: The number of features to prune the model to.
        words: Words and phrases whose labels override the fitted weights.
    """

    recipe: str = "ngram"
    holdout: float = 0.1
    balanced: bool = False
    languages: Sequence[str] | None = None
    vocabulary: Sequence[str] | None = None
    pooling: str | None = None
    penalty: float | None = None
    step: float | None = None
    steps: int | None = None
    max_features: int | None = None
    words: Mapping[str, Label] | None = None

    def __post_init__(self) -> None:
        self._check_values()
        self._check_combinations()

    def _check_values(self) -> None:
        if self.recipe not in ("ngram", "freq", "counts"):
            raise self._build_value_error("recipe", "ngram, freq or counts")
        if self.pooling not in (None, "presence", "counts"):
            raise self._build_value_error("pooling", "presence or counts")
        if not 0 <= self.holdout < 1:
            raise self._build_value_error("holdout", "at least 0 and less than 1")
        if self.penalty is not None and not 0 <= self.penalty < math.inf:
            raise self._build_value_error("penalty", "finite and at least 0")
        if self.step is not None and not 0 < self.step < math.inf:
            raise self._build_value_error("step", "finite and greater than 0")
        if self.steps is not None and self.steps < 1:
            raise self._build_value_error("steps", "at least 1")
        if self.max_features is not None and self.max_features < 1:
            raise self._build_value_error("max_features", "at least 1")
        if self.vocabulary is not None and not self.vocabulary:
            raise self._build_value_error("vocabulary", "a non-empty list of words")
        if self.languages is not None and not (self.languages and all(map(_LANGUAGE_TAG.fullmatch, self.languages))):
            raise self._build_value_error("languages", "a list of codes, such as en,de")

    def _check_combinations(self) -> None:
        if (self.step is None) != (self.steps is None):
            raise ConfigurationError(f"{format_parameter('step')} and {format_parameter('steps')} require each other")
        if self.vocabulary is not None and self.recipe != "counts":
            raise self._build_recipe_error("vocabulary", "counts")
        if self.words and self.recipe != "ngram":
            raise self._build_recipe_error("words", "ngram")

    def _build_value_error(self, name: str, expected: str) -> ConfigurationError:
        return ConfigurationError(f"{format_parameter(name)} must be {expected}, got {getattr(self, name)!r}")

    def _build_recipe_error(self, name: str, expected_recipe: str) -> ConfigurationError:
        return ConfigurationError(
            f"{format_parameter(name)} requires {format_parameter('recipe')} {expected_recipe}, got {self.recipe!r}"
        )
