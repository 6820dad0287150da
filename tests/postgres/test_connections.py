"""Deadlines, retries, session settings, and what is made of a pooler."""

import asyncio
import time
from contextlib import closing, contextmanager

import asyncpg
import pytest

from queuety_async import DatabaseError
from queuety_async.postgres import poolers
from queuety_async.postgres.database import CONFLICT_RETRIES, Database
from queuety_async.postgres.statements import Sql
from tests.rig import HOSTILE_DEFAULTS, PGBOUNCER, PgBouncer, Proxy, Server

needs_pgbouncer = pytest.mark.skipif(PGBOUNCER is None, reason="pgbouncer is not installed")


@pytest.fixture(scope="module")
def hostile():
    with Server(hostile=True, idle_session_timeout="1min", synchronous_commit="off") as server:
        yield server


def database(dsn):
    return closing(Database(Sql("queuety"), dsn))


async def value(db, text):
    return await db.run(lambda connection: connection.fetchval(text))


@contextmanager
def slow_loop(seconds_a_turn):
    loop = asyncio.get_running_loop()

    def compute():
        nonlocal turn
        time.sleep(seconds_a_turn)
        turn = loop.call_soon(compute)

    turn = loop.call_soon(compute)
    yield
    turn.cancel()


async def test_a_slow_event_loop_times_out_neither_connecting_nor_a_statement(hostile):
    with database(f"{hostile.dsn}&connect_timeout=2") as db, slow_loop(0.5):
        assert await db.run(lambda connection: connection.fetchval("SELECT $1::int", 7), timeout=1) == 7


@pytest.mark.parametrize("seconds_a_turn", [0, 0.2])
async def test_a_silent_server_times_out_however_slow_the_loop(hostile, seconds_a_turn):
    async with Proxy(hostile) as proxy:
        with database(proxy.dsn) as db, closing(db.connection()) as connection:
            await connection.connect()
            proxy.stall()
            started = time.monotonic()
            with slow_loop(seconds_a_turn), pytest.raises(DatabaseError, match=r"no answer in 0\.5 s") as raised:
                await connection.fetch("backend_pid", timeout=0.5)
            assert time.monotonic() - started >= 0.49
            assert raised.value.may_have_committed and not connection.is_connected


async def test_connect_opens_at_once_and_a_slow_statement_does_not_raise_the_round_trip(hostile):
    with database(hostile.dsn) as db, closing(db.connection()) as connection:
        await connection.connect()
        first = connection.round_trip
        assert connection.is_connected and first > 0
        await connection.run(lambda driver: driver.execute("SELECT pg_sleep($1)", first + 0.05))
        assert connection.round_trip == first


async def test_connect_raises_where_there_is_no_server(tmp_path):
    with database(f"host={tmp_path}") as db, pytest.raises(DatabaseError, match="cannot connect"):
        await db.connection().connect()


@pytest.mark.parametrize(("sqlstate", "calls"), [("40P01", 3), ("40001", 3), ("23505", 1)])
async def test_only_a_deadlock_or_a_serialization_failure_is_retried(hostile, sqlstate, calls):
    made = 0

    async def work(connection, failures=2):
        nonlocal made
        made += 1
        if made <= failures:
            await connection.execute(f"DO $$ BEGIN RAISE SQLSTATE '{sqlstate}'; END $$")

    with database(hostile.dsn) as db:
        await asyncio.gather(db.run(work), return_exceptions=True)
        assert made == calls
        made = 0
        with pytest.raises(DatabaseError) as raised:
            await db.run(lambda connection: work(connection, 100))
        assert (raised.value.sqlstate, made) == (sqlstate, 1 if calls == 1 else CONFLICT_RETRIES + 1)


