"""The worker's record of where jobs are."""

import tracemalloc

from queuety_async.worker.lanes import Lanes
from queuety_async.worker.wire import Head

KEY, NOW, TOMORROW = ("default", 0, ""), 1_000_000, 86_400_000_000


def claim_one_job(lanes, id):
    lanes.note([Head(*KEY, NOW, id)], NOW)
    assert lanes.top_priorities() == {"default": 0}
    assert [claim.id for claim in lanes.take(10)] == [id]
    lanes.put_back([Head(*KEY, TOMORROW, 0)], NOW, {KEY}, was_full=False)


def test_jobs_that_pass_a_delayed_one_leave_nothing_behind():
    lanes = Lanes()
    tracemalloc.start()
    try:
        for id in range(1, 5000):
            claim_one_job(lanes, id)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 100_000
    assert 86_000 < lanes.next_due_in() < 86_400


def test_a_job_that_is_announced_while_a_guess_misses_is_due_at_once():
    lanes = Lanes()
    lanes.expect([KEY], NOW)
    assert len(lanes.take(10)) == 1
    lanes.note([Head(*KEY, NOW, 7)], NOW)
    lanes.put_back([], NOW, (), was_full=False)
    assert lanes.top_priorities() == {"default": 0}
