"""Language tag normalization, and language detection from word frequencies.

The evidence for a language is the sum of the log frequencies of a text's words in that language, each relative to a
floor that applies to out-of-vocabulary words. A margin is a difference between two languages' evidence. The supported
languages are those of a model's card, and a text may mix them.
"""

import re
from collections.abc import Collection
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moodwire.jit.decorators import ByteArray, Int64Array, inline_kernel, kernel
from moodwire.jit.intrinsics import prefetch_element
from moodwire.text.characters import IS_UPPERCASE
from moodwire.text.features import IS_WORD, HashArray
from moodwire.text.scanner import TokenBatch
from moodwire_schemas.labels import UNKNOWN

# In a card's languages, a language that training could not identify. Such a model supports every tag.
UNIDENTIFIED_LANGUAGE = "mis"

# Empty, undetermined, no language, multiple, uncoded, or private use (Twitter's tags for tweets of only links or tags).
_UNSPECIFIED_LANGUAGE_PATTERN = re.compile(r"|und|zxx|mul|mis|q[a-t][a-z]")
# The ISO 639-1 codes of widely written languages, each with its ISO 639-2, ISO 639-3 and retired codes.
_LANGUAGE_ALIASES = """
af:afr am:amh ar:ara,arb az:aze be:bel bg:bul bn:ben bs:bos ca:cat cs:ces,cze cy:cym,wel da:dan de:deu,ger el:ell,gre
en:eng eo:epo es:spa et:est eu:eus,baq fa:fas,per,pes fi:fin fr:fra,fre ga:gle gl:glg gu:guj ha:hau he:heb,iw hi:hin
hr:hrv hu:hun hy:hye,arm id:ind,in ig:ibo is:isl,ice it:ita ja:jpn ka:kat,geo kk:kaz km:khm kn:kan ko:kor lt:lit lv:lav
mk:mkd,mac ml:mal mn:mon mr:mar ms:msa,may,zsm my:mya,bur ne:nep nl:nld,dut no:nor,nb,nob,nn,nno pa:pan pl:pol pt:por
ro:ron,rum ru:rus si:sin sk:slk,slo sl:slv so:som sq:sqi,alb sr:srp sv:swe sw:swa,swh ta:tam te:tel th:tha tl:tgl,fil
tr:tur uk:ukr ur:urd uz:uzb vi:vie yo:yor zh:zho,chi,cmn zu:zul
"""
_CANONICAL_CODES = {alias: entry[:2] for entry in _LANGUAGE_ALIASES.split() for alias in entry[3:].split(",")}
# Every ISO 639-1 code, or any three letters: ISO 639-3 has too many codes to list.
_LANGUAGE_CODE_PATTERN = re.compile(
    r"a[abefkmnrsvyz]|b[aeghimnors]|c[aehorsuvy]|d[aevz]|e[elnostu]|f[afijory]|g[adlnuv]|h[aeiortuyz]|i[adegikostu]"
    r"|j[av]|k[agijklmnorsuvwy]|l[abginotuv]|m[ghiklnrsty]|n[abdeglnorvy]|o[cjmrs]|p[ailst]|qu|r[mnouw]"
    r"|s[acdegiklmnoqrstuvw]|t[aeghiklnorstwy]|u[gkrz]|v[eio]|w[ao]|xh|y[io]|z[ahu]|[a-z]{3}"
)

FREQUENCIES_PATH = Path(__file__).with_name("word-frequencies.npz")
UNITS_PER_NAT = 4  # The fixed-point scale of all weights, evidence and margins.
UNSUPPORTED_LANGUAGE_MARGIN = 4 * UNITS_PER_NAT  # The margin at which a text is in an unsupported language.
SUPPORTED_LANGUAGE_MARGIN = 2 * UNITS_PER_NAT  # The opposite margin, without names, that reverses that result.
TAG_OVERRIDE_MARGIN = 12 * UNITS_PER_NAT  # The margin that overrides a tag for one of `ModelCard.trusted_languages`.
OUT_OF_VOCABULARY_MARGIN = 4  # The margin that the prefilter assumes for a word that it does not contain.

