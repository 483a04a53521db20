"""Publishing, promotion and rollback of model versions, on any backend.

A publish uploads the artifact under a unique name and then replaces the manifest, so an interrupted one has no effect.
The manifest is updated by compare-and-swap: after a conflict, the update is applied again to the newer manifest.
"""

import logging
import random
import re
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple, Protocol

from pydantic import BaseModel, ValidationError

from moodwire.errors import StoreConflictError, StoreError
from moodwire.model import Model, artifact
from moodwire.model.artifact import ArtifactError
from moodwire.store.manifest import ARTIFACT_NAME_PATTERN, MANIFEST_FORMAT, Manifest, VersionEntry

MANIFEST_NAME = "catalogue.json"
_MAX_PUBLISH_SECONDS = 3600
_MAX_UPDATE_ATTEMPTS = 20
_MAX_BACKOFF_SECONDS = 0.2
_RETAINED_CHANGE_ID_COUNT = 50
log = logging.getLogger(__name__)


class StoreBackend(Protocol):
    """A key-value store of binary objects. An unreachable backend raises an error; it never appears empty."""

    location: str  # For messages, so it contains no credentials.

    def get(self, name: str) -> bytes | None:
        """Return the data of the last completed `put` or `compare_and_swap`, or None."""

    def put(self, name: str, data: bytes) -> None:
        """Write an object atomically."""

    def compare_and_swap(self, name: str, expected: bytes | None, data: bytes) -> None:
        """Write `data` if `get` returns `expected`, otherwise do nothing. `data` must differ from all earlier data."""

    def delete(self, name: str) -> None:
        """Delete an object, if it exists, and the remains of any interrupted `put` of it."""

    def list_names(self) -> list[str]:
        """Return the sorted object names, including those of interrupted puts."""

    def close(self) -> None:
        """Release the backend's connections."""


class NoLoadableVersionError(StoreError):
    """The store has a history, but no version in it can be loaded."""


class _ManifestFormat(BaseModel):
    """The only field that every manifest format has."""

    format: int


class _ManifestUpdate(NamedTuple):
    before: Manifest
    after: Manifest


