"""Step 1: tokenize each shard for the student and for its teacher, and build the student's vocabulary."""

import argparse
import itertools
import json
import multiprocessing
import re
import unicodedata
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from transformers import AutoTokenizer

from moodwire.text.scanner import tokenize_texts
from scripts.starter.corpus import CACHE_DIRECTORY, LANGUAGE_GROUPS, list_shard_names, load_shard

SHARD_DIRECTORY = CACHE_DIRECTORY / "shards"
VOCABULARY_PATH = CACHE_DIRECTORY / "vocabulary.json"
VOCABULARY_SIZE = 240_000
MAX_SUBWORDS = 192
# A position is a text's index shifted by this, plus a character offset, so one sorted array covers a whole shard.
POSITION_BITS = 16
EMOJI = re.compile("[\u2600-\u27bf\U0001f300-\U0001f3fa\U0001f400-\U0001faff]")


class Subwords(NamedTuple):
    """Text i has `ids[offsets[i] : offsets[i + 1]]`. `end_positions` has the position at which each subword ends."""

    ids: np.ndarray
    offsets: np.ndarray
    end_positions: np.ndarray


def add_teacher_options(parser):
    parser.add_argument("--en", default="FacebookAI/roberta-large", help="The English teacher's pretrained model.")
    parser.add_argument("--xx", default="FacebookAI/xlm-roberta-large", help="That of the other languages' teacher.")


def save_arrays(path, **arrays):
    """Write an .npz file atomically, so that an interrupted step leaves no partial result."""
    temporary_path = path.with_suffix(".partial")
    with temporary_path.open("wb") as file:
        np.savez(file, **arrays)
    temporary_path.replace(path)


def get_text_positions(offsets):
    """Return, for each item of a packed batch, the position at which its text starts."""
    return np.repeat(np.arange(len(offsets) - 1) << POSITION_BITS, np.diff(offsets))


def tokenize_for_student(texts):
    """Return the product's tokens, and the position at which each starts."""
    tokens = tokenize_texts(texts, remove_markup=False)
    character_counts = np.cumsum(tokens.data & 0xC0 != 0x80)
    text_starts = np.repeat(character_counts[tokens.starts], np.diff(tokens.offsets))
    return tokens, character_counts[tokens.spans[:, 0]] - text_starts + get_text_positions(tokens.offsets)


def append_emoji_names(text):
    """The teachers have weak emoji embeddings. The names go at the end, which keeps character offsets valid."""
    names = [unicodedata.name(emoji, "").lower() for emoji in dict.fromkeys(EMOJI.findall(text))][:3]
    names = [name.replace("heavy black ", "red ") for name in names if name]
    return f"{text} (emoji: {', '.join(names)})" if names else text


@cache
def load_tokenizer(model_name):
    return AutoTokenizer.from_pretrained(model_name)


def tokenize_for_teacher(texts, model_name, max_length):
    # RoBERTa has other subwords for a word that no space precedes.
    prefix = "" if "xlm" in model_name else " "
    tokenizer = load_tokenizer(model_name).backend_tokenizer
    tokenizer.enable_truncation(max_length)
    encodings = tokenizer.encode_batch([prefix + append_emoji_names(text) for text in texts])
    offsets = np.cumsum([0, *map(len, encodings)])
    ids = np.fromiter(itertools.chain.from_iterable(encoding.ids for encoding in encodings), np.int32)
    ends = np.fromiter((end for encoding in encodings for _, end in encoding.offsets), np.int64) - len(prefix)
    ends[offsets[:-1]] = 0
    ends[offsets[1:] - 1] = (1 << POSITION_BITS) - 1
    return Subwords(ids, offsets, np.maximum(ends, 0) + get_text_positions(offsets))


def mark_spans(positions, spans):
    """Return whether each of the ascending `positions` lies in one of `spans`, which are (text index, start, end)."""
    is_in_span = np.zeros(len(positions), bool)
    for text_index, start, end in spans:
        first, last = np.searchsorted(positions, np.array([start, end]) + (text_index << POSITION_BITS))
        is_in_span[first:last] = True
    return is_in_span


def preprocess_shard(name, model_names):
    """Write a shard's arrays unless they exist. `subword_indexes` aligns each token with its first subword."""
    path = SHARD_DIRECTORY / f"{name}.npz"
    if path.exists():
        return
    texts, target_spans = load_shard(name)
    tokens, positions = tokenize_for_student(texts)
    subwords = tokenize_for_teacher(texts, model_names[name[:2]], MAX_SUBWORDS)
    distinct_hashes, first_indexes, counts = np.unique(tokens.hashes, return_index=True, return_counts=True)
    words = [tokens.data[start:end].tobytes().decode().lower() for start, end in tokens.spans[first_indexes].tolist()]
    save_arrays(
        path,
        hashes=tokens.hashes,
        token_offsets=tokens.offsets,
        is_target=mark_spans(positions, target_spans),
        subword_ids=subwords.ids,
        subword_offsets=subwords.offsets,
        subword_indexes=np.searchsorted(subwords.end_positions, positions, "right").astype(np.int32),
        distinct_hashes=distinct_hashes,
        counts=counts,
        words=json.dumps(words),
    )


def build_vocabulary(shard_names):
    """Write the most frequent tokens, in descending order. The word lists and the smaller languages count extra."""
    hashes, counts, words = [], [], []
    for name in shard_names:
        with np.load(SHARD_DIRECTORY / f"{name}.npz") as shard:
            hashes.append(shard["distinct_hashes"])
            counts.append(shard["counts"] * (8 if "words" in name else 2 if name.startswith("xx") else 1))
            words += json.loads(shard["words"].item())
    distinct_hashes, first_indexes, inverse = np.unique(np.concatenate(hashes), return_index=True, return_inverse=True)
    total_counts = np.bincount(inverse, np.concatenate(counts))
    selected = np.argsort(-total_counts, kind="stable")[:VOCABULARY_SIZE]
    vocabulary = {"hashes": distinct_hashes[selected].tolist(), "words": [words[i] for i in first_indexes[selected]]}
    VOCABULARY_PATH.write_text(json.dumps(vocabulary))
    print(f"{len(selected):,} tokens cover {total_counts[selected].sum() / total_counts.sum():.2%} of the corpus")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_teacher_options(parser)
    model_names = vars(parser.parse_args())
    SHARD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    shard_names = [name for group in LANGUAGE_GROUPS for name in list_shard_names(group)]
    tokenize_texts(["Compile before the processes fork"], remove_markup=False)
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(partial(preprocess_shard, model_names=model_names), shard_names, chunksize=1)
    build_vocabulary(shard_names)


if __name__ == "__main__":
    main()
