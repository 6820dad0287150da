import pytest

from queuety_async import Queuety


@pytest.fixture
def lazy_app(dsn, schema):
    """An app that nothing has opened."""
    app = Queuety(dsn, schema=schema)
    yield app
    app.close_sync()
