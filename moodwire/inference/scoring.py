"""Batch scoring with a model, and optionally with subjects and a second opinion (a model cascade)."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from moodwire.config.inference import SecondOpinionSettings, SubjectSettings
from moodwire.errors import ConfigurationError, format_parameter
from moodwire.inference.language_routing import LanguageRouter
from moodwire.jit.columns import take_items
from moodwire.jit.decorators import Int64Array
from moodwire.model import Model, Scores
from moodwire.model.language_detection import is_language_tag, normalize_language_tag
from moodwire.parsing.results import ParsedBatch
from moodwire.transformer import TransformerClassifier
from moodwire.transformer.classifier import MAX_CHARACTERS
from moodwire_schemas.labels import NEGATIVE, POSITIVE, UNKNOWN

if TYPE_CHECKING:
    from moodwire.subjects import Mentions, Subjects

# The transformer's cost is measured in characters.
_TEXT_OVERHEAD_CHARACTERS = 20
_INITIAL_CHARACTERS_PER_SECOND = 500
_MIN_TIMED_CHARACTERS = 200  # A smaller call is dominated by overhead, so it does not measure the throughput.


@dataclass(frozen=True, kw_only=True)
class ScoredBatch:
    """The results of a batch, with one row for each text.

    Attributes:
        scores: The final results.
        model_scores: The model's results, before any second opinion.
        model_versions: The model's version, then the second opinion's if there is one.
        model_indexes: For each text, the index in `model_versions` of the model that labelled it.
        mentions: The results for each subject. They come from the model, unless only the second opinion supports the
            text's language.
    """

    scores: Scores
    model_scores: Scores
    model_versions: tuple[str, ...]
    model_indexes: Int64Array
    mentions: Mentions | None = None


class SecondOpinion:
    """Relabels, with a transformer, the texts whose confidence is below `confidence_threshold`, or all if it is 1.

    `languages` holds the canonical codes of the transformer's languages. It then also labels the texts that are
    `unknown` because they are in one of them, and no text in another language. If empty, they are the model's.
    """

    def __init__(
        self, transformer: TransformerClassifier, confidence_threshold: float, languages: frozenset[str] = frozenset()
    ) -> None:
        self._languages = languages
        self.version = transformer.version
        self._transformer = transformer
        self._confidence_threshold = confidence_threshold
        self._characters_per_second: float = _INITIAL_CHARACTERS_PER_SECOND

    def check_model(self, model: Model) -> None:
        """Call `check_classes` for `model`."""
        self.check_classes(model.version, model.classes)

    def check_classes(self, model_version: str, classes: Sequence[str]) -> None:
        """Raise ConfigurationError unless the transformer has `classes`.

        With different classes, a text's label would depend on which of the two models scored it.
        """
        if tuple(self._transformer.classes) != tuple(classes):
            raise ConfigurationError(
                f"the second opinion's classes ({', '.join(self._transformer.classes)}) do not match those of model "
                f"{model_version} ({', '.join(classes)})"
            )

    def select_rows(
        self, texts: Sequence[str], tags: Sequence[str | None] | None, model: Model, scores: Scores
    ) -> Int64Array:
        """Return the rows to relabel, in ascending order. `scores` are those of `model` for `texts` and `tags`."""
        is_low_confidence = (scores.confidences < self._confidence_threshold) | (self._confidence_threshold == 1)
        low_confidence_rows = np.flatnonzero((scores.labels != UNKNOWN) & is_low_confidence)
        if not self._languages:
            return low_confidence_rows
        router = LanguageRouter(self._languages, model.card.languages)
        is_selected = np.zeros(len(texts), bool)
        for rows, select_texts in (
            (low_confidence_rows, router.select_labelled_texts),
            (np.flatnonzero(scores.labels == UNKNOWN), router.select_unknown_texts),
        ):
            row_tags = take_items(tags, rows) if tags else [None] * len(rows)
            is_selected[rows] = select_texts(take_items(texts, rows), row_tags)
        return np.flatnonzero(is_selected)

    def count_rows_within_budget(self, seconds: float, texts: Sequence[str], rows: Int64Array) -> int:
        """Return how many leading `rows` can be relabelled in `seconds` at the recent throughput, and at least 1."""
        cumulative_costs = _estimate_costs(texts[row] for row in rows).cumsum()
        return max(int(np.searchsorted(cumulative_costs, seconds * self._characters_per_second)), 1)

    def relabel_rows(self, texts: Sequence[str], scores: Scores, rows: Int64Array) -> Scores:
        """Return a copy of `scores` with the transformer's results in `rows`."""
        start_time = time.monotonic()
        selected_texts = [texts[row] for row in rows.tolist()]
        probabilities = self._transformer.predict_probabilities(selected_texts)
        cost = _estimate_costs(set(selected_texts)).sum()
        if cost >= _MIN_TIMED_CHARACTERS:
            # The estimate decreases immediately but at most doubles, because some texts are fast for their length.
            self._characters_per_second = min(cost / (time.monotonic() - start_time), 2 * self._characters_per_second)
        revised = replace(
            scores,
            labels=scores.labels.copy(),
            scores=scores.scores.copy(),
            confidences=scores.confidences.copy(),
            logits=scores.logits.copy(),
        )
        revised.labels[rows] = probabilities.argmax(axis=1)
        revised.confidences[rows] = probabilities.max(axis=1)
        revised.scores[rows] = probabilities[:, POSITIVE] - probabilities[:, NEGATIVE]
        with np.errstate(divide="ignore"):
            revised.logits[:, rows] = np.log(probabilities.T)
        return revised


