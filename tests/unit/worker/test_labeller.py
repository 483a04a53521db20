from hypothesis import given
from hypothesis import strategies as st

from moodwire.kafka.codec.records import MAX_BATCH_RECORDS
from moodwire_worker.labeller import TARGET_BATCH_SECONDS, BatchLimits, DeadLetterLimit, DeadLetterLimitError
from tests.support.worker_fakes import PARTITION


@given(st.lists(st.lists(st.booleans(), max_size=30), max_size=6), st.sampled_from([0, 0.3, 0.9]))
def test_dead_letter_limit_checks_every_window_regardless_of_batching(batches, max_ratio):
    limit = DeadLetterLimit(max_ratio, window_size=10)
    try:
        for batch in batches:
            limit.check_batch(len(batch), [row for row, is_rejected in enumerate(batch) if is_rejected])
        is_exceeded = False
    except DeadLetterLimitError:
        is_exceeded = True
    flags = [is_rejected for batch in batches for is_rejected in batch]
    assert is_exceeded == any(sum(flags[start : start + 10]) > round(max_ratio * 10) for start in range(len(flags)))


def test_batch_limit_applies_only_to_refetched_records():
    limits = BatchLimits()
    limits.record_duration({PARTITION: 100}, record_count=100, seconds=10 * TARGET_BATCH_SECONDS)
    assert limits.get_max_records(PARTITION, 99) == 10
    assert limits.get_max_records(PARTITION, 100) == MAX_BATCH_RECORDS
