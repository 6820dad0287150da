import asyncio

import pytest

from queuety_async.postgres.connection import Connection


@pytest.fixture
def release(app):
    app.state.release = asyncio.Event()
    return app.state.release


@pytest.fixture
def statements(monkeypatch):
    """The arguments of each statement that a worker sends for its jobs."""
    sent, call = [], Connection.call

    def note_and_call(self, procedure, arguments):
        sent.append(arguments)
        return call(self, procedure, arguments)

    monkeypatch.setattr(Connection, "call", note_and_call)
    return sent
