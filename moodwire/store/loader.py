"""Loading of a model by name: a file path, a pretrained model, `current`, `shadow` or a stored version."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from moodwire.config.base import Settings
from moodwire.config.pipeline import StoreSettings
from moodwire.errors import ConfigurationError
from moodwire.model import Model, artifact
from moodwire.store import open_store

_STORED_NAME_PATTERN = re.compile("current|shadow|[0-9a-f]{4,12}")


def is_stored_model_name(source: str | os.PathLike[str]) -> bool:
    """Return whether `source` refers to a model in the store. An existing file with that name takes precedence."""
    return isinstance(source, str) and bool(_STORED_NAME_PATTERN.fullmatch(source)) and not Path(source).is_file()


def load(source: str | os.PathLike[str] = artifact.STARTER, **settings: Any) -> Model:
    """Load a model from a file, from the package or from a model store.

    Args:
        source: A file path, "starter", "starter-linear", "current", "shadow", or at least four characters of a stored
            version.
        **settings: Settings that locate the store, such as `bootstrap_servers`, `output_topic` or `store`. MOODWIRE_*
            environment variables supply the others.
    """
    if not is_stored_model_name(source):
        return artifact.load_artifact(source)
    from moodwire.kafka.errors import translate_kafka_errors  # Imported lazily: kafka-python is slow to load.

    with translate_kafka_errors(), open_store(_build_store_settings(settings)) as store:
        return store.load_by_name(str(source))


def load_model(name: str, settings: Settings) -> Model:
    """Load the model `name` as `load` does, with the store settings that `settings` contains."""
    return load(name, **settings.model_dump(include=set(StoreSettings.model_fields), exclude_none=True))


def _build_store_settings(overrides: dict[str, Any]) -> StoreSettings:
    try:
        return StoreSettings(**overrides)
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = ": ".join([*map(str, first_error["loc"]), first_error["msg"].removeprefix("Value error, ")])
        raise ConfigurationError(f"cannot open the model store: {cause}") from None
