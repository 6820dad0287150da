"""What a worker logs."""

import json
import logging
import os
import re

import pytest

from queuety_async import Job

log = logging.getLogger("shop")

if os.environ.get("TEST_OWN_HANDLER"):
    logging.getLogger("queuety_async").addHandler(own := logging.StreamHandler())
    own.setFormatter(logging.Formatter("own: %(message)s"))


class Talks(Job, name='talks "é"'):
    def handle(self):
        log.info("hello")
        log.debug("hidden")


class Quiet(Job, name="quiet"):
    async def handle(self): ...


class Fails(Job, name="fails", max_attempts=2, backoff=0):
    tenant: str

    async def handle(self):
        raise ValueError(f"{self.tenant} \x1b[2J")


async def log_of(workers, *options, **more):
    process = workers.spawn("--drain", *options, **more)
    assert await process.exited(60) == 0
    return process.log


async def test_failures_have_their_exceptions_and_one_template(app, caplog):
    await app.dispatch_many([Fails("a"), Fails("b")], max_attempts=1)
    await app.worker().drain()
    first, second = [record for record in caplog.records if record.levelname == "ERROR"]
    assert first.msg == second.msg and first.getMessage() != second.getMessage()
    assert isinstance(first.exc_info[1], ValueError)
    assert "in handle" in caplog.text and "ValueError: a \\x1b[2J" in caplog.text


async def test_a_handlers_lines_appear_at_the_chosen_level_with_its_job(app, workers):
    await app.dispatch_many([Talks(), *[Quiet()] * 500])
    text = await log_of(workers)
    assert 'INFO [talks "é" #1] hello' in text and "hidden" not in text
    line = r"^\d{4}-\d\d-\d\d [\d:,]+ INFO quiet #(\d+) \(attempt 1\) completed in \d+\.\d ms$"
    assert sorted(map(int, re.findall(line, text, re.MULTILINE))) == list(range(2, 502))
    assert text.endswith("stopped\n")
    await Talks().dispatch()
    assert await log_of(workers, "--log-level", "warning") == ""


@pytest.mark.parametrize("env", [{}, {"TEST_OWN_HANDLER": "1"}])
async def test_json_lines_are_the_same_whether_or_not_records_are_made(app, workers, env):
    await app.dispatch_many([Talks(), Fails("a")])
    text = await log_of(workers, "--log-format", "json", env=env)
    assert ('own: talks "é" #1 (attempt 1) completed' in text) == bool(env)
    lines = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    hello, completed = [line for line in lines if line.get("job_id") == 1]
    assert (hello["message"], hello["job_name"], hello["logger"]) == ("hello", 'talks "é"', "shop")
    assert re.fullmatch(r'talks "é" #1 \(attempt 1\) completed in \d+\.\d ms', completed.pop("message"))
    assert completed.pop("time") and completed.pop("pid") and completed.pop("duration") > 0
    assert completed == {
        "level": "info",
        "logger": "queuety_async.jobs",
        "job_name": 'talks "é"',
        "job_id": 1,
        "queue": "default",
        "attempt": 1,
        "outcome": "completed",
    }
    assert ["in handle" in line["exception"] for line in lines if line.get("job_id") == 2] == [True, True]
