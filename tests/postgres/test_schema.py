"""Rules that hold for the whole schema, and sequences that have fallen behind it."""

import re

import pytest

from queuety_async import Batch, ConfigurationError, Queuety
from queuety_async.postgres.release import this_release
from tests.support import counts, sql

from .jobs import Echo

RELATIONS = "FROM pg_class c WHERE relnamespace = $1::text::regnamespace"


async def test_no_function_or_type_has_the_name_of_a_table(app):
    """A statement that named such a table would get a digest added to the name."""
    relations = await sql(app, f"SELECT relname {RELATIONS} AND relkind <> 'c'", app.schema)
    assert {"live", "jobs"} < (names := {name for (name,) in relations})
    assert names & this_release().names == set()


def test_no_name_is_so_long_that_postgresql_would_cut_its_digest_off():
    release = this_release()
    assert [name for name in release.names if len(f"{name}_{release.digest}") > 63] == []


async def test_every_logged_table_can_be_replicated(app):
    tables = await sql(
        app,
        f"""SELECT relname, relreplident = 'f' OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
            {RELATIONS} AND relkind = 'r' AND relpersistence = 'p'""",
        app.schema,
    )
    assert len(tables) > 10
    assert [name for name, has_identity in tables if not has_identity] == []


async def test_an_install_leaves_the_users_functions_in_its_schema_alone(db, dsn, schema):
    await db.execute(f"CREATE SCHEMA {schema}; CREATE FUNCTION {schema}.after(float8) RETURNS int RETURN 7")
    async with Queuety(dsn, schema=schema):
        assert await db.fetchval(f"SELECT {schema}.after(0)") == 7


async def run_a_batch(app):
    batch = await Batch([Echo("a"), Echo("b")]).dispatch()
    await app.worker().drain()
    assert (await batch.info()).completed == 2


async def test_sequences_that_were_left_behind_are_repaired_at_start(app, journal, dsn, schema):
    await run_a_batch(app)
    for (sequence,) in await sql(app, f"SELECT oid::regclass::text {RELATIONS} AND relkind = 'S'", schema):
        await sql(app, f"ALTER SEQUENCE {sequence} RESTART")
    async with Queuety(dsn, schema=schema, auto_migrate=False) as moved:
        await run_a_batch(moved)
    assert await counts(app) == {"completed": 4}


async def test_ids_that_have_been_reused_are_refused_at_start_with_the_cure(app, journal, db, dsn, schema):
    await app.dispatch_many([Echo("a"), Echo("b")])
    await app.worker().drain()
    await sql(app, "SELECT setval('queuety.live_id_seq', coalesce(max(id), 0) + 1, false) FROM queuety.live")
    ref = await Echo("reused").dispatch()
    for _ in range(2):
        with pytest.raises(ConfigurationError, match="ids of finished ones, such as 1") as raised:
            await Queuety(dsn, schema=schema).__aenter__()
    await db.execute(re.search("DELETE .*", str(raised.value))[0])
    async with Queuety(dsn, schema=schema) as repaired:
        assert (await Echo("next").dispatch()).id == 3
        await repaired.worker().drain()
    assert await ref.result(30) == "reused"
