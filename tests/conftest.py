import os
import uuid

import asyncpg
import pytest

from queuety_async import Queuety
from queuety_async.postgres.embedded import lease

from .support import Journal, Workers


@pytest.fixture(scope="session")
def dsn(tmp_path_factory):
    """QUEUETY_TEST_DSN points the suite at any server. Otherwise each test process has an embedded one."""
    if chosen := os.environ.get("QUEUETY_TEST_DSN"):
        yield chosen
        return
    server = lease(str(tmp_path_factory.mktemp("postgres")))
    yield server.dsn
    server.close()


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
