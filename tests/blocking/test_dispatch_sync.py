"""Blocking code dispatches, waits and acquires through the async code."""

import asyncio
import subprocess
import sys
import textwrap
import threading
from asyncio import to_thread
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, table
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from queuety_async import Batch, Chain, DatabaseError, Job, LimitTimeout, PayloadError, acquire
from queuety_async.middleware import ConcurrencyLimited, RateLimited
from queuety_async.testing import FakeQueue, drain
from tests.support import ROOT, counts, eventually, sql

AWKWARD = "100% 'quoted' %(1)s $1 \\ é"


class Echo(Job):
    text: str = ""

    async def handle(self) -> str:
        return self.text


def pending(app):
    return app.call_sync(app.stats).get("default", {}).get("pending", 0)


def run_script(source, dsn, schema):
    start = f"""
        import os, sys
        from queuety_async import Job, Queuety
        app = Queuety({dsn!r}, schema={schema!r})
        class Noop(Job, name="noop"):
            def handle(self): ...
    """
    program = textwrap.dedent(start) + textwrap.dedent(source)
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


async def test_a_thread_dispatches_jobs_chains_and_batches_and_waits_for_them(app):
    def use():
        assert Echo(AWKWARD).dispatch_sync().result_sync(30) == AWKWARD
        refs = app.dispatch_many_sync(Echo(threading.current_thread().name) for _ in range(2))
        assert [ref.result_sync(30) for ref in refs] == [threading.current_thread().name] * 2
        assert Chain([Echo(), Echo()]).dispatch_sync().wait_sync(30).completed == 2
        assert Batch([Echo()] * 3).dispatch_sync().wait_sync(30).completed == 3
        later = Echo().dispatch_sync(delay=60)
        with pytest.raises(TimeoutError):
            later.result_sync(0.05)
        assert app.call_sync(later.cancel)
        with pytest.raises(PayloadError):
            Echo(1).dispatch_sync()

    async with app.worker():
        await to_thread(use)


async def test_each_blocking_form_names_its_async_form_on_a_running_loop(app):
    ref, flow = await Echo().dispatch(), await Chain([Echo()]).dispatch()
    for call, cure in [
        (Echo().dispatch_sync, "await job.dispatch"),
        (lambda: app.dispatch_many_sync([Echo()]), "await app.dispatch_many"),
        (Batch([Echo()]).dispatch_sync, "await batch.dispatch"),
        (ref.result_sync, "await ref.result"),
        (flow.wait_sync, "await ref.wait"),
        (lambda: app.call_sync(app.stats), "await function"),
        (acquire(RateLimited(1, 1, key="api")).__enter__, "async with acquire"),
    ]:
        with pytest.raises(RuntimeError, match=cure):
            call()
    assert await counts(app) == {"pending": 2}


def test_the_app_opens_on_first_use_and_can_still_be_opened_by_async_code(lazy_app):
    ref = lazy_app.dispatch_sync(Echo("first"))
    asyncio.run(lazy_app.worker().drain())
    assert ref.result_sync(30) == "first"
    ref = lazy_app.dispatch_sync(Echo("second"))
    lazy_app.call_sync(lazy_app.worker().drain)
    assert ref.result_sync(30) == "second"
    lazy_app.close_sync()
    lazy_app.call_sync(Echo().dispatch)
    assert pending(lazy_app) == 1


def test_an_app_that_could_not_open_tries_again(lazy_app, dsn):
    lazy_app.dsn = "postgresql:///nothing?host=/nonexistent"
    with pytest.raises(DatabaseError, match="cannot connect"):
        lazy_app.dispatch_sync(Echo())
    lazy_app.dsn = dsn
    assert lazy_app.dispatch_sync(Echo()).created


def test_sixteen_threads_share_statements(lazy_app):
    with ThreadPoolExecutor(16) as pool:
        refs = list(pool.map(lambda _: lazy_app.dispatch_sync(Echo()), range(800)))
    assert len({ref.id for ref in refs}) == 800
    ((transactions,),) = lazy_app.call_sync(sql, lazy_app, "SELECT count(DISTINCT xmin::text) FROM queuety.live")
    assert transactions < 400


def test_a_def_route_uses_the_app_that_is_open_on_the_servers_loop(lazy_app):
    api = FastAPI(lifespan=lazy_app.lifespan())

    @api.get("/")
    def route():
        return [Echo("hello").dispatch_sync().result_sync(30), lazy_app.call_sync(loop_id)]

    @api.get("/loop")
    async def loop_id():
        return id(asyncio.get_running_loop())

    with TestClient(api) as client:
        assert client.get("/").json() == ["hello", client.get("/loop").json()]


@contextmanager
def blocking_connection(kind, dsn):
    """Yields the connection, and what commits or rolls it back."""
    engine = create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(dsn))
    connection = {
        "psycopg": lambda: psycopg.connect(dsn, row_factory=psycopg.rows.dict_row),
        "connection": engine.connect,
        "session": lambda: Session(engine),
        "binds": lambda: Session(binds={table("orders"): engine}),
        "scoped": lambda: scoped_session(sessionmaker(engine)),
    }[kind]()
    try:
        yield connection
    finally:
        connection.close()
        engine.dispose()


