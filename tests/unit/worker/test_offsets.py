from uuid import UUID

import pytest
from kafka import OffsetAndMetadata

from moodwire.errors import ConfigurationError
from moodwire_worker.offsets import NO_EPOCH, OffsetMetadataCodec
from moodwire_worker.settings import WorkerSettings
from tests.support.worker_fakes import PARTITION, TOPICS


@pytest.fixture
def codec():
    return OffsetMetadataCodec(WorkerSettings(), TOPICS.inputs, "cluster")


def test_metadata_format_is_stable(codec):
    committed = OffsetAndMetadata(5, "moodwire sentiment cluster 00000000-0000-0000-0000-000000000001", 3)
    assert codec.encode_offset(PARTITION, 5, leader_epoch=3) == committed
    assert codec.validate_offset(PARTITION, committed) == committed


def test_offset_of_deleted_topic_is_discarded(codec):
    committed = OffsetAndMetadata(5, f"moodwire sentiment cluster {UUID(int=2)}", 3)
    assert codec.validate_offset(PARTITION, committed) is None


@pytest.mark.parametrize("metadata", [None, "", "another tool", "moodwire sentiment", "moodwire sentiment mirror id"])
def test_external_offset_is_used_without_leader_epoch(codec, metadata):
    assert codec.validate_offset(PARTITION, OffsetAndMetadata(5, metadata, 3)) == OffsetAndMetadata(5, "", NO_EPOCH)


@pytest.mark.parametrize("metadata", ["moodwire other", "moodwire other cluster id"])
def test_offset_of_another_pipeline_is_rejected(codec, metadata):
    with pytest.raises(ConfigurationError, match="into topic other,"):
        codec.validate_offset(PARTITION, OffsetAndMetadata(5, metadata, 3))
