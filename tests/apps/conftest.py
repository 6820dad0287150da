import asyncpg
import pytest

from ..test_docs import empty_database  # noqa: F401


@pytest.fixture
async def connection(app, dsn):
    connection = await asyncpg.connect(dsn)
    yield connection
    connection.terminate()
