"""Holds the handlers' record against what `in_order` promises."""

from collections import defaultdict
from itertools import combinations

from .judge import overlaps


def one_at_a_time(evidence):
    for key, dispatches in _by_key(evidence).items():
        runs = [run for dispatch in dispatches for job in dispatch.jobs for run in evidence.starts(job.n)]
        for together in overlaps(evidence, runs, 1):
            yield f"the order {key!r} had {together} at once"


def started_in_order(evidence):
    """No job starts, even as a repeat, once a later one has. No fault excuses this one."""
    for key, dispatches in _by_key(evidence).items():
        for earlier, later in _ordered_pairs(dispatches):
            last = max((run.start for run in evidence.starts(earlier.n)), default=0)
            if any(run.start < last for run in evidence.starts(later.n)):
                yield f"in the order {key!r}, {evidence.starts(later.n)} overtook {evidence.starts(earlier.n)}"


def _ordered_pairs(dispatches):
    """Jobs of one dispatch are in order, and so are two dispatches if one was acknowledged before the other began."""
    for dispatch in dispatches:
        yield from combinations(dispatch.jobs, 2)
    for first, second in combinations(sorted(dispatches, key=lambda dispatch: dispatch.began), 2):
        if first.fate == "acknowledged" and first.ended < second.began:
            yield from ((earlier, later) for earlier in first.jobs for later in second.jobs)


def _by_key(evidence):
    dispatches = defaultdict(list)
    for dispatch in evidence.sent:
        if "in_order" in dispatch.options:
            dispatches[dispatch.options["in_order"]].append(dispatch)
    return dispatches


CHECKS = [one_at_a_time, started_in_order]
