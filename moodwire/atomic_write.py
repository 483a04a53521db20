"""Atomic, durable replacement of a local file."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replace_atomically(path: Path, *, temporary_path: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` if the block succeeds.

    A concurrent reader, or one after a power loss, sees either the previous content or all of the new content.
    Missing parent directories are created. The temporary file is deleted on failure.

    Args:
        path: The file to create or replace.
        temporary_path: An unused path in the same directory. The default is a hidden file with a random name.

    Raises:
        OSError: The file cannot be written.
    """
    temporary_path = temporary_path or path.parent / f".{uuid.uuid4().hex}.part"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary_path.unlink()
        raise
    _sync_directory(path.parent)
    _sync_directory(path.parent.parent)  # The file's directory may have just been created.


def write_atomically(path: Path, data: bytes, *, temporary_path: Path | None = None) -> None:
    """Replace the content of `path` with `data`, as `replace_atomically` describes."""
    with replace_atomically(path, temporary_path=temporary_path) as target_path:
        target_path.write_bytes(data)


def _sync_directory(directory: Path) -> None:
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except PermissionError:  # Windows opens no directory, and a parent directory may be unreadable.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EROFS):  # Some network mounts do not support fsync on directories.
            raise
    finally:
        os.close(descriptor)
