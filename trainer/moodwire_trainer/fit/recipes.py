"""The three recipes (ngram, freq and counts), and the sentiment lexicon that the ngram recipe uses as a prior."""

import tomllib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files
from statistics import fmean
from typing import Any

import numpy as np

from moodwire.errors import InputError, format_parameter
from moodwire.model import Model
from moodwire.model.card import EncoderSettings, Pooling
from moodwire.model.encoder import Encoder
from moodwire.text.features import IS_WORD, HashArray
from moodwire.text.tokenizers import TokenizerSettings, build_tokenizer, load_english_stop_words
from moodwire_trainer.fit.design_matrix import FloatArray, find_keys
from moodwire_trainer.fit.optimization import Parametrization
from moodwire_trainer.options import TrainOptions

MIN_NGRAM_ROWS = 2  # An n-gram gets a parameter if this many rows contain it.
MIN_NGRAM_SCALE = 0.25
LEXICON_SCALE = 2
DEFAULT_VOCABULARY_SIZE = 20_000

_AUXILIARY_STEMS = "ai are ca could did do does had has have is might must need sha should was were wo would"
NEGATORS = (
    *["not", "no", "never", "cannot", "nothing", "nobody", "none", "neither", "nor", "without", "hardly", "barely"],
    *(stem + suffix for stem in _AUXILIARY_STEMS.split() for suffix in ("n't", "nt")),
    "n't",
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that distinguishes one kind of model from another during training.

    Attributes:
        parametrize: Builds the parametrization from the keys and their counts, of shape (n_classes, n_keys).
        penalties: The L2 penalties to try, in descending order.
        min_occurrences: How often a key must occur to be a feature. With None, only `predefined_keys` are features.
        predefined_keys: Sorted keys that are features whatever their frequency.
        dictionary_counts_repeats: Whether the frequency dictionary counts every occurrence within a text.
        normalizes_step_size: Whether gradient descent divides its step size by the row count.
        encoder: A contextual model's frozen encoder. The fitted coefficients are added to its text head.
        encoder_settings: The card's description of `encoder`.
    """

    tokenizer: TokenizerSettings
    pooling: Pooling
    parametrize: Callable[[HashArray, FloatArray], Parametrization]
    penalties: tuple[float, ...]
    min_occurrences: int | None = 1
    predefined_keys: HashArray = field(default_factory=lambda: np.empty(0, np.uint64))
    dictionary_counts_repeats: bool = False
    normalizes_step_size: bool = True
    encoder: Encoder | None = None
    encoder_settings: EncoderSettings | None = None


def select_recipe(options: TrainOptions, base: Model | None = None) -> Recipe:
    """Return the recipe of `options`. An adapted model keeps the tokenizer, pooling and encoder of `base`."""
    if base:
        recipe = _build_ngram_recipe(base.card.tokenizer, base.card.pooling)
        return replace(recipe, encoder=base.encoder, encoder_settings=base.card.encoder)
    if options.recipe == "freq":
        recipe = _build_freq_recipe()
    elif options.recipe == "counts":
        recipe = _build_counts_recipe(options)
    else:
        settings = TokenizerSettings(name="ngram-3", negators=NEGATORS, stop_words=_load_identity_words())
        recipe = _build_ngram_recipe(settings, Pooling(count_repeats=False, length_exponent=0.25))
    if options.pooling:
        pooling = Pooling(count_repeats=options.pooling == "counts", length_exponent=recipe.pooling.length_exponent)
        return replace(recipe, pooling=pooling)
    return recipe


def _build_ngram_recipe(settings: TokenizerSettings, pooling: Pooling) -> Recipe:
    # `_load_lexicon` locates keys by their index in "not <word>", which a phrase could merge into one token.
    lexicon = _load_lexicon(settings.model_copy(update={"phrases": ()}))

    def parametrize(keys: HashArray, counts: FloatArray) -> Parametrization:
        # A larger scale weakens the penalty, for n-grams that have a high log-count ratio or are in the lexicon.
        is_frequent = np.rint(counts.sum(axis=0)) >= MIN_NGRAM_ROWS
        valences = lexicon.lookup_valences(keys)
        scales = (np.abs(_compute_log_count_ratios(counts)) + MIN_NGRAM_SCALE) * is_frequent
        scales[:, valences.any(axis=0)] *= LEXICON_SCALE
        return Parametrization(scales=_select_output_rows(scales), key_features=valences)

    return Recipe(
        tokenizer=settings,
        pooling=pooling,
        parametrize=parametrize,
        penalties=(10, 5, 2, 0.7, 0.2),
        min_occurrences=MIN_NGRAM_ROWS,
        predefined_keys=lexicon.keys,
    )


def _build_freq_recipe() -> Recipe:
    return Recipe(
        tokenizer=TokenizerSettings(name="tweet-1", stop_words=load_english_stop_words()),
        pooling=Pooling(count_repeats=False, length_exponent=0),
        # The features are [1, Σ positive counts, Σ negative counts].
        parametrize=lambda keys, counts: Parametrization(scales=None, key_features=counts[::-1]),
        penalties=(1,),
        dictionary_counts_repeats=True,
    )


def _build_counts_recipe(options: TrainOptions) -> Recipe:
    def parametrize(keys: HashArray, counts: FloatArray) -> Parametrization:
        row_counts = counts.sum(axis=0)
        vocabulary_size = len(keys) if options.vocabulary else options.max_features or DEFAULT_VOCABULARY_SIZE
        scales = np.zeros_like(counts)
        scales[:, np.argsort(-row_counts, kind="stable")[:vocabulary_size]] = 1
        return Parametrization(scales=_select_output_rows(scales * (row_counts > 0)), key_features=counts[:0])

    recipe = Recipe(
        tokenizer=TokenizerSettings(name="word-1"),
        pooling=Pooling(count_repeats=True, length_exponent=0),
        parametrize=parametrize,
        penalties=(100, 30, 10, 3, 1, 0.3, 0.1),
        normalizes_step_size=False,
    )
    if not options.vocabulary:
        return recipe
    if phrases := [entry for entry in options.vocabulary if len(entry.split()) > 1]:
        raise InputError(f"{format_parameter('vocabulary')} must contain single words, got {phrases[0][:60]!r}")
    keys = np.unique(build_tokenizer(recipe.tokenizer).extract_features(list(options.vocabulary)).keys)
    return replace(recipe, min_occurrences=None, predefined_keys=keys)


def _select_output_rows(values_by_class: FloatArray) -> FloatArray:
    """Convert n_classes rows to n_outputs rows. Two classes are fitted as the single logit of the second."""
    return values_by_class[1:] if len(values_by_class) == 2 else values_by_class


def _compute_log_count_ratios(counts: FloatArray) -> FloatArray:
    """Return one-vs-rest ratios, smoothed toward the class priors so that the ratio of a rare key is near 0."""
    class_sizes = counts.sum(axis=1, keepdims=True) + 1
    priors = class_sizes / class_sizes.sum()
    smoothing = len(counts)
    other_counts = counts.sum(axis=0) - counts
    return np.asarray(np.log((counts / priors + smoothing) / (other_counts / (1 - priors) + smoothing)))


@dataclass(frozen=True, kw_only=True)
class _Lexicon:
    """VADER's valences, and the bundled ones for emoji, idioms and other missing words.

    Attributes:
        keys: Shape (n_keys,), sorted.
        valences: Shape (4, n_keys). Magnitudes for positive, negative, negated positive and negated negative entries.
            A model fits one shared coefficient per row.
    """

    keys: HashArray
    valences: FloatArray

    def lookup_valences(self, keys: HashArray) -> FloatArray:
        """Return a column of `valences` for each of `keys`, with zeros for a key that is not in the lexicon."""
        columns, is_present = find_keys(self.keys, keys)
        return np.asarray(self.valences.take(columns, axis=1) * is_present)


@cache
def _load_lexicon(settings: TokenizerSettings) -> _Lexicon:
    tokenizer = build_tokenizer(settings)
    entries = _load_vader_valences() | _load_bundled_valences()
    features = tokenizer.extract_features(list(entries))
    negated_features = tokenizer.extract_features([f"not {entry}" for entry in entries])
    # Indexed by (key, is_negated). Variants such as :) and :-) have the same key.
    valences_by_key: dict[tuple[int, bool], list[float]] = defaultdict(list)
    for index, (entry, valence) in enumerate(entries.items()):
        keys = features.keys[features.offsets[index] : features.offsets[index + 1]]
        if len(keys) == 2 and keys[0] & IS_WORD:  # One word: its unigram, and its bigram with the start of the text.
            valences_by_key[int(keys[0]), False].append(valence)
            negated_key = negated_features.keys[negated_features.offsets[index] + 2]
            if negated_key != keys[0]:
                valences_by_key[int(negated_key), True].append(valence)
        elif len(keys) == 4 and " " in entry:  # Two words. The last key is their bigram.
            valences_by_key[int(keys[-1]), False].append(valence)
    valences = np.zeros((4, len(valences_by_key)), np.float32)
    for column, ((_, is_negated), variant_valences) in enumerate(sorted(valences_by_key.items())):
        valence = fmean(variant_valences)
        valences[2 * is_negated + (valence < 0), column] = abs(valence)
    return _Lexicon(keys=np.array([key for key, _ in sorted(valences_by_key)], np.uint64), valences=valences)


def _load_vader_valences() -> dict[str, float]:
    lines = files("vaderSentiment").joinpath("vader_lexicon.txt").read_text("utf-8").splitlines()
    return {entry: float(valence) for entry, valence, *_ in (line.split("\t") for line in lines)}


def _load_bundled_valences() -> dict[str, float]:
    return {
        entry.replace("_", " "): float(valence)
        for group in _read_toml("valences").values()
        for valence, entries in group.items()
        for entry in entries.split()
    }


def _load_identity_words() -> tuple[str, ...]:
    entries = " ".join(_read_toml("identity-words").values()).split()
    return tuple(sorted({entry.replace("(s)", suffix) for entry in entries for suffix in ("", "s")}))


def _read_toml(name: str) -> dict[str, Any]:
    return tomllib.loads(files("moodwire_trainer").joinpath(f"data/{name}.toml").read_text("utf-8"))
