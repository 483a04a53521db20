"""The library that the trainer and the worker share, and the Python API for scoring.

>>> import moodwire
>>> moodwire.load().score("What a lovely day").label
'positive'
"""

import importlib
from typing import TYPE_CHECKING, Any

from moodwire.errors import (
    ConfigurationError,
    InputError,
    LabelMappingError,
    MoodwireError,
    OutputError,
    StoreConflictError,
    StoreError,
    UnreachableError,
)

if TYPE_CHECKING:
    from moodwire.model import Model
    from moodwire.model.artifact import save
    from moodwire.store.loader import load
    from moodwire.subjects import Subjects

__all__ = [
    "ConfigurationError",
    "InputError",
    "LabelMappingError",
    "Model",
    "MoodwireError",
    "OutputError",
    "StoreConflictError",
    "StoreError",
    "Subjects",
    "UnreachableError",
    "load",
    "save",
]

_MODULE_BY_LAZY_EXPORT = {
    "Model": "moodwire.model",
    "Subjects": "moodwire.subjects",
    "load": "moodwire.store.loader",
    "save": "moodwire.model.artifact",
}


def __getattr__(name: str) -> Any:
    """Import an export on first use, so that commands that need neither NumPy nor numba start quickly."""
    if name in _MODULE_BY_LAZY_EXPORT:
        return getattr(importlib.import_module(_MODULE_BY_LAZY_EXPORT[name]), name)
    raise AttributeError(f"module 'moodwire' has no attribute {name!r}")
