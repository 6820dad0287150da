"""The judge's checks of chains and batches."""

import math
from collections import Counter
from itertools import pairwise

from .dispatches import BatchDispatch, ChainDispatch
from .judge import FINAL


def _stored(evidence, kind):
    return [sent for sent in evidence.sent if isinstance(sent, kind) and sent.jobs[0].n in evidence.rows]


def _first_start(evidence, job):
    return min((run.start for run in evidence.starts(job.n)), default=math.inf)


def _last_end(evidence, job):
    """The end of the run that finished the job. One that was cancelled had no such run."""
    runs = evidence.starts(job.n)
    if not runs or evidence.rows[job.n][0]["status"] == "cancelled":
        return 0
    return runs[-1].end or math.inf


def chains_in_order(evidence):
    for chain in _stored(evidence, ChainDispatch):
        for before, after in pairwise(chain.jobs):
            completed = before.ending == "completed" and evidence.starts(before.n)
            if _first_start(evidence, after) < (_last_end(evidence, before) if completed else math.inf):
                yield f"job {after.n} started before job {before.n} had completed: {evidence.runs.get(before.n)}"


def callbacks_once(evidence):
    """Each callback that is due has one job, which starts after what it waits for. The others have none."""
    for batch in evidence.sent:
        if not isinstance(batch, BatchDispatch):
            continue
        due = {"then": [] if batch.may_cancel else batch.jobs, "catch": batch.casualties, "finally_": batch.jobs}
        for name, callback in batch.callbacks.items():
            awaited = due[name] if batch.jobs[0].n in evidence.rows else []
            if (copies := len(evidence.rows.get(callback.n, ()))) != bool(awaited):
                yield f"{name} of the batch of job {batch.jobs[0].n} was dispatched {copies} times"
            elif any(_first_start(evidence, callback) < _last_end(evidence, job) for job in awaited):
                yield f"{name} of the batch of job {batch.jobs[0].n} started too soon"


def flows_counted(evidence):
    for flow in _stored(evidence, ChainDispatch | BatchDispatch):
        if flow.fate == "acknowledged":
            info = evidence.flows.get(flow.flow_id)
            statuses = Counter(row["status"] for job in flow.jobs for row in evidence.rows.get(job.n, ()))
            if not (info and info.finished_at) or statuses != Counter({s: getattr(info, s) for s in FINAL}):
                yield f"the flow of job {flow.jobs[0].n} has jobs that are {dict(statuses)}, and says {info}"


CHECKS = [chains_in_order, callbacks_once, flows_counted]