_FINGERPRINT_SHIFT = np.uint64(32)
_BUCKET_COUNT = 1 << 18
_BUCKET_SHIFT = 14

# The low 16 bits of a fingerprint select a row of the prefilter, and the high 16 bits are the row's tag.
_PREFILTER_SIZE = 1 << 16
_PREFILTER_TAG_SHIFT = np.uint64(48)
_PREFILTER_DTYPE = np.dtype([("tag", np.int16), ("margin", np.int16)], align=True)

_MAX_PREFETCHED_TOKENS = 64
_COUNTER_CACHE_SIZE = 256
_COUNTER_DTYPE = np.dtype([("token_index", np.int64), ("count", np.int64)], align=True)

type FingerprintArray = NDArray[np.uint32]
type LanguageMask = NDArray[np.bool_]
type PrefilterArray = NDArray[np.void]
type CounterArray = NDArray[np.void]


class WordFrequencies(NamedTuple):
    """One entry for each pair of a word and a language, in parallel arrays sorted by `fingerprints`."""

    fingerprints: FingerprintArray
    languages: ByteArray  # Indexes into the codes that `load_frequencies` returns.
    weights: ByteArray
    bucket_offsets: NDArray[np.int32]  # The first entry for each value of `fingerprint >> _BUCKET_SHIFT`.


class LanguageDetector(NamedTuple):
    """The tables that `flag_unsupported_languages` needs for one set of supported languages."""

    frequencies: WordFrequencies
    is_supported: LanguageMask
    prefilter: PrefilterArray


DISABLED_LANGUAGE_DETECTOR = LanguageDetector(
    frequencies=WordFrequencies(
        fingerprints=np.empty(0, np.uint32),
        languages=np.empty(0, np.uint8),
        weights=np.empty(0, np.uint8),
        bucket_offsets=np.empty(0, np.int32),
    ),
    is_supported=np.empty(0, np.bool_),
    prefilter=np.empty(0, _PREFILTER_DTYPE),
)


def normalize_language_tag(tag: str) -> str:
    """Return the canonical code of the primary language of `tag`.

    >>> normalize_language_tag("en_GB"), normalize_language_tag("ENG")
    ('en', 'en')
    """
    code = tag.strip().lower().replace("_", "-").partition("-")[0]
    return _CANONICAL_CODES.get(code, code)


def is_language_tag(tag: str) -> bool:
    """Return whether `tag` starts with the ISO 639 code of one language.

    >>> [is_language_tag(tag) for tag in ("pt-BR", "ceb", "dutch", "jp", "und")]
    [True, True, False, False, False]
    """
    code = normalize_language_tag(tag)
    return bool(_LANGUAGE_CODE_PATTERN.fullmatch(code)) and not _UNSPECIFIED_LANGUAGE_PATTERN.fullmatch(code)


def parse_language_tags(tags: str | None) -> set[str]:
    """Return the canonical codes of the comma-separated `tags`, except those that specify no language."""
    codes = map(normalize_language_tag, (tags or "").split(","))
    return {code for code in codes if not _UNSPECIFIED_LANGUAGE_PATTERN.fullmatch(code)}


@lru_cache(1024)
def is_unsupported_language(tags: str | None, languages: tuple[str, ...]) -> bool:
    """Return whether `tags` declares at least one language, and none of the supported `languages`."""
    declared_languages = parse_language_tags(tags)
    return (
        bool(declared_languages)
        and UNIDENTIFIED_LANGUAGE not in languages
        and declared_languages.isdisjoint(map(normalize_language_tag, languages))
    )


def compute_fingerprints(hashes: HashArray) -> FingerprintArray:
    """Return the high 32 bits of each token hash."""
    return (hashes >> _FINGERPRINT_SHIFT).astype(np.uint32)


