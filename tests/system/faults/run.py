"""A seeded run of faults on real brokers: python -m tests.system.faults.run --messages 5000000 --faults 55"""

import argparse
import random
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.pipeline import PipelineHarness
from tests.system.faults.audit import OutputAuditor
from tests.system.faults.cluster import NO_BROKER_FENCING, SHORT_TIMEOUTS, LocalCluster
from tests.system.faults.scenario import DELETION_INTERVAL, STATIC_INSTANCE_ID, FaultScenario

FAULTS = [
    "kill_worker",
    "terminate_worker",
    "suspend_worker",
    "add_and_remove_worker",
    "kill_brokers",
    "suspend_broker",
    "kill_leader",
    "add_partition",
    "reject_output_writes",
    "delete_output_topic",
    "delete_unprocessed_records",
]
MAX_STALL_SECONDS = 30


@dataclass
class FaultReport:
    sent: int = 0
    lost: int = 0
    duplicated: int = 0
    out_of_order: int = 0
    transactions_hit: int = 0
    stalls: dict = field(default_factory=dict)  # By fault: the maximum seconds from its end to zero lag.


def run_faults(directory, faults, brokers, burst, seed, short_timeouts, model="starter"):
    """Inject `faults` in order, and return a FaultReport. `short_timeouts` applies to brokers and workers."""
    report = FaultReport()
    properties = SHORT_TIMEOUTS if short_timeouts else {}
    if brokers == 1 and "suspend_broker" in faults:
        assert "kill_brokers" not in faults, "a restarted broker waits for its previous session to expire"
        properties = properties | NO_BROKER_FENCING
    with ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(directory, brokers, properties))
        pipeline = stack.enter_context(PipelineHarness(cluster.address)).create_topic()
        auditor = OutputAuditor(pipeline, capacity=len(faults) * (burst * 60 + 6000))
        scenario = FaultScenario(
            cluster, pipeline, auditor, seed, burst, timeout_seconds=3 if short_timeouts else 10, model=model
        )
        for worker in [scenario.add_worker(), scenario.add_worker(STATIC_INSTANCE_ID)]:
            worker.wait_until_ready()
        with auditor:
            scenario.wait_until_caught_up()
            for number, fault in enumerate(faults, 1):
                stall_seconds = max(getattr(scenario, fault)() or 0, scenario.wait_until_caught_up())
                report.stalls[fault] = max(stall_seconds, report.stalls.get(fault, 0))
                if stall_seconds > MAX_STALL_SECONDS / 2:
                    print(scenario.format_logs(), file=sys.stderr)
                duplicate_count = auditor.count_duplicates()
                print(
                    f"{number:3} {fault:26} caught up in {stall_seconds:4.1f} s; {duplicate_count} duplicated",
                    flush=True,
                )
            for worker in scenario.workers:
                worker.stop()
            time.sleep(2)  # A duplicate would arrive after the last expected message.
        report.sent = scenario.sent
        report.lost = auditor.count_lost(scenario.sent)
        report.duplicated = auditor.count_duplicates()
        report.out_of_order = auditor.out_of_order
        assert auditor.with_subjects > 0.45 * auditor.models.total(), "every other text names a subject"
        assert auditor.deletion_count > 0.9 * scenario.sent / DELETION_INTERVAL
        report.transactions_hit = scenario.transactions_hit
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=5_000_000)
    parser.add_argument("--faults", type=int, default=55)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=FAULTS)
    options = parser.parse_args()
    faults = (options.only * options.faults)[: options.faults]
    random.Random(options.seed).shuffle(faults)
    with tempfile.TemporaryDirectory() as directory:
        report = run_faults(
            Path(directory), faults, 3, options.messages // options.faults + 1, options.seed, short_timeouts=False
        )
    print(f"\n{report.sent:,} messages, {len(faults)} faults, {report.transactions_hit} of them in a transaction:")
    print(f"{report.lost} lost, {report.duplicated} duplicated, {report.out_of_order} out of order. Maximum stall:")
    for fault, stall_seconds in sorted(report.stalls.items()):
        print(f"  {fault:26} {stall_seconds:4.1f} s")
    has_errors = report.lost or report.duplicated or report.out_of_order
    sys.exit(bool(has_errors or max(report.stalls.values()) > MAX_STALL_SECONDS))


if __name__ == "__main__":
    main()