@pytest.mark.parametrize("kind", ["psycopg", "connection", "session", "binds", "scoped"])
def test_a_dispatch_commits_or_rolls_back_with_a_blocking_connection(lazy_app, dsn, kind):
    with blocking_connection(kind, dsn) as connection:
        for end, expected in (connection.rollback, 0), (connection.commit, 5):
            ref = lazy_app.dispatch_sync(Echo(AWKWARD), connection=connection, unique=True)
            lazy_app.dispatch_many_sync([Echo(), Echo()], connection=connection)
            lazy_app.dispatch_flow_sync(Batch([Echo(), Echo()]), connection=connection)
            assert pending(lazy_app) == 0
            end()
            assert pending(lazy_app) == expected
    assert lazy_app.call_sync(ref.info).payload == {"text": AWKWARD}


async def test_a_callers_commit_is_followed_so_that_workers_hear_of_it(app, dsn):
    with psycopg.connect(dsn) as connection:
        await to_thread(Echo().dispatch_sync, connection=connection)
        assert app.client.announcer._open
    await eventually(lambda: not app.client.announcer._open)


async def test_the_drivers_own_error_reaches_the_caller_and_an_async_connection_is_refused(app, dsn, connection):
    with psycopg.connect(dsn) as blocking:
        blocking.read_only = True
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            await to_thread(Echo().dispatch_sync, connection=blocking)
    with pytest.raises(TypeError, match=r"in blocking code.*not a asyncpg"):
        await to_thread(Echo().dispatch_sync, connection=connection)


def test_with_acquire_holds_its_slot_for_the_block(lazy_app):
    lock = ConcurrencyLimited(1, key="erp")
    with pytest.raises(ZeroDivisionError), lazy_app.acquire(lock):
        with pytest.raises(LimitTimeout), lazy_app.acquire(lock, timeout=0.1):
            pass
        raise ZeroDivisionError
    with lazy_app.acquire(lock, RateLimited(100, 60, key="tokens", cost=90), timeout=30) as permit:
        permit.settle("tokens", 10)
        with pytest.raises(LookupError):
            permit.settle("other", 1)
    with lazy_app.acquire(RateLimited(100, 60, key="tokens", cost=90), timeout=30) as permit:
        assert permit.started


def test_a_script_dispatches_through_its_only_app_before_and_after_forks(dsn, schema):
    source = """
        Noop().dispatch_sync()
        for _ in range(3):
            if os.fork() == 0:
                Noop().dispatch_sync()
                sys.exit()
            assert os.wait()[1] == 0
            Noop().dispatch_sync()
        print(app.call_sync(app.stats)["default"]["pending"])
    """
    assert run_script(source, dsn, schema) == "7\n"


def test_with_several_apps_a_job_does_not_guess(dsn, schema):
    source = """
        other = Queuety()
        try:
            Noop().dispatch_sync()
        except Exception as error:
            print(error)
    """
    assert "name one, as in `app.dispatch_sync(job)`" in run_script(source, dsn, schema)


def test_a_plain_test_runs_its_jobs_with_the_fixture(queuety):
    ref = Echo("later").dispatch_sync(delay=3600)
    queuety.call_sync(drain, queuety)
    assert ref.result_sync(30) == "later"


def test_a_stored_schedule_is_put_in_a_blocking_transaction(lazy_app, dsn):
    with psycopg.connect(dsn) as connection:
        for name, end in ("lost", connection.rollback), ("kept", connection.commit):
            lazy_app.call_sync(lazy_app.schedules.put, name, Echo(), every=3600, connection=connection)
            end()
    assert [lazy_app.call_sync(lazy_app.schedules.delete, name) for name in ("lost", "kept")] == [False, True]


def test_a_blocking_handler_keeps_its_result_type(tmp_path):
    (tmp_path / "typed.py").write_text(
        textwrap.dedent("""
            from typing import assert_type
            from queuety_async import Job, Permit, Queuety, acquire
            from queuety_async.middleware import RateLimited
            class Blocking(Job):
                def handle(self) -> int: return 1
                def failed(self, error: BaseException) -> None: ...
            class Async(Job):
                async def handle(self) -> str: return ""
            assert_type(Blocking().dispatch_sync().result_sync(), int)
            assert_type(Async().dispatch_sync().result_sync(), str)
            async def use(app: Queuety) -> None:
                assert_type(await (await app.dispatch(Async())).result(), str)
                assert_type(await (await app.dispatch_many([Blocking()]))[0].result(), int)
            with acquire(RateLimited(1, 1, key="api")) as permit:
                assert_type(permit, Permit)
        """)
    )
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir=.mypy_cache/sample", tmp_path / "typed.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout


def test_the_fake_records_the_blocking_forms_and_leaves_the_app_usable(lazy_app):
    with FakeQueue() as fake:
        Echo("one").dispatch_sync(queue="mail")
        lazy_app.dispatch_many_sync([Echo("two")])
        Chain([Echo("three")]).dispatch_sync()
        with acquire(RateLimited(1, 60, key="api")) as permit:
            permit.settle("api", 1)
    assert [job.text for job in fake.dispatched(Echo)] == ["one", "two", "three"]
    fake.assert_dispatched(Echo("one"), queue="mail")
    assert pending(lazy_app) == 0
