"""queuety-async's pytest fixtures.

pytest loads this in every project that has the package installed. So it lives outside the package,
has no hooks, options or autouse fixtures, and imports the package only when a fixture is used.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from queuety_async import Queuety
    from queuety_async.testing import FakeQueue

try:
    from pytest_asyncio import fixture as asyncio_fixture
except ImportError:
    asyncio_fixture = pytest.fixture  # type: ignore[assignment]


@pytest.fixture
def fake_queue() -> Iterator[FakeQueue]:
    """Records what any app dispatches. It needs no database, and runs nothing."""
    from queuety_async.testing import FakeQueue

    with FakeQueue() as fake:
        yield fake


@pytest.fixture(scope="session")
def queuety_dsn(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """The server behind the `queuety` fixture: QUEUETY_TEST_DSN, or else an embedded one. Never QUEUETY_DSN."""
    if chosen := os.environ.get("QUEUETY_TEST_DSN"):
        yield chosen
        return
    from queuety_async.postgres.embedded import lease

    server = lease(str(tmp_path_factory.mktemp("postgres")))
    yield server.dsn
    server.close()


@pytest.fixture
def queuety_app() -> Queuety:
    """The app that the `queuety` fixture opens. Override it to return yours, with its middleware and hooks."""
    from queuety_async import Queuety

    return Queuety()


@pytest.fixture
def queuety(request: pytest.FixtureRequest, queuety_app: Queuety, queuety_dsn: str) -> Any:
    """An open app on a fresh schema, for an async test. `queuety_async.testing.drain` runs its jobs."""
    # Each async plugin runs its own kind of fixture, on the loop that it gives the test.
    return request.getfixturevalue("_queuety_anyio" if "anyio_backend" in request.fixturenames else "_queuety_asyncio")


async def _open(queuety_app: Queuety, queuety_dsn: str) -> AsyncIterator[Queuety]:
    from queuety_async.testing import fresh_schema

    async with fresh_schema(queuety_app, queuety_dsn) as app:
        yield app


@asyncio_fixture
async def _queuety_asyncio(queuety_app: Queuety, queuety_dsn: str) -> AsyncIterator[Queuety]:
    async for app in _open(queuety_app, queuety_dsn):
        yield app


_queuety_anyio = pytest.fixture(_open, name="_queuety_anyio")
