"""What happened, kept outside the database. Times are the wall clock's, which the server shares."""

import os
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import msgspec


@cache
def _file(suffix):
    return os.open(f"{os.environ['CHAOS_RECORD']}/{os.getpid()}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def append(suffix, entry):
    """The write is unbuffered, so that it survives a SIGKILL."""
    os.write(_file(suffix), msgspec.json.encode(entry) + b"\n")


def note(field, run, value):
    """Set one field of a `Run`."""
    append("record", (run.job.n, run.claim, run.attempt, field, value))


class Run(msgspec.Struct, gc=False):
    """One claim of a job. It has no start if a middleware stopped it, and no outcome if its worker died."""

    n: int
    claim: int
    attempt: int
    pid: int
    start: float | None = None
    end: float | None = None
    outcome: str | None = None


def read_runs(folder):
    """The runs of each job by its number, in the order of their claims."""
    runs = {}
    for path in folder.glob("*.record"):
        pid, text = int(path.stem), path.read_bytes()
        for n, claim, attempt, field, value in msgspec.json.Decoder().decode_lines(text[: text.rfind(b"\n") + 1]):
            setattr(runs.setdefault((n, claim, pid), Run(n, claim, attempt, pid)), field, value)
    by_job = defaultdict(list)
    for key in sorted(runs):
        by_job[key[0]].append(runs[key])
    return by_job


@dataclass
class Fault:
    """Use it with `with`, to time it. It `severs` if the worker loses a connection, or its life."""

    kind: str
    pid: int | None  # None for every worker
    severs: bool
    begin: float = 0
    end: float = float("inf")

    def __enter__(self):
        self.begin = time.time()

    def __exit__(self, *_):
        self.end = time.time()
