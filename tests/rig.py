"""Things to break: a private PostgreSQL server, a proxy that can stall, and PgBouncer, all on loopback."""

import asyncio
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import asyncpg
import psutil

from queuety_async.postgres.embedded.client import _find_postgres
from queuety_async.postgres.embedded.keeper import copy_programs

HOST = "127.0.0.1"
SSL_REQUEST = (8).to_bytes(4) + (80877103).to_bytes(4)
PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")

HOSTILE = bool(os.environ.get("QUEUETY_TEST_HOSTILE"))
"""Whether every server has the defaults below, and a publication of all tables in each database."""
HOSTILE_DEFAULTS = {
    "extra_float_digits": "-3",
    "default_transaction_isolation": "repeatable read",
    "statement_timeout": "500ms",
    "lock_timeout": "100ms",
    "idle_in_transaction_session_timeout": "1s",
    "idle_session_timeout": "3s",
    "search_path": '"no such schema"',
    "DateStyle": "SQL, DMY",
    "IntervalStyle": "sql_standard",
    "TimeZone": "Pacific/Chatham",
    "bytea_output": "escape",
}
PATIENT = " ".join(
    [r"-c default_transaction_isolation=read\ committed"]
    + [f"-c {name}=0" for name in HOSTILE_DEFAULTS if name.endswith("timeout")]
)
"""Start-up options that undo the timeouts and the isolation level, for a test's own connections."""


def dsn_at(port, user="postgres"):
    return f"postgresql://{user}@{HOST}:{port}/postgres?sslmode=disable"


def _reserve_port():
    """A bound socket that never listens. It keeps the port from others while its server is down."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((HOST, 0))
    return holder


class _Daemon:
    """A program with a folder and a port of its own. Root runs it as `nobody`, since it refuses root."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="queuety-rig-", dir="/tmp"))
        self._holder = _reserve_port()
        self.port = self._holder.getsockname()[1]
        self.dsn = dsn_at(self.port)
        self.process = None
        self._options = {"cwd": self.folder, "env": {"TZ": "UTC", "LC_ALL": "C"}}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        self._holder.close()
        shutil.rmtree(self.folder)

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def _launch(self, command, ready):
        with open(self.folder / "log", "a") as log:
            seen = self.log.count(ready)
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self._options)
        deadline = time.monotonic() + 120
        while self.log.count(ready) == seen:
            assert self.is_running and time.monotonic() < deadline, self.log[-3000:]
            time.sleep(0.01)

    def crash(self):
        """SIGKILL all of its processes, so that whatever they had not written is lost."""
        if not self.is_running:
            return
        parent = psutil.Process(self.process.pid)
        parent.suspend()
        children = parent.children(recursive=True)
        for process in (parent, *children):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                while child.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)


