"""One seed, from an empty server to a verdict."""

import asyncio
import time
from collections import Counter, defaultdict

from queuety_async import Queuety
from queuety_async.flows import recent_flows
from queuety_async.limits.lease import LEASE
from tests.rig import Server

from . import judge, judge_flows, judge_order, sabotage, steps
from .fleet import fleet
from .mix import Mix
from .record import read_runs
from .storm import REFUSALS, Storm, insist

MAX_RATE = 3600
MIN_SECONDS = 10
ROWS = """
    SELECT (payload ->> 'n')::int AS n, status, reason, claims, attempts, result::text::int,
           jsonb_array_length(errors) AS errors
    FROM queuety.jobs WHERE payload ->> 'n' IS NOT NULL"""
LEAKS = """
    SELECT format('%s %s is still held by %s', kind, key, holders) FROM queuety.gates WHERE held <> 0
    UNION ALL SELECT format('caller %s still has a line', caller) FROM queuety.lines WHERE caller IS NOT NULL"""


async def trial(seed, total, without, patience, folder):
    """Return a summary, and the breaches by check. The record and the logs are left in `folder`."""
    rate = min(MAX_RATE, total / MIN_SECONDS)
    with Server() as server:
        async with Queuety(server.dsn) as app:
            await app.db.run(lambda connection: connection.execute(app.db.sql.expand(REFUSALS)))
            if without:
                await sabotage.remove(app, without)
            async with fleet(app, server, folder) as (seats, processes):
                mix, storm = Mix(seed, rate), Storm(seed, app, server, seats, long=total / rate > 2 * MIN_SECONDS)
                async with asyncio.TaskGroup() as tasks:
                    cancelled = tasks.create_task(steps.dispatch(app, seed, total / rate))
                    await storm.rage(tasks.create_task(mix.dispatch(app, total)))
                calm_since = time.monotonic()
                await _drain(app, patience)
                draining = time.monotonic() - calm_since
                leaks = await _leaks(app)
                stopped = [seat.process.pid for seat in seats if seat.process.poll() is not None]
            rows = defaultdict(list)
            for row in await insist(app, ROWS):
                rows[row["n"]].append(row)
            step_rows = await insist(app, steps.ROWS)
            flows = {info.id: info for info in await recent_flows(app, limit=2 * total)}
        (folder / "postgres.log").write_text(server.log)
    (folder / "faults.log").write_text("".join(f"{fault}\n" for fault in storm.faults))

    evidence = judge.Evidence(mix.sent, dict(rows), dict(read_runs(folder)), storm.faults, flows)
    checks = judge.CHECKS + judge_flows.CHECKS + judge_order.CHECKS
    breaches = {check.__name__: list(check(evidence)) for check in checks}
    with_steps, step_breaches = steps.judge(steps.read_events(folder), step_rows, cancelled.result())
    breaches |= step_breaches
    breaches["nothing_leaked"] = leaks
    breaches["workers_unharmed"] = [
        *storm.complaints,
        *(f"worker {pid} had stopped by itself" for pid in stopped),
        *(f"{p.log_path.name} has an unexpected error" for p in processes if " CRITICAL " in p.log),
    ]
    summary = _summary(evidence, draining) | {"with steps": with_steps}
    return summary, {check: lines for check, lines in breaches.items() if lines}


async def _drain(app, patience):
    """Wait for as long as jobs keep finishing."""
    fewest, deadline = float("inf"), 0
    while left := (await insist(app, "SELECT count(*) FROM queuety.live"))[0][0]:
        if left < fewest:
            fewest, deadline = left, time.monotonic() + patience
        elif time.monotonic() > deadline:
            return
        await asyncio.sleep(0.2)


async def _leaks(app):
    """What is still held or awaited once every job has finished, and the leases of dead callers have run out."""
    deadline = time.monotonic() + 4 * LEASE
    while (rows := await insist(app, LEAKS)) and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    return [line for (line,) in rows]


def _summary(evidence, draining):
    def tally(items):
        return ", ".join(f"{count:,} {item}" for item, count in Counter(items).most_common())

    return {
        "dispatched": tally(dispatch.fate for dispatch in evidence.sent for _ in dispatch.jobs),
        "faults": tally(fault.kind for fault in evidence.faults),
        "runs": tally(run.outcome or "lost" for runs in evidence.runs.values() for run in runs),
        "repeated": f"{len(list(judge.repeats(evidence))):,} handler runs",
        "ended": tally(row["status"] for rows in evidence.rows.values() for row in rows),
        "flows": tally(f"{info.kind} {info.status}" for info in evidence.flows.values()),
        "in order": tally(
            type(sent).__name__ for sent in evidence.sent if "in_order" in sent.options for _ in sent.jobs
        ),
        "drained": f"{draining:.1f} s after the last fault",
    }
