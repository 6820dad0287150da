"""Jobs with steps, which run beside the mix: signals race their timeouts, and some parents are cancelled."""

import asyncio
import random
import secrets
import time
from collections import Counter, defaultdict
from contextlib import suppress

import msgspec

from queuety_async import DatabaseError, Job, JobFinished, current_job, steps
from queuety_async.middleware import RateLimited

from .record import append

FLOWS_A_SECOND = 8
CHILDREN = 3
LIMIT, WINDOW = 5, 0.2
TIMEOUT = 0.5
ROWS = """
    SELECT id, (payload ->> 'flow')::int AS flow, payload ->> 'part' IS NOT NULL AS is_child, status, reason
    FROM queuety.jobs WHERE payload ->> 'flow' IS NOT NULL"""


class Event(msgspec.Struct, array_like=True):
    """A step's function was `called`, or the step `returned` a value to its handler."""

    what: str
    job: int
    claim: int
    step: str
    value: object
    at: float


def note(what, step, value=None):
    run = current_job()
    append("steps", Event(what, run.id, run.claim, step, value, time.time()))


async def draw(step):
    """Each call has a different result, so a replay shows whether it got the stored one."""
    note("called", step)
    await asyncio.sleep(random.uniform(0, 0.02))
    return secrets.token_hex(4)


async def drawn(step, *layers):
    note("returned", step, value := await steps.run(step, draw, step, middleware=layers))
    return value


class Part(Job, queue="b", max_attempts=10, backoff=0.05):
    flow: int
    part: int

    async def handle(self):
        await steps.sleep("nap", 0.05 * self.part)
        return await drawn("work")


class Whole(Job, queue="a", max_attempts=10, backoff=0.05):
    flow: int

    async def handle(self):
        await asyncio.gather(drawn("first"), drawn("limited", RateLimited(LIMIT, WINDOW, "steps")))
        note("returned", "parts", await steps.gather("parts", [Part(self.flow, n) for n in range(CHILDREN)]))
        try:
            note("returned", "answer", await steps.wait_for("answer", TIMEOUT))
        except TimeoutError:
            note("returned", "answer", "timed out")
        await steps.sleep("replay", 0.01)
        await drawn("last")


async def dispatch(app, seed, seconds):
    """Returns the flows that someone tried to cancel."""
    chance, cancelled = random.Random(f"steps {seed}"), set()

    async def follow(flow, delay, cancels):
        with suppress(DatabaseError, JobFinished):
            ref = await app.dispatch(Whole(flow))
            await asyncio.sleep(delay)
            if cancels:
                cancelled.add(flow)
            await (ref.cancel() if cancels else ref.signal("answer", "signalled"))

    async with asyncio.TaskGroup() as tasks:
        for flow in range(int(seconds * FLOWS_A_SECOND)):
            cancels = chance.random() < 0.25
            tasks.create_task(follow(flow, chance.uniform(0, TIMEOUT if cancels else 4 * TIMEOUT), cancels))
            await asyncio.sleep(1 / FLOWS_A_SECOND)
    return cancelled


def read_events(folder):
    texts = [path.read_bytes() for path in folder.glob("*.steps")]
    return [e for text in texts for e in msgspec.json.Decoder(Event).decode_lines(text[: text.rfind(b"\n") + 1])]


def steps_stored_once(events):
    """Every replay gets the same value, and no later run calls a step that has returned."""
    by_step = defaultdict(list)
    for event in events:
        by_step[event.job, event.step].append(event)
    for (job, step), own in by_step.items():
        returns = [event for event in own if event.what == "returned"]
        if any(event.value != returns[0].value for event in returns):
            yield f"the step {step!r} of job {job} returned different values: {returns}"
        # A run that was given up for dead may wake, and replay what its successor has stored.
        calls = [event for event in own if event.what == "called"]
        if any(call.claim > done.claim and call.at > done.at for call in calls for done in returns):
            yield f"the step {step!r} of job {job} was called after it had returned: {own}"


def step_rate_kept(events):
    times = sorted(event.at for event in events if (event.what, event.step) == ("called", "limited"))
    for first, last in zip(times, times[LIMIT:], strict=False):
        if last - first < WINDOW:
            yield f"the steps' limit is {LIMIT} in {WINDOW} s, and one more started in {last - first:.4f} s"


def families_ended(rows, cancelled):
    """Children are dispatched once, and all complete, unless their parent was cancelled."""
    children = Counter(row["flow"] for row in rows if row["is_child"])
    for row in rows:
        may_stop = row["flow"] in cancelled
        if row["status"] != "completed" and not (may_stop and row["status"] == "cancelled"):
            yield f"job {row['id']} of flow {row['flow']} is {row['status']} ({row['reason']})"
        if not row["is_child"] and children[row["flow"]] not in (CHILDREN, 0 if may_stop else CHILDREN):
            yield f"flow {row['flow']} has {children[row['flow']]} children"


def judge(events, rows, cancelled):
    """Returns a summary, and the breaches by check."""
    answers = Counter(value for _, value in {(e.job, e.value) for e in events if e.step == "answer"})
    endings = Counter(row["status"] for row in rows if not row["is_child"])
    summary = ", ".join(f"{count:,} {what}" for what, count in (endings + answers).most_common())
    return summary, {
        "steps_stored_once": list(steps_stored_once(events)),
        "step_rate_kept": list(step_rate_kept(events)),
        "families_ended": list(families_ended(rows, cancelled)),
    }