async def test_a_session_keeps_none_of_a_servers_hostile_defaults(hostile):
    with database(hostile.dsn) as db:
        found = dict(await db.run(lambda connection: connection.fetch("SELECT name, setting FROM pg_settings")))
        assert [name for name in HOSTILE_DEFAULTS if await value(db, f"SHOW {name}") == HOSTILE_DEFAULTS[name]] == []
        assert await value(db, "SELECT (0.1::float8 + 0.2)::text") == "0.30000000000000004"
    assert {found.get(f"{kind}_timeout", "0") for kind in ("statement", "lock", "transaction", "idle_session")} == {"0"}
    assert (found["default_transaction_isolation"], found["synchronous_commit"]) == ("read committed", "on")


async def test_settings_in_the_dsn_are_kept_apart_from_the_isolation_level(hostile):
    options = "lock_timeout=7s&options=-c%20statement_timeout%3D8s&default_transaction_isolation=serializable"
    with database(f"{hostile.dsn}&{options}") as db:
        found = [await value(db, f"SHOW {n}") for n in ("lock_timeout", "statement_timeout", "transaction_isolation")]
    assert found == ["7s", "8s", "read committed"]


@needs_pgbouncer
@pytest.mark.parametrize(
    ("settings", "pooled"),
    [
        ({}, True),
        ({"server_round_robin": 0}, True),
        ({"default_pool_size": 1}, True),
        ({"pool_mode": "statement"}, True),
        ({"pool_mode": "session"}, False),
    ],
)
async def test_a_pooler_is_judged_by_whether_sessions_last(hostile, settings, pooled):
    with PgBouncer(hostile, **settings) as pooler, database(pooler.dsn) as db, closing(db.connection()) as connection:
        await connection.run(lambda _: asyncio.sleep(0))
        assert db.address.pooled is pooled


@needs_pgbouncer
async def test_a_transaction_pooler_that_always_hands_back_the_same_backend_is_not_taken_for_a_session(hostile):
    # Each pooler has one backend, so each client sees a steady one of its own.
    with PgBouncer(hostile, default_pool_size=1) as one, PgBouncer(hostile, default_pool_size=1) as other:
        pair = [await asyncpg.connect(pooler.dsn, statement_cache_size=0) for pooler in (one, other)]
        with pytest.raises(TimeoutError):
            await poolers.shares_backends(*pair, Sql("queuety"))
        for connection in pair:
            connection.terminate()


@needs_pgbouncer
async def test_a_session_pooler_with_no_room_for_the_test_still_serves_statements(hostile):
    with (
        PgBouncer(hostile, pool_mode="session", default_pool_size=1) as pooler,
        database(f"{pooler.dsn}&connect_timeout=2") as db,
    ):
        assert await value(db, "SELECT 1") == 1
        assert db.address.pooled


@needs_pgbouncer
async def test_through_a_pooler_each_transaction_overrides_harmful_defaults_and_leaves_them_for_others(hostile):
    settings = "SELECT current_setting('transaction_isolation') || ' ' || current_setting('synchronous_commit')"

    async def work(connection):
        found = [await connection.fetchval(settings)]
        await connection.execute("SELECT pg_sleep(0.6)")
        with pytest.raises(asyncpg.DivisionByZeroError):
            await connection.fetch("SELECT 1 / 0")
        async with connection.transaction():
            found.append(await connection.fetchval(settings))
        await connection.execute("CREATE PROCEDURE public.commits(n int) LANGUAGE plpgsql AS 'BEGIN COMMIT; END'")
        await connection.fetch("CALL public.commits($1)", 1)
        assert not connection.is_in_transaction()
        return found

    with PgBouncer(hostile, default_pool_size=1) as pooler, database(pooler.dsn) as db:
        assert await db.run(work) == ["read committed on"] * 2
        neighbour = await asyncpg.connect(pooler.dsn, statement_cache_size=0)
        assert await neighbour.fetchval("SHOW synchronous_commit") == "off"
        await neighbour.close()


@needs_pgbouncer
async def test_through_a_pooler_harmless_defaults_cost_no_extra_statement():
    with Server(hostile=False, log_statement="all") as server, PgBouncer(server) as pooler, database(pooler.dsn) as db:
        assert await value(db, "SHOW transaction_isolation") == "read committed"
        assert "BEGIN" not in server.log
