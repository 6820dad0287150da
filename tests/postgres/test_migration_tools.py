"""What `migrate --sql` prints, run by Alembic and Django just as the manual shows."""

import asyncio
import os
import re
import subprocess
import sys

import asyncpg
import pytest

from queuety_async import Queuety
from queuety_async.postgres.release import this_release
from queuety_async.postgres.statements import Sql
from tests.support import ROOT

from .jobs import Echo

ALEMBIC = """
import asyncio, os, asyncpg, psycopg, sqlalchemy
from alembic import context
from sqlalchemy.ext.asyncio import create_async_engine

def migrate(connection):
    context.configure(connection=connection, version_table_schema=os.environ["SCHEMA"])
    with context.begin_transaction():
        context.run_migrations()

async def migrate_async():
    settings = {"options": os.environ.get("PGOPTIONS", "")}
    connect = lambda: asyncpg.connect(os.environ["DSN"], server_settings=settings)
    engine = create_async_engine("postgresql+asyncpg://", async_creator=connect)
    async with engine.connect() as connection:
        await connection.run_sync(migrate)
    await engine.dispose()

if os.environ["DRIVER"] == "asyncpg":
    asyncio.run(migrate_async())
else:
    engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(os.environ["DSN"]))
    with engine.connect() as connection:
        migrate(connection)
"""
DJANGO = """
import os, psycopg.conninfo
options = psycopg.conninfo.conninfo_to_dict(os.environ["DSN"])
options["options"] = f"{os.environ.get('PGOPTIONS', '')} -csearch_path={os.environ['SCHEMA']}"
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}}
INSTALLED_APPS = ["shop"]
"""


def from_the_manual(word):
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/upgrading.md").read_text("utf-8"), re.M | re.S)
    (block,) = [block for block in blocks if word in block]
    return block


async def migrate_with(tool, script, folder, dsn, schema):
    if tool == "django":
        command = "django", "migrate", "--settings", "settings"
        files = {
            "settings.py": DJANGO,
            "shop/migrations/__init__.py": "",
            "shop/migrations/0001_initial.py": "from django.db.migrations import Migration",
            "shop/migrations/0002_queuety.py": from_the_manual("django"),
            "shop/migrations/0002_queuety.sql": script,
        }
    else:
        command = "alembic", "upgrade", "head"
        files = {
            "alembic.ini": "[alembic]\nscript_location = migrations",
            "migrations/env.py": ALEMBIC,
            "migrations/versions/queuety_2.py": from_the_manual("alembic"),
            "migrations/versions/queuety_2.sql": script,
        }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    env = os.environ | {"DSN": dsn, "SCHEMA": schema, "DRIVER": tool}
    done = await asyncio.to_thread(
        subprocess.run, [sys.executable, "-m", *command], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[:3000] + done.stderr[-3000:]


@pytest.fixture(params=["asyncpg", "psycopg", "django"])
def tool(request):
    if request.param == "django":
        request.getfixturevalue("django_runs_here")
    return request.param


@pytest.mark.parametrize("change", ["install", "upgrade"])
async def test_a_migration_tool_runs_the_script(tool, change, request, journal, tmp_path, db, dsn, schema):
    if change == "upgrade":
        await request.getfixturevalue("released").run("migrate")
    else:
        await db.execute(f"CREATE SCHEMA {schema}")
    await migrate_with(tool, Sql(schema).migration(int(change == "upgrade")), tmp_path, dsn, schema)

    async with Queuety(dsn, schema=schema, auto_migrate=False) as app:
        ref = await Echo("hello").dispatch()
        await app.worker().drain()
        assert await ref.result(30) == "hello"
    bodies = await db.fetch("SELECT prosrc FROM pg_proc WHERE pronamespace = $1::text::regnamespace", schema)
    written = Sql(schema).expand(this_release().definitions)
    assert [body for (body,) in bodies if body not in written] == []


async def test_the_script_leaves_the_callers_transaction_and_settings_as_they_were(db, schema):
    settings = "SELECT name, setting FROM pg_settings UNION ALL SELECT 'role', current_user ORDER BY 1"
    await db.execute("LOAD 'plpgsql'; BEGIN; SET LOCAL lock_timeout = '7s'; SET LOCAL search_path = mine, public")
    before = await db.fetch(settings)
    await db.execute(Sql(schema).migration())
    assert await db.fetch(settings) == before
    await db.execute("ROLLBACK")
    assert await db.fetchval("SELECT to_regnamespace($1)", schema) is None


async def test_a_script_says_when_it_was_printed_for_a_later_version(db, schema):
    with pytest.raises(asyncpg.RaiseError, match="print another with `queuety-async migrate --sql --from 0`"):
        await db.execute(Sql(schema).migration(1))


async def test_an_upgrade_refuses_a_transaction_whose_snapshot_could_hide_jobs(released, db, schema):
    await released.run("migrate")
    await db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    with pytest.raises(asyncpg.RaiseError, match="READ COMMITTED"):
        await db.execute(Sql(schema).migration())


async def test_the_script_starts_from_the_version_of_a_database_that_is_named(released, current, dsn, schema):
    await released.run("migrate")
    assert await current.run("migrate", "--sql", "--dsn", dsn) == Sql(schema).migration(1)
    assert await current.run("migrate", "--sql") == Sql(schema).migration(0)
