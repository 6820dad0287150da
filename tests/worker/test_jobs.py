"""Defining and dispatching jobs, and what becomes of them."""

import asyncio
import contextvars
import dataclasses
import logging
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from queuety_async import (
    Bury,
    ConfigurationError,
    Defer,
    Job,
    JobNotFound,
    NoResult,
    PayloadError,
    Queuety,
    Skip,
    Status,
    current_job,
)
from queuety_async.core.options import MAX_BACKOFF
from queuety_async.middleware import Timeout
from tests.support import counts, eventually, has_counts, reaches, sql


class Echo(Job):
    n: int = 0

    async def handle(self) -> int:
        current_job().app.state.seen.append(self.n)
        return self.n


class Flaky(Job, backoff=0):
    failures: int

    async def handle(self) -> int:
        if current_job().attempt <= self.failures:
            raise ValueError(f"failure {current_job().attempt}")
        return current_job().attempt

    async def failed(self, error):
        current_job().app.state.seen.append(error)


@pytest.fixture
def seen(app):
    app.state.seen = []
    return app.state.seen


async def test_a_job_runs_and_keeps_its_result(app, seen, caplog):
    caplog.set_level(logging.INFO)
    ref = await Echo(7).dispatch(queue="mail")
    assert (await ref.info()).status is Status.PENDING
    async with app.worker():
        assert await ref.result(30) == 7
    info = await app.job(ref.id).info()
    assert (info.name, info.queue, info.attempts, info.payload) == ("tests.worker.test_jobs.Echo", "mail", 1, {"n": 7})
    assert info.created_at <= info.started_at <= info.finished_at
    assert (await app.stats())["mail"]["completed"] == 1
    assert "tests.worker.test_jobs.Echo" in next(line for line in caplog.messages if " started " in line)
    assert any(f"tests.worker.test_jobs.Echo #{ref.id} (attempt 1) completed in " in line for line in caplog.messages)


async def test_jobs_run_by_priority_then_age(app, seen):
    for n, priority in enumerate([0, 5, -1, 5, 0, 9]):
        await Echo(n).dispatch(priority=priority)
    await app.worker(concurrency=1).drain()
    assert seen == [5, 1, 3, 0, 4, 2]


async def test_many_priorities_keep_their_order(app, seen):
    await asyncio.gather(*(Echo(n).dispatch(priority=n) for n in range(300)))
    await app.worker(concurrency=50).drain()
    assert seen == list(range(300))[::-1]


async def test_a_busy_queue_starves_no_other(app, seen):
    await app.dispatch_many([Echo(0)] * 500, queue="busy", priority=9)
    await app.dispatch_many([Echo(1)] * 5, queue="quiet")
    await app.worker(concurrency=5).drain()
    assert seen[:50].count(1) == 5


async def test_a_worker_serves_only_its_queues(app, seen):
    await Echo(1).dispatch(queue="a")
    await Echo(2).dispatch(queue="b")
    await app.worker(["b"]).drain()
    assert seen == [2]


async def test_a_worker_runs_no_more_than_its_concurrency(app):
    class Held(Job):
        async def handle(self):
            await release.wait()

    release = asyncio.Event()
    await app.dispatch_many([Held()] * 20)
    async with app.worker(concurrency=7):
        await has_counts(app, processing=7, pending=13)
        release.set()
        await has_counts(app, completed=20)


async def test_a_delayed_job_starts_no_sooner_and_drain_leaves_it(app, seen):
    later = await Echo(1).dispatch(at=datetime.now(UTC) + timedelta(hours=1), priority=5)
    async with app.worker() as worker:
        info = await reaches(await Echo(2).dispatch(delay=timedelta(seconds=0.3)), "completed")
        await worker.drain()
    assert info.started_at - info.created_at >= timedelta(seconds=0.3)
    assert (await later.info()).status == "pending"


async def test_a_job_that_commits_behind_the_cursor_is_found(app, seen):
    async def dispatch_slowly(connection):
        async with connection.transaction():
            ref = await Echo(1).dispatch(connection=connection)
            await (await Echo(2).dispatch()).result(30)
        return ref

    async with app.worker():
        assert await (await app.db.run(dispatch_slowly, 60)).result(30) == 1


async def test_failures_are_retried_then_buried(app, seen):
    lucky, doomed = await app.dispatch_many([Flaky(2), Flaky(3)])
    await app.worker().drain()
    assert await lucky.result() == 3
    info = await doomed.info()
    assert (info.status, info.attempts) == ("buried", 3)
    assert [(error.attempt, str(error)) for error in info.errors] == [
        (n, f"ValueError: failure {n}") for n in (1, 2, 3)
    ]
    assert [str(error) for error in seen] == ["failure 3"]
    with pytest.raises(NoResult, match="ValueError: failure 3"):
        await doomed.result()