class Server(_Daemon):
    """`with Server(setting=value) as server`. Its methods block: from a busy loop, use `asyncio.to_thread`.

    The programs are those in the folder QUEUETY_TEST_PG_BIN, or else the embedded extra's.
    """

    def __init__(self, *, hostile=HOSTILE, **settings):
        super().__init__()
        self.settings = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": "", **settings}
        chosen = os.environ.get("QUEUETY_TEST_PG_BIN")
        self._bin = Path(chosen) if chosen else _find_postgres() / "bin"
        arguments = ["-D", "data", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        try:
            subprocess.run([self._bin / "postgres", "-V"], stdout=subprocess.DEVNULL, **self._options)
        except PermissionError:
            if chosen:
                raise
            self._bin = copy_programs(self._bin.parent, self.folder / "programs") / "bin"
        subprocess.run([self._bin / "initdb", *arguments], stdout=subprocess.DEVNULL, check=True, **self._options)
        if hostile:
            self._make_hostile()

    def _make_hostile(self):
        for database in "postgres", "template1":
            command = [self._bin / "postgres", "--single", "-D", "data", "-F", "--exit_on_error=on", database]
            script = b"CREATE PUBLICATION everything FOR ALL TABLES\n"
            subprocess.run(command, input=script, capture_output=True, check=True, **self._options)
        defaults = dict(HOSTILE_DEFAULTS)
        if int((self.folder / "data/PG_VERSION").read_text()) >= 17:
            defaults["transaction_timeout"] = "2s"
        with open(self.folder / "data/postgresql.conf", "a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in defaults.items())

    def start(self):
        """Return once it accepts connections. Changes to `settings` apply from here."""
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        self._launch([self._bin / "postgres", "-D", "data", *settings], "ready to accept connections")

    def stop(self):
        """A fast shutdown: it ends every session, and writes a checkpoint."""
        self.process.send_signal(signal.SIGINT)
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()


async def connect_patiently(*args, _connect=asyncpg.connect, **options):
    """A test's own connection, without a hostile server's timeouts and isolation level. Other defaults stay."""
    connection = await _connect(*args, **options)
    await connection.execute(
        """SELECT set_config(name, boot_val, false) FROM pg_settings WHERE source = 'configuration file'
           AND context = 'user' AND (name LIKE '%timeout' OR name = 'default_transaction_isolation')"""
    )
    return connection


class PgBouncer(_Daemon):
    """In front of `server`, in transaction mode unless its settings say otherwise."""

    def __init__(self, server, **settings):
        super().__init__()
        settings = {"pool_mode": "transaction", "default_pool_size": 3, "server_round_robin": 1, **settings}
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host={HOST} port={server.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\nauth_type = any\n"
            + "".join(f"{name} = {value}\n" for name, value in settings.items())
        )

    def start(self):
        self._launch([PGBOUNCER, "pgbouncer.ini"], "process up")


class Proxy:
    """`async with Proxy(server) as proxy` forwards `proxy.dsn` to the server, on the running loop.

    With `own_pid`, it greets clients with a process id of its own, as Neon's proxy does.
    With `tls`, a server's SSL context, it accepts only clients that ask for TLS.
    """

    def __init__(self, server, *, own_pid=False, tls=None):
        self._tls = tls
        self._own_pid = own_pid
        self._target = server.port
        self._requests, self._answers = asyncio.Event(), asyncio.Event()
        self._tasks = set()
        self._ends = {}
        self._severed = set()
        self.held = 0
        """How many reads are waiting for a stall to end."""
        self.resume()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._accept, HOST, 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        self.dsn = dsn_at(self.port)
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        await asyncio.gather(*self.drop(), return_exceptions=True)

    def stall(self, *, requests=True, answers=True):
        """Go silent, as a cut cable does: nothing passes, not even the news that one side has closed."""
        for stalled, flowing in (requests, self._requests), (answers, self._answers):
            if stalled:
                flowing.clear()

    def resume(self):
        """Deliver what was held, however late."""
        self._requests.set()
        self._answers.set()

    def sever(self, port):
        """Close only the client's side of the connection that the server sees coming from `port`."""
        client, server = self._ends[port]
        self._severed.add(server)
        client.close()

    def drop(self):
        """Close every connection on both sides, and lose what was held."""
        return [task for task in self._tasks if task.cancel()]

    def _accept(self, reader, writer):
        task = asyncio.create_task(self._serve(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _serve(self, client_reader, client_writer):
        with suppress(OSError):
            if self._tls:
                if await client_reader.read(8) != SSL_REQUEST:
                    return
                client_writer.write(b"S")
                await client_writer.start_tls(self._tls)
            server_reader, server_writer = await asyncio.open_connection(HOST, self._target)
            port = server_writer.get_extra_info("sockname")[1]
            self._ends[port] = client_writer, server_writer
            try:
                await asyncio.gather(
                    self._forward(client_reader, server_writer, self._requests),
                    self._answer(server_reader, client_writer),
                )
            finally:
                del self._ends[port]
                server_writer.close()

    async def _answer(self, reader, writer):
        with suppress(asyncio.IncompleteReadError):
            while self._own_pid:
                header = await reader.readexactly(5)
                body = await reader.readexactly(int.from_bytes(header[1:]) - 4)
                if header.startswith(b"K"):  # BackendKeyData, which begins with the process id.
                    writer.write(header + (1).to_bytes(4) + body[4:])
                    break
                writer.write(header + body)
        await self._forward(reader, writer, self._answers)

    async def _forward(self, reader, writer, flowing):
        while not writer.is_closing():
            data = b""
            with suppress(OSError):
                await writer.drain()
                data = await reader.read(65536)
            self.held += 1
            try:
                await flowing.wait()
            finally:
                self.held -= 1
            if data and not writer.is_closing():
                writer.write(data)
            elif writer in self._severed:
                await asyncio.Event().wait()
            else:
                writer.close()