@cache
def load_frequencies() -> tuple[list[str], WordFrequencies]:
    """Return the language codes and the word frequencies of FREQUENCIES_PATH."""
    with np.load(FREQUENCIES_PATH) as file:
        fingerprints = file["gaps"].cumsum(dtype=np.uint32)
        bucket_sizes = np.bincount((fingerprints >> _BUCKET_SHIFT) + 1, minlength=_BUCKET_COUNT + 1)
        frequencies = WordFrequencies(
            fingerprints=fingerprints,
            languages=file["languages"],
            weights=file["weights"],
            bucket_offsets=bucket_sizes.cumsum(dtype=np.int32),
        )
        return file["codes"].tolist(), frequencies


@lru_cache(4)
def build_language_detector(languages: tuple[str, ...]) -> LanguageDetector:
    """Return a detector for the supported `languages`.

    It is disabled if one of them has no word frequencies, because its texts could be detected as any other language.
    """
    codes, frequencies = load_frequencies()
    if not set(languages) <= set(codes):
        return DISABLED_LANGUAGE_DETECTOR
    is_supported = np.array([code in languages for code in codes])
    prefilter = np.zeros(_PREFILTER_SIZE, _PREFILTER_DTYPE)
    _fill_prefilter(prefilter, frequencies, is_supported)
    return LanguageDetector(frequencies=frequencies, is_supported=is_supported, prefilter=prefilter)


@kernel
def _fill_prefilter(prefilter: PrefilterArray, frequencies: WordFrequencies, is_supported: LanguageMask) -> None:
    """Store each word of the supported languages with the maximum that it adds to another language's margin.

    If several words map to one row, the most frequent is stored.
    """
    fingerprints = frequencies.fingerprints
    row_weights = np.zeros(_PREFILTER_SIZE, np.int64)
    supported_weight = unsupported_weight = 0
    for entry in range(len(fingerprints)):
        is_supported_entry = is_supported[frequencies.languages[entry]]
        supported_weight = max(supported_weight, frequencies.weights[entry] * is_supported_entry)
        unsupported_weight = max(unsupported_weight, frequencies.weights[entry] * (not is_supported_entry))
        if entry + 1 == len(fingerprints) or fingerprints[entry + 1] != fingerprints[entry]:
            row = fingerprints[entry] % _PREFILTER_SIZE
            if supported_weight > row_weights[row]:
                prefilter[row]["tag"] = fingerprints[entry] >> 16
                prefilter[row]["margin"] = unsupported_weight - supported_weight
                row_weights[row] = supported_weight
            supported_weight = unsupported_weight = 0


@kernel
def flag_unsupported_languages(tokens: TokenBatch, detector: LanguageDetector, labels: Int64Array) -> None:
    """Set `labels[i]` to UNKNOWN if text i of `tokens` is in a language that `detector` does not support."""
    frequencies = detector.frequencies
    is_supported = detector.is_supported
    prefilter = detector.prefilter
    if not len(is_supported):
        return
    evidence = np.empty(len(is_supported), np.int64)
    counters = np.zeros(_COUNTER_CACHE_SIZE, _COUNTER_DTYPE)
    for text_index in range(len(tokens.offsets) - 1):
        if _is_clearly_supported(tokens, text_index, prefilter, frequencies):
            continue
        if _is_unsupported_text(tokens, text_index, frequencies, is_supported, evidence, counters):
            labels[text_index] = UNKNOWN


@kernel
def compute_language_evidence(tokens: TokenBatch, frequencies: WordFrequencies, language_count: int) -> Int64Array:
    """Return the evidence of each text for each language, with shape (text count, language_count)."""
    evidence = np.zeros((len(tokens.offsets) - 1, language_count), np.int64)
    is_supported = np.zeros(language_count, np.bool_)
    for text_index in range(len(evidence)):
        for token_hash in tokens.hashes[tokens.offsets[text_index] : tokens.offsets[text_index + 1]]:
            _add_evidence(token_hash, 1, frequencies, is_supported, evidence[text_index])
    return evidence


