import asyncio

import pytest


@pytest.fixture
def state(app):
    app.state.starts, app.state.times, app.state.release = [], [], asyncio.Event()
    app.state.work = lambda job: app.state.release.wait() if job.tag == "held" else asyncio.sleep(0)
    return app.state
