"""The interface and the output type of all tokenizers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from moodwire.jit.decorators import Int64Array

type HashArray = NDArray[np.uint64]
type FeatureValueArray = NDArray[np.float32]

# Flag bit in the key of a word, emoticon or emoji. Only these features count toward a model's vocabulary coverage.
IS_WORD = np.uint64(1)


class Features(NamedTuple):
    """The features of a batch of texts, in compressed sparse row layout.

    Attributes:
        keys: Feature hashes. Text i has `keys[offsets[i] : offsets[i + 1]]`, in text order and with duplicates.
        offsets: Shape (text_count + 1,).
        values: The multiplier of each key: 1, or less in a concessive clause.
    """

    keys: HashArray
    offsets: Int64Array
    values: FeatureValueArray


class Tokenizer(Protocol):
    """Converts texts to features."""

    def extract_features(self, texts: Sequence[str]) -> Features:
        """Return the features of `texts`."""

    def get_feature_names(self, text: str) -> list[str]:
        """Return a readable name for each feature of `text`, in the order of its keys."""