class ModelStore:
    """The versioned models in `backend`. Concurrent processes may use the same store."""

    def __init__(self, backend: StoreBackend) -> None:
        self._backend = backend
        self.location = backend.location

    def read_manifest(self) -> Manifest:
        """Return the stored manifest, or an empty one for a new store."""
        return self._parse_manifest(self._backend.get(MANIFEST_NAME))

    def load_version(self, entry: VersionEntry) -> Model:
        """Download a model. Raise ArtifactError if it is missing, corrupt or not the version of `entry`."""
        data = self._backend.get(entry.file)
        if data is None:
            raise ArtifactError(f"version {entry.version} is missing from the store")
        model = artifact.from_bytes(data)
        if model.version != entry.version:
            raise ArtifactError(f"the artifact of version {entry.version} contains version {model.version}")
        return model

    def load_serving_model(
        self,
        manifest: Manifest,
        on_load_error: Callable[[VersionEntry, ArtifactError], None] = lambda *_: None,
        is_compatible: Callable[[VersionEntry], bool] = lambda _: True,
    ) -> Model:
        """Load the model that a new worker serves: the last loadable version in the history, or the starter if empty.

        Args:
            manifest: The manifest whose history is searched.
            on_load_error: Called for each version that is skipped because it cannot be loaded.
            is_compatible: Versions for which it returns false are skipped.

        Raises:
            NoLoadableVersionError: Every version in the history was skipped.
        """
        if not manifest.history:
            return artifact.load_artifact(artifact.STARTER)
        for version in dict.fromkeys(reversed(manifest.history)):
            entry = manifest.find_version(version)
            if not is_compatible(entry):
                continue
            try:
                return self.load_version(entry)
            except ArtifactError as error:
                on_load_error(entry, error)
        raise NoLoadableVersionError(f"no version in the history of {self.location} can be loaded; publish a good one")

    def load_by_name(self, name: str) -> Model:
        """Load "current", "shadow", or a version or version prefix. A pretrained model need not be stored."""
        manifest = self.read_manifest()
        if name == "current":
            if not manifest.history:
                log.warning("The model store %s has no current model, so the starter model is used.", self.location)
            return self.load_serving_model(
                manifest, lambda entry, error: log.warning("Skipped version %s: %s", entry.version, error)
            )
        if name == "shadow":
            if not manifest.shadow:
                raise StoreError(f"the model store {self.location} has no shadow model")
            name = manifest.shadow
        if name and not any(entry.version.startswith(name) for entry in manifest.versions):
            if name in artifact.PRETRAINED_PATHS:
                return artifact.load_artifact(name)
            if pretrained := artifact.find_pretrained_model(name):
                return pretrained
            raise StoreError(f"the model store {self.location} has no version {name!r}; see `moodwire models list`")
        return self.load_version(manifest.find_version(name))

    def publish_model(
        self, model: Model, keep: int, *, as_shadow: bool = False, expected_manifest: Manifest | None = None
    ) -> Manifest:
        """Add `model` as the current or the shadow model, and return the updated manifest.

        Args:
            model: The model to upload.
            keep: The number of newest versions to retain, in addition to the current and the shadow model.
            as_shadow: Whether to set the shadow model instead of the current one.
            expected_manifest: For a gated publish, the manifest that the gate used. Such a publish sets the shadow
                model while `paused_by_rollback` is true. Without it, the publish is manual.

        Raises:
            StoreConflictError: Another version has become current since `expected_manifest` was read.
        """
        self.read_manifest()  # Fail before the upload if the store is unusable.
        entry = self._upload_model(model)

        def add_version(manifest: Manifest) -> None:
            if expected_manifest and manifest.current not in (expected_manifest.current, entry.version):
                raise self._build_conflict_error(manifest)
            previous_file_names = manifest.get_file_names()
            manifest.add_version(entry)
            is_paused = expected_manifest and manifest.paused_by_rollback and entry.version != manifest.current
            if as_shadow or is_paused:
                manifest.shadow = entry.version
            elif expected_manifest:
                manifest.set_current(entry.version)
            else:
                manifest.make_current_manually(entry.version)
            manifest.prune_versions(keep)
            manifest.pruned_files = sorted(previous_file_names - manifest.get_file_names())

        update = self._update_manifest(add_version)
        referenced_names = update.before.get_file_names() | update.after.get_file_names()
        self._delete_unreferenced_artifacts(referenced_names, update.before.pruned_files)
        return update.after

    def promote_version(self, version: str) -> str:
        """Verify that `version`, which may be a prefix, can be loaded, make it current, and return it in full."""
        version = self.load_version(self.read_manifest().find_version(version)).version
        self._update_manifest(lambda manifest: manifest.make_current_manually(manifest.find_version(version).version))
        return version

    def roll_back(self) -> str:
        """Revert to the previous version, or to the starter if there is none. Return the new current version."""
        expected_manifest = self.read_manifest()
        starter_entry = None
        if len(expected_manifest.history) < 2:
            starter = artifact.load_artifact(artifact.STARTER)
            if expected_manifest.current in (None, starter.version):
                raise StoreError(f"there is no earlier version: the model store {self.location} is at the starter")
            starter_entry = self._upload_model(starter)  # So that workers of all releases serve the same starter.

        def revert_version(manifest: Manifest) -> None:
            # Two concurrent rollbacks of one publish must not revert two versions.
            if manifest.history[-2:] != expected_manifest.history[-2:]:
                raise self._build_conflict_error(manifest)
            manifest.roll_back(starter_entry)

        return self._update_manifest(revert_version).after.history[-1]

    def set_shadow(self, version: str | None) -> str | None:
        """Make `version`, which may be a prefix, the shadow model, and return it in full. None clears the shadow."""

        def assign_shadow(manifest: Manifest) -> None:
            manifest.shadow = None if version is None else manifest.find_version(version).version

        return self._update_manifest(assign_shadow).after.shadow

    def _update_manifest(self, mutate: Callable[[Manifest], None]) -> _ManifestUpdate:
        """Apply `mutate` to the stored manifest atomically. It is called again after each conflict."""
        change_id = uuid.uuid4().hex[:16]
        for _ in range(_MAX_UPDATE_ATTEMPTS):
            document = self._backend.get(MANIFEST_NAME)
            manifest = self._parse_manifest(document)
            mutate(manifest)
            manifest.change_ids = [*manifest.change_ids, change_id][-_RETAINED_CHANGE_ID_COUNT:]
            self._backend.compare_and_swap(MANIFEST_NAME, document, manifest.model_dump_json(indent=1).encode())
            if change_id in self.read_manifest().change_ids:
                return _ManifestUpdate(before=self._parse_manifest(document), after=manifest)
            time.sleep(random.uniform(0, _MAX_BACKOFF_SECONDS))
        raise StoreConflictError(
            f"{_MAX_UPDATE_ATTEMPTS} attempts to update the model store {self.location} conflicted with other writers;"
            " this change was not made"
        )

    def _build_conflict_error(self, manifest: Manifest) -> StoreConflictError:
        return StoreConflictError(
            f"the model store {self.location} was changed concurrently, and its current model is now"
            f" {manifest.current or 'the starter'}; this change was not made"
        )

    def _parse_manifest(self, document: bytes | None) -> Manifest:
        if document is None:
            return Manifest()
        try:
            if _ManifestFormat.model_validate_json(document).format > MANIFEST_FORMAT:
                raise StoreError(f"the model store {self.location} was written by a newer Moodwire; upgrade")
            return Manifest.model_validate_json(document)
        except ValidationError:
            raise StoreError(f"the model store {self.location} has a corrupt {MANIFEST_NAME}") from None

    def _upload_model(self, model: Model) -> VersionEntry:
        data = artifact.to_bytes(model)
        entry = VersionEntry(
            version=model.version,
            file=f"{int(time.time())}-{model.version}-{uuid.uuid4().hex[:8]}.model",
            published_at=datetime.now(UTC).replace(microsecond=0),
            size=len(data),
            recipe=model.card.recipe,
            classes=list(model.classes),
        )
        self._backend.put(entry.file, data)
        return entry

    def _delete_unreferenced_artifacts(self, referenced_names: set[str], pruned_names: list[str]) -> None:
        """Delete those that are in `pruned_names` or too old to belong to a publish that is still in progress."""
        cutoff_time = time.time() - _MAX_PUBLISH_SECONDS
        for name in set(self._backend.list_names()) - referenced_names:
            match = re.match(ARTIFACT_NAME_PATTERN, name)
            if match and (name in pruned_names or int(match[1]) < cutoff_time):
                self._backend.delete(name)
