"""Writes the word list that splits hashtags: pip install wordfreq==3.1.1, then python -m scripts.hashtag_words

The file is part of the tokenizer `ngram-3`. A different list needs a new tokenizer name.
"""

import math
from collections import defaultdict

import numpy as np
import wordfreq

from moodwire.text.hashtags import ABSENT_COST, COST_SCALE, LANE_BITS, LANGUAGES, LETTER_INDEXES, TRIE_PATH, WORD_BIT

ENGLISH_WORD_COUNT = 30_000
OTHER_WORD_COUNT = 20_000
WORD_PENALTY = 3  # Added to each cost, so that a long unlisted word does not become many short ones.
# Most rare short entries are abbreviations, which would split any name.
MIN_FREQUENCY_BY_LENGTH = {1: 5e-3, 2: 4e-4, 3: 1.5e-5, 4: 3e-6}


def load_frequencies(language):
    """Return the frequency of each word, as a tuple of letter indexes. A hashtag omits apostrophes: "#dontbuy"."""
    all_frequencies = wordfreq.get_frequency_dict(language)
    frequencies = defaultdict(float)
    for word in wordfreq.top_n_list(language, ENGLISH_WORD_COUNT if language == "en" else OTHER_WORD_COUNT):
        code_points = list(map(ord, word.replace("'", "")))
        if max(code_points) < len(LETTER_INDEXES) and LETTER_INDEXES[code_points].max() < WORD_BIT:
            frequencies[tuple(LETTER_INDEXES[code_points].tolist())] += all_frequencies[word]
    return {word: value for word, value in frequencies.items() if value >= MIN_FREQUENCY_BY_LENGTH.get(len(word), 0)}


def main():
    frequencies_by_language = list(map(load_frequencies, LANGUAGES))
    words = set().union(*frequencies_by_language)
    prefixes = {word[:length] for word in words for length in range(len(word) + 1)}
    ordered_prefixes = sorted(prefixes, key=lambda prefix: (prefix[:-1], prefix))
    node_by_prefix = {prefix: node for node, prefix in enumerate(ordered_prefixes)}
    child_offsets = np.zeros(len(prefixes), np.uint32)
    masks = np.zeros(len(prefixes), np.uint32)
    costs = np.full((len(prefixes), len(LANGUAGES)), ABSENT_COST)
    for prefix in reversed(ordered_prefixes[1:]):
        parent = node_by_prefix[prefix[:-1]]
        masks[parent] |= 1 << prefix[-1]
        child_offsets[parent] = node_by_prefix[prefix] - parent
    for language, frequencies in enumerate(frequencies_by_language):
        for word, frequency in frequencies.items():
            masks[node_by_prefix[word]] |= 1 << WORD_BIT
            costs[node_by_prefix[word], language] = round(-COST_SCALE * math.log10(frequency)) + WORD_PENALTY
    np.savez_compressed(
        TRIE_PATH,
        masks=masks,
        child_offsets=child_offsets,
        costs=(costs << LANE_BITS * np.arange(len(LANGUAGES))).sum(axis=1),
    )
    print(f"{len(words):,} words in {len(prefixes):,} nodes")


if __name__ == "__main__":
    main()
