"""Write the word frequencies for language detection: python -m scripts.word_frequencies

Stored models depend on the file, so changed lists require a new tokenizer name.
"""

import numpy as np
import wordfreq

from moodwire.model.language_detection import (
    FREQUENCIES_PATH,
    UNITS_PER_NAT,
    compute_fingerprints,
    normalize_language_tag,
)
from moodwire.text.features import IS_WORD
from moodwire.text.scanner import ENDS_CLAUSE, tokenize_texts

ENGLISH_WORD_COUNT = 30_000
OTHER_WORD_COUNT = 8_000
MIN_FREQUENCY = 1e-6


def compute_language_entries(code):
    """Return each word's fingerprint, and the log of its frequency over MIN_FREQUENCY."""
    frequencies = wordfreq.get_frequency_dict(code, "small" if code != "en" else "large")
    words = sorted(frequencies, key=frequencies.get, reverse=True)[
        : ENGLISH_WORD_COUNT if code == "en" else OTHER_WORD_COUNT
    ]
    hashes, offsets, *_ = tokenize_texts(words)
    token_counts = np.diff(offsets)
    # The scanner reads Chinese and Japanese a character at a time, and "l'eau" as one word.
    is_counted = np.repeat((token_counts == 1) | (code in ("ja", "zh")), token_counts) & (
        hashes & (IS_WORD | ENDS_CLAUSE) == IS_WORD
    )
    fingerprints, fingerprint_indexes = np.unique(compute_fingerprints(hashes[is_counted]), return_inverse=True)
    totals = np.bincount(
        fingerprint_indexes, np.repeat([frequencies[word] for word in words], token_counts)[is_counted]
    )
    return fingerprints, np.round(np.log(np.maximum(totals / MIN_FREQUENCY, 1)) * UNITS_PER_NAT).astype(np.uint8)


def main():
    codes = sorted(wordfreq.available_languages("small"))
    fingerprints, weights = zip(*map(compute_language_entries, codes), strict=True)
    languages = np.repeat(np.arange(len(codes), dtype=np.uint8), list(map(len, fingerprints)))
    order = np.argsort(np.concatenate(fingerprints), kind="stable")
    np.savez_compressed(
        FREQUENCIES_PATH,
        codes=[normalize_language_tag("hr" if code == "sh" else code) for code in codes],
        gaps=np.diff(
            np.concatenate(fingerprints)[order], prepend=np.uint32(0)
        ),  # They compress better than fingerprints.
        languages=languages[order],
        weights=np.concatenate(weights)[order],
    )
    print(f"{len(order):,} entries of {len(codes)} languages, {FREQUENCIES_PATH.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