def compute_unsupported_margins(tokens: TokenBatch, languages: tuple[str, ...]) -> Int64Array:
    """Return, for each text, the maximum evidence for any language minus the maximum for one of `languages`."""
    codes, frequencies = load_frequencies()
    evidence = compute_language_evidence(tokens, frequencies, len(codes))
    return np.asarray(evidence.max(axis=1) - find_max_evidence(evidence, languages))


def find_max_evidence(evidence: Int64Array, languages: Collection[str]) -> Int64Array:
    """Return each text's maximum `evidence` for one of `languages`, which is 0 if none has word frequencies."""
    codes, _ = load_frequencies()
    return np.asarray(evidence[:, [code in languages for code in codes]].max(axis=1, initial=0))


@inline_kernel
def _is_clearly_supported(
    tokens: TokenBatch, text_index: int, prefilter: PrefilterArray, frequencies: WordFrequencies
) -> bool:
    """Return whether a cheap estimate of the margin makes `_is_unsupported_text` unnecessary, as it typically does.

    A word that `prefilter` does not contain first counts as OUT_OF_VOCABULARY_MARGIN, then as its maximum weight.
    """
    token_indexes = range(tokens.offsets[text_index], tokens.offsets[text_index + 1])
    margin = miss_count = 0
    for index in token_indexes:
        token_hash = tokens.hashes[np.uint64(index)]
        is_word = int(np.int64(token_hash & IS_WORD))
        is_hit, word_margin = _look_up_prefilter(token_hash, prefilter)
        margin += is_word * is_hit * word_margin
        miss_count += is_word * (1 - is_hit)
    if margin + miss_count * OUT_OF_VOCABULARY_MARGIN <= 0:
        return True
    for token_hash in tokens.hashes[token_indexes.start : token_indexes.stop][:_MAX_PREFETCHED_TOKENS]:
        _prefetch_entries(token_hash, frequencies)
    for index in token_indexes:
        if tokens.hashes[index] & IS_WORD and not _look_up_prefilter(tokens.hashes[index], prefilter)[0]:
            margin += _find_max_weight(tokens.hashes[index], frequencies)
    return margin < UNSUPPORTED_LANGUAGE_MARGIN


@inline_kernel
def _look_up_prefilter(token_hash: np.uint64, prefilter: PrefilterArray) -> tuple[bool, int]:
    """Return whether `prefilter` contains the word, and the margin that applies if it does."""
    entry = prefilter[np.uint16(token_hash >> _FINGERPRINT_SHIFT)]
    return entry["tag"] == np.int16(token_hash >> _PREFILTER_TAG_SHIFT), entry["margin"]


@inline_kernel
def _prefetch_entries(token_hash: np.uint64, frequencies: WordFrequencies) -> None:
    """Prefetch the word's bucket. Loops over buckets mispredict their ends, so their cache misses do not overlap."""
    entry = frequencies.bucket_offsets[np.int64(token_hash >> _FINGERPRINT_SHIFT) >> _BUCKET_SHIFT]
    prefetch_element(frequencies.fingerprints, entry)
    prefetch_element(frequencies.languages, entry)
    prefetch_element(frequencies.weights, entry)


@inline_kernel
def _find_max_weight(token_hash: np.uint64, frequencies: WordFrequencies) -> int:
    """Return the word's maximum weight in any language."""
    fingerprint = np.int64(token_hash >> _FINGERPRINT_SHIFT)
    bucket = fingerprint >> _BUCKET_SHIFT
    max_weight = 0
    for entry in range(frequencies.bucket_offsets[bucket], frequencies.bucket_offsets[bucket + 1]):
        max_weight = max(max_weight, frequencies.weights[entry] * (frequencies.fingerprints[entry] == fingerprint))
    return max_weight


