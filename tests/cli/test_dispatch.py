import asyncio
import os
import pty
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypedDict

import msgspec
import pydantic
import pytest

from queuety_async import Job
from queuety_async.cli.fields import read_job
from tests.support import EXECUTABLE, ROOT, counts, sql


async def test_one_job_is_stored_with_its_options(app, cli):
    options = "--queue", "orders", "--priority", "-3", "--max-attempts", "9", "--at", "2099-01-31T09:00Z"
    (stored,) = await cli.json("dispatch", "Order", '{"number": 7, "due": "2030-01-31"}', *options)
    info = await app.job(stored["id"]).info()
    assert (info.name, info.queue, info.priority, info.max_attempts) == ("cli.Order", "orders", -3, 9)
    assert info.payload == {"number": 7, "due": "2030-01-31", "lines": []}
    assert info.run_at == datetime(2099, 1, 31, 9, tzinfo=UTC)


async def test_json_lines_are_stored_in_order_however_the_file_was_saved(app, cli):
    lines = '\ufeff{"text": "ä\u2028"}\r\n\r\n  {"text": "b"}\r\n{"text": "b"}'
    stored = await cli.json("dispatch", "cli.Echo", "--unique", input=lines)
    assert [job["created"] for job in stored] == [True, True, False]
    assert [(await app.job(job["id"]).info()).payload["text"] for job in stored] == ["ä\u2028", "b", "b"]


async def test_a_terminal_gets_a_progress_bar(app):
    ours, theirs = pty.openpty()
    process = await asyncio.create_subprocess_exec(
        *(EXECUTABLE, "dispatch", "Echo", "--app", "tests.cli.jobs", "--dsn", app.dsn, "--schema", app.schema),
        stdin=asyncio.subprocess.PIPE,
        stderr=theirs,
        cwd=ROOT,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(theirs)
    shown = bytearray()

    def read():
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                shown.extend(data)

    await asyncio.gather(process.communicate(b"{}\n" * 100), asyncio.to_thread(read))
    assert b"Checking" in shown and b"100%" in shown
    assert await counts(app) == {"pending": 100}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"number": 2, "dew": "2030-01-31"}', "there is no field `dew`; the fields are: number, due, lines"),
        (b'{"number": 2, "lines": [{"sku": "a", "cont": 5}]}', "there is no field `lines.0.cont`"),
        (b'{"number": "2"}', "Expected `int`, got `str` - at `$.number`"),
        (b'{"number": 2, "number": 3}', "`number` is given twice"),
        (b'{"number": 2', "at column 13; expected one whole JSON object"),
        (b'[{"number": 2}]', "turns an array into lines"),
        (b'{"number": 2, "lines": [{"sku": "\xe4"}]}', "not UTF-8"),
        pytest.param(b'{"number": 2, "lines": [{"sku": "%b"}]}' % (b"x" * 2**21), "over the limit", id="too large"),
    ],
)
async def test_a_bad_line_is_named_and_nothing_is_stored(app, cli, line, cause):
    error = await cli.refuses("dispatch", "Order", input=b'{"number": 1}\n\n' + line + b'\n{"number": 4}\n')
    assert "line 3: " in error and cause in error
    assert await counts(app) == {}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("Nope {}", "the app defines: cli.Echo"),
        ("Echo", "standard input is empty"),
        ("Echo {} --at 2099-01-01", "must have a time zone"),
    ],
)
async def test_a_bad_dispatch_is_one_line(cli, arguments, cause):
    assert cause in await cli.refuses("dispatch", *arguments.split())


class Model(pydantic.BaseModel):
    size: int = pydantic.Field(1, alias="Size")


class Struct(msgspec.Struct, rename="pascal"):
    size: int = 1


class Typed(TypedDict, total=False):
    Size: int


class Nested(Job):
    model: Model | None = None
    struct: Struct | None = None
    typed: Typed | None = None
    by_id: dict[int, Struct] | None = None


@pytest.mark.parametrize("shape", ['{"model": %s}', '{"struct": %s}', '{"typed": %s}', '{"by_id": {"7": %s}}'])
def test_a_typo_is_refused_in_any_kind_of_nested_value(shape):
    assert read_job(Nested, (shape % '{"Size": 2}').encode()) != Nested()
    with pytest.raises(ValueError, match=r"there is no field `\S+\.Sise`"):
        read_job(Nested, (shape % '{"Sise": 2}').encode())


async def test_a_tenant_an_order_key_and_deadlines_are_stored_and_inspected(app, cli):
    options = "--tenant", "shop 7", "--in-order", "endpoint:{7}", "--retry-for", "3d", "--expires", "2099-01-31T09:00Z"
    (stored,) = await cli.json("dispatch", "Echo", "{}", *options, "--no-block-on-burial")
    info = await app.job(stored["id"]).info()
    assert (info.tenant, info.in_order, info.retry_for) == ("shop 7", "endpoint:{7}", 3 * 86_400)
    assert info.expires_at == datetime(2099, 1, 31, 9, tzinfo=UTC)
    assert await sql(app, "UPDATE queuety.live SET deferrals = 189 RETURNING block_on_burial") == [(False,)]
    shown = await cli("inspect", info.id)
    assert [shown.row(label)[1] for label in ("tenant", "in order", "deferrals", "attempts")] == [
        "shop 7",
        "endpoint:{7}",
        "189",
        "0",
    ]
    assert shown.row("retry for")[1].startswith("3") and shown.row("expires")[1].startswith("2099-01-31")


async def test_expires_may_be_a_duration_and_must_not_be_anything_else(app, cli):
    (stored,) = await cli.json("dispatch", "Echo", "{}", "--expires", "15m")
    info = await app.job(stored["id"]).info()
    assert (info.expires_at - info.created_at).total_seconds() == pytest.approx(900, abs=1)
    assert "is not a duration such as 15m, nor a time" in await cli.refuses("dispatch", "Echo", "--expires", "soon")
    assert "must have a time zone" in await cli.refuses("dispatch", "Echo", "--expires", "2099-01-31T09:00")
