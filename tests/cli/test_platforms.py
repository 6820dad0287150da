"""Workers beside process pools, and on systems without POSIX's calls."""

import os
import subprocess
import sys

import anyio.to_process

from queuety_async import Job
from tests.support import ROOT

WITHOUT_POSIX = """
import asyncio, os, signal, sys
for name in "register_at_fork fork getuid geteuid killpg setsid getpgid".split():
    delattr(os, name)
for name in "SIGKILL SIGHUP SIGQUIT SIGUSR1 SIGALRM pthread_kill setitimer".split():
    delattr(signal, name)
sys.modules.update(dict.fromkeys("fcntl pwd grp resource termios uvloop".split()))
asyncio.SelectorEventLoop.add_signal_handler = None
from queuety_async.cli import main
main()
"""


class Power(Job, max_attempts=1):
    in_a_process: bool

    async def handle(self) -> int:
        return await anyio.to_process.run_sync(pow, 2, 10) if self.in_a_process else 2**10


async def test_a_job_may_use_a_process_pool_under_processes(app, workers):
    ref = await Power(in_a_process=True).dispatch()
    parent = workers.spawn("--processes", "1", "--drain")
    assert await ref.result(60) == 1024
    assert await parent.exited() == 0


async def test_a_worker_runs_without_the_calls_that_windows_lacks(app):
    ref = await Power(in_a_process=False).dispatch()
    command = [sys.executable, "-c", WITHOUT_POSIX, "worker", __name__, "--drain", "--schema", app.schema]
    ended = subprocess.run(command, cwd=ROOT, env=os.environ | {"QUEUETY_DSN": app.dsn}, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert await ref.result(30) == 1024


async def test_a_key_value_dsn_in_the_wrong_place_does_not_show_its_password(cli):
    error = await cli.refuses("status", "host=db password = 'my hunter2' user=me")
    assert "extra argument" in error and "hunter2" not in error