@inline_kernel
def _is_unsupported_text(
    tokens: TokenBatch,
    text_index: int,
    frequencies: WordFrequencies,
    is_supported: LanguageMask,
    evidence: Int64Array,
    counters: CounterArray,
) -> bool:
    """Return whether an unsupported language has UNSUPPORTED_LANGUAGE_MARGIN over the supported languages.

    Names often come from other languages, so the text is still supported if its uncapitalized words, with or without
    its first word, reach SUPPORTED_LANGUAGE_MARGIN. `evidence` and `counters` are scratch space.
    """
    start = tokens.offsets[text_index]
    end = tokens.offsets[text_index + 1]
    for language in range(len(evidence)):
        evidence[language] = 0
    supported_evidence = _add_range_evidence(tokens, start, end, False, frequencies, is_supported, evidence, counters)
    best_language = 0
    for language in range(len(evidence)):
        best_language = language if evidence[language] > evidence[best_language] else best_language
    if evidence[best_language] - supported_evidence < UNSUPPORTED_LANGUAGE_MARGIN:
        return False

    evidence[best_language] = 0
    supported_evidence = _add_range_evidence(
        tokens, start + 1, end, True, frequencies, is_supported, evidence, counters
    )
    margin_without_first = supported_evidence - evidence[best_language]
    supported_evidence += _add_evidence(tokens.hashes[start], 1, frequencies, is_supported, evidence)
    margin_with_first = supported_evidence - evidence[best_language]
    return bool(max(margin_with_first, margin_without_first * _may_be_name(tokens, start)) < SUPPORTED_LANGUAGE_MARGIN)


@inline_kernel
def _may_be_name(tokens: TokenBatch, index: int) -> bool:
    """Return whether token `index` starts with exactly one uppercase character."""
    start = tokens.spans[index, 0]
    return bool(IS_UPPERCASE[tokens.data[start]] and not IS_UPPERCASE[tokens.data[start + 1]])


@inline_kernel
def _add_range_evidence(
    tokens: TokenBatch,
    start: int,
    end: int,
    skip_names: bool,
    frequencies: WordFrequencies,
    is_supported: LanguageMask,
    evidence: Int64Array,
    counters: CounterArray,
) -> int:
    """Call `_add_evidence` for the tokens from `start` to `end`, and return the sum of its results.

    A common word has an entry in many languages, so a long range counts repeats in `counters`, a direct-mapped cache
    whose counts are 0 before and after the call.
    """
    supported_evidence = 0
    use_counters = end - start > _COUNTER_CACHE_SIZE
    for index in range(start, end):
        if skip_names and _may_be_name(tokens, index):
            continue
        token_hash = tokens.hashes[index]
        count = 1
        if use_counters:
            counter = counters[np.int64(token_hash >> _FINGERPRINT_SHIFT) % _COUNTER_CACHE_SIZE]
            cached_hash = tokens.hashes[counter["token_index"]]
            if cached_hash == token_hash:
                counter["count"] += 1
                continue
            # Evict the cached word, and add its evidence instead.
            token_hash = cached_hash
            count = counter["count"]
            counter["token_index"] = index
            counter["count"] = 1
        supported_evidence += _add_evidence(token_hash, count, frequencies, is_supported, evidence)
    for row in range(_COUNTER_CACHE_SIZE if use_counters else 0):
        counter = counters[row]
        token_hash = tokens.hashes[counter["token_index"]]
        supported_evidence += _add_evidence(token_hash, counter["count"], frequencies, is_supported, evidence)
        counter["count"] = 0
    return supported_evidence


@inline_kernel
def _add_evidence(
    token_hash: np.uint64, count: int, frequencies: WordFrequencies, is_supported: LanguageMask, evidence: Int64Array
) -> int:
    """Add `count` times the word's weight in each language to `evidence`.

    Return the maximum that was added for a supported language.
    """
    fingerprint = np.int64(token_hash >> _FINGERPRINT_SHIFT)
    bucket = fingerprint >> _BUCKET_SHIFT
    supported_weight = 0
    for signed_entry in range(frequencies.bucket_offsets[bucket], frequencies.bucket_offsets[bucket + 1]):
        entry = np.uint64(signed_entry)
        weight = count * frequencies.weights[entry] * (frequencies.fingerprints[entry] == fingerprint)
        evidence[frequencies.languages[entry]] += weight
        supported_weight = max(supported_weight, weight * is_supported[frequencies.languages[entry]])
    return supported_weight