async def test_each_error_has_its_own_traceback(app):
    class Varies(Job, max_attempts=4, backoff=0):
        async def handle(self):
            if current_job().attempt % 2:
                raise ValueError(f"odd {current_job().attempt}")
            raise ValueError(f"even {current_job().attempt}")

    ref = await Varies().dispatch()
    await app.worker().drain()
    for error, word in zip((await ref.info()).errors, ["odd", "even"] * 2, strict=True):
        assert f'raise ValueError(f"{word} ' in error.traceback
        assert error.traceback.endswith(f"ValueError: {word} {error.attempt}")


async def test_only_the_latest_errors_are_kept(app, seen):
    ref = await Flaky(40).dispatch(max_attempts=40)
    await app.worker().drain()
    assert [error.attempt for error in (await ref.info()).errors] == list(range(16, 41))


@pytest.mark.parametrize(
    ("backoff", "delays"),
    [(0, [0, 0, 0]), (timedelta(minutes=1), [60] * 3), ([1, 2.5], [1, 2.5, 2.5]), (lambda n: 10 * n, [10, 20, 30])],
)
def test_backoff_forms(backoff, delays):
    class Backs(Job, backoff=backoff):
        pass

    assert [Backs.__job__.retry_delay(attempt) for attempt in (1, 2, 3)] == delays


async def test_deferring_leaves_backoff_at_its_first_step(app):
    class Patient(Job):
        async def handle(self):
            runs.append(current_job().attempt)
            raise Defer(0) if len(runs) <= 300 else ValueError

    runs = []
    ref = await Patient().dispatch()
    async with app.worker():
        await eventually(lambda: len(runs) > 300)
    info = await ref.info()
    assert set(runs[:301]) == {1}
    assert 1.5 <= (info.run_at - info.errors[0].at).total_seconds() <= 2


async def test_backoff_is_capped_at_any_attempt(app):
    class Veteran(Job, max_attempts=50_000):
        async def handle(self):
            raise ValueError

    ref = await Veteran().dispatch()
    await sql(app, "UPDATE queuety.live SET attempts = 39999")
    await app.worker().drain()
    info = await ref.info()
    assert info.attempts == 40_000
    assert MAX_BACKOFF / 2 < (info.run_at - info.errors[0].at).total_seconds() <= MAX_BACKOFF


async def test_skip_and_bury_end_a_job_at_once(app, seen):
    class Steers(Flaky):
        async def handle(self):
            raise Bury("no such supplier") if self.failures else Skip("nothing new")

    refs = await app.dispatch_many([Steers(0), Steers(1)])
    await app.worker().drain()
    infos = [await ref.info() for ref in refs]
    assert [(i.status, i.reason, i.attempts) for i in infos] == [
        ("skipped", "nothing new", 1),
        ("buried", "no such supplier", 1),
    ]
    assert [type(error) for error in seen] == [Bury]


async def test_a_broken_failed_hook_or_backoff_loses_nothing(app):
    class Clumsy(Job, backoff=lambda attempt: "soon"):
        async def handle(self):
            raise ValueError

        async def failed(self, error):
            raise SystemExit

    await Clumsy().dispatch(max_attempts=1)
    await Clumsy().dispatch(max_attempts=2)
    await app.worker().drain()
    assert await counts(app) == {"buried": 1, "pending": 1}


async def test_job_timeout_covers_the_pipeline_and_a_longer_timeout_extends_it(app):
    class Slow(Job, max_attempts=1):
        seconds: float
        timeout: float | None = None

        def middleware(self):
            return [Timeout(self.timeout)] if self.timeout else []

        async def handle(self):
            await asyncio.sleep(self.seconds)

    plain, extended, still_bounded = await app.dispatch_many([Slow(60), Slow(1, 30), Slow(60, 3.5)])
    await app.worker(job_timeout=0.3).drain()
    assert "job_timeout of 0.3 s" in (await plain.info()).errors[0].message
    assert (await extended.info()).status == "completed"
    assert "Timeout of 3.5 s" in (await still_bounded.info()).errors[0].message


async def test_history_is_pruned_but_buried_jobs_stay(dsn, schema):
    async with Queuety(dsn, schema=schema, retention=0.2) as app, app.worker():
        app.state.seen = []
        done, _ = await app.dispatch_many([Echo(), Flaky(9)])
        await has_counts(app, buried=1)
        assert {status: n for status, n in (await app.stats())["default"].items() if n} == {"buried": 1}
        with pytest.raises(JobNotFound):
            await done.info()


