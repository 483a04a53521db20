"""The manifest: the JSON document that lists a store's versions and their roles. Its field names are stored data."""

from datetime import datetime
from itertools import groupby

from pydantic import BaseModel, Field

from moodwire.errors import StoreError

MANIFEST_FORMAT = 1
ARTIFACT_NAME_PATTERN = r"^(\d+)-[0-9a-f]{12}-[0-9a-f]{8}\.model$"  # Upload time, version, random suffix.
PAUSE_NOTICE = (
    "After a rollback, `train --publish` only sets the shadow model, until `models promote` or `models publish`."
)
_MAX_HISTORY_LENGTH = 200


class VersionEntry(BaseModel):
    """A stored model version. `file` is the object name of its artifact, and `size` is in bytes."""

    version: str
    file: str = Field(pattern=ARTIFACT_NAME_PATTERN)
    published_at: datetime
    size: int
    recipe: str
    classes: list[str]


class Manifest(BaseModel):
    """The state of a model store. Its methods change only this copy; ModelStore persists it."""

    format: int = MANIFEST_FORMAT
    versions: list[VersionEntry] = []  # Oldest first.
    history: list[str] = []  # The versions that have been current, in order. The last one is current now.
    shadow: str | None = None
    rolled_back: list[str] = []  # The gate rejects these versions.
    # While true, a gated publish sets the shadow instead of the current model. Releases up to 0.2.0 ignore it.
    paused_by_rollback: bool = False
    # The next publish deletes these artifacts. The delay is for workers that are still loading one.
    pruned_files: list[str] = []
    change_ids: list[str] = []  # Of the latest updates. A writer's update took effect if its id is here.

    @property
    def current(self) -> str | None:
        """The current version, or None if there has never been one."""
        return self.history[-1] if self.history else None

    def get_role(self, version: str) -> str | None:
        """Return "current", "shadow", "rolled back" or None, in that order of precedence."""
        if version == self.current:
            return "current"
        if version == self.shadow:
            return "shadow"
        return "rolled back" if version in self.rolled_back else None

    def get_file_names(self) -> set[str]:
        """Return the artifact names of all versions."""
        return {entry.file for entry in self.versions}

    def find_version(self, version: str) -> VersionEntry:
        """Return the entry whose version starts with `version`. Raise StoreError unless exactly one does."""
        matches = [entry for entry in self.versions if version and entry.version.startswith(version)]
        if len(matches) != 1:
            quantifier = "more than one" if matches else "no"
            raise StoreError(f"the store has {quantifier} version {version!r}; see `moodwire models list`")
        return matches[0]

    def add_version(self, entry: VersionEntry) -> None:
        """Append `entry`, and remove any earlier entry of the same version."""
        self.versions = [existing for existing in self.versions if existing.version != entry.version] + [entry]

    def set_current(self, version: str) -> None:
        """Make `version` current, and clear its other roles."""
        if version != self.current:
            if version in self.history:  # Returning to an earlier version is equivalent to a rollback.
                self._record_rollback(self.history[-1])
            self.history = [*self.history, version][-_MAX_HISTORY_LENGTH:]
        self.rolled_back = [other for other in self.rolled_back if other != version]
        if version == self.shadow:
            self.shadow = None

    def make_current_manually(self, version: str) -> None:
        """Make `version` current. This ends the pause after a rollback, or starts it if `version` is an earlier one."""
        self.paused_by_rollback = version != self.current and version in self.history
        self.set_current(version)

    def roll_back(self, starter: VersionEntry | None) -> None:
        """Revert to the previous version or, if `history` has none, to `starter`, which must otherwise be None."""
        self._record_rollback(self.history.pop())
        if starter:
            self.add_version(starter)
        self.set_current(starter.version if starter else self.history[-1])
        self.paused_by_rollback = True

    def prune_versions(self, keep: int) -> None:
        """Remove all versions except the newest `keep`, the current one and the shadow."""
        retained_versions = {entry.version for entry in self.versions[-keep:]} | {self.current, self.shadow}
        self.versions = [entry for entry in self.versions if entry.version in retained_versions]
        retained_history = (version for version in self.history if version in retained_versions)
        self.history = [version for version, _ in groupby(retained_history)]  # Without consecutive duplicates.

    def _record_rollback(self, version: str) -> None:
        self.rolled_back = [*self.rolled_back, version][-_MAX_HISTORY_LENGTH:]
