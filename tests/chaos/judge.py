"""Holds the handlers' record against the guarantees. Each check yields one line for each breach."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from .jobs import Sprinter
from .record import Fault, Run

# After a fault ends, how long a worker may take to notice what it has lost and to cancel those jobs.
NOTICE = 2.0
LOCKS = ("unique", "overlap", "concurrency")
# These faults excuse nothing, since a worker stays in touch and in control throughout.
HARMLESS = ("terminate", "refuse")
FINAL = ("completed", "skipped", "buried", "cancelled")


@dataclass
class Evidence:
    sent: list
    """Every `Dispatch`."""
    rows: dict[int, list]
    """What the database has at the end, by job number."""
    runs: dict[int, list[Run]]
    faults: list[Fault]
    flows: dict
    """The `FlowInfo` of each chain and batch, by its id."""

    @cached_property
    def jobs(self):
        return {job.n: job for dispatch in self.sent for job in (*dispatch.jobs, *dispatch.callbacks.values())}

    def starts(self, n):
        return [run for run in self.runs.get(n, ()) if run.start is not None]

    def guarded(self, *kinds):
        """The handler runs under each limit or lock of these kinds."""
        runs = defaultdict(list)
        for n, job in self.jobs.items():
            for guard in job.guards:
                if guard.kind in kinds:
                    runs[guard.kind, guard.key, guard.limit, guard.seconds] += self.starts(n)
        return runs

    def faults_of(self, run):
        return [fault for fault in self.faults if fault.pid in (None, run.pid) and fault.kind not in HARMLESS]

    def end_of(self, run):
        kills = [fault.begin for fault in self.faults_of(run) if fault.kind == "kill"]
        return run.end or min(kills, default=math.inf)

    def noticed_by(self, run, fault):
        """A worker cannot notice one fault while the next has it frozen or cut off."""
        moment = fault.end + NOTICE
        for other in self.faults_of(run):
            if other.begin < moment:
                moment = max(moment, other.end + NOTICE)
        return moment


def stored_once(evidence):
    """What was acknowledged is there, what was refused is not, and no dispatch is there in part or twice."""
    allowed = {"acknowledged": [{1}], "refused": [{0}], "unknown": [{0}, {1}]}
    for dispatch in evidence.sent:
        copies = {len(evidence.rows.get(job.n, ())) for job in dispatch.jobs}
        if copies not in allowed[dispatch.fate]:
            yield f"the dispatch of job {dispatch.jobs[0].n} was {dispatch.fate}, and its jobs have {copies} rows"
    for n in evidence.runs.keys() - evidence.rows.keys():
        yield f"job {n} ran, and the database does not have it"


def none_stuck(evidence):
    for n, (row, *_) in evidence.rows.items():
        if row["status"] not in FINAL:
            yield f"job {n} is still {row['status']} ({row['reason']})"


def ended_as_written(evidence):
    """Only a lock that another job holds, a burial in its batch or five lost workers can change how a job ends."""
    exposed = {job.n for sent in evidence.sent if sent.may_cancel for job in sent.jobs if job.ending != "buried"}
    for n, (row, *_) in evidence.rows.items():
        job = evidence.jobs[n]
        allowed = job.ending, job.may_be_skipped and "skipped", n in exposed and "cancelled"
        if row["status"] == "buried" and row["reason"].startswith("worker lost"):
            # The faults seek out slow jobs. Each loss must be a run that one of them cut off.
            allowed += (sum(is_severed(evidence, *pair) for pair in pairwise(evidence.runs[n])) >= 5 and "buried",)
        if row["status"] in FINAL and row["status"] not in allowed:
            yield f"job {n} was {row['status']} ({row['reason']}), not {job.ending}: {evidence.runs.get(n)}"


def outcomes_fenced(evidence):
    """The stored outcome is the last claim's, and each stored error is that of its attempt's last claim."""
    for n, (row, *_) in evidence.rows.items():
        runs = evidence.runs.get(n, [])
        if row["status"] not in FINAL or row["status"] == "cancelled":
            continue
        stored = row["claims"], row["status"], row["result"]
        has_result = runs and runs[-1].outcome == "completed" and not isinstance(evidence.jobs[n], Sprinter)
        last = runs and (runs[-1].claim, runs[-1].outcome, runs[-1].claim if has_result else None)
        if stored != last:
            yield f"job {n} has the claim, status and result {stored}, after {runs}"
        failures = row["attempts"] - (row["status"] != "buried")
        endings = {run.attempt: run.outcome for run in runs}
        if row["errors"] != failures or any(endings.get(a) != "failed" for a in range(1, row["attempts"])):
            yield f"job {n} has {row['attempts']} attempts and {row['errors']} errors, after {runs}"


def rates_kept(evidence):
    """No fault excuses this one."""
    for (_, key, limit, window), runs in evidence.guarded("rate").items():
        runs.sort(key=lambda run: run.start)
        for first, last in zip(runs, runs[limit:], strict=False):
            if (span := last.start - first.start) < window:
                yield f"{key!r} allows {limit} in {window} s, and one more started in {span:.4f} s: {last}"


def locks_exclusive(evidence):
    for (kind, key, limit, _), runs in evidence.guarded(*LOCKS).items():
        for holders in overlaps(evidence, runs, limit) if len(runs) > limit else ():
            yield f"{kind} {key!r} allows {limit}, and had {holders}"


def overlaps(evidence, runs, limit):
    """Each time that more than `limit` of these runs were under way with no excuse, yield them."""
    spans = [(begin, end, run) for run in runs for begin, end in _held(evidence, run) if begin < end]
    holders = []
    for begin, end, run in sorted(spans, key=lambda span: span[0]):
        holders = [(until, other) for until, other in holders if until > begin] + [(end, run)]
        if len(holders) > limit:
            yield [other for _, other in holders]


def _held(evidence, run):
    """When a run must have its lock: always, but from its worker being frozen or cut off until it can notice.

    A run that starts after the fault has no such excuse.
    """
    begin, end = run.start, evidence.end_of(run)
    for fault in evidence.faults_of(run):
        if run.start <= fault.end and fault.begin < end:
            yield begin, fault.begin
            begin = max(begin, evidence.noticed_by(run, fault))
    yield begin, end


def repeats(evidence):
    """The pairs of runs of one handler where the first did not ask for the second, by failing or deferring."""
    for n in evidence.runs:
        for first, second in pairwise(evidence.starts(n)):
            asked = first.outcome == "deferred" or (first.outcome == "failed" and second.attempt > first.attempt)
            if not asked or second.claim == first.claim or second.start < evidence.end_of(first):
                yield first, second


def is_severed(evidence, first, second):
    return first.start is not None and any(
        fault.severs and fault.begin < (second.start or math.inf) and first.start < evidence.noticed_by(first, fault)
        for fault in evidence.faults_of(first)
    )


def repeats_explained(evidence):
    """A SIGTERM, or a freeze or stall within the deadlines, explains nothing."""
    for first, second in repeats(evidence):
        if second.claim == first.claim or not is_severed(evidence, first, second):
            yield f"no fault explains {second} after {first}"


CHECKS = [stored_once, none_stuck, ended_as_written, outcomes_fenced, rates_kept, locks_exclusive, repeats_explained]
