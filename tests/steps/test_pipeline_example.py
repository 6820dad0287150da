"""examples/llm_pipeline.py, as a user runs it, and under workers that are killed."""

import asyncio
import json
import os
import random
import subprocess
import sys
from collections import Counter

from ..support import EXECUTABLE, ROOT, eventually, has_counts, sql

PUBLISHED = "Published a summary of 200 paragraphs, with 200 vectors"
CONCURRENCY = 4


def test_the_example_runs(empty_database):
    command, env = [sys.executable, "examples/llm_pipeline.py"], os.environ | {"QUEUETY_DSN": empty_database}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=100)
    assert done.stdout.endswith(f"{PUBLISHED}\n"), done.stdout + done.stderr
    assert "waits for the signal 'approved'" in done.stdout


async def test_killed_at_random_points_it_repeats_only_calls_that_were_in_flight(app, workers, tmp_path):
    (bill := tmp_path / "bill").touch()
    path = os.pathsep.join(filter(None, [str(ROOT / "examples"), os.environ.get("PYTHONPATH")]))
    env = {"LLM_BILL": str(bill), "PYTHONPATH": path}

    def calls():
        return [tuple(json.loads(line)) for line in bill.read_text().split("\n")[:-1]]

    command = [
        EXECUTABLE,
        "dispatch",
        "llm_pipeline.Publish",
        '{"doc_id": 7}',
        "--dsn",
        app.dsn,
        "--schema",
        app.schema,
    ]
    subprocess.run(command, env=os.environ | env | {"QUEUETY_APP": "llm_pipeline"}, check=True, timeout=60)
    ref = app.job(1)
    await ref.signal("approved", True)

    # A call was in flight if it had been made, and its step had not been stored, when its worker died.
    in_flight, chance = 0, random.Random(15)
    for more_calls in 1, *(chance.randint(2, 45) for _ in range(3)):
        target = len(calls()) + more_calls
        worker = workers.spawn("--concurrency", str(CONCURRENCY), module="llm_pipeline", env=env)
        await eventually(lambda target=target: len(calls()) >= target, 60)
        await asyncio.sleep(chance.uniform(0, 0.06))
        worker.kill()
        await worker.exited()
        ((stored,),) = await sql(app, "SELECT count(*) FROM queuety.steps WHERE kind = 'run'")
        assert len(calls()) - stored - in_flight <= CONCURRENCY
        in_flight = len(calls()) - stored

    workers.spawn(module="llm_pipeline", env=env)
    assert await ref.result(90) == PUBLISHED
    await has_counts(app, completed=201)
    assert Counter(call for call, _ in {call[:2] for call in calls()}) == Counter(
        fetch=1, embed=200, complete=1, publish=1
    )
    assert len(calls()) - 203 <= in_flight
