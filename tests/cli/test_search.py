"""Finding jobs, grouping their errors, and acting on what a filter matches."""

import asyncio
import shlex

import pytest
from click.testing import CliRunner

from queuety_async import Batch, Chain
from queuety_async.admin import search
from queuety_async.cli import main
from queuety_async.cli import search as search_commands
from tests.support import counts

from .jobs import Echo, Flaky, Line, Order


async def test_list_finds_by_field_text_and_id_and_counts(app, cli):
    wanted = await Order(7, lines=[Line("B-2")]).dispatch(tenant="acme")
    other, echo = await Order(8, lines=[Line("B-2")]).dispatch(), await Echo("Hello").dispatch()

    async def ids(*arguments):
        return [job["id"] for job in await cli.json("list", *arguments)]

    assert await ids("--where", "sku=B-2", "--name-contains", "ORDER", "--since", "1h") == [other.id, wanted.id]
    assert await ids("-w", "lines.sku=B-2", "--tenant", "acme", "-s", "unfinished") == [wanted.id]
    assert await ids("hello") == await ids(echo.id) == [echo.id]
    assert (await cli("list", "--text", "b-2", "--count")).out == "2\n"
    assert (await cli("list", "b-2", "--limit", 1)).err == f"2 jobs match. There are more: add --before {other.id}\n"


async def test_a_payload_search_says_how_far_it_looked_and_goes_on(app, monkeypatch):
    monkeypatch.setattr(search, "FIRST_STRETCHES", (4, 4))
    monkeypatch.setattr(search_commands, "PAYLOAD_SEARCH_TIME", 0)
    await app.dispatch_many([Order(n) for n in range(15)])

    async def run(*more):
        arguments = ["list", "--where", "number=2", "--dsn", app.dsn, "--schema", app.schema, *more]
        return await asyncio.to_thread(CliRunner().invoke, main, arguments)

    first = await run()
    assert first.stdout == "No job matches so far.\n"
    assert "as far as job 6, dispatched at" in first.stderr and "add --before 6, or --all" in first.stderr
    for more in ["--before", "6"], ["--all"]:
        assert '{"number":2,' in (await run(*more)).stdout


async def test_errors_are_grouped_and_a_group_is_retried_after_a_question(app, cli):
    await app.dispatch_many([Flaky("one"), Flaky("two"), Echo()])
    await app.worker().drain()
    (group,), table = await asyncio.gather(cli.json("errors"), cli("errors"))
    assert (group["name"], group["type"], group["count"]) == ("cli.Flaky", "ValueError", 2)
    assert table.row("cli.Flaky")[:6] == ["2", "2", "0", "cli.Flaky", "ValueError", group["place"]]
    options = shlex.split(table.err.partition(": ")[2])
    declined = await cli.run("retry", *options, input="n\n")
    assert declined.code == 1 and "Retry 2 buried jobs named “cli.Flaky”, that failed with ValueError" in declined.err
    assert "Retried 1 job." in (await cli("retry", *options, "--where", "text=two", input="y\n")).out
    assert await counts(app) == {"completed": 1, "buried": 1, "pending": 1}


async def test_cancel_takes_the_unfinished_jobs_of_any_filter(app, cli):
    await app.dispatch_many([Order(1), Order(1), Order(2)], in_order="key")
    assert "Cancel 2 unfinished jobs where number=1?" in (await cli("cancel", "-w", "number=1", input="y\n")).err
    assert await counts(app) == {"cancelled": 2, "pending": 1}


async def test_retry_runs_a_flow_to_its_end_and_says_when_it_cannot(app, cli, journal):
    batch = await Batch([Flaky(), Echo()], catch=Flaky()).dispatch()
    chain = await Chain([Echo()]).dispatch()
    await chain.cancel()
    await app.worker().drain()
    assert "failed, its catch is buried" in (await cli("flows")).out
    journal.release("fixed")
    assert (await cli("retry", "--flow", batch.id)).out.startswith("Retried 2 jobs. The batch is running")
    await app.worker().drain()
    assert (await batch.info()).status == "completed"
    assert f"chain {chain.id} has nothing to retry: it is cancelled" in await cli.refuses("retry", "--flow", chain.id)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("list --where 4711", "where takes FIELD=VALUE"),
        ("list a --text b", "give the text once"),
        ("errors --since soon", "since must be a time such as"),
        ("retry --flow 404", "there is no chain or batch 404"),
        ("cancel --yes", "give either job ids, or --status"),
        ("cancel --tenant= --yes", "tenant must not be empty"),
    ],
)
async def test_a_bad_filter_is_one_line(app, cli, arguments, cause):
    assert cause in await cli.refuses(*arguments.split())
