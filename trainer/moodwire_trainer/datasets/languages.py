"""Inference of a model's languages from the rows' tags and, for untagged rows, from their words."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from moodwire.model.language_detection import (
    UNIDENTIFIED_LANGUAGE,
    UNITS_PER_NAT,
    UNSUPPORTED_LANGUAGE_MARGIN,
    compute_language_evidence,
    load_frequencies,
    parse_language_tags,
)
from moodwire.text.features import IS_WORD
from moodwire.text.normalization import normalize_texts
from moodwire.text.scanner import ENDS_CLAUSE, tokenize_texts

# A language below either threshold is treated as noise, unless it is the most frequent one.
MIN_LANGUAGE_RATIO = 0.05
MIN_LANGUAGE_ROWS = 5
# A tagged feed has some untagged rows. Below this ratio they do not indicate another language.
MIN_UNTAGGED_RATIO = 0.25

MAX_SAMPLE_ROWS = 5000
MAX_SAMPLE_TEXT_LENGTH = 500
# A text scores 3 to 7 nats per word on its language's word list, and under 2 on every list if its language has none.
MIN_EVIDENCE_PER_WORD = 2 * UNITS_PER_NAT
MIN_WORDS_FOR_DETECTION = 4
# The data set has a language with no word list if this ratio of its texts matches no list,
MAX_UNIDENTIFIED_RATIO = 0.45
# or if this ratio matches no list and would also be labelled `unknown` for an unsupported language.
MAX_UNSUPPORTED_RATIO = 0.01


def infer_languages_from_tags(tags: Sequence[str | None], detected_languages: Collection[str]) -> set[str]:
    """Return the languages that enough rows have.

    Args:
        tags: Each row's comma-separated language tags, of which only the first counts.
        detected_languages: The languages of the untagged rows. They are included if those rows are frequent, or if no
            tag is.
    """
    row_counts: Counter[str] = Counter()
    untagged_count = 0
    for tag, count in Counter(tags).items():
        if tag:
            row_counts.update(dict.fromkeys(parse_language_tags(tag.partition(",")[0]), count))
        else:
            untagged_count += count
    total_count = row_counts.total() + untagged_count
    largest_count = max([untagged_count, *row_counts.values()])
    min_count = min(max(MIN_LANGUAGE_RATIO * total_count, MIN_LANGUAGE_ROWS), largest_count)
    languages = {language for language, count in row_counts.items() if count >= min_count}
    if not languages or untagged_count >= MIN_UNTAGGED_RATIO * total_count:
        languages.update(detected_languages)
    return languages


def select_trusted_languages(languages: Sequence[str], tokenizer_name: str) -> tuple[str, ...] | None:
    """Return `ModelCard.trusted_languages` for a new model.

    English is excluded: clients send `en` by default, and its longer word list makes detection reliable. Only
    `ngram-2` and `ngram-3` detect languages, which is what catches a wrong tag.
    """
    if tokenizer_name not in ("ngram-2", "ngram-3"):
        return None
    return tuple(language for language in languages if language not in ("en", UNIDENTIFIED_LANGUAGE)) or None


def detect_dataset_languages(texts: list[str], initial_languages: Sequence[str]) -> set[str]:
    """Extend `initial_languages` greedily until few of `texts` are detected as an unsupported language.

    The result includes UNIDENTIFIED_LANGUAGE if many texts are in a language that has no word list, so that the model
    does not label them `unknown`.
    """
    sample = [text[:MAX_SAMPLE_TEXT_LENGTH] for text in texts[:: len(texts) // MAX_SAMPLE_ROWS + 1]]
    tokens = tokenize_texts(normalize_texts(sample))
    codes, frequencies = load_frequencies()
    evidence = compute_language_evidence(tokens, frequencies, len(codes))
    max_evidence = evidence.max(axis=1)
    is_word = tokens.hashes & (IS_WORD | ENDS_CLAUSE) == IS_WORD
    word_counts = np.diff(np.cumsum([0, *is_word])[tokens.offsets])
    is_identified = max_evidence >= MIN_EVIDENCE_PER_WORD * word_counts
    is_unidentified = ~is_identified & (word_counts >= MIN_WORDS_FOR_DETECTION)

    languages = set(initial_languages)
    if is_unidentified.sum() > MAX_UNIDENTIFIED_RATIO * len(sample):
        return languages | {UNIDENTIFIED_LANGUAGE}
    min_votes = max(MIN_LANGUAGE_RATIO * len(sample), MIN_LANGUAGE_ROWS)
    while True:
        supported_evidence = (evidence * np.isin(codes, list(languages))).max(axis=1)
        is_unsupported = max_evidence - supported_evidence >= UNSUPPORTED_LANGUAGE_MARGIN
        votes = np.bincount(evidence[is_unsupported & is_identified].argmax(axis=1), minlength=1)
        if votes.max() < (min_votes if languages else 1):
            break
        languages.add(codes[votes.argmax()])
    unsupported_count = (is_unidentified & is_unsupported).sum()
    if not languages or unsupported_count >= max(MAX_UNSUPPORTED_RATIO * len(sample), MIN_LANGUAGE_ROWS):
        languages.add(UNIDENTIFIED_LANGUAGE)
    return languages
