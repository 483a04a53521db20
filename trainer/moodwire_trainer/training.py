"""One training run: split the rows, extract features, tune, fit, build the model and evaluate it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moodwire.errors import ConfigurationError, InputError, format_parameter
from moodwire.jit.decorators import Int64Array
from moodwire.model import Model, ModelCard
from moodwire.model.card import CONFIDENCE_BINS, DatasetSummary, DriftReference, FitSummary
from moodwire.model.encoder import Encoder
from moodwire.model.language_detection import normalize_language_tag
from moodwire.text.features import IS_WORD, HashArray
from moodwire.text.ngrams import NgramTokenizer
from moodwire.text.tokenizers import build_tokenizer
from moodwire_schemas.labels import LABELS, Label
from moodwire_trainer.datasets.examples import Examples, RowMask, Teacher
from moodwire_trainer.datasets.languages import (
    detect_dataset_languages,
    infer_languages_from_tags,
    select_trusted_languages,
)
from moodwire_trainer.datasets.splitting import assign_folds, build_bloom_filter, hash_to_unit_interval
from moodwire_trainer.evaluation.metrics import compute_drift_reference, evaluate_examples, select_evaluation_examples
from moodwire_trainer.fit.anchors import build_anchors, compute_base_frequencies, compute_row_offsets
from moodwire_trainer.fit.design_matrix import (
    FloatArray,
    build_design_matrix,
    collect_frequent_keys,
    compute_encoder_features,
    merge_keys,
)
from moodwire_trainer.fit.optimization import compute_cross_entropy
from moodwire_trainer.fit.recipes import Recipe, select_recipe
from moodwire_trainer.fit.tuning import FitProblem, Fitter, TuningResult, tune_hyperparameters
from moodwire_trainer.options import ProgressCallback, TrainOptions, ignore_progress
from moodwire_trainer.overrides import apply_word_overrides

# An n-gram must occur once per this many rows, so that the model size and the cost per row are bounded.
ROWS_PER_OCCURRENCE = 170_000
# A vocabulary of this size covers most of any text in its language, so a low coverage justifies the label `unknown`.
LARGE_VOCABULARY_SIZE = 10_000
# `ngram-1` has no language detection, so coverage is its only signal for an unsupported language.
MIN_KNOWN_RATIO_BY_TOKENIZER = {"ngram-1": 0.7, "ngram-2": 0.4, "ngram-3": 0.4}


@dataclass(frozen=True, repr=False, kw_only=True)
class Training:
    """The result of a training run.

    Attributes:
        fitted: The rows that `model` was fitted on.
        held_out: The rows that were held out for evaluation.
        losses: The loss per row before each iteration of the final fit.
        base: The model that was adapted, if any.
    """

    model: Model
    fitted: Examples
    held_out: Examples
    losses: list[float]
    options: TrainOptions
    base: Model | None

    @property
    def held_out_texts(self) -> list[str]:
        """The texts of the held-out rows."""
        return self.held_out.texts

    @property
    def held_out_labels(self) -> list[Label]:
        """The labels of the held-out rows."""
        return self.held_out.get_label_names()

    def get_evaluation_examples(self) -> Examples:
        """Return the rows to compute metrics on: from the hold-out, or from the fitted rows if it is empty."""
        return select_evaluation_examples(self.held_out if self.held_out.texts else self.fitted)


def train(
    texts: Sequence[str],
    labels: Sequence[str | None] | None,
    options: TrainOptions = TrainOptions(),  # noqa: B008
    *,
    base: Model | None = None,
    teacher: Teacher | None = None,
    weights: ArrayLike | None = None,
    languages: Sequence[str | None] | None = None,
    sources: Sequence[str] = (),
    progress: ProgressCallback = ignore_progress,
) -> Training:
    """Fit a new model, or adapt `base`. Each text requires a label, the teacher's probabilities, or both.

    Args:
        texts: The training texts.
        labels: "negative", "neutral", "positive" or None for each text, or None if there are no gold labels.
        options: The recipe and its hyperparameters.
        base: An `ngram` model to adapt.
        teacher: Another model's probabilities for `texts`.
        weights: A positive weight for each text.
        languages: The declared language tags of each text.
        sources: The names of the public data sets that the rows are from, for the model card.
        progress: Called with a message at the start of each stage.

    Raises:
        InputError: The rows are invalid or insufficient.
        ConfigurationError: `options` conflict with `base` or with the data.
    """
    examples = Examples.from_texts(texts, labels, teacher, weights, languages)
    return train_from_examples(examples, options, base, sources, progress)


def train_from_examples(
    examples: Examples,
    options: TrainOptions,
    base: Model | None,
    sources: Sequence[str] = (),
    progress: ProgressCallback = ignore_progress,
    recipe: Recipe | None = None,
) -> Training:
    """Run `train` on validated `examples`. If `recipe` is set, it replaces the one that `options` specify."""
    is_held_out = hash_to_unit_interval(examples.texts) < options.holdout
    fitted = examples.select_rows(~is_held_out)
    held_out = examples.select_rows(is_held_out)
    _validate_classes(examples, fitted)
    if base:
        _validate_base_model(base, examples, options)

    progress(f"Counting the features of {len(fitted.texts):,} rows")
    recipe = recipe or select_recipe(options, base)
    problem, folds = _build_problem(fitted, recipe, options, base)
    fitter, tuning = _fit_parameters(problem, folds, options, progress)

    weight_table = _build_weight_table(fitter, tuning, base).apply_temperature(tuning.temperature)
    if options.max_features:
        weight_table = weight_table.prune_features(options.max_features).round_weights()
    card = _build_initial_card(
        fitter=fitter,
        tuning=tuning,
        weight_table=weight_table,
        fitted=fitted,
        held_out_count=len(held_out.texts),
        options=options,
        base=base,
        sources=sources,
    )

    progress("Evaluating")
    model = weight_table.to_model(card)
    if options.words:
        model = apply_word_overrides(model, options.words)
    reference = compute_drift_reference(model.score_batch(held_out.texts or fitted.texts))
    evaluation = evaluate_examples(model, held_out) if held_out.texts else None
    card = model.card.model_copy(update={"evaluation": evaluation, "reference": reference})
    return Training(
        model=model.replace_card(card),
        fitted=fitted,
        held_out=held_out,
        losses=[loss / len(fitted.texts) for loss in fitter.losses],
        options=options,
        base=base,
    )


def _validate_classes(examples: Examples, fitted: Examples) -> None:
    classes = list(examples.count_classes())
    if len(classes) < 2:
        cause = f"every row is {classes[0]}" if classes else "there are no rows"
        raise InputError(f"training requires rows of at least two classes, but {cause}")
    if missing_classes := [name for name in classes if name not in fitted.count_classes()]:
        raise InputError(
            f"the hold-out contains every {missing_classes[0]} row; add more, or set {format_parameter('holdout')} to 0"
        )


def _validate_base_model(base: Model, examples: Examples, options: TrainOptions) -> None:
    if options.recipe != "ngram" or base.card.recipe != "ngram" or options.pooling:
        raise ConfigurationError(
            f"{format_parameter('base')} requires a model of the ngram recipe, and cannot be combined with"
            f" {format_parameter('pooling')} or another {format_parameter('recipe')}"
        )
    if extra_classes := [LABELS[index] for index in examples.get_class_indexes() if index not in base.class_indexes]:
        raise InputError(f"the data has {extra_classes[0]} rows, but the base model has no such class")


def _build_problem(
    fitted: Examples, recipe: Recipe, options: TrainOptions, base: Model | None
) -> tuple[FitProblem, Int64Array]:
    """Return the problem and the validation fold of each of its rows. With `base`, anchors follow the fitted rows."""
    classes = base.class_indexes if base else fitted.get_class_indexes()
    anchors = build_anchors(base, float(fitted.weights.sum(dtype=np.float64))) if base else None
    texts = fitted.texts + anchors.texts if anchors else fitted.texts
    tokenizer = build_tokenizer(recipe.tokenizer)
    keys = recipe.predefined_keys
    if recipe.min_occurrences:
        scaled_minimum = len(fitted.texts) // ROWS_PER_OCCURRENCE if options.recipe == "ngram" else 0
        min_occurrences = max(recipe.min_occurrences, scaled_minimum)
        keys = collect_frequent_keys(fitted.texts, tokenizer, min_occurrences, extra_keys=keys)
    design_matrix = build_design_matrix(
        texts,
        tokenizer,
        keys,
        recipe.pooling,
        dictionary_counts_repeats=recipe.dictionary_counts_repeats,
        dtype=np.float64 if options.step else np.float32,
    )
    if not design_matrix.matrix.indptr[len(fitted.texts)]:
        raise InputError(f"the texts contain no word that the {options.recipe} recipe can use as a feature")
    if recipe.encoder and isinstance(tokenizer, NgramTokenizer):
        encoder_features = compute_encoder_features(texts, tokenizer, recipe.encoder)
        design_matrix = replace(design_matrix, encoder_features=encoder_features)
    problem = FitProblem(
        recipe=recipe,
        design_matrix=design_matrix,
        classes=classes,
        probabilities=fitted.targets[classes],
        weights=fitted.weights,
        balanced=options.balanced,
    )
    if base and anchors:
        row_offsets = compute_row_offsets(base, fitted.texts, problem.compute_loss_targets(problem.is_labelled))
        problem = replace(
            problem,
            probabilities=np.hstack([problem.probabilities, anchors.probabilities]),
            weights=np.concatenate([problem.weights, anchors.weights]),
            offsets=np.hstack([row_offsets, anchors.logits]),
            anchor_count=len(anchors.texts),
            base_frequencies=compute_base_frequencies(base, design_matrix.keys),
        )
    return problem, assign_folds(texts)


def _fit_parameters(
    problem: FitProblem, folds: Int64Array, options: TrainOptions, progress: ProgressCallback
) -> tuple[Fitter, TuningResult]:
    """Fit all rows: by gradient descent if `options.step` is set, and otherwise by L-BFGS after tuning."""
    all_rows = np.ones(len(folds), bool)
    if options.step and options.steps:
        tuning = TuningResult(penalty=options.penalty or 0)
        fitter = Fitter(problem, all_rows)
        progress(f"Running {options.steps:,} iterations of gradient descent")
        divisor = len(folds) - problem.anchor_count if problem.recipe.normalizes_step_size else 1
        fitter.fit_gradient_descent(tuning.penalty, options.step / divisor, options.steps)
    else:
        penalties = problem.recipe.penalties if options.penalty is None else (options.penalty,)
        tuning = tune_hyperparameters(problem, folds, penalties, progress)
        progress(f"Fitting {len(problem.design_matrix.keys):,} features")
        fitter = Fitter(problem, all_rows, tuning.parameters)
        fitter.fit_lbfgs(tuning.penalty)
    return fitter, tuning


@dataclass(frozen=True)
class WeightTable:
    """A model's arrays, for post-processing between the fit and the artifact.

    Attributes:
        keys: Shape (n_keys,). The feature hashes.
        values: Shape (n_classes, n_keys). The weights.
        counts: Shape (n_classes, n_keys). The frequency dictionary, which is fractional for soft targets.
        intercepts: Shape (n_classes,).
        encoder: That of a contextual model, with the coefficients of its features.
    """

    keys: HashArray
    values: FloatArray
    counts: FloatArray
    intercepts: FloatArray
    encoder: Encoder | None = None

    def select_columns(self, columns: RowMask | NDArray[np.intp]) -> WeightTable:
        """Return the keys that `columns`, a mask or an index array, selects."""
        return replace(self, keys=self.keys[columns], values=self.values[:, columns], counts=self.counts[:, columns])

    def add_to_base_model(self, base: Model) -> WeightTable:
        """Return the sum of this table and `base`, which must have the same classes."""
        keys = merge_keys(base.keys, self.keys)
        values, counts = np.zeros((2, len(base.classes), len(keys)))
        base_columns = np.searchsorted(keys, base.keys)
        values[:, base_columns] = base.weights.T
        counts[:, base_columns] = base.counts.T
        fitted_columns = np.searchsorted(keys, self.keys)
        values[:, fitted_columns] += self.values
        counts[:, fitted_columns] += self.counts
        intercepts = np.array(base.card.intercepts) + self.intercepts
        return replace(self, keys=keys, values=values, counts=counts, intercepts=intercepts)

    def apply_temperature(self, temperature: float) -> WeightTable:
        """Return a table whose logits are divided by `temperature`."""
        encoder = self.encoder and self.encoder.replace_text_head(self.encoder.arrays["text_head"] / temperature)
        return replace(
            self, values=self.values / temperature, intercepts=self.intercepts / temperature, encoder=encoder
        )

    def prune_features(self, max_features: int) -> WeightTable:
        """Return the `max_features` features with the largest effect on the logits.

        Words have priority, because they distinguish supported from unsupported languages. But half of the capacity is
        reserved for negations and bigrams, without which a model scores "not bad" like "bad".
        """
        is_word = (self.keys & IS_WORD).astype(bool)
        squared_ranges = np.ptp(self.values, axis=0) ** 2
        # A frequent word is useful even with zero weight: a text with no known word is labelled `unknown`.
        importances = (squared_ranges + is_word * np.median(squared_ranges)) * (self.counts.sum(axis=0) + 1)
        ranked_columns = np.argsort(importances, kind="stable")[::-1]
        word_columns = ranked_columns[is_word[ranked_columns]]
        other_columns = ranked_columns[~is_word[ranked_columns]]
        other_columns = other_columns[: max(max_features - len(word_columns), max_features // 2)]
        word_columns = word_columns[: max_features - len(other_columns)]
        return self.select_columns(np.sort(np.concatenate([word_columns, other_columns])))

    def round_weights(self) -> WeightTable:
        """Round the weights to 8 mantissa bits, which exceeds the precision of a fit and compresses well."""
        mantissas, exponents = np.frexp(self.values)
        return replace(self, values=np.ldexp(np.round(mantissas * 256) / 256, exponents))

    def count_words(self) -> int:
        """Return the number of words that occur in the training rows."""
        return int(np.count_nonzero((self.keys & IS_WORD).astype(bool) & self.counts.any(axis=0)))

    def to_model(self, card: ModelCard) -> Model:
        """Build a model, which takes its intercepts from `card`. `keys` must be sorted."""
        # Rounding the cumulative sum of fractional counts preserves each key's total.
        counts = np.diff(np.rint(self.counts.cumsum(axis=0, dtype=np.float64)), axis=0, prepend=0)
        return Model(
            card, self.keys, self.values.T.astype(np.float32, "C"), counts.T.astype(np.uint32, "C"), self.encoder
        )


def _build_weight_table(fitter: Fitter, tuning: TuningResult, base: Model | None) -> WeightTable:
    intercepts, values = fitter.objective.compute_intercepts_and_weights(fitter.parameters)
    table = WeightTable(
        keys=fitter.problem.design_matrix.keys,
        values=values,
        counts=fitter.counts,
        intercepts=intercepts + tuning.shifts,
    )
    table = table.select_columns(fitter.parametrization.get_active_key_mask())
    table = table.select_columns(np.argsort(table.keys))
    if encoder := fitter.problem.recipe.encoder:
        text_head = encoder.arrays["text_head"] + fitter.parameters[:, fitter.objective.encoder_columns]
        table = replace(table, encoder=encoder.replace_text_head(text_head))
    return table.add_to_base_model(base) if base else table


def _build_initial_card(
    *,
    fitter: Fitter,
    tuning: TuningResult,
    weight_table: WeightTable,
    fitted: Examples,
    held_out_count: int,
    options: TrainOptions,
    base: Model | None,
    sources: Sequence[str],
) -> ModelCard:
    """Build a card with placeholders for `evaluation` and `reference`, which require a model that can score."""
    recipe = fitter.problem.recipe
    has_large_vocabulary = options.recipe == "ngram" and weight_table.count_words() >= LARGE_VOCABULARY_SIZE
    languages = _determine_languages(fitted, options, base)
    data = DatasetSummary(fitted_rows=fitted.count_classes(), held_out_rows=held_out_count, sources=tuple(sources))
    return ModelCard.model_validate({
        "recipe": options.recipe,
        "classes": base.classes if base else tuple(LABELS[index] for index in fitter.problem.classes),
        "languages": languages,
        "trusted_languages": select_trusted_languages(languages, recipe.tokenizer.name),
        "tokenizer": recipe.tokenizer,
        "pooling": recipe.pooling,
        "intercepts": weight_table.intercepts.tolist(),
        "min_known_share": MIN_KNOWN_RATIO_BY_TOKENIZER[recipe.tokenizer.name] if has_large_vocabulary else 0,
        "data": data,
        "options": _serialize_options(options, base),
        "fit": _summarize_fit(fitter, tuning),
        "evaluation": None,
        "reference": DriftReference(unknown_token_share=0, label_shares={}, confidence_shares=[0] * CONFIDENCE_BINS),
        "teacher": fitted.teacher,
        "encoder": recipe.encoder_settings,
        "seen_texts": None if sources else build_bloom_filter(fitted.texts, base.card if base else None),
    })  # fmt: skip


def _determine_languages(fitted: Examples, options: TrainOptions, base: Model | None) -> list[str]:
    tags = options.languages
    if not tags:
        base_languages = base.card.languages if base else ()
        untagged_texts = [text for text, tag in zip(fitted.texts, fitted.languages, strict=True) if not tag]
        detected_languages = detect_dataset_languages(untagged_texts, base_languages)
        tags = [*base_languages, *infer_languages_from_tags(fitted.languages, detected_languages)]
    return sorted(set(map(normalize_language_tag, tags)))


def _serialize_options(options: TrainOptions, base: Model | None) -> dict[str, object]:
    """Return `ModelCard.options`: the options that have no dedicated card field. A word list becomes its length."""
    values = asdict(options) | {
        "recipe": None,
        "languages": None,
        "holdout": float(options.holdout),
        "vocabulary": len(options.vocabulary) if options.vocabulary else None,
        "words": len(options.words) if options.words else None,
        "from": base.version if base else None,
    }
    return {name: value for name, value in values.items() if value is not None}


def _summarize_fit(fitter: Fitter, tuning: TuningResult) -> FitSummary:
    is_labelled = fitter.problem.is_labelled
    logits = fitter.objective.compute_logits(fitter.parameters)
    cross_entropy, _ = compute_cross_entropy(logits, fitter.problem.targets * is_labelled)
    return FitSummary(
        steps=len(fitter.losses),
        cost=fitter.losses[-1] / np.count_nonzero(is_labelled),
        log_likelihood=-cross_entropy,
        penalty=tuning.penalty,
        temperature=tuning.temperature,
        theta=fitter.parameters[:, : fitter.objective.shared_count].tolist(),
    )
