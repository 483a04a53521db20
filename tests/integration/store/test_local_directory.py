"""Locking and durability of a store in a local directory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from moodwire.store.filesystem import FilesystemBackend

SCRIPT_WITHOUT_FCNTL = """
import sys
sys.modules["fcntl"] = None
from moodwire.store.filesystem import FilesystemBackend

backend = FilesystemBackend(sys.argv[1])
backend.compare_and_swap("name", None, b"first")
backend.compare_and_swap("name", b"first", b"second")
backend.compare_and_swap("name", b"first", b"stale")
assert (backend.get("name"), backend.list_names()) == (b"second", ["name"])
"""


def test_directory_store_works_without_fcntl(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT_WITHOUT_FCNTL, tmp_path / "models"], check=True)


def test_lock_excludes_flock_of_earlier_releases(tmp_path):
    fcntl = pytest.importorskip("fcntl")
    backend = FilesystemBackend(str(tmp_path))
    with backend._acquire_lock(), (tmp_path / ".lock").open("ab") as lock_file, pytest.raises(BlockingIOError):
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_put_syncs_file_before_rename_and_directories_after(tmp_path, monkeypatch):
    target = Path(tmp_path, "models", "name")
    syncs = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: syncs.append((os.fstat(descriptor), target.exists())))
    FilesystemBackend(str(target.parent)).put("name", b"data")
    expected = [(target, False), (target.parent, True), (tmp_path, True)]
    assert [(stat.st_ino, is_renamed) for stat, is_renamed in syncs] == [
        (path.stat().st_ino, is_renamed) for path, is_renamed in expected
    ]
    assert syncs[0][0].st_size == len(b"data")
