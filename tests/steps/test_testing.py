"""What a project's own tests can do with steps, and what a type checker sees."""

import subprocess
import sys
from datetime import timedelta

import pytest

from queuety_async import Job, Progress, current_job, steps
from queuety_async.middleware import RateLimited
from queuety_async.testing import FakeRun, drain

from ..support import ROOT


class Double(Job):
    n: int

    async def handle(self) -> int:
        await steps.sleep("think", 3600)
        return 2 * self.n


async def fetch() -> tuple[int, int]:
    current_job().settle("api", 1)
    return 1, 2


class Order(Job):
    async def handle(self):
        numbers = await steps.run("fetch", fetch, middleware=[RateLimited(1, 600, "api")])
        await steps.run("again", fetch, middleware=[RateLimited(1, 600, "api")])
        await steps.sleep("cool off", timedelta(days=1))
        doubled = await steps.gather("double", [Double(n) for n in numbers])
        current_job().progress(1, 2)
        try:
            return [doubled, await steps.wait_for("approved", timedelta(days=3))]
        except TimeoutError:
            return [doubled, "timed out"]


async def test_drain_skips_sleeps_and_returns_when_all_wait_for_signals(app):
    approved, ignored = await app.dispatch_many([Order(), Order()])
    await drain(app)
    assert {(await ref.info()).reason for ref in (approved, ignored)} == {"waits for the signal 'approved'"}
    await approved.signal("approved", True)
    await drain(app)
    assert ((await approved.info()).result, (await ignored.info()).status) == ([[2, 4], True], "waiting")
    await drain(app, time_out_signals=True)
    assert (await ignored.info()).result == [[2, 4], "timed out"]


async def test_a_handler_runs_with_no_database():
    run = FakeRun(Order(), signals={"approved": True})
    assert await run.run() == [[2, 4], True]
    assert run.steps == {"fetch": (1, 2), "again": (1, 2), "double": [2, 4]}
    assert (run.sleeps, run.children) == ({"cool off": 86_400}, [Double(1), Double(2)])
    assert (run.reports, run.settled) == ([Progress(1, 2)], {"api": 1})


async def test_a_fake_run_takes_given_steps_as_done_and_times_out_other_signals():
    assert await FakeRun(Order(), steps={"fetch": (5, 6)}).run() == [[10, 12], "timed out"]


class Endless(Job):
    async def handle(self):
        await steps.wait_for("never")


async def test_a_fake_run_says_which_signal_it_lacks():
    with pytest.raises(AssertionError, match="for ever for the signal 'never'"):
        await FakeRun(Endless()).run()


TYPED = """
from typing import assert_type
from queuety_async import Job, steps

async def fetch(id: int) -> str: return ""
def count(text: str) -> int: return 0

class Embed(Job):
    async def handle(self) -> list[float]: return []

async def handle() -> None:
    assert_type(await steps.run("a", fetch, 1), str)
    assert_type(await steps.run("b", count, ""), int)
    assert_type(await steps.gather("c", [Embed()]), list[list[float]])
    assert_type(await steps.call("d", Embed()), list[float])
    await steps.run("e", fetch, "one")  # type: ignore[arg-type]
"""


def test_types_flow_through_steps_under_strict_mypy(tmp_path):
    (program := tmp_path / "typed.py").write_text(TYPED)
    done = subprocess.run([sys.executable, "-m", "mypy", "--strict", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