async def test_dispatch_many_keeps_order_and_is_all_or_nothing(app):
    refs = await app.dispatch_many(Echo(n) for n in range(12_000))
    stored = dict(await sql(app, "SELECT id, (payload ->> 'n')::int FROM queuety.jobs"))
    assert [stored[ref.id] for ref in refs] == list(range(12_000))
    await sql(app, "ALTER TABLE queuety.live ADD CHECK (payload <> '{\"n\":-1}')")
    with pytest.raises(PayloadError):
        await app.dispatch_many([Echo(1), Echo("two")])
    with pytest.raises(Exception, match="was not stored"):
        await app.dispatch_many([Echo(1)] * 11_000 + [Echo(-1)])
    assert await counts(app) == {"pending": 12_000}
    assert await app.dispatch_many([]) == []


async def test_a_refused_or_cancelled_dispatch_does_not_fail_its_batch(app):
    await sql(app, "ALTER TABLE queuety.live ADD CHECK (payload <> '{\"n\":3}')")
    tasks = [asyncio.create_task(Echo(n).dispatch()) for n in range(10)]
    await asyncio.sleep(0)
    tasks[5].cancel()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert [n for n, result in enumerate(results) if isinstance(result, BaseException)] == [3, 5]


async def test_dispatch_finds_the_open_app_from_an_unrelated_task(app):
    ref = await asyncio.create_task(Echo().dispatch(), context=contextvars.Context())
    assert (await ref.info()).status == "pending"


async def test_dispatch_needs_an_open_app_and_an_app_needs_a_database():
    with pytest.raises(ConfigurationError, match="async with app"):
        await Echo().dispatch()
    with pytest.raises(ConfigurationError, match=r"QUEUETY_DSN.*embedded"):
        await Queuety().__aenter__()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queue": ""}, "queue must not be empty"),
        ({"priority": 10**6}, "priority must be from"),
        ({"max_attempts": 0}, "max_attempts must be from 1"),
        ({"delay": -1}, "delay must be 0 or more"),
        ({"delay": 1, "at": datetime.now(UTC)}, "only one of"),
        ({"at": datetime(2030, 1, 1)}, "time zone"),
        ({"dealy": 1}, "no option dealy"),
    ],
)
async def test_bad_options_are_refused_and_nothing_is_stored(app, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        await Echo().dispatch(**options)
    assert await counts(app) == {}


def test_options_are_inherited_and_take_no_field_name():
    class Base(Job, queue="mail", priority=3, name="base"):
        pass

    class Child(Base, max_attempts=9):
        name: str
        queue: str
        priority: int = 1

    options = Child.__job__
    assert (options.queue, options.priority, options.max_attempts) == ("mail", 3, 9)
    assert options.name.endswith("Child")
    assert dataclasses.astuple(Child("a", "b")) == ("a", "b", 1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class A(Job):\n def handle(self): yield", "does not yield"),
        ("class A(Job):\n dispatch: int", "field `dispatch` of A hides the method"),
        ("class A(Job):\n failed: bool = False", "field `failed` of A hides the method"),
        ("class A(Job, name='tests.worker.test_jobs.Echo'):\n async def handle(self): ...", "both named"),
        ("class A(Job, retries=3): ...", "unknown option retries"),
        ("class A(Job, backoff=[]): ...", "backoff must not be an empty list"),
        ("class A(Job):\n async def middleware(self): ...", "plain method"),
        ("@dataclass\nclass A(Job):\n n: int", "remove its @dataclass"),
        ("@dataclass(slots=True, frozen=True)\nclass A(Job):\n n: int", "remove its @dataclass"),
    ],
)
def test_a_badly_made_class_is_refused_when_defined(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        exec(source, {"Job": Job, "dataclass": dataclasses.dataclass, "__name__": __name__})


async def test_a_middleware_class_in_place_of_an_instance_is_refused(app):
    class Slip(Echo):
        def middleware(self):
            return [Timeout]

    with pytest.raises(TypeError, match=r"write Timeout\(…\)"):
        await Slip().dispatch()
    with pytest.raises(TypeError, match=r"write Timeout\(…\)"):
        Queuety(middleware=[Timeout])
    assert await counts(app) == {}


def test_importing_the_package_loads_no_cli_or_web_code():
    unwanted = "{'click', 'rich', 'starlette', 'jinja2', 'pydantic', 'cronsim', 'prometheus_client'}"
    code = f"import sys; from queuety_async import Queuety; print({unwanted} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
