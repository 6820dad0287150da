import os
import re
import sys
import uuid
from functools import partial
from urllib.parse import urlsplit

import asyncpg
import pytest

from queuety_async import Queuety
from queuety_async.admin import Admin

from .rig import HOSTILE, PATIENT, Proxy, Server, connect_patiently
from .support import Journal, Workers

if HOSTILE:

    @pytest.fixture(scope="session")
    def queuety_dsn():
        with Server(max_connections=300) as server:
            yield server.dsn

    def _connect(*args, _plain=asyncpg.connect, **options):
        is_the_products = sys._getframe(1).f_globals["__name__"].startswith("queuety_async.")
        return (_plain if is_the_products else connect_patiently)(*args, **options)

    # Connections that tests open may wait as long as they like. The product's must see to that themselves.
    asyncpg.connect = _connect
    asyncpg.create_pool = partial(asyncpg.create_pool, server_settings={"options": PATIENT})
    os.environ["PGOPTIONS"] = PATIENT  # psycopg reads this, and asyncpg does not.


@pytest.fixture(scope="session")
def dsn(queuety_dsn):
    """QUEUETY_TEST_DSN points the suite at any server. Otherwise each test process has an embedded one."""
    return queuety_dsn


@pytest.fixture(autouse=True)
def _no_ambient_settings(monkeypatch):
    for name in ("QUEUETY_DSN", "QUEUETY_DIRECT_DSN", "QUEUETY_APP"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
async def schema(dsn):
    name = f"test_{uuid.uuid4().hex[:12]}"
    yield name
    connection = await asyncpg.connect(dsn)
    await connection.execute(f"DROP SCHEMA IF EXISTS {name} CASCADE")
    await connection.close()


@pytest.fixture
async def empty_database(dsn):
    name = f"test_{uuid.uuid4().hex[:12]}"
    connection = await asyncpg.connect(dsn)
    await connection.execute(f"CREATE DATABASE {name}")
    yield urlsplit(dsn)._replace(path=f"/{name}").geturl()
    await connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
    await connection.close()


@pytest.fixture
async def users_database(empty_database):
    """An empty database in which a user's program can also keep tables of its own, through any driver."""
    address = urlsplit(empty_database)
    connection = await asyncpg.connect(empty_database)
    for setting in "search_path = public", "DateStyle = ISO":
        await connection.execute(f"ALTER DATABASE {address.path[1:]} SET {setting}")
    await connection.close()
    return address._replace(query=re.sub("sslmode=disable&?", "", address.query)).geturl()


@pytest.fixture
async def django_runs_here(dsn):
    from django.db.backends.postgresql.features import DatabaseFeatures

    connection = await asyncpg.connect(dsn)
    major = connection.get_server_version().major
    await connection.close()
    if (major,) < DatabaseFeatures.minimum_database_version:
        pytest.skip(f"this Django does not support PostgreSQL {major}")


@pytest.fixture
async def app(dsn, schema):
    async with Queuety(dsn, schema=schema) as app:
        yield app


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_JOURNAL", str(tmp_path / "journal"))
    return Journal(tmp_path / "journal")


@pytest.fixture
def workers(app, journal, request, tmp_path):
    workers = Workers(app, request.module.__name__, tmp_path)
    yield workers
    workers.stop()


@pytest.fixture
def admin(app):
    return Admin(app)


@pytest.fixture
async def connection(app, dsn):
    connection = await asyncpg.connect(dsn)
    yield connection
    connection.terminate()


@pytest.fixture
def server():
    """A PostgreSQL server of the test's own, which it may stop or crash."""
    with Server() as server:
        yield server


@pytest.fixture
async def proxy(server):
    async with Proxy(server) as proxy:
        yield proxy
