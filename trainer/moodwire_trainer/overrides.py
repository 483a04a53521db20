"""Word lists: reads words and phrases with their labels, and overrides a model's weights for them.

Each entry is one token, a word or a merged phrase. Only that token's features and embedding change, so other texts keep
their scores.
"""

import string
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import cast

import numpy as np

from moodwire.errors import ConfigurationError, InputError, MoodwireError, format_parameter
from moodwire.jit.decorators import Float64Array
from moodwire.model import Model, ModelCard
from moodwire.model.encoder import Encoder
from moodwire.parsing.field_aliases import select_fields
from moodwire.text.features import IS_WORD, HashArray
from moodwire.text.ngrams import NgramTokenizer
from moodwire.text.phrases import MAX_PHRASE_CHARACTERS
from moodwire.text.tokenizers import TokenizerSettings, build_tokenizer
from moodwire_schemas.labels import LABELS, Label
from moodwire_trainer.datasets.loader import DatasetOptions, RawDataset, load_raw_files, resolve_labels
from moodwire_trainer.fit.design_matrix import find_keys, merge_keys

MAX_ENTRIES = 5000
MAX_ENTRY_LENGTH = 100
MAX_REPORTED_ENTRIES = 10
_ENTRY_COLUMN_NAMES = ("word", "words", "phrase", "term")
_FORMAT_HINT = "a word list has a word or phrase on each line, then a comma, then negative, neutral or positive"

# In an otherwise neutral sentence of SENTENCE_WORD_COUNT words, an entry's class wins by LOGIT_MARGIN.
LOGIT_MARGIN = 2.0
SENTENCE_WORD_COUNT = 12
# The label and relative strength of a negated entry: "not great" is negative, and "not awful" weakly positive.
NEGATION_EFFECTS: dict[Label, tuple[Label, float]] = {
    "positive": ("negative", 1),
    "negative": ("positive", 0.6),
    "neutral": ("neutral", 0),
}
CONTEXT_WORD_COUNT = 3000  # An entry's bigrams with this many of the model's most frequent words are set to zero.
# In a contextual model, an entry gets the embedding of the word that the encoder associates most with its label.
PROTOTYPE_WORDS: dict[Label, tuple[str, ...]] = {
    "positive": ("great", "excellent", "amazing", "good"),
    "negative": ("awful", "terrible", "horrible", "bad"),
}


def read_word_overrides(path: Path) -> dict[str, Label]:
    """Read a table with a column of entries and one of labels. Without a known header, those are the first two."""
    try:
        raw_dataset = _load_raw_entries(path)
        dataset = resolve_labels([raw_dataset], DatasetOptions())
    except MoodwireError as error:  # The original hint is about options that do not apply to a word list.
        raise InputError(error.problem, hint=_FORMAT_HINT) from None
    if unlabelled_entries := set(raw_dataset.texts) - set(dataset.texts):
        raise InputError(f"{path}: {min(unlabelled_entries)[:MAX_ENTRY_LENGTH]!r} has no label", hint=_FORMAT_HINT)
    if len(dataset.texts) > MAX_ENTRIES or max(map(len, dataset.texts)) > MAX_ENTRY_LENGTH:
        raise InputError(
            f"{path}: a word list is limited to {MAX_ENTRIES:,} entries of up to {MAX_ENTRY_LENGTH} characters"
        )
    overrides: dict[str, Label] = {}
    for entry, label in zip(map(str.strip, dataset.texts), dataset.labels, strict=True):
        if overrides.setdefault(entry, label) != label:
            raise InputError(f"{path}: {entry!r} is both {overrides[entry]} and {label}")
    return overrides


def _load_raw_entries(path: Path) -> RawDataset:
    for column_name in _ENTRY_COLUMN_NAMES:
        with suppress(MoodwireError):
            return load_raw_files([path], DatasetOptions(text_column=column_name))[0]
    raw_dataset = load_raw_files([path], DatasetOptions(text_column="1", label_column="2"))[0]
    has_header = any("label" in select_fields([label.value]) for label in raw_dataset.labels[:1])
    return raw_dataset.select_rows(range(1 if has_header else 0, len(raw_dataset.texts)))


