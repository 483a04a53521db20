"""Each fault once. They need brokers that can be killed, so they never run in a container."""

import json
import os

import pytest

from tests.support.pipeline import PipelineHarness, generate_messages
from tests.support.polling import wait_until
from tests.system.faults.audit import OutputAuditor
from tests.system.faults.cluster import LocalCluster
from tests.system.faults.run import FAULTS, run_faults

SINGLE_BROKER_FAULTS = [fault for fault in FAULTS if fault != "kill_leader"]


@pytest.mark.parametrize(
    ("brokers", "faults", "transaction_fault_count"),
    [(1, SINGLE_BROKER_FAULTS[::2], 3), (1, SINGLE_BROKER_FAULTS[1::2], 2), (3, ["kill_leader"], 1)],
)
def test_faults_cause_no_loss_duplicate_or_reordering(tmp_path, brokers, faults, transaction_fault_count):
    report = run_faults(tmp_path, faults, brokers, burst=100_000, seed=7, short_timeouts=True, model="starter-linear")
    assert report.sent >= 100_000 * len(faults)
    assert report.transactions_hit == transaction_fault_count
    assert (report.lost, report.duplicated, report.out_of_order) == (0, 0, 0)


def test_truncated_partition_loses_no_message(tmp_path):
    """As after an unclean election: the log loses its end, and new messages take offsets that were read before."""
    with LocalCluster(tmp_path, 1) as cluster, PipelineHarness(cluster.address) as pipeline:
        (broker,) = cluster.brokers.values()
        pipeline.create_topic(partitions=1).produce(generate_messages(50))
        (segment,) = broker.directory.glob(f"data/{pipeline.input_topic}-0/*.log")
        retained_bytes = segment.stat().st_size
        pipeline.produce(generate_messages(50, first_id=50))
        pipeline.start_worker().wait_until_handled(100).stop()
        broker.kill()
        os.truncate(segment, retained_bytes)
        cluster.start_brokers(broker)
        pipeline.produce(generate_messages(100, first_id=100))
        worker = pipeline.start_worker()
        assert pipeline.wait_for_event_ids(200) == list(range(200))
        assert "resuming at offset 50" in worker.log


def test_auditor_detects_loss_duplicate_and_reordering(pipeline):
    pipeline.create_topic(pipeline.output_topic, 1).create_topic(pipeline.dead_letter_topic, 1)
    events = [
        json.dumps({"id": str(number), "partition": 0, "offset": number, "model": ""}) for number in (0, 2, 1, 3, 3, 5)
    ]
    pipeline.produce(events, pipeline.output_topic)
    deletions = [
        {"key": str(number), "value": json.dumps({"id": str(number), "partition": 0, "offset": number})}
        for number in (7, 6, 8, 8, 10)
    ]
    pipeline.create_topic(pipeline.deletion_topic, 1).produce(deletions, pipeline.deletion_topic)
    with OutputAuditor(pipeline, capacity=11) as auditor:
        wait_until(lambda: auditor.delivery_counts[5] and auditor.delivery_counts[10])
    assert (auditor.count_lost(11), auditor.count_duplicates(), auditor.out_of_order) == (2, 2, 4)
