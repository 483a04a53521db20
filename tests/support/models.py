"""Variants of the linear starter with predictable results."""

from functools import cache

import numpy as np

from moodwire.model import Model, artifact


@cache
def build_constant_model(label, variant=0):
    """Return the linear starter with an intercept that makes it predict `label` for every text."""
    starter = artifact.load_artifact("starter-linear")
    intercepts = tuple((100.0 + variant) * (name == label) for name in starter.classes)
    return Model(
        starter.card.model_copy(update={"intercepts": intercepts}), starter.keys, starter.weights, starter.counts
    )


def build_padded_model(megabytes):
    """Return the linear starter with about `megabytes` of random, incompressible features added."""
    starter = artifact.load_artifact("starter-linear")
    rng = np.random.default_rng(0)
    extra_keys = np.setdiff1d(rng.integers(1, 2**63, megabytes * 50_000, np.uint64), starter.keys)
    keys = np.concatenate([starter.keys, extra_keys])
    weights = np.concatenate([starter.weights, rng.normal(size=(len(extra_keys), 3)).astype(np.float32)])
    counts = np.concatenate([starter.counts, rng.integers(0, 2**32, (len(extra_keys), 3), np.uint32)])
    order = np.argsort(keys)
    return Model(starter.card, keys[order], weights[order], counts[order])
