import asyncio
import threading
from dataclasses import dataclass
from datetime import date

import pytest

from queuety_async import Job, NoResult, current_job, steps

from ..support import eventually, has_counts, reaches, sql

calls = []


@pytest.fixture(autouse=True)
def _forget_calls():
    calls.clear()


async def record(value):
    calls.append(value)
    return value


@dataclass
class Invoice:
    day: date
    lines: tuple[int, ...]


async def make_invoice() -> Invoice:
    calls.append(steps.idempotency_key())
    if len(calls) == 1:
        raise OSError("not yet")
    return Invoice(date(2030, 1, 2), (1, 2))


def in_a_thread() -> bool:
    return threading.current_thread() is not threading.main_thread()


class Typed(Job, backoff=0):
    async def handle(self):
        calls.append(await steps.run("typed", make_invoice))
        calls.append(await steps.run("untyped", lambda: asyncio.sleep(0, (1, "\0"))))
        calls.append(await steps.run("blocking", in_a_thread))
        await steps.sleep("replay", 0.05)


async def test_a_result_is_the_same_on_the_first_run_and_on_a_replay(app):
    async with app.worker():
        ref = await Typed().dispatch()
        await ref.result(30)
    first_key, second_key, *results = calls
    assert first_key == second_key
    assert results == [Invoice(date(2030, 1, 2), (1, 2)), [1, "\0"], True] * 2
    assert [(step.name, step.kind, step.status) for step in (await ref.info()).steps] == [
        ("typed", "run", "done"),
        ("untyped", "run", "done"),
        ("blocking", "run", "done"),
        ("replay", "sleep", "done"),
    ]


async def fail_once(name):
    calls.append(name)
    if calls.count(name) == 1:
        raise OSError(name)


class Flaky(Job, max_attempts=2, backoff=0):
    async def handle(self):
        for name in "abcd":
            await steps.run(name, fail_once, name)


async def test_a_step_that_finishes_gives_fresh_attempts(app):
    async with app.worker():
        await (await Flaky().dispatch()).result(30)
    assert calls == list("aabbccdd")


class Patient(Job, retry_for=1, backoff=0):
    async def handle(self):
        await steps.sleep("long", 1.2)
        await steps.run("after", fail_once, "after")


async def test_a_wait_does_not_use_up_retry_for(app):
    async with app.worker():
        await (await Patient().dispatch()).result(30)
    assert calls == ["after", "after"]


class Changing(Job):
    async def handle(self):
        return [
            await (steps.wait_for(n) if n == "go" else steps.run(n, record, n)) for n in current_job().app.state.names
        ]


async def test_a_job_resumes_after_its_steps_are_added_removed_and_reordered(app):
    app.state.names = ["a", "b", "c", "go"]
    async with app.worker():
        await reaches(ref := await Changing().dispatch(), "waiting")
    app.state.names = ["new", "c", "go", "a", "last"]
    await ref.signal("go", 7)
    async with app.worker():
        assert await ref.result(30) == ["new", "c", 7, "a", "last"]
    assert calls == ["a", "b", "c", "new", "last"]


class Doomed(Job, max_attempts=1):
    async def handle(self):
        await steps.run("paid", record, "paid")
        await steps.run("broken", fail_once, "broken")


async def test_a_retried_burial_keeps_its_steps(app, admin):
    async with app.worker():
        await reaches(ref := await Doomed().dispatch(), "buried")
        await admin.retry([ref.id])
        await reaches(ref, "completed")
    assert calls == ["paid", "broken", "broken"]


class Robbed(Job):
    async def handle(self):
        await steps.run("stolen", self.lose_the_job)
        calls.append("went on")

    async def lose_the_job(self):
        await sql(current_job().app, "UPDATE queuety.live SET claims = claims + 1")


async def test_only_the_run_that_owns_the_job_can_store_a_step(app):
    app.observers.append(lambda run, outcome, seconds: calls.append(outcome.kind))
    async with app.worker():
        ref = await Robbed().dispatch()
        await eventually(lambda: calls)
        assert (calls, (await ref.info()).steps) == (["returned"], [])


async def twice(job, next):
    await next(job)
    return await next(job)


class CalledTwice(Job, max_attempts=1):
    def middleware(self):
        return [twice]

    async def handle(self):
        return await steps.run("once", record, "once")


async def test_a_middleware_that_calls_the_handler_again_replays_it(app):
    async with app.worker():
        assert (await (await CalledTwice().dispatch()).result(30), calls) == ("once", ["once"])


class Named(Job, max_attempts=1):
    step: str

    async def handle(self):
        await steps.run(self.step, record, 1)


async def test_a_step_that_postgres_refuses_fails_its_own_job_alone(app):
    await sql(app, "ALTER TABLE queuety.steps ADD CHECK (name <> 'poison')")
    refs = await app.dispatch_many(Named("poison" if n == 20 else "fine") for n in range(50))
    async with app.worker():
        await has_counts(app, completed=49, buried=1)
    assert "the step 'poison' could not be stored" in (await refs[20].info()).errors[0].message


class Misuse(Job, max_attempts=1):
    how: str

    async def handle(self):
        await steps.run("first", record, 1)
        match self.how:
            case "twice":
                await steps.sleep("first", 0)
            case "nested":
                await steps.run("outer", steps.sleep, "inner", 1)
            case "unstorable":
                await steps.run("socket", record, threading.Lock())
            case "nameless":
                await steps.run("", record, 1)
            case "called":
                await steps.run("early", 5)
            case "not a job":
                await steps.gather("children", ["text"])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("twice", "'first' is used twice"),
        ("nested", "'inner' is inside the step 'outer'"),
        ("unstorable", "result of the step 'socket' cannot be stored"),
        ("nameless", "name must not be empty"),
        ("called", "needs a function"),
        ("not a job", "can only dispatch an instance of a Job"),
    ],
)
async def test_misuse_is_an_error_that_names_the_cause(app, how, message):
    async with app.worker():
        with pytest.raises(NoResult, match=message):
            await (await Misuse(how).dispatch()).result(30)


async def test_a_step_outside_a_job_is_an_error():
    with pytest.raises(LookupError, match="'lost' is outside any job"):
        await steps.run("lost", record, 1)


class Reporting(Job):
    async def handle(self):
        await steps.wait_for("start")
        current_job().progress(1, 2)
        await steps.wait_for("finish")


async def test_watch_yields_each_change_until_the_job_ends(app):
    ref, seen = await Reporting().dispatch(), []
    async with app.worker():
        async for info in ref.watch():
            seen.append(info)
            if info.status == "waiting" and (info.progress or len(info.steps) == 1):
                await ref.signal(info.steps[-1].name)
    assert {info.reason for info in seen} >= {"waits for the signal 'start'", "waits for the signal 'finish'"}
    assert (seen[-1].status, seen[-1].progress.done) == ("completed", 1)
