from contextlib import ExitStack
from urllib.parse import quote

import asyncpg
import pytest

from tests.releases import make_release, running, unpack_released
from tests.rig import HOSTILE, PATIENT
from tests.support import ROOT


@pytest.fixture(scope="session")
def released_code(tmp_path_factory):
    return unpack_released(tmp_path_factory.mktemp("released"))


@pytest.fixture
def released(released_code, dsn, schema, journal, tmp_path):
    if HOSTILE:  # The released code depended on the server's defaults.
        dsn += f"&options={quote(f'{PATIENT} -c extra_float_digits=1')}"
    with running(released_code, dsn, schema, tmp_path) as release:
        yield release


@pytest.fixture
def current(dsn, schema, journal, tmp_path):
    with running(ROOT, dsn, schema, tmp_path) as release:
        yield release


@pytest.fixture
def made_up(dsn, schema, journal, tmp_path):
    """Makes a release up, from the arguments of `make_release`."""
    with ExitStack() as stack:

        def make(package_version, **changes):
            folder = make_release(tmp_path / package_version, package_version, **changes)
            return stack.enter_context(running(folder, dsn, schema, tmp_path))

        yield make


@pytest.fixture
async def db(dsn, schema):
    """A connection that, unlike `connection`, installs nothing."""
    db = await asyncpg.connect(dsn)
    yield db
    db.terminate()
