"""Stores written by releases 0.1.0 and 0.2.0 must open in every later release. Never regenerate these fixtures."""

import base64
import json
import shutil
import struct
from pathlib import Path

import pytest

from moodwire.config.pipeline import StoreSettings
from moodwire.store import open_store

FORMAT_1_DIRECTORY = Path(__file__).parent / "format-1"


def assert_format_1_contents(settings):
    with open_store(settings) as store:
        manifest = store.read_manifest()
        assert (manifest.current, manifest.shadow) == ("40d4f55d4529", "040187247c00")
        assert [store.load_version(entry).card.recipe for entry in manifest.versions] == ["counts", "freq"]


def test_format_1_directory_opens():
    assert_format_1_contents(StoreSettings(store=str(FORMAT_1_DIRECTORY)))


def test_format_1_topic_opens(pipeline):
    chunked_file, *inline_files = sorted(FORMAT_1_DIRECTORY.iterdir())
    records = [(0, file.name, b"=" + file.read_bytes()) for file in inline_files]
    records += [(0, chunked_file.name, b"#" + struct.pack(">iqi", 1, 0, 2))]
    records += [
        (1, f"{chunked_file.name}#0", chunked_file.read_bytes()[:99]),
        (1, f"{chunked_file.name}#1", chunked_file.read_bytes()[99:]),
    ]
    pipeline.create_topic(partitions=2, cleanup_policy="compact")
    pipeline.produce([{"partition": partition, "key": key, "value": value} for partition, key, value in records])
    assert_format_1_contents(
        StoreSettings(bootstrap_servers=pipeline.settings.bootstrap_servers, store=f"kafka://{pipeline.input_topic}")
    )


@pytest.fixture(params=["directory", "topic"])
def release_0_2_0_settings(request, tmp_path):
    """0.2.0 published three models, rolled the last one back, and published a shadow."""
    if request.param == "directory":
        return StoreSettings(
            store=str(shutil.copytree(FORMAT_1_DIRECTORY.with_name("release-0.2.0"), tmp_path / "store"))
        )
    pipeline = request.getfixturevalue("pipeline").create_topic(partitions=2, cleanup_policy="compact")
    records = json.loads(FORMAT_1_DIRECTORY.with_name("release-0.2.0-topic.json").read_text())
    pipeline.produce(
        {"partition": record["partition"], "key": record["key"], "value": base64.b64decode(record["value_base64"])}
        for record in records
    )
    return StoreSettings(bootstrap_servers=pipeline.settings.bootstrap_servers, store=f"kafka://{pipeline.input_topic}")


def test_store_of_release_0_2_0_opens_and_accepts_changes(release_0_2_0_settings):
    with open_store(release_0_2_0_settings) as store:
        manifest = store.read_manifest()
        assert [
            (store.load_version(entry).version, manifest.get_role(entry.version)) for entry in manifest.versions
        ] == [
            ("b04c4f22e05a", None),
            ("f5febedd4897", "current"),
            ("bcb8d5c2e103", "rolled back"),
            ("53329e7d2f50", "shadow"),
        ]
        assert store.roll_back() == "b04c4f22e05a"
        assert store.read_manifest().rolled_back == ["bcb8d5c2e103", "f5febedd4897"]
