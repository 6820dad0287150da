"""A short chaos run, and checks that its judge can tell a breach from the documented edge."""

import pytest

from . import judge, judge_order, sabotage
from .dispatches import Dispatch
from .jobs import Guard, Work
from .record import Fault, Run
from .trial import trial


@pytest.mark.timeout(300)
async def test_the_guarantees_hold_through_every_kind_of_fault(tmp_path):
    summary, breaches = await trial(seed=1, total=10_000, without=None, patience=60, folder=tmp_path)
    assert breaches == {}, summary


@pytest.mark.parametrize("safeguard", sabotage.SAFEGUARDS)
async def test_a_safeguard_can_be_removed_and_its_absence_is_not_passed_over(app, safeguard):
    await sabotage.remove(app, safeguard)
    with pytest.raises(LookupError, match="no longer says"):
        await sabotage.remove(app, safeguard)


def breaches(check, guard, runs, *faults):
    by_job = {run.n: [other for other in runs if other.n == run.n] for run in runs}
    sent = [Dispatch([Work(n, (guard,)) for n in by_job], {}, "acknowledged")]
    return len(list(check(judge.Evidence(sent, {}, by_job, list(faults), {}))))


@pytest.mark.parametrize(("third_start", "expected"), [(10.99, 1), (11.01, 0)])
def test_the_judge_allows_no_start_beyond_a_rate(third_start, expected):
    runs = [Run(n, 1, 1, pid=n, start=start) for n, start in enumerate([10, 10.5, third_start])]
    assert breaches(judge.rates_kept, Guard("rate", "k", 2, 1), runs, Fault("crash", None, True, 10, 11)) == expected


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (Fault("freeze", 1, False, 11, 19), 0),
        (Fault("freeze", 2, False, 11, 12), 1),  # It is not the holder that was frozen.
        (Fault("freeze", 1, False, 5, 9), 1),  # The holder started after it woke.
        (Fault("disconnect", 1, True, 11, 12), 1),  # The holder has had time to notice.
        (Fault("terminate", 1, False, 11, 20), 1),
    ],
)
def test_the_judge_excuses_a_shared_lock_only_while_its_holder_is_out_of_touch(fault, expected):
    runs = [Run(1, 1, 1, pid=1, start=10, end=20), Run(2, 1, 1, pid=2, start=15, end=16)]
    assert breaches(judge.locks_exclusive, Guard("unique", "k"), runs, fault) == expected


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (Fault("kill", 1, True, 11, 12), 0),
        (Fault("kill", 3, True, 11, 12), 1),
        (Fault("disconnect", 1, True, 1, 2), 1),
        (Fault("freeze", 1, False, 10, 14), 1),
    ],
)
def test_the_judge_excuses_a_repeat_only_by_a_fault_that_could_cause_it(fault, expected):
    runs = [Run(1, 1, 1, 1, 10, 10.5, "completed"), Run(1, 2, 1, 2, 15, 16, "completed")]
    assert breaches(judge.repeats_explained, Guard("timeout"), runs, fault) == expected


@pytest.mark.parametrize(("kills", "expected"), [(5, 0), (4, 1)])
def test_the_judge_excuses_a_burial_for_lost_workers_only_by_five_faults(kills, expected):
    runs = [Run(1, claim, 1, pid=claim, start=10 * claim) for claim in range(1, 7)]
    faults = [Fault("kill", pid, True, 10 * pid + 1, 10 * pid + 2) for pid in range(1, kills + 1)]
    rows = {1: [{"status": "buried", "reason": "worker lost 5 times in a row"}]}
    evidence = judge.Evidence([Dispatch([Work(1, ())], {}, "acknowledged")], rows, {1: runs}, faults, {})
    assert len(list(judge.ended_as_written(evidence))) == expected


@pytest.mark.parametrize(("second_began", "expected"), [(3, 1), (1.5, 0)])
def test_the_judge_lets_a_job_overtake_only_one_whose_dispatch_it_raced(second_began, expected):
    sent = [
        Dispatch([Work(n)], {"in_order": "k"}, "acknowledged", began=began, ended=began + 1)
        for n, began in enumerate([1, second_began])
    ]
    runs = {0: [Run(0, 1, 1, 1, 10, 11, "failed"), Run(0, 2, 2, 1, 14, 15)], 1: [Run(1, 1, 1, 1, 12, 13)]}
    assert len(list(judge_order.started_in_order(judge.Evidence(sent, {}, runs, [], {})))) == expected
