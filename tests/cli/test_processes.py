import json
import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support import counts, eventually, has_counts

from .jobs import Echo, Flaky, Held


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture
async def family(app, workers, journal):
    """A parent and its two children, each in the middle of a job."""
    await app.dispatch_many([Held(), Held()])
    parent = workers.spawn("--processes", "2", "--concurrency", "1")
    children = [psutil.Process(entry["pid"]) for entry in await journal.wait("start", 2, timeout=60)]
    yield parent, children
    journal.release()


async def test_a_killed_child_is_replaced_and_keeps_its_index(app, family, journal):
    parent, children = family
    (first,) = journal("start", pid=children[0].pid)
    children[0].kill()
    again = (await journal.wait("start", 3, timeout=60))[-1]
    assert sorted(entry["index"] for entry in journal("start")[:2]) == ["0", "1"]
    assert again["index"] == first["index"] and again["pid"] != first["pid"]
    assert f"process {first['pid']} was killed by signal 9" in parent.log
    journal.release()
    await has_counts(app, completed=2)


async def test_children_finish_their_jobs_and_exit_when_the_parent_is_killed(app, family, journal):
    parent, children = family
    parent.kill()
    await eventually(lambda: parent.log.count("stopping") == 2)
    journal.release()
    await eventually(lambda: all(map(is_gone, children)))
    assert await counts(app) == {"completed": 2}


async def test_sigterm_to_every_process_at_once_is_still_graceful(app, family, journal):
    parent, children = family
    for child in children:
        child.terminate()
    await eventually(lambda: parent.log.count("stopping") == 2)
    parent.terminate()
    with pytest.raises(AssertionError):
        await parent.exited(timeout=1)
    journal.release()
    assert await parent.exited() == 0
    assert await counts(app) == {"completed": 2}


async def test_a_second_signal_returns_the_running_jobs_at_once(app, family):
    parent, children = family
    assert all(os.getpgid(child.pid) != os.getpgid(parent.pid) for child in children)
    parent.send_signal(signal.SIGINT)
    await eventually(lambda: parent.log.count("stopping") == 2)
    parent.send_signal(signal.SIGINT)
    await parent.exited(timeout=20)
    assert all(map(is_gone, children))
    await has_counts(app, pending=2)


async def test_several_processes_drain_and_log_nothing_but_json(app, cli):
    echo, flaky = await app.dispatch_many([Echo("two\nlines"), Flaky()])
    result = await cli("worker", "--processes", 2, "--drain", "--log-format", "json")
    records = [json.loads(line) for line in result.err.splitlines()]
    assert await counts(app) == {"completed": 1, "buried": 1}
    assert len({record["pid"] for record in records}) == 2
    outcomes = {(r["job_id"], r["attempt"]): r for r in records if "outcome" in r}
    assert outcomes[echo.id, 1].items() >= {"outcome": "completed", "job_name": "cli.Echo", "level": "info"}.items()
    assert "ValueError: boom" in outcomes[flaky.id, 2]["exception"]
    (own,) = [record for record in records if record["logger"] == "shop"]
    assert (own["message"], own["order"]) == ("echo two\nlines", 7)