def apply_word_overrides(model: Model, words: Mapping[str, Label]) -> Model:
    """Return a copy of `model` in which each of `words` has a strong weight for its label, or zero if neutral."""
    if not isinstance(model.tokenizer, NgramTokenizer):
        raise ConfigurationError(
            f"{format_parameter('words')} requires a model of the ngram recipe, which has phrase and negation features"
        )
    if missing_classes := set(words.values()) - {*model.classes, "neutral"}:
        raise InputError(f"the word list has {min(missing_classes)!r} entries, but the model has no such class")
    _check_entries(words, model.tokenizer)
    entries = _find_split_hashtags(words, model.tokenizer) | dict(words)
    settings = _add_phrases(model, model.tokenizer, list(entries))
    tokenizer = cast(NgramTokenizer, build_tokenizer(settings))
    labels_by_token = dict(zip(tokenizer.tokenize_texts(list(entries)).hashes.tolist(), entries.values(), strict=True))

    editor = _WeightEditor(model, tokenizer)
    for token, label in labels_by_token.items():
        editor.override_token(token, label)
    options = model.card.options | {"words": len(words)}
    card = model.card.model_copy(update={"tokenizer": settings, "options": options, "evaluation": None})
    encoder = model.encoder and _override_embeddings(model.encoder, tokenizer, labels_by_token)
    if encoder and card.encoder:
        encoder_settings = card.encoder.model_copy(update={"vocabulary_size": len(encoder.arrays["hashes"])})
        card = card.model_copy(update={"encoder": encoder_settings})
    return editor.to_model(card, encoder)


def _find_split_hashtags(words: Mapping[str, Label], tokenizer: NgramTokenizer) -> dict[str, Label]:
    """Return the hashtags of `words` that the tokenizer splits, so that "rugpull" also applies to "#rugpull"."""
    hashtags = {f"#{entry.lower()}": label for entry, label in words.items() if entry.isalpha()}
    is_split = np.diff(tokenizer.scan_texts(list(hashtags)).offsets) > 1
    return dict(compress(hashtags.items(), is_split))


def _check_entries(words: Mapping[str, Label], tokenizer: NgramTokenizer) -> None:
    entries_by_tokens: dict[bytes, str] = {}
    errors = []
    for entry, label in words.items():
        token_hashes = tokenizer.scan_texts([entry]).hashes
        if not len(token_hashes):
            raise InputError(f"the tokenizer finds no word in {entry!r}")
        first_entry = entries_by_tokens.setdefault(token_hashes.tobytes(), entry)
        equivalent = first_entry if words[first_entry] != label else _find_shorter_equivalent(entry, tokenizer)
        if equivalent is not None:
            errors.append(f"{entry!r} is tokenized the same as {equivalent!r}")
    if errors:
        suffix = f"; and {len(errors) - MAX_REPORTED_ENTRIES:,} more" if len(errors) > MAX_REPORTED_ENTRIES else ""
        raise InputError(
            f"rewrite or remove the {format_parameter('words')} entries that the model cannot distinguish from other"
            f" text: {'; '.join(errors[:MAX_REPORTED_ENTRIES])}{suffix}"
        )


def _find_shorter_equivalent(entry: str, tokenizer: NgramTokenizer) -> str | None:
    """Return `entry` without one character, if that has the same tokens."""
    # Spaces and emoji modifiers do not distinguish entries.
    candidates = [
        entry[:index] + entry[index + 1 :]
        for index, character in enumerate(entry)
        if character.isalnum() or character in string.punctuation
    ]
    tokens = tokenizer.scan_texts([entry, *candidates])
    entry_hashes, *candidate_hashes = np.split(tokens.hashes, tokens.offsets[1:-1])
    for candidate, hashes in zip(candidates, candidate_hashes, strict=True):
        if np.array_equal(hashes, entry_hashes):
            return candidate
    return None


def _add_phrases(model: Model, tokenizer: NgramTokenizer, entries: list[str]) -> TokenizerSettings:
    """Return the model's tokenizer settings, with a phrase for each of `entries` that needs a new token.

    Those are the entries of several tokens, and the stop words, which have no feature. In a contextual model they are
    all entries: the encoder's fixed-point scales depend on every embedding, so overwriting one could change any score.
    """
    tokens = tokenizer.scan_texts(entries)
    has_features = np.diff(tokenizer.build_features(tokens).offsets) > 0
    is_phrase = (np.diff(tokens.offsets) > 1) | ~has_features | bool(model.encoder)
    phrases = sorted({*model.card.tokenizer.phrases, *compress(entries, is_phrase)})
    if sum(map(len, phrases)) > MAX_PHRASE_CHARACTERS:
        raise InputError(f"the phrases of the model and the word list exceed {MAX_PHRASE_CHARACTERS:,} characters")
    return model.card.tokenizer.model_copy(update={"phrases": tuple(phrases)})