def _estimate_costs(texts: Iterable[str]) -> Int64Array:
    return np.minimum(np.fromiter(map(len, texts), np.int64), MAX_CHARACTERS) + _TEXT_OVERHEAD_CHARACTERS


def load_second_opinion(settings: SecondOpinionSettings) -> SecondOpinion | None:
    """Load the transformer that `settings.second_opinion` specifies, if any."""
    if not settings.second_opinion:
        return None
    for tag in settings.second_opinion_languages:
        if not is_language_tag(tag):
            raise ConfigurationError(
                f"{format_parameter('second_opinion_languages')}: {tag!r} is not a language tag; "
                "expected an ISO 639 code such as nl, ja or pt-BR"
            )
    languages = frozenset(map(normalize_language_tag, settings.second_opinion_languages))
    transformer = TransformerClassifier(
        settings.second_opinion, settings.second_opinion_map, label_map_parameter="second_opinion_map"
    )
    return SecondOpinion(transformer, settings.second_opinion_below, languages)


def load_subjects(settings: SubjectSettings) -> Subjects | None:
    """Load the subjects that `settings` defines, if any."""
    if not settings.has_subjects:
        return None
    from moodwire.subjects import Subjects  # Imported lazily, because the import runs kernels.

    return Subjects.parse(settings.subject, settings.subjects)


def score_parsed_batch(
    parsed_batch: ParsedBatch,
    model: Model,
    second_opinion: SecondOpinion | None = None,
    subjects: Subjects | None = None,
) -> ScoredBatch:
    """Call `score_texts` with the texts and language tags of `parsed_batch`."""
    return score_texts(parsed_batch.texts, parsed_batch.languages, model, second_opinion, subjects)


def score_texts(
    texts: Sequence[str],
    languages: Sequence[str | None] | None,
    model: Model,
    second_opinion: SecondOpinion | None,
    subjects: Subjects | None = None,
) -> ScoredBatch:
    """Score `texts` and their `subjects` with `model`, then relabel the texts that `second_opinion` selects."""
    mentions = None
    if subjects:
        model_scores, mentions = subjects.score_batch(model, texts, languages)
    else:
        model_scores = model.score_batch(texts, languages)
    scores = model_scores
    model_versions: tuple[str, ...] = (model.version,)
    model_indexes = np.zeros(len(texts), np.int64)
    if second_opinion is not None:
        second_opinion.check_model(model)
        rows = second_opinion.select_rows(texts, languages, model, model_scores)
        scores = second_opinion.relabel_rows(texts, model_scores, rows)
        model_versions += (second_opinion.version,)
        model_indexes[rows] = 1
        if mentions is not None and (model_scores.labels[rows] == UNKNOWN).any():
            mentions = _fill_unknown_mentions(mentions, model_scores, scores)
    return ScoredBatch(
        scores=scores,
        model_scores=model_scores,
        model_versions=model_versions,
        model_indexes=model_indexes,
        mentions=mentions,
    )


def _fill_unknown_mentions(mentions: Mentions, model_scores: Scores, scores: Scores) -> Mentions:
    """Give each mention its text's result in `scores` if that text is `unknown` in `model_scores`.

    The model's scores for the clauses of such a text are noise, and the transformer scores only whole texts.
    """
    text_rows = np.repeat(np.arange(len(mentions)), np.diff(mentions.offsets))
    is_unknown = model_scores.labels[text_rows] == UNKNOWN
    return replace(
        mentions,
        labels=np.where(is_unknown, scores.labels[text_rows], mentions.labels),
        scores=np.where(is_unknown, scores.scores[text_rows], mentions.scores),
        confidences=np.where(is_unknown, scores.confidences[text_rows], mentions.confidences),
    )
