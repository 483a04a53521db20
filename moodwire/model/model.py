"""`Model`, the scorer for every recipe."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import override

import numpy as np
from numpy.typing import NDArray

from moodwire.jit.decorators import Float32Array, Float64Array, Int64Array, bypass_type_dispatch
from moodwire.model.card import ModelCard
from moodwire.model.encoder import Encoder, describe_arrays
from moodwire.model.kernels import (
    NEEDS_REPAIR,
    LinearScorer,
    ScoreBuffers,
    ScoringPipeline,
    allocate_score_buffers,
    compute_length_factor,
    score_column,
    score_features,
    score_text,
    score_tokens,
)
from moodwire.model.language_detection import (
    DISABLED_LANGUAGE_DETECTOR,
    TAG_OVERRIDE_MARGIN,
    build_language_detector,
    compute_unsupported_margins,
    flag_unsupported_languages,
    is_unsupported_language,
    parse_language_tags,
)
from moodwire.model.perfect_hash import PerfectHashTable
from moodwire.model.predictions import (
    Contribution,
    Explanation,
    Prediction,
    Scores,
    build_prediction,
    to_string_list,
    to_value_list,
)
from moodwire.text.features import IS_WORD, HashArray
from moodwire.text.hashtags import EMPTY_TRIE, load_word_trie
from moodwire.text.ngrams import NgramTokenizer, build_ngram_features
from moodwire.text.normalization import normalize_texts
from moodwire.text.phrases import PhraseAutomaton, merge_phrases
from moodwire.text.scanner import TokenBatch, to_text_column, tokenize_texts
from moodwire.text.tokenizers import build_tokenizer
from moodwire_schemas.labels import CLASS_COUNT, LABELS, NEUTRAL, UNKNOWN, Label

VERSION_DIGITS = 12
CONFIDENT_SCORE_THRESHOLD = 0.3
TEXT_BATCH_SIZE = 2048  # Small enough that the features of one chunk stay in the CPU cache.
PACKED_BATCH_SIZE = 65_536  # For `score_column`, which splits its input itself. This only bounds memory.

type TokenCallback = Callable[[TokenBatch, Float32Array | None], None]

_score_text = bypass_type_dispatch(score_text)


class Model:
    """Logistic regression over hashed features and, in a contextual model, over an encoder's features too.

    It is immutable, and therefore thread-safe.

    Args:
        card: The scoring parameters and the training metadata.
        keys: The feature hashes in strictly ascending order, with shape (feature_count,).
        weights: Shape (feature_count, len(card.classes)).
        counts: The frequency dictionary, with the shape of `weights`.
        encoder: Required if and only if `card.encoder` is set.
    """

    def __init__(
        self,
        card: ModelCard,
        keys: HashArray,
        weights: NDArray[np.float32],
        counts: NDArray[np.uint32],
        encoder: Encoder | None = None,
    ) -> None:
        if (encoder is None) != (card.encoder is None):
            raise ValueError("`encoder` and `card.encoder` must both be set, or both be None")
        self.encoder = encoder
        self.card = card
        self.classes = card.classes
        self.keys = keys
        self.weights = weights
        self.counts = counts
        self.tokenizer = build_tokenizer(card.tokenizer)
        self.class_indexes = [LABELS.index(name) for name in card.classes]

        # The kernels always score CLASS_COUNT classes. An intercept of -inf makes a missing class's probability 0.
        padded_weights = np.zeros((len(keys), CLASS_COUNT), np.float32)
        padded_weights[:, self.class_indexes] = weights
        intercepts = np.full(CLASS_COUNT, -np.inf)
        intercepts[self.class_indexes] = card.intercepts
        self._hash_table = PerfectHashTable(keys, padded_weights)

        self._normalizes_texts = card.tokenizer.ngram_version > 2
        self._word_trie = load_word_trie() if self._normalizes_texts else EMPTY_TRIE

        # With the other tokenizers, only `min_known_share` detects an unsupported language.
        detects_languages = card.tokenizer.ngram_version > 1
        length_exponent = float(card.pooling.length_exponent)
        self._scorer = LinearScorer(
            pilots=self._hash_table.pilots,
            slots=self._hash_table.slots,
            intercepts=tuple(intercepts.tolist()),
            count_repeats=card.pooling.count_repeats,
            length_exponent=length_exponent,
            length_factors=np.array([compute_length_factor(count, length_exponent) for count in range(256)]),
            min_known_share=float(card.min_known_share),
            confident_score_threshold=CONFIDENT_SCORE_THRESHOLD if detects_languages else np.inf,
            has_encoder=encoder is not None,
        )
        self._pipeline: ScoringPipeline | None = None
        self._phrase_automaton: PhraseAutomaton | None = None
        if isinstance(self.tokenizer, NgramTokenizer):
            self._phrase_automaton = self.tokenizer.phrase_automaton
            detector = build_language_detector(card.languages) if detects_languages else DISABLED_LANGUAGE_DETECTOR
            self._pipeline = ScoringPipeline(
                ngram_version=self.tokenizer.version,
                token_classes=self.tokenizer.token_classes,
                scorer=self._scorer,
                language_detector=detector,
            )
        # Whether one kernel call can score UTF-8 bytes, with no step between the scanner and the n-grams.
        self._is_fused = self._pipeline is not None and not (encoder or self._phrase_automaton)

    @override
    def __repr__(self) -> str:
        return f"<Model {self.version}: {self.card.recipe}, {len(self.keys):,} features, {'/'.join(self.classes)}>"

    @cached_property
    def version(self) -> str:
        """The first VERSION_DIGITS hexadecimal digits of the SHA-256 of `serialize_content()`."""
        return hashlib.sha256(self.serialize_content()).hexdigest()[:VERSION_DIGITS]

    def serialize_content(self) -> bytes:
        """Return the uncompressed content of an artifact: the card as a line of JSON, then the arrays."""
        arrays = [self.keys.astype("<u8"), self.weights.astype("<f4"), self.counts.astype("<u4")]
        if self.encoder and self.card.encoder:
            layout = describe_arrays(self.card.encoder)
            arrays += [self.encoder.arrays[name].astype(dtype, copy=False) for name, (dtype, _) in layout.items()]
        return b"".join([self.card.model_dump_json().encode(), b"\n", *(array.tobytes() for array in arrays)])

    def score(self, text: str, language: str | None = None) -> Prediction:
        """Score one text. `language` is its declared language tag, or several tags separated by commas."""
        has_string_arguments = type(text) is str and (language is None or type(language) is str)
        if self._pipeline is None or not self._is_fused or not has_string_arguments:
            return self.score_batch([text], None if language is None else [language])[0]
        if language and is_unsupported_language(language, self.card.languages):
            return build_prediction(UNKNOWN, 0, 0)
        label, score, confidence = _score_text(bytearray(text, "utf-8", "ignore"), self._pipeline, self._word_trie)
        if label == NEEDS_REPAIR or (label == UNKNOWN and language and self.card.trusted_languages):
            return self.score_batch([text], [language])[0]
        return build_prediction(label, score, confidence)

    def score_batch(
        self,
        texts: Iterable[str | None],
        languages: Iterable[str | None] | None = None,
        *,
        on_tokens: TokenCallback | None = None,
        is_normalized: bool = False,
    ) -> Scores:
        """Score a batch of texts. A text's result does not depend on the other texts.

        Args:
            texts: An iterable, an array, or a pandas or Polars column. A missing value is labelled `unknown`.
            languages: The declared language tags of each text, as for `score`.
            on_tokens: Called in order with the tokens of each chunk of TEXT_BATCH_SIZE texts, and with the
                encoder's logits toward each token, of shape (token_count, CLASS_COUNT), or None for a linear model.
                These are the scanner's tokens: a phrase is not merged, and each of its tokens has the phrase's logits.
            is_normalized: Whether `texts` are ranges of the data of such tokens, which must not be normalized again.
        """
        texts = to_string_list(texts)
        results = allocate_score_buffers(len(texts))
        word_count = unknown_word_count = 0
        chunk_size = PACKED_BATCH_SIZE if self._is_fused and not on_tokens else TEXT_BATCH_SIZE
        for first_row in range(0, len(texts), chunk_size):
            chunk = texts[first_row : first_row + chunk_size]
            chunk = chunk if is_normalized else self._normalize_texts(chunk)
            chunk_word_count, chunk_unknown_count = self._score_chunk(chunk, on_tokens, results, first_row)
            word_count += chunk_word_count
            unknown_word_count += chunk_unknown_count
        if languages is not None:
            languages = to_value_list(languages)
            self._flag_unsupported_tags(languages, results.labels)
            if self.card.trusted_languages:
                self._relabel_trusted_rows(texts, languages, results)
        return Scores(
            labels=results.labels,
            scores=results.scores,
            confidences=results.confidences,
            logits=results.logits,
            token_count=word_count,
            unknown_token_count=unknown_word_count,
        )

    def explain(self, text: str) -> Explanation:
        """Return the prediction for `text`, with each feature's contribution to each logit."""
        scores = self.score_batch([text])
        features = self.tokenizer.extract_features([text])
        rows = self._hash_table.find_rows(features, self.card.pooling.count_repeats)
        is_known = self._hash_table.find_rows(features, count_repeats=True) >= 0
        feature_logits = np.zeros((len(rows), len(self.classes)))
        feature_logits[rows >= 0] = self.weights[rows[rows >= 0]]
        feature_logits *= features.values[:, None]
        feature_logits *= compute_length_factor(len(rows), self.card.pooling.length_exponent)
        feature_names = self.tokenizer.get_feature_names(text)
        if self.encoder and isinstance(self.tokenizer, NgramTokenizer):
            # A token's part of the encoder's logits joins its unigram. A stop word has none, and gets a row at the end.
            tokens = self.tokenizer.tokenize_texts([text])
            token_logits = self.encoder.attribute_logits(tokens)
            _, origins = self.tokenizer.trace_features(tokens)
            is_unigram = origins["first_token"] == origins["last_token"]
            feature_logits[is_unigram] += token_logits[origins["last_token"][is_unigram]]
            stop_words = np.setdiff1d(np.arange(len(token_logits)), origins["last_token"])
            feature_logits = np.vstack([feature_logits, token_logits[stop_words]])
            feature_names += np.array(tokens.get_token_strings(), object)[stop_words].tolist()
            is_known = np.concatenate([is_known | is_unigram, np.ones(len(stop_words), bool)])
        return Explanation(
            prediction=scores[0],
            contributions=[
                Contribution(feature=name, known=known, logits=self._to_class_dict(logits))
                for name, known, logits in zip(feature_names, is_known.tolist(), feature_logits, strict=True)
            ],
            intercepts=self._to_class_dict(np.array(self.card.intercepts)),
            logits=self._to_class_dict(scores.logits[self.class_indexes, 0]),
        )

    def scan_texts(self, texts: Sequence[str]) -> TokenBatch:
        """Return the tokens that `score_batch` passes to `on_tokens`, without scoring `texts`."""
        return tokenize_texts(self._normalize_texts(texts))

    def replace_card(self, card: ModelCard) -> Model:
        """Return a model with the same arrays and another card."""
        return Model(card, self.keys, self.weights, self.counts, self.encoder)

    def frequencies(self, word: str) -> dict[Label, int]:
        """Return the count of `word` in each class: occurrences for the `freq` recipe, else rows that contain it."""
        rows = self._hash_table.find_rows(self.tokenizer.extract_features([word]), count_repeats=True)[:1]
        return dict(zip(self.classes, self.counts[rows[rows >= 0]].sum(axis=0).tolist(), strict=True))

    def _normalize_texts(self, texts: Sequence[str]) -> Sequence[str]:
        return normalize_texts(texts) if self._normalizes_texts else texts

    def _to_class_dict(self, values: Float64Array) -> dict[Label, float]:
        return dict(zip(self.classes, values.tolist(), strict=True))

    def _score_chunk(
        self, texts: Sequence[str], on_tokens: TokenCallback | None, results: ScoreBuffers, first_row: int
    ) -> tuple[int, int]:
        """Score normalized `texts` into `results` from `first_row`. Return the counts of words and unknown words."""
        pipeline = self._pipeline
        if pipeline and self._is_fused and not on_tokens:
            return score_column(to_text_column(texts), pipeline, results, first_row)
        if not (pipeline and pipeline.ngram_version > 1):  # The others have different tokens, and no encoder.
            if on_tokens:
                on_tokens(tokenize_texts(texts), None)
            return score_features(self.tokenizer.extract_features(texts), self._scorer, results, first_row)

        tokens = tokenize_texts(texts)
        merged_tokens, merged_indexes = (
            merge_phrases(tokens, self._phrase_automaton) if self._phrase_automaton else (tokens, slice(None))
        )
        token_logits = None
        if self.encoder:
            token_logits = np.zeros((len(merged_tokens.hashes) if on_tokens else 0, CLASS_COUNT), np.float32)
            encoder_features = self.encoder.compute_features(merged_tokens, token_logits)
            results.logits[:, first_row : first_row + len(texts)] = self.encoder.compute_logits(encoder_features)
        if on_tokens:
            on_tokens(tokens, None if token_logits is None else token_logits[merged_indexes])
        if not self._phrase_automaton:
            return score_tokens(tokens, pipeline, results, first_row)
        features = build_ngram_features(merged_tokens.hashes, merged_tokens.offsets, pipeline.token_classes, True, None)
        word_counts = score_features(features, self._scorer, results, first_row)
        flag_unsupported_languages(tokens, pipeline.language_detector, results.labels[first_row:])
        return word_counts

    def _flag_unsupported_tags(self, languages: Sequence[str | None], labels: Int64Array) -> None:
        """Set the label to UNKNOWN for each text whose tags declare only unsupported languages."""
        if len(languages) != len(labels):
            raise ValueError(f"`languages` has {len(languages)} items, but `texts` has {len(labels)}")
        unsupported_tags = {
            tag for tag in to_string_list(set(languages)) if tag and is_unsupported_language(tag, self.card.languages)
        }
        if unsupported_tags:
            labels[np.fromiter(map(unsupported_tags.__contains__, languages), bool, len(labels))] = UNKNOWN

    def _relabel_trusted_rows(
        self, texts: Sequence[str], languages: Sequence[str | None], results: ScoreBuffers
    ) -> None:
        """Assign the most probable class to each `unknown` text that is tagged with one of `card.trusted_languages`.

        A text stays `unknown` if it has no word, or if its words clearly contradict the tag. If all of its words are
        out of vocabulary, the class comes from the intercepts, and only `neutral` is accepted.
        """
        trusted_languages = set(self.card.trusted_languages or ())
        unknown_rows = np.flatnonzero(results.labels == UNKNOWN)
        tags = to_string_list([languages[row] for row in unknown_rows.tolist()])
        trusted_tags = {tag for tag in set(tags) if trusted_languages & parse_language_tags(tag)}
        rows = unknown_rows[[tag in trusted_tags for tag in tags]]
        if not len(rows):
            return
        candidates = [texts[row] for row in rows.tolist()]
        features = self.tokenizer.extract_features(candidates)
        text_indexes = np.repeat(np.arange(len(rows)), np.diff(features.offsets))
        is_word = (features.keys & IS_WORD).astype(bool)
        is_known_word = is_word & (self._hash_table.find_rows(features, count_repeats=True) >= 0)
        has_word = np.bincount(text_indexes, is_word, len(rows)) > 0
        has_known_word = np.bincount(text_indexes, is_known_word, len(rows)) > 0
        predicted_labels = results.logits[:, rows].argmax(axis=0)
        is_accepted = has_known_word | (has_word & (predicted_labels == NEUTRAL))
        if build_language_detector(self.card.languages) is not DISABLED_LANGUAGE_DETECTOR:
            margins = compute_unsupported_margins(self.scan_texts(candidates), self.card.languages)
            is_accepted &= margins < TAG_OVERRIDE_MARGIN
        results.labels[rows[is_accepted]] = predicted_labels[is_accepted]