def _override_embeddings(encoder: Encoder, tokenizer: NgramTokenizer, labels_by_token: Mapping[int, Label]) -> Encoder:
    """Return an encoder in which each token has its label's prototype embedding, or the unknown row if neutral."""
    vocabulary = encoder.arrays["hashes"]
    unknown_row = len(vocabulary)
    rows_by_token = {token: row for row, token in enumerate(vocabulary.tolist())}
    rows_by_label: dict[Label, int] = {"neutral": unknown_row}
    for label, prototypes in PROTOTYPE_WORDS.items():
        tokens = tokenizer.scan_texts(prototypes)
        logits = encoder.compute_logits(encoder.compute_features(tokens))
        margins = logits[LABELS.index(label)] - logits.mean(axis=0)
        margins[~np.isin(tokens.hashes, vocabulary)] = -np.inf
        rows_by_label[label] = rows_by_token.get(int(tokens.hashes[margins.argmax()]), unknown_row)
    rows_by_token |= {token: rows_by_label[label] for token, label in labels_by_token.items()}
    hashes = sorted(rows_by_token)
    rows = [*(rows_by_token[token] for token in hashes), unknown_row]
    embedding_arrays = {name: encoder.arrays[name][rows] for name in ("embeddings", "embedding_scales")}
    return Encoder(encoder.arrays | embedding_arrays | {"hashes": np.array(hashes, np.uint64)})


class _WeightEditor:
    """Accumulates overrides of a model's weights."""

    def __init__(self, model: Model, tokenizer: NgramTokenizer) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._overrides: dict[int, Float64Array] = {}
        self._template = tokenizer.scan_texts(["not zqa"])  # "zqa" is a placeholder for an arbitrary word.
        self._negator, placeholder = self._template.hashes.tolist()

        feature_count = len(self._extract_keys([placeholder] * SENTENCE_WORD_COUNT))
        intercept_gaps = max(model.card.intercepts) - np.array(model.card.intercepts)
        self._strengths = (LOGIT_MARGIN + intercept_gaps) * (feature_count + 1) ** model.card.pooling.length_exponent

        is_word = (model.keys & IS_WORD).astype(bool)
        words_by_frequency = model.keys[is_word][np.argsort(model.counts[is_word].sum(axis=1), kind="stable")[::-1]]
        special_tokens = tokenizer.scan_texts([*".,!?", *model.card.tokenizer.negators]).hashes
        self._context_tokens = np.concatenate([special_tokens, words_by_frequency[:CONTEXT_WORD_COUNT]])
        # The features that the context tokens produce without any entry. These must not change.
        interleaved_keys = [self._extract_interleaved_keys(token) for token in (placeholder, self._negator)]
        self._context_keys = np.unique(np.concatenate([self._context_tokens, *interleaved_keys]))

    def override_token(self, token: int, label: Label) -> None:
        """Set the weights of `token` for `label`, and those of its negated form for the opposite label."""
        self._clear_bigrams(token)
        negated_label, strength = NEGATION_EFFECTS[label]
        # The negator's unigram and bigram come first. Punctuation is not negated, so its key is `token` itself.
        negated_key = int(self._extract_keys([self._negator, token])[2])
        self._overrides[negated_key] = strength * self._compute_target_weights(negated_label)
        self._overrides[token] = self._compute_target_weights(label)

    def to_model(self, card: ModelCard, encoder: Encoder | None) -> Model:
        """Build a model with the overrides applied."""
        overridden_keys = np.fromiter(self._overrides, np.uint64)
        keys = merge_keys(self._model.keys, overridden_keys)
        weights = np.zeros((len(keys), len(self._model.classes)), np.float32)
        counts = np.zeros(weights.shape, np.uint32)
        original_rows = np.searchsorted(keys, self._model.keys)
        weights[original_rows] = self._model.weights
        counts[original_rows] = self._model.counts
        weights[np.searchsorted(keys, overridden_keys)] = list(self._overrides.values())
        return Model(card, keys, weights, counts, encoder)

    def _clear_bigrams(self, token: int) -> None:
        """Zero the bigrams of `token`. Otherwise "is sick" and "so sick" would outweigh a positive entry "sick"."""
        keys = self._extract_interleaved_keys(token)
        _, is_in_model = find_keys(self._model.keys, keys)
        _, is_context = find_keys(self._context_keys, keys)
        bigram_keys = keys[is_in_model & ~is_context]
        self._overrides.update(dict.fromkeys(bigram_keys.tolist(), self._compute_target_weights("neutral")))

    def _extract_interleaved_keys(self, token: int) -> HashArray:
        """Return the features of a token sequence in which `token` precedes and follows each context token."""
        hashes = np.full(2 * len(self._context_tokens) + 1, token, np.uint64)
        hashes[1::2] = self._context_tokens
        return self._extract_keys(hashes)

    def _extract_keys(self, token_hashes: Sequence[int] | HashArray) -> HashArray:
        """Return the features of one text that consists of `token_hashes`."""
        hashes = np.asarray(token_hashes, np.uint64)
        tokens = self._template._replace(hashes=hashes, offsets=np.array([0, len(hashes)]))
        return self._tokenizer.build_features(tokens).keys

    def _compute_target_weights(self, label: Label) -> Float64Array:
        margins = self._strengths * [name == label != "neutral" for name in self._model.classes]
        return np.asarray(margins - margins.mean())
