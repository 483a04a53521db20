"""Model training, evaluation and reporting.

>>> from moodwire_trainer import train
>>> train(["love it", "love this", "hate it", "hate this"], ["positive"] * 2 + ["negative"] * 2).model.classes
('negative', 'positive')
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moodwire_trainer.datasets.examples import Teacher
    from moodwire_trainer.evaluation.metrics import evaluate
    from moodwire_trainer.options import TrainOptions
    from moodwire_trainer.training import train

__all__ = ["Teacher", "TrainOptions", "evaluate", "train"]

_MODULE_BY_EXPORT = {
    "Teacher": "datasets.examples",
    "TrainOptions": "options",
    "evaluate": "evaluation.metrics",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    """Import the public names lazily, so that `--help` does not load SciPy and numba."""
    if name in _MODULE_BY_EXPORT:
        return getattr(importlib.import_module(f"moodwire_trainer.{_MODULE_BY_EXPORT[name]}"), name)
    raise AttributeError(f"module 'moodwire_trainer' has no attribute {name!r}")
