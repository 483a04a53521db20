"""Hash-based splitting and sampling of texts, and the Bloom filter of a model's training texts.

A text's hash alone determines its split, so the order of the rows is irrelevant, and a text stays in its split as the
data set grows.
"""

import base64
import hashlib
import heapq
import zlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from moodwire.errors import InputError
from moodwire.jit.decorators import Float64Array, Int64Array
from moodwire.model import ModelCard
from moodwire_trainer.datasets.examples import RowMask

FOLD_COUNT = 10
BLOOM_FILTER_BITS = 2**22


def hash_to_unit_interval(texts: Iterable[str]) -> Float64Array:
    """Return each text's hash, scaled to [0, 1). The hold-out is the texts whose value is below its fraction."""
    return np.asarray(_compute_split_hashes(texts)["holdout"] / 2**32)


def assign_folds(texts: Iterable[str]) -> Int64Array:
    """Return each text's validation fold, in range(FOLD_COUNT)."""
    return _compute_split_hashes(texts)["fold"].astype(np.int64) % FOLD_COUNT


def _compute_split_hashes(texts: Iterable[str]) -> NDArray[np.void]:
    normalized_texts = (text.strip().lower().encode(errors="ignore") for text in texts)
    digests = b"".join([hashlib.blake2s(text, digest_size=8).digest() for text in normalized_texts])
    return np.frombuffer(digests, np.dtype([("holdout", "<u4"), ("fold", "<u4")]))


def sample_by_hash(texts: Iterable[str], limit: int | None) -> list[str]:
    """Return up to `limit` distinct texts. The sample is largely stable when `texts` or `limit` grows."""
    distinct_texts = set(texts)
    return heapq.nsmallest(len(distinct_texts) if limit is None else limit, distinct_texts, key=_compute_sample_hash)


def _compute_sample_hash(text: str) -> bytes:
    """Hash `text` independently of the hold-out, which would otherwise contain all of a small sample."""
    return hashlib.blake2s(text.encode(errors="surrogatepass"), digest_size=16, person=b"teach").digest()


def build_bloom_filter(fitted_texts: list[str], base_card: ModelCard | None) -> str:
    """Return `ModelCard.seen_texts`: an encoded one-hash Bloom filter of `fitted_texts` and the base's texts.

    The gate uses it to avoid evaluating a model on its training rows. Its false positive rate is about the text count
    divided by BLOOM_FILTER_BITS. A held-out text is never a false positive, because the hold-out uses the same hash.
    """
    if base_card and base_card.seen_texts:
        bits = _decode_bloom_filter(base_card.seen_texts)
    else:
        bits = np.zeros(BLOOM_FILTER_BITS, bool)
    bits[_compute_bit_indexes(fitted_texts)] = True
    return base64.b64encode(zlib.compress(np.packbits(bits).tobytes())).decode()


def find_fitted_texts(card: ModelCard, texts: list[str], *, are_training_rows: bool) -> RowMask:
    """Return a mask of the `texts` that the model of `card` may have been fitted on.

    Two kinds of model have no Bloom filter. One from 0.1.0 may have been fitted on any text outside its hold-out, if
    `are_training_rows`. One that credits its sources, as the starter does, was fitted on public data sets only.
    """
    if card.seen_texts:
        return _decode_bloom_filter(card.seen_texts)[_compute_bit_indexes(texts)]
    holdout = card.options.get("holdout")
    if are_training_rows and not card.data.sources and isinstance(holdout, float):
        return hash_to_unit_interval(texts) >= holdout
    return np.zeros(len(texts), bool)


def _compute_bit_indexes(texts: list[str]) -> Int64Array:
    return (hash_to_unit_interval(texts) * BLOOM_FILTER_BITS).astype(np.int64)


def _decode_bloom_filter(encoded_filter: str) -> RowMask:
    try:
        packed_bits = zlib.decompressobj().decompress(base64.b64decode(encoded_filter), BLOOM_FILTER_BITS // 8)
    except ValueError, zlib.error:
        raise InputError("the model card's seen_texts field is corrupt") from None
    return np.unpackbits(np.frombuffer(packed_bits, np.uint8), count=BLOOM_FILTER_BITS).astype(bool)
