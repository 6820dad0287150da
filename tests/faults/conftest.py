import pytest

from .rig import Proxy, Server


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
async def proxy(server):
    async with Proxy(server) as proxy:
        yield proxy
