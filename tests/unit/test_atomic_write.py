import os

import pytest

from moodwire.atomic_write import replace_atomically, write_atomically


def test_file_is_synced_before_rename_and_directories_after(tmp_path, monkeypatch):
    path = tmp_path / "new" / "file"
    syncs = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: syncs.append((os.fstat(descriptor).st_ino, path.exists())))
    write_atomically(path, b"content")
    assert path.read_bytes() == b"content"
    assert syncs == [(path.stat().st_ino, False), (path.parent.stat().st_ino, True), (tmp_path.stat().st_ino, True)]


def test_failure_preserves_previous_content_and_deletes_temporary_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replace_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
