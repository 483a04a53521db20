"""Model store backends for a local directory, S3, and other fsspec file systems."""

import posixpath
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import override

import fsspec
from fsspec.implementations.local import LocalFileSystem

from moodwire.atomic_write import write_atomically
from moodwire.errors import ConfigurationError, UnreachableError

_TEMPORARY_INFIX = ".partial-"
_LOCK_NAME = ".lock"
_LOCK_TIMEOUT_SECONDS = 30.0
_LOCK_POLL_SECONDS = 0.2
_S3_CONDITION_ERROR_CODES = {"PreconditionFailed", "ConditionalRequestConflict"}


class FilesystemBackend:
    """A StoreBackend with one file per object, in the directory at the path or fsspec URL `url`."""

    def __init__(self, url: str) -> None:
        self.location = re.sub(r"(?<=://)[^/]*@|\?.*", "", url)  # Without credentials and query.
        try:
            self._filesystem, self._root = fsspec.core.url_to_fs(url)
        except (ImportError, ValueError) as error:
            hint = "in a clone of Moodwire, run: pip install '.[s3]'" if url.startswith("s3") else None
            raise ConfigurationError(f"cannot open the model store {self.location}: {error}", hint=hint) from None
        self._is_local = isinstance(self._filesystem, LocalFileSystem)

    def get(self, name: str) -> bytes | None:
        """Return the file's content, or None. A missing mount or bucket is an error, not an empty store."""
        with self._access_filesystem():
            try:
                return self._read_file(name)
            except FileNotFoundError:
                has_bucket = not self._is_local and not self._root.startswith("/")
                container = self._root.partition("/")[0] if has_bucket else posixpath.dirname(self._root)
                if not self._filesystem.exists(container):
                    raise FileNotFoundError(f"{container} does not exist") from None
                return None

    def put(self, name: str, data: bytes) -> None:
        """Write a temporary file, and rename it to `name`."""
        path = self._build_path(name)
        temporary_path = f"{path}{_TEMPORARY_INFIX}{uuid.uuid4().hex}"
        with self._access_filesystem():
            if self._is_local:
                write_atomically(Path(path), data, temporary_path=Path(temporary_path))
            else:
                self._filesystem.makedirs(self._root, exist_ok=True)
                self._filesystem.pipe_file(temporary_path, data)
                self._filesystem.mv(temporary_path, path)

    def compare_and_swap(self, name: str, expected: bytes | None, data: bytes) -> None:
        """Write `data` if the file's content is `expected`, under the store's lock."""
        with self._access_filesystem():
            self._filesystem.makedirs(self._root, exist_ok=True)
            with self._acquire_lock():
                if self.get(name) == expected:
                    self.put(name, data)

    def delete(self, name: str) -> None:
        """Delete the file `name` and its temporary files."""
        with self._access_filesystem():
            for path in self._list_paths():
                if _get_object_name(path) == name:
                    with suppress(FileNotFoundError):
                        self._filesystem.rm_file(path)

    def list_names(self) -> list[str]:
        """Return the sorted object names. A temporary file counts as its object."""
        with self._access_filesystem():
            return sorted({_get_object_name(path) for path in self._list_paths()} - {_LOCK_NAME})

    def close(self) -> None:
        """Do nothing: fsspec caches and shares its connections."""

    def _build_path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _read_file(self, name: str) -> bytes:
        return bytes(self._filesystem.cat_file(self._build_path(name)))

    def _list_paths(self) -> list[str]:
        return list(self._filesystem.ls(self._root, detail=False)) if self._filesystem.exists(self._root) else []

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        """Lock the store: locally with an OS lock, which a process exit releases, otherwise by creating a file."""
        path = self._build_path(_LOCK_NAME)
        if self._is_local:
            from filelock import FileLock  # Imported lazily: it is slow to load, and only writers need it.

            with FileLock(path):
                yield
            return
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while True:
            try:
                self._filesystem.pipe_file(path, b"", mode="create")
                break
            except FileExistsError:
                if time.monotonic() > deadline:
                    raise FileExistsError(
                        f"it is locked; if no update is in progress, delete its file {_LOCK_NAME}"
                    ) from None
                time.sleep(_LOCK_POLL_SECONDS)
                self._filesystem.invalidate_cache()
        try:
            yield
        finally:
            self._filesystem.rm_file(path)

    @contextmanager
    def _access_filesystem(self) -> Iterator[None]:
        """Invalidate fsspec's cached listings, and convert any error in the block to UnreachableError."""
        self._filesystem.invalidate_cache()
        try:
            yield
        except UnreachableError:
            raise
        except Exception as error:  # The exception types differ between file systems.
            raise UnreachableError(f"cannot use the model store {self.location}: {error}") from None


def _get_object_name(path: str) -> str:
    return posixpath.basename(path).partition(_TEMPORARY_INFIX)[0]


class S3Backend(FilesystemBackend):
    """A StoreBackend in S3. It makes no request outside its prefix, so a role restricted to the prefix suffices."""

    @override
    def get(self, name: str) -> bytes | None:
        with self._access_filesystem():
            try:
                return self._read_file(name)
            except (FileNotFoundError, PermissionError) as error:
                # S3 can respond to a restricted role with 403 for a missing key. A listing shows whether the key
                # exists, and raises if the bucket is missing.
                if self._has_keys(name) and isinstance(error, PermissionError):
                    # Another writer may have just created the key. If the role may not read it, this raises again.
                    return self._read_file(name)
                return None

    @override
    def put(self, name: str, data: bytes) -> None:
        with self._access_filesystem():
            self._filesystem.pipe_file(self._build_path(name), data)

    @override
    def compare_and_swap(self, name: str, expected: bytes | None, data: bytes) -> None:
        path = self._build_path(name)
        with self._access_filesystem():
            condition = {"IfMatch": self._filesystem.info(path)["ETag"]} if expected else {"IfNoneMatch": "*"}
        if self.get(name) != expected:  # After the ETag is read, so that the ETag is no newer than `expected`.
            return
        with self._access_filesystem():
            try:
                self._filesystem.pipe_file(path, data, **condition)
            except OSError as error:
                error_code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
                if error_code not in _S3_CONDITION_ERROR_CODES:
                    raise

    @override
    def _list_paths(self) -> list[str]:
        return list(self._filesystem.ls(self._root, detail=False)) if self._has_keys("") else []

    def _has_keys(self, name_prefix: str) -> bool:
        bucket, _, key_prefix = self._build_path(name_prefix).partition("/")
        response = self._filesystem.call_s3("list_objects_v2", Bucket=bucket, Prefix=key_prefix, MaxKeys=1)
        return bool(response.get("Contents"))
