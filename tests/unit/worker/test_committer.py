"""The order of writes, commits and labelling results."""

import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from kafka.errors import KafkaError

from moodwire_worker.committer import BACKLOG_COMMIT_INTERVAL_SECONDS, BatchExecutor, Checkpoint, Committer
from tests.support.worker_fakes import (
    PARTITION,
    FakeConsumer,
    FakeMetricsRecorder,
    FakeWriter,
    MockClock,
    build_commit_offsets,
    build_membership,
    build_processed_batch,
)


def create_harness(*, is_transactional=True, interval_seconds=0.05):
    calls = []
    clock = MockClock()
    consumer = FakeConsumer(calls)
    writer = FakeWriter(calls, consumer, is_transactional)
    committer = Committer(writer, consumer, FakeMetricsRecorder(calls), clock, interval_seconds=interval_seconds)
    committer.begin_checkpoint(Checkpoint(build_membership(7), {PARTITION: 0}))
    calls.clear()
    return SimpleNamespace(calls=calls, clock=clock, writer=writer, committer=committer)


def add_record(committer, offset):
    committer.add_batch(build_processed_batch([offset]), build_commit_offsets(offset + 1))


def test_transactional_commit_order():
    harness = create_harness()
    add_record(harness.committer, 0)
    add_record(harness.committer, 1)
    harness.committer.flush()
    assert harness.calls == [
        ("send_records", [0]),
        ("send_records", [1]),
        ("flush_batches",),
        ("send_offsets", 2, 7),
        ("commit",),
        ("record_batch", [0]),
        ("record_batch", [1]),
    ]


def test_at_least_once_commits_offsets_after_acknowledgement():
    harness = create_harness(is_transactional=False)
    add_record(harness.committer, 0)
    harness.clock.advance_time(BACKLOG_COMMIT_INTERVAL_SECONDS)
    harness.committer.commit_if_due()  # Has no effect, since only the loop's thread may use the consumer.
    add_record(harness.committer, 1)
    assert harness.calls[:4] == [
        ("send_records", [0]),
        ("send_records", [1]),
        ("flush_batches",),
        ("commit_offsets", 2),
    ]


@pytest.mark.parametrize(
    ("failing_method", "expected_call_names"),
    [
        ("flush_batches", ["send_records"]),
        ("send_offsets", ["send_records", "flush_batches"]),
        ("commit", ["send_records", "flush_batches", "send_offsets"]),
    ],
)
def test_writer_is_not_used_after_commit_error(failing_method, expected_call_names):
    harness = create_harness()
    harness.writer.errors[failing_method] = KafkaError("injected")
    add_record(harness.committer, 0)
    with pytest.raises(KafkaError, match="injected"):
        harness.committer.flush()
    harness.writer.errors.clear()
    add_record(harness.committer, 1)
    harness.committer.flush()
    assert [call[0] for call in harness.calls] == expected_call_names
    assert not harness.committer.has_committed


def test_send_error_prevents_commit():
    harness = create_harness()
    harness.writer.errors["send_records"] = KafkaError("injected")
    with pytest.raises(KafkaError, match="injected"):
        add_record(harness.committer, 0)
        harness.committer.flush()
    with pytest.raises(KafkaError, match="injected"):
        harness.committer.flush()
    assert harness.calls == []


@pytest.mark.parametrize(("elapsed_seconds", "expected_offsets"), [(0.9, [3]), (1, [2, 3])])
def test_backlog_commits_after_interval(elapsed_seconds, expected_offsets):
    harness = create_harness(interval_seconds=1)
    add_record(harness.committer, 0)
    harness.clock.advance_time(elapsed_seconds)
    add_record(harness.committer, 1)
    add_record(harness.committer, 2)
    harness.committer.flush()
    assert [call[1] for call in harness.calls if call[0] == "send_offsets"] == expected_offsets


def test_commit_interval_applies_only_after_first_commit():
    harness = create_harness(interval_seconds=5)
    assert harness.committer.get_seconds_until_commit() == 0
    add_record(harness.committer, 0)
    harness.committer.flush()
    harness.clock.advance_time(2)
    assert harness.committer.get_seconds_until_commit() == 3


def test_decreasing_offset_is_rejected_across_checkpoints():
    checkpoint = Checkpoint(None, {PARTITION: 5})
    with pytest.raises(RuntimeError, match="from offset 5 to 4"):
        checkpoint.add_batch(build_commit_offsets(4), None, now=0)
    checkpoint.add_batch(build_commit_offsets(9), None, now=0)
    with pytest.raises(RuntimeError, match="from offset 9 to 8"):
        checkpoint.create_next().add_batch(build_commit_offsets(8), None, now=0)


class RecordingCommitter(list):
    def add_batch(self, processed, offsets):
        self.append(processed)

    def flush(self):
        self.append("flush")


def test_executor_preserves_submission_order():
    committer = RecordingCommitter()
    second_finished = threading.Event()
    with closing(BatchExecutor(committer, inspect_batch=lambda _: None)) as executor:
        executor.submit_batch(lambda: second_finished.wait(30) and "first", {})
        executor.submit_batch(lambda: second_finished.set() or "second", {})
        executor.run_batch(lambda: "third", {})
        executor.submit_batch(lambda: "fourth", {})
        executor.flush()
    assert committer == ["first", "second", "third", "fourth", "flush"]


def test_failed_batch_blocks_later_results():
    committer = RecordingCommitter()
    both_submitted = threading.Event()
    with closing(BatchExecutor(committer, inspect_batch=lambda _: None)) as executor:
        executor.submit_batch(lambda: both_submitted.wait(30) / 0, {})
        executor.submit_batch(lambda: "second", {})
        both_submitted.set()
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                executor.flush()
    assert committer == []
