"""The DSNs that people paste, passwords that rotate, and TLS."""

import asyncio
import shutil
import socket
import ssl
import subprocess
import traceback

import pytest

from queuety_async import ConfigurationError, DatabaseError, Queuety
from queuety_async.postgres.address import socket_of
from queuety_async.postgres.dsn import Dsn
from tests.rig import HOST, Proxy, Server
from tests.support import sql

PASSWORD = "[hunter2]+ x"
URL = f"postgresql://shop:{PASSWORD}@{HOST}:PORT/postgres"
ABOUT_ME = "SELECT current_user, current_setting('application_name')"


@pytest.fixture(scope="module")
def guarded():
    """A server that asks every role but `postgres` for a password."""
    server = Server()
    (server.folder / "data/pg_hba.conf").write_text("host all postgres all trust\nhost all all all scram-sha-256\n")

    async def create_role():
        async with Queuety(server.dsn) as app:
            await sql(app, f"CREATE ROLE shop LOGIN SUPERUSER PASSWORD '{PASSWORD}'")

    with server:
        asyncio.run(create_role())
        yield server


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """One file, with a self-signed certificate and its key."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    path = str(tmp_path_factory.mktemp("tls") / "server.pem")
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST}".split()
    subprocess.run(["openssl", *request, "-keyout", path, "-out", path], check=True, capture_output=True)
    return path


@pytest.fixture
async def secured(guarded, certificate):
    """A way to that server which insists on TLS. The embedded server is built without it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    async with Proxy(guarded, tls=context) as proxy:
        yield proxy


@pytest.fixture
def trusted(secured, certificate, monkeypatch):
    """The same, with its certificate among the system's."""
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    return secured


def app_at(server, dsn, **options):
    return Queuety(dsn.replace("PORT", str(server.port)), **options)


async def about(app):
    async with app:
        return tuple((await sql(app, ABOUT_ME))[0])


@pytest.mark.parametrize(
    "dsn",
    [
        URL,
        f"{URL}?ssl=require",
        f"{URL}?ssl=true&pgbouncer=true&connection_limit=1&schema=public",
        f"{URL}?sslmode=require&channel_binding=require",
        f"{URL}?sslrootcert=system&gssencmode=disable",
        f"{URL}?connect_timeout=10&keepalives=1&keepalives_idle=30&target_session_attrs=read-write",
        f"psql '{URL}?sslmode=require'",
        URL.replace("postgresql", "postgresql+asyncpg"),
        f"jdbc:postgresql://{HOST}:PORT/postgres?user=shop&password=%5Bhunter2%5D%2B%20x",
        f"postgresql://shop:{PASSWORD}@/postgres?host={HOST}:PORT",
        f"host={HOST} port = PORT dbname=postgres user=shop password='{PASSWORD}' sslmode=require",
        rf"host={HOST} port=PORT dbname=postgres user=shop password=[hunter2]+\ x",
    ],
)
async def test_a_pasted_dsn_connects(trusted, dsn):
    assert await about(app_at(trusted, dsn)) == ("shop", "queuety-async")


async def test_the_users_application_name_and_keepalives_are_kept(secured):
    async def idle(connection):
        return socket_of(connection).getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL)

    async with app_at(secured, f"{URL}?application_name=billing&keepalives_interval=17") as app:
        assert (await about(app))[1] == "billing"
        assert await app.db.run(idle) == 17


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("connect_timeout=soon", "connect_timeout"),
        ("sslmode=yes", "sslmode"),
        ("gssencmode=require", "gssencmode"),
        ("require_auth=gss", "require_auth"),
        ("colour=blue", "colour"),
        ("channel_binding=require", "channel_binding=require .* sslrootcert"),
        ("sslrootcert=system", "certificate verify failed"),
        ("sslmode=verify-full&sslrootcert=/no/such/file", "sslrootcert"),
    ],
)
async def test_an_option_that_cannot_be_met_is_named_and_the_password_is_not(secured, option, named):
    with pytest.raises((ConfigurationError, DatabaseError), match=named) as raised:
        await about(app_at(secured, f"{URL}?{option}"))
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("dsn", "place"),
    [
        ("postgresql://me:pw@[::1]:5433,two/shop", "[::1]:5433,two/shop"),
        ("postgresql://[::1]/shop", "[::1]/shop"),
        ("postgresql://%2Frun%2Fpg/shop", "/run/pg/shop"),
        ("host=one,two port=1 password='it\\'s'", "one:1,two:1"),
        ("postgresql://", "the default socket"),
    ],
)
def test_the_place_shown_has_the_hosts_and_the_database(dsn, place):
    assert Dsn(dsn).place == place


async def test_a_silent_first_host_is_passed_over_and_not_waited_for_again(guarded):
    async with Proxy(guarded) as silent:
        silent.stall()
        dsn = f"postgresql://postgres@{HOST}:{silent.port},{HOST}:PORT/postgres?connect_timeout=2"
        async with app_at(guarded, dsn) as app:
            tried = silent.held
            another = app.db.connection()
            await another.connect()
            another.close()
            assert silent.held == tried > 0


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_password_callback_is_asked_for_each_new_connection(guarded, secured, is_async):
    role, current = f"rotating_{is_async}".lower(), "first"

    async def fetch_token():
        return current

    password = fetch_token if is_async else lambda: current
    async with Queuety(guarded.dsn) as owner:
        await sql(owner, f"CREATE ROLE {role} LOGIN SUPERUSER PASSWORD 'first'")
        async with app_at(secured, URL.replace("shop", role), password=password) as app:
            await sql(owner, f"ALTER ROLE {role} PASSWORD 'second'")
            connection = app.db.connection()
            with pytest.raises(DatabaseError, match="password authentication failed"):
                await connection.connect()
            current = "second"
            await connection.connect()
            assert connection.is_connected
            connection.close()


async def test_a_password_callback_that_fails_is_a_failure_to_connect(secured):
    with pytest.raises(DatabaseError, match="the password callback raised KeyError"):
        await about(app_at(secured, URL, password=lambda: {}["token"]))
    with pytest.raises(ConfigurationError, match="must return a str, not a bytes"):
        await about(app_at(secured, URL, password=lambda: b"token"))


async def test_an_ssl_context_decides_whom_to_trust(secured, certificate):
    assert (await about(app_at(secured, URL, ssl=ssl.create_default_context(cafile=certificate))))[0] == "shop"
    with pytest.raises(DatabaseError, match="certificate verify failed"):
        await about(app_at(secured, URL, ssl=ssl.create_default_context()))
    with pytest.raises(TypeError, match=r"ssl\.SSLContext"):
        Queuety(ssl="require")
