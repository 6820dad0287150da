"""`worker --reload`."""

from queuety_async import Job
from tests.support import WorkerProcess, eventually

SOURCE = """
from queuety_async import Job
class Version(Job, name="version"):
    def handle(self): return {}
"""


class Version(Job, name="version"):
    def handle(self): ...


async def test_the_worker_restarts_on_a_change_and_outlives_a_syntax_error(app, tmp_path):
    module = tmp_path / "jobs.py"
    module.write_text(SOURCE.format("1"))
    arguments = ["--reload", "--dsn", app.dsn, "--schema", app.schema]
    parent = WorkerProcess(arguments, tmp_path / "log", cwd=tmp_path)
    try:
        assert await (await Version().dispatch()).result(60) == 1
        module.write_text(SOURCE.format("(("))
        await eventually(lambda: "SyntaxError" in parent.log)
        module.write_text(SOURCE.format("222"))
        assert await (await Version().dispatch()).result(60) == 222
        parent.terminate()
        assert await parent.exited() == 0
        assert "jobs.py changed; restarting" in parent.log
    finally:
        parent.kill()
