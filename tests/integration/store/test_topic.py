"""The Kafka topic backend: compaction, topic configuration and compare-and-swap records."""

import json
from contextlib import closing

import pytest
from confluent_kafka.admin import ConfigResource, ConfigSource

from moodwire.config.pipeline import StoreSettings
from moodwire.errors import ConfigurationError
from moodwire.store import open_backend, open_store
from moodwire.store.model_store import MANIFEST_NAME
from tests.support.models import build_constant_model, build_padded_model
from tests.support.polling import wait_until


@pytest.fixture
def settings(pipeline):
    return StoreSettings(bootstrap_servers=pipeline.settings.bootstrap_servers, output_topic=pipeline.output_topic)


@pytest.mark.slow
def test_50_mb_model_fits_default_limits_and_survives_compaction(pipeline, settings):
    large_model = build_padded_model(50)
    topic = f"{pipeline.output_topic}.models"
    with open_store(settings) as store:
        store.publish_model(build_constant_model("neutral"), keep=1)
        pruned_key = store.read_manifest().versions[0].file.encode()
        pipeline.set_topic_config(topic, "segment.ms", "1")
        pipeline.set_topic_config(topic, "min.cleanable.dirty.ratio", "0")
        store.publish_model(large_model, keep=1)
        for variant in range(2):
            store.publish_model(build_constant_model("positive", variant), keep=1, as_shadow=True)
    wait_until(
        lambda: (
            not any(record.key().startswith(pruned_key) and record.value() for record in pipeline.scan_records(topic))
        )
    )
    with open_store(settings) as store:
        entry = store.read_manifest().find_version(large_model.version)
        assert entry.size > 50e6
        assert store.load_version(entry).version == large_model.version


def test_uncompacted_topic_is_rejected(pipeline, settings):
    pipeline.create_topic(f"{pipeline.output_topic}.models", 1)
    with open_store(settings) as store, pytest.raises(ConfigurationError, match=r"cleanup\.policy=compact"):
        store.publish_model(build_constant_model("neutral"), keep=1)


def test_new_topic_overrides_only_cleanup_policy(pipeline, settings):
    with open_store(settings) as store:
        store.set_shadow(None)
    resource = ConfigResource("topic", f"{pipeline.output_topic}.models")
    (future,) = pipeline.admin.describe_configs([resource]).values()
    overridden_names = [
        name for name, entry in future.result(30).items() if entry.source == ConfigSource.DYNAMIC_TOPIC_CONFIG.value
    ]
    assert overridden_names == ["cleanup.policy"]


def test_recreated_topic_invalidates_cached_index(pipeline, settings):
    topic = f"{pipeline.output_topic}.models"
    with open_store(settings) as reader_store:
        for model in (build_constant_model("neutral"), build_constant_model("positive")):
            with open_store(settings) as store:
                store.publish_model(model, keep=1)
            assert reader_store.read_manifest().current == model.version
            pipeline.admin.delete_topics([topic])[topic].result(30)
            wait_until(lambda: not pipeline.get_partition_count(topic))


def test_updates_are_copied_to_primary_record_and_reads_start_there(pipeline, settings):
    topic = f"{pipeline.output_topic}.models"
    primary_record = {"partition": 0, "key": MANIFEST_NAME, "value": b'={"format": 1}'}
    pipeline.create_topic(topic, 2, cleanup_policy="compact").produce([primary_record], topic)
    with open_store(settings) as store:
        store.publish_model(build_constant_model("neutral"), keep=1)
        *_, last_record = (record for record in pipeline.read_records(topic) if record.key() == MANIFEST_NAME.encode())
        assert json.loads(last_record.value()[1:])["history"] == [build_constant_model("neutral").version]
        pipeline.produce([primary_record], topic)
        assert store.read_manifest().current is None


def test_stale_copy_is_ignored_and_obsolete_cas_records_are_deleted(pipeline, settings, monkeypatch):
    monkeypatch.setattr("moodwire.store.kafka_topic._RETAINED_CAS_RECORD_COUNT", 1)
    with closing(open_backend(settings)) as backend:
        for expected, data in ((None, b"1"), (b"1", b"2"), (b"1", b"lost"), (b"2", b"3")):
            backend.compare_and_swap("a", expected, data)
        backend.put("a", b"2")
        assert backend.get("a") == b"3"
    latest_values = {
        record.key(): record.value() for record in pipeline.read_records(f"{pipeline.output_topic}.models")
    }
    assert [value for key, value in latest_values.items() if key != b"a"] == [None, b"=2", b"=3"]
