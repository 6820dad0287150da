"""Commands use the database of the app that `worker` would run."""

import pytest

NO_SETTINGS = {"QUEUETY_DSN": "", "QUEUETY_APP": ""}


@pytest.fixture
def project(tmp_path, dsn, schema):
    def write(name):
        app = f"app = Queuety({dsn!r}, schema={schema!r})"
        (tmp_path / name).write_text(f"from queuety_async import Queuety\nprint('importing')\n{app}\n")
        return {"cwd": tmp_path, "env": NO_SETTINGS, "schema": False}

    return write


async def test_commands_fall_back_to_the_jobs_module(cli, project, schema):
    there = project("jobs.py")
    assert "is not installed" in (await cli.run("status", **there)).err
    assert schema in (await cli("migrate", **there)).out
    assert await cli.json("status", **there) == {}


async def test_app_names_another_module(cli, project):
    there = project("shop.py")
    await cli("worker", "--app", "shop:app", "--drain", **there)
    assert await cli.json("list", "--app", "shop", **there) == []
    assert "there is no module 'shpo'" in await cli.refuses("status", "--app", "shpo", **there)
    assert "no database was chosen" in await cli.refuses("status", **there)
    assert "name the module once" in await cli.refuses("worker", "shop", "--app", "shop", **there)


async def test_with_a_dsn_no_code_is_imported(cli, app, tmp_path):
    (tmp_path / "jobs.py").write_text("raise SystemExit('imported')")
    assert await cli.json("status", "--dsn", app.dsn, cwd=tmp_path, env=NO_SETTINGS) == {}
