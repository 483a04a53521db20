"""Polls the model store on a background thread, so that loading and validating never delay a micro-batch."""

import logging
import threading
from dataclasses import dataclass
from enum import StrEnum, auto

from moodwire.errors import MoodwireError, ThrottledLogger
from moodwire.inference.scoring import SecondOpinion
from moodwire.kafka.errors import TRANSIENT_ERRORS, translate_fatal_errors
from moodwire.model import Model, artifact
from moodwire.model.artifact import ArtifactError
from moodwire.store import open_store
from moodwire.store.loader import is_stored_model_name
from moodwire.store.manifest import Manifest, VersionEntry
from moodwire.store.model_store import ModelStore
from moodwire_worker.monitoring import metrics
from moodwire_worker.settings import WorkerSettings

_POLL_INTERVAL_SECONDS = 1.0
log = logging.getLogger(__name__)


class ModelSource(StrEnum):
    """The origin of the current model, which is the `source` label of `moodwire_model_info`."""

    PINNED = auto()
    STORE = auto()
    STARTER = auto()


@dataclass(frozen=True, eq=False)
class ServingModels:
    """The models in use. `is_fallback` is true if `current` replaces a stored model that is invalid or missing."""

    current: Model
    source: ModelSource
    shadow: Model | None = None
    is_fallback: bool = False

    def get_versions_by_role(self) -> dict[str, str]:
        """Return the model versions under the keys "current" and, if there is one, "shadow"."""
        return {"current": self.current.version} | ({"shadow": self.shadow.version} if self.shadow else {})


class ModelWatcher:
    """Selects the models to serve: the one that --model pins, or those in the store's manifest.

    Attributes:
        serving: Replaced atomically, and None until a model is loaded.
        fatal_error: The non-transient error that stopped `watch_store` before any model was loaded.
    """

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._invalid_files: set[str] = set()
        self._incompatible_files: set[str] = set()
        self._second_opinion: SecondOpinion | None = None
        self._error_log = ThrottledLogger(log)
        self.fatal_error: BaseException | None = None
        self.serving: ServingModels | None = None
        if settings.model and not is_stored_model_name(settings.model):
            self._pin_model(artifact.load_artifact(settings.model))
        metrics.STORE_REACHABLE.set(self._is_pinned)

    @property
    def _is_pinned(self) -> bool:
        return bool(self._settings.model and self.serving)

    def get_serving_models(self) -> ServingModels:
        """Return `serving`, which must have been loaded."""
        assert self.serving
        return self.serving

    def watch_store(self, stop_event: threading.Event, second_opinion: SecondOpinion | None) -> None:
        """Poll the store until `stop_event` is set. Reject a current model with other classes than `second_opinion`."""
        self._second_opinion = second_opinion
        while not self._is_pinned and not stop_event.is_set():
            try:
                with translate_fatal_errors(), open_store(self._settings) as store:
                    while not self._is_pinned and not stop_event.is_set():
                        self._refresh_models(store)
                        metrics.STORE_REACHABLE.set(1)
                        stop_event.wait(_POLL_INTERVAL_SECONDS)
            except Exception as error:
                metrics.STORE_REACHABLE.set(0)
                if self.serving is None and not isinstance(error, TRANSIENT_ERRORS):
                    self.fatal_error = error
                    return
                state = f"still serving {self.serving.current.version}" if self.serving else "retrying"
                self._error_log.warn(f"Cannot read the model store, {state}: {error}")
                stop_event.wait(_POLL_INTERVAL_SECONDS)

    def _refresh_models(self, store: ModelStore) -> None:
        if self._settings.model:
            self._pin_model(store.load_by_name(self._settings.model))
            return
        manifest = store.read_manifest()
        self._invalid_files &= manifest.get_file_names()
        self._incompatible_files &= manifest.get_file_names()
        current, source = self._select_current_model(store, manifest)
        shadow = self._load_version(store, manifest.find_version(manifest.shadow)) if manifest.shadow else None
        expects_stored_model = source == ModelSource.STORE or manifest.current is not None
        is_fallback = expects_stored_model and manifest.current != current.version
        if is_fallback and manifest.current is None:
            self._error_log.warn(
                f"The model store {store.location} has lost its models. This worker keeps {current.version}, but one"
                " that starts now serves the starter. Restore the store, or publish a model again."
            )
        previous = self.serving
        if (
            previous is None
            or previous.current is not current
            or previous.shadow is not shadow
            or previous.is_fallback != is_fallback
        ):
            self._set_serving_models(
                ServingModels(current=current, source=source, shadow=shadow, is_fallback=is_fallback)
            )

    def _select_current_model(self, store: ModelStore, manifest: Manifest) -> tuple[Model, ModelSource]:
        """If the current model is invalid or missing, keep the loaded one or, at start-up, search the history."""
        if self.serving:
            entry = manifest.find_version(manifest.current) if manifest.current else None
            model = self._load_version(store, entry) if entry and self._check_compatibility(entry) else None
            return (model, ModelSource.STORE) if model else (self.serving.current, self.serving.source)
        if not manifest.history:
            log.warning(
                "The model store %s has no current model, so the starter model is used. To serve another pipeline's"
                " model, pass --store kafka://<its output topic>.models.",
                store.location,
            )
        model = store.load_serving_model(manifest, self._reject_artifact, self._check_compatibility)
        return _warm_up_model(model), ModelSource.STORE if manifest.history else ModelSource.STARTER

    def _check_compatibility(self, entry: VersionEntry) -> bool:
        """Return whether `entry` can be the current model. A shadow needs no check: it gets no second opinion."""
        if self._second_opinion and entry.file not in self._incompatible_files:
            try:
                self._second_opinion.check_classes(entry.version, entry.classes)
            except MoodwireError as error:
                self._incompatible_files.add(entry.file)
                _report_rejection(entry, error)
        return entry.file not in self._incompatible_files

    def _load_version(self, store: ModelStore, entry: VersionEntry) -> Model | None:
        """Return the model of `entry`, reusing a loaded one, or None if its artifact is invalid."""
        if self.serving:
            for model in (self.serving.current, self.serving.shadow):
                if model and model.version == entry.version:
                    return model
        if entry.file not in self._invalid_files:
            try:
                return _warm_up_model(store.load_version(entry))
            except ArtifactError as error:
                self._reject_artifact(entry, error)
        return None

    def _reject_artifact(self, entry: VersionEntry, error: ArtifactError) -> None:
        self._invalid_files.add(entry.file)
        _report_rejection(entry, error)

    def _pin_model(self, model: Model) -> None:
        self._set_serving_models(ServingModels(current=_warm_up_model(model), source=ModelSource.PINNED))

    def _set_serving_models(self, serving: ServingModels) -> None:
        self.serving = serving
        shadow_suffix = f", with shadow {serving.shadow.version}" if serving.shadow else ""
        fallback_suffix = " instead of the store's current model" if serving.is_fallback else ""
        log.info("Serving model %s (%s)%s%s.", serving.current.version, serving.source, fallback_suffix, shadow_suffix)


def _report_rejection(entry: VersionEntry, error: MoodwireError) -> None:
    metrics.REJECTED_MODELS.inc()
    log.error("Rejected model %s: %s", entry.version, error)


def _warm_up_model(model: Model) -> Model:
    """Score one text, since the first call loads compiled code and, for some models, NLTK."""
    model.score_batch(["a first text"])
    return model
