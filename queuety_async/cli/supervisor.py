"""`worker --processes N`: a parent that runs the same command N times, and keeps each child alive.

Each child holds one end of a socket. It writes to it once it has started, and stops when the other end closes,
which the kernel sees to however the parent dies. The parent never imports the user's code.
"""

from __future__ import annotations

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any, Self

import click

from ..worker import Worker
from .process import OUTDATED, OVERTIME, OVERTIME_WHEN_HURRIED

log = logging.getLogger("queuety_async")

_SOCKET = "QUEUETY_SUPERVISOR_FD"
MAX_RESTART_DELAY = 5.0


class Child:
    """One of the N places, and the process that now fills it."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._false_starts = 0
        self.restart_at: float | None = None
        self.start()

    def start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self.restart_at = None
        with theirs:
            # In a group of its own, since Ctrl-C would otherwise reach it twice.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "queuety_async", *sys.argv[1:]],
                stdin=subprocess.DEVNULL,
                env={**os.environ, _SOCKET: str(theirs.fileno()), "QUEUETY_PROCESS_INDEX": str(self._index)},
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def has_started(self) -> bool:
        with suppress(BlockingIOError):
            return bool(self._socket.recv(1, socket.MSG_PEEK))
        return False

    def close(self) -> None:
        self._socket.close()

    def keep_alive(self) -> None:
        if self.restart_at is None and (status := self.process.poll()) is not None and status != OUTDATED:
            self._false_starts = 0 if self.has_started() else min(self._false_starts + 1, 10)
            self._socket.close()
            delay = min(0.25 * 2**self._false_starts, MAX_RESTART_DELAY)
            self.restart_at = time.monotonic() + delay
            cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            log.warning("process %d %s; restarting it in %g s", self.process.pid, cause, delay)
        if self.restart_at is not None and time.monotonic() >= self.restart_at:
            self.start()


def supervise(count: int, *, drain: bool, shutdown_grace: float) -> int:
    """Returns the exit status. As in one worker, the first signal stops it gracefully and the second at once."""
    signals = catch_signals("--processes")

    # The first goes alone, so that a bad module or DSN is reported once, and ends the command.
    children = [first := Child(0)]
    while not signals and not first.has_started():
        if (status := first.process.poll()) is not None and not first.has_started():
            return status if status > 0 else 1
        time.sleep(0.02)
    if not signals:
        children += map(Child, range(1, count))

    while not signals:
        children = [child for child in children if not (drain and child.process.poll() == 0)]
        if not children:
            return 0
        if any(child.process.poll() == OUTDATED for child in children):
            stop_children(children, signals, shutdown_grace)
            return OUTDATED
        for child in children:
            child.keep_alive()
        time.sleep(0.05)
    return stop_children(children, signals, shutdown_grace)


def catch_signals(option: str) -> list[int]:
    """Returns a list, to which each SIGTERM and Ctrl-C is added. `option` is what asked for a parent."""
    if os.name != "posix":
        raise click.ClickException(f"{option} needs Linux or macOS: start and stop each worker yourself instead")
    signals: list[int] = []
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda number, _: signals.append(number))
    return signals


def stop_children(children: list[Child], signals: list[int], grace: float) -> int:
    """Returns the exit status."""
    processes = [child.process for child in children if child.restart_at is None]
    steps = (signal.SIGTERM, grace + OVERTIME + 1), (signal.SIGINT, OVERTIME_WHEN_HURRIED + 1), (signal.SIGKILL, 5)
    for number, wait in steps:
        for process in processes:
            process.send_signal(number)
        deadline = time.monotonic() + wait
        while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
            if number == signal.SIGTERM and len(signals) > 1:
                break
            time.sleep(0.02)
    for child in children:
        child.close()
    # A child that is still importing has no handler yet, and no job to lose.
    return int(any(process.returncode not in (0, -signal.SIGTERM) for process in processes))


def attach_to_supervisor() -> socket.socket | None:
    """In a child, return its end of the socket, and stop this process when the parent has gone."""
    if _SOCKET not in os.environ:
        return None
    parent = socket.socket(fileno=int(os.environ.pop(_SOCKET)))
    parent.set_inheritable(False)

    def watch() -> None:
        with suppress(OSError):
            parent.recv(1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="queuety-parent", daemon=True).start()
    return parent


class SupervisedWorker(Worker):
    def __init__(self, parent: socket.socket, *settings: Any) -> None:
        super().__init__(*settings)
        self._parent = parent

    async def __aenter__(self) -> Self:
        # systemd sends SIGTERM to every process, and so does the parent. Only the parent's SIGINT means hurry.
        stop: Any = signal.getsignal(signal.SIGTERM)

        def stop_once(*args: object) -> None:
            signal.signal(signal.SIGTERM, lambda *_: None)
            stop(*args)

        signal.signal(signal.SIGTERM, stop_once)
        await super().__aenter__()
        with suppress(OSError):
            self._parent.send(b".")
        return self
