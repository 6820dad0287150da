"""Large payloads are stored once, apart from their jobs' rows."""

import pytest

from queuety_async import Batch, Bury, Chain, DatabaseError, Job, NoResult, Queuety, steps
from queuety_async.postgres.connection import Connection
from tests.support import eventually, reaches, sql

# The first is small. The second fits in a page, and the last does not.
TEXTS = ["small", "é" * 2000, "".join(map(str, range(30_000)))]


class Echo(Job, max_attempts=1):
    text: str
    buries: bool = False

    async def handle(self) -> str:
        if self.buries:
            raise Bury(self.text[:9])
        return self.text


class Parent(Job):
    async def handle(self) -> list[str]:
        return await steps.gather("children", [Echo(text) for text in TEXTS])


async def kept_apart(app):
    return [row["job"] for row in await sql(app, "SELECT job FROM queuety.large_payloads ORDER BY job")]


@pytest.mark.parametrize("options", [{}, {"unique": True}, {"in_order": "key"}], ids=str)
@pytest.mark.parametrize("together", [False, True])
async def test_each_job_keeps_its_own_payload_in_the_queue_and_in_history(app, admin, options, together):
    async def check_stored():
        assert [(await ref.info()).payload["text"] for ref in refs] == TEXTS
        rows = await sql(app, "SELECT id, payload ->> 'text' FROM queuety.jobs")
        assert [dict(rows)[ref.id] for ref in refs] == TEXTS
        previews = {job.id: job.preview for job in (await admin.jobs()).jobs}
        assert all(text[:5] in previews[ref.id] for ref, text in zip(refs, TEXTS, strict=True))
        assert await kept_apart(app) == sorted(ref.id for ref in refs[1:])

    jobs = [Echo(text) for text in TEXTS]
    refs = await app.dispatch_many(jobs, **options) if together else [await job.dispatch(**options) for job in jobs]
    await check_stored()
    async with app.worker():
        assert [await ref.result(timeout=30) for ref in refs] == TEXTS
    await check_stored()


async def test_flows_and_children_carry_them(app):
    for flow in Chain, Batch:
        await flow([Echo(text) for text in TEXTS]).dispatch()
    parent = await Parent().dispatch()
    async with app.worker() as worker:
        assert await parent.result(timeout=30) == TEXTS
        await worker.drain()
    rows = await sql(app, "SELECT result #>> '{}' FROM queuety.jobs WHERE id <> $1 ORDER BY id", parent.id)
    assert [text for (text,) in rows] == 3 * TEXTS


async def test_a_refused_twin_leaves_nothing_behind(app):
    first = await Echo(TEXTS[1]).dispatch(unique="key")
    await Echo(TEXTS[2]).dispatch(unique="key")
    assert (await first.info()).payload["text"] == TEXTS[1]
    assert await kept_apart(app) == [first.id]


async def test_debouncing_replaces_a_payload_of_any_size_with_one_of_any_other(app):
    for text in [*TEXTS, *reversed(TEXTS)]:
        ref = await Echo(text).dispatch(unique="key", debounce=60)
        assert (await ref.info()).payload["text"] == text
        assert await kept_apart(app) == ([] if text == "small" else [ref.id])


async def test_it_outlasts_a_retry_and_goes_with_a_purge(app, admin):
    ref = await Echo(TEXTS[2], buries=True).dispatch()
    async with app.worker():
        await reaches(ref, "buried")
        assert await admin.retry([ref.id]) == [ref.id]
        await reaches(ref, "buried")
    assert (await ref.info()).reason == TEXTS[2][:9]
    await admin.purge("buried")
    assert await kept_apart(app) == []


async def test_it_is_pruned_with_its_job(dsn, schema):
    async def only_the_waiting_one_is_kept():
        return await kept_apart(app) == [later.id]

    async with Queuety(dsn, schema=schema, retention=0.01) as app:
        await Echo(TEXTS[2]).dispatch()
        later = await Echo(TEXTS[2]).dispatch(delay=3600)
        async with app.worker():
            await eventually(only_the_waiting_one_is_kept)


async def test_a_claim_whose_payload_cannot_be_read_is_undone_and_spends_no_attempt(app, monkeypatch):
    fetch, failures = Connection.fetch, [DatabaseError("cancelled", sqlstate="57014")]

    async def fail_once(self, name, *arguments, **options):
        if name == "large_payloads" and failures:
            raise failures.pop()
        return await fetch(self, name, *arguments, **options)

    monkeypatch.setattr(Connection, "fetch", fail_once)
    refs = await app.dispatch_many([Echo(text) for text in TEXTS])
    async with app.worker():
        assert [await ref.result(timeout=30) for ref in refs] == TEXTS
    assert not failures
    assert [(await ref.info()).attempts for ref in refs] == [1, 1, 1]


async def test_a_job_whose_payload_was_deleted_holds_up_no_other(app):
    lost, whole = await app.dispatch_many([Echo(TEXTS[2])] * 2)
    await sql(app, "DELETE FROM queuety.large_payloads WHERE job = $1", lost.id)
    async with app.worker():
        assert await whole.result(timeout=30) == TEXTS[2]
        with pytest.raises(NoResult, match="buried"):
            await lost.result(timeout=30)


async def test_it_is_compressed_if_the_server_has_lz4_and_never_with_pglz(app):
    await Echo("compressible " * 10_000).dispatch()
    ((methods,),) = await sql(app, "SELECT enumvals FROM pg_settings WHERE name = 'default_toast_compression'")
    ((used,),) = await sql(app, "SELECT pg_column_compression(payload) FROM queuety.large_payloads")
    assert used == ("lz4" if "lz4" in methods else None)
