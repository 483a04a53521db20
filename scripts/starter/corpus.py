"""The distillation data under MOODWIRE_DATA, and the seeded augmentation of its texts.

`distillation/corpus` has GROUP-NNN.txt.xz, shuffled texts with one on each line, and GROUP-words.txt.xz, single words.
"""

import gzip
import json
import lzma
import os
import random
import re
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

CACHE_DIRECTORY = Path(__file__).parents[2] / ".cache" / "starter"
LANGUAGE_GROUPS = ("en", "xx")  # English, and the five other languages. Each group has its own teacher.
TARGET_SHARD_COUNT = 6

SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
AUXILIARY = re.compile(r"\b(is|was|are|were|would|will|can|could|has|have|had|does|did|do)\b(?= (?!not\b|n't))")
PRONOUN_BEFORE_VERB = re.compile(
    r"\b(I|i|We|we) (?=(?:love|like|hate|enjoy|recommend|want|need|think|feel|trust|miss|regret|mind|appreciate|agree"
    r"|care|expect|see|get|know)\b)"
)
CONNECTORS = (
    *(" but ", ", but ", ", but ", ". However, ", ", although ", ", while ", " though ", ", yet "),
    *(" and ", ", and ", ". ", ". ", ", "),
)


class Shard(NamedTuple):
    """Texts that are labelled together. `target_spans` has (text index, start, end) in characters for each target."""

    texts: list[str]
    target_spans: list[tuple[int, int, int]]


def get_data_directory():
    if "MOODWIRE_DATA" not in os.environ:
        sys.exit("error: set MOODWIRE_DATA to the directory of the public data sets")
    return Path(os.environ["MOODWIRE_DATA"])


@cache
def load_labelled_sets():
    """Return `train` and `tests`, whose rows start with text, start, end and class index.

    `start` is -1 where the class is the whole text's. A training row also has a weight and a language.
    """
    with gzip.open(get_data_directory() / "distillation/labelled.json.gz") as file:
        return json.load(file)


def get_set_group(set_name):
    """Return the language group of a test or validation set."""
    return "xx" if set_name.startswith("umsab") or set_name.endswith("-reviews") else "en"


def list_shard_names(group):
    """Return the shard names of a language group, in labelling order. Any prefix includes the small, special ones."""
    paths = sorted((get_data_directory() / "distillation/corpus").glob(f"{group}-[0-9]*.txt.xz"))
    target_names = [f"en-targets-{index}" for index in range(TARGET_SHARD_COUNT)] if group == "en" else []
    return [f"{group}-words", f"{group}-labelled", *target_names, *(path.name.split(".")[0] for path in paths)]


def load_shard(name):
    """Return a shard's original texts, followed by those derived from them. The result depends only on `name`."""
    group, kind = name.split("-")[:2]
    if kind == "targets":
        return build_target_shard(name)
    if kind == "labelled":
        rows = load_labelled_sets()["train"]
        texts = list(dict.fromkeys(row[0] for row in rows if (row[5] == "en") == (group == "en")))
    else:
        path = get_data_directory() / f"distillation/corpus/{name}.txt.xz"
        texts = lzma.decompress(path.read_bytes()).decode().split("\n")
    if kind != "words":
        texts += augment_texts(texts, random.Random(name), is_english=group == "en")
    return Shard(texts, [])


def build_target_shard(name):
    """Return the texts that have labelled targets, with some of those replaced by other texts' targets.

    The replacement makes the student read a target's context, where it could otherwise memorize the target.
    """
    rng, spans_by_text = random.Random(name), defaultdict(set)
    for text, start, end, *_ in load_labelled_sets()["train"]:
        if start >= 0:
            spans_by_text[text].add((start, end))
    targets = sorted({text[start:end] for text, spans in spans_by_text.items() for start, end in spans})
    replacement_probability = int(name.rpartition("-")[2]) / (2 * TARGET_SHARD_COUNT)
    shard = Shard([], [])
    for text, spans in spans_by_text.items():
        rewritten, position = "", 0
        for start, end in sorted(spans):
            if start < position:
                continue
            target = rng.choice(targets) if rng.random() < replacement_probability else text[start:end]
            rewritten += text[position:start]
            shard.target_spans.append((len(shard.texts), len(rewritten), len(rewritten) + len(target)))
            rewritten += target
            position = end
        shard.texts.append(rewritten + text[position:])
    return shard


def negate_sentence(sentence, rng):
    """Return `sentence` with one verb negated, or None if it has no verb that the patterns cover."""
    match = PRONOUN_BEFORE_VERB.search(sentence)
    if match and rng.random() < 0.7:
        negator = rng.choice(["don't ", "do not ", "didn't ", "never "])
        return sentence[: match.end()] + negator + sentence[match.end() :]
    matches = list(AUXILIARY.finditer(sentence))
    if not matches:
        return None
    match = rng.choice(matches)
    contraction = {"will": "won't", "can": "can't"}.get(match[0], match[0] + "n't")
    negated_verb = rng.choice([contraction, match[0] + " not", contraction + " really"])
    return sentence[: match.start()] + negated_verb + sentence[match.end() :]


def augment_texts(texts, rng, *, is_english):
    """Return sentences, word spans, negated sentences and joined sentence pairs that are derived from `texts`."""
    augmented, short_sentences = [], []
    sentence_probability = 0.3 if is_english else 0.7
    for text in texts:
        sentences, words = SENTENCE_END.split(text), text.split()
        if len(sentences) > 1:
            augmented += [each for each in sentences if len(each) > 8 and rng.random() < sentence_probability]
        sentence = rng.choice(sentences)
        if 12 < len(sentence) < 80 and "@" not in sentence and "#" not in sentence:
            short_sentences.append(sentence)
        if rng.random() < 0.12 and len(words) > 3:
            start = rng.randrange(len(words))
            augmented.append(" ".join(words[start : start + rng.randint(1, 7)]))
        if is_english and len(sentence) < 110 and rng.random() < 0.25 and (negated := negate_sentence(sentence, rng)):
            augmented.append(negated)
    for first, second in zip(short_sentences[::4], short_sentences[1::4], strict=False):
        connector = rng.choice(CONNECTORS) if is_english else ". "
        if connector != ". " and not second.startswith(("I ", "I'")):
            second = second[0].lower() + second[1:]
        augmented.append(first.rstrip(".!?") + connector + second)
    return augmented
