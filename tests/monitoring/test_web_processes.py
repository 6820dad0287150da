"""Metrics from a route, under a web server with several processes."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import httpx

from tests.support import ROOT, eventually, has_counts

from .test_metrics import Counted, Scrape

SITE = """
import os
from fastapi import FastAPI, Response
from prometheus_client import generate_latest
from queuety_async import Queuety, metrics
import tests.monitoring.test_metrics

app = Queuety(schema=os.environ["SCHEMA"])
metrics.instrument(app)
api = FastAPI(lifespan=app.lifespan(concurrency=1))

@api.get("/metrics")
def scrape():
    return Response(generate_latest(), headers={"pid": str(os.getpid())})
"""


async def test_every_process_of_uvicorn_reports_the_runs_of_all(app, journal, tmp_path):
    (tmp_path / "site_with_metrics.py").write_text(SITE)
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/metrics"
    options = ["--app-dir", tmp_path, "--workers", "2", "--fd", str(listener.fileno()), "--no-access-log"]
    server = subprocess.Popen(
        [sys.executable, "-m", "uvicorn", "site_with_metrics:api", *options],
        env=os.environ | {"QUEUETY_DSN": app.dsn, "SCHEMA": app.schema, "TMPDIR": str(tmp_path)},
        cwd=ROOT,
        pass_fds=[listener.fileno()],
        start_new_session=True,
    )
    readings = []

    async def both_report_everything():
        async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
            response = await http.get(url)
        samples = Scrape(response.text).samples
        runs = sum(sample.value for sample in samples if sample.name == "queuety_runs_total")
        timed = sum(sample.value for sample in samples if sample.name == "queuety_run_seconds_count")
        readings.append((response.headers["pid"], runs, timed))
        return len({pid for pid, *counted in readings if counted == [22, 22]}) == 2

    try:
        await app.dispatch_many([Counted("hold")] * 2)
        await has_counts(app, 60, processing=2)
        journal.release()
        await app.dispatch_many([Counted()] * 20)
        await eventually(both_report_everything, 60)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        listener.close()
    totals = [runs for _, runs, _ in readings]
    assert totals == sorted(totals)
