import asyncpg
import pytest


@pytest.fixture
async def connection(app, dsn):
    connection = await asyncpg.connect(dsn)
    yield connection
    connection.terminate()
