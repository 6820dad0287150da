"""Which context variables a job sees."""

import uuid
from contextvars import ContextVar

import pytest
from tortoise import Tortoise, fields
from tortoise.models import Model

from queuety_async import Batch, Job, PayloadError, Queuety
from tests.support import counts, reaches, sql

at_import = ContextVar("at_import")
around = ContextVar("around")
in_hook = ContextVar("in_hook")
request_id = ContextVar("request_id")
user = ContextVar("user")
at_import.set("import")


class Note(Model):
    id = fields.IntField(primary_key=True)
    text = fields.TextField()


def look():
    seen = [repr(variable.get(None)) for variable in (at_import, around, in_hook, request_id, user)]
    for variable in around, in_hook, request_id:
        variable.set("changed by a job")
    return seen


class Looks(Job, max_attempts=1):
    async def handle(self):
        return look()


class LooksInThread(Job):
    def handle(self):
        return look()


class WritesNote(Job, max_attempts=1):
    text: str

    async def handle(self):
        await Note.create(text=self.text)
        return await Note.all().count()


@pytest.fixture
async def app(dsn, schema):
    async with Queuety(dsn, schema=schema, propagate={request_id: str, user: uuid.UUID}) as app:
        yield app


async def test_each_job_sees_what_was_set_before_it_and_nothing_that_another_job_set(app):
    @app.worker_lifespan
    async def first(app):
        in_hook.set("first")
        yield

    @app.worker_lifespan
    async def second(app):
        token = in_hook.set(f"{in_hook.get()} and second")
        yield
        in_hook.reset(token)

    refs = await app.dispatch_many([Looks(), LooksInThread()] * 2)
    around.set("around")
    await app.worker(concurrency=1, threads=1).drain()
    for ref in refs:
        assert await ref.result() == ["'import'", "'around'", "'first and second'", "None", "None"]
    assert (around.get(), in_hook.get(None)) == ("around", None)


async def test_chosen_variables_travel_from_the_dispatch_to_the_run(app):
    async with app.worker():
        request_id.set("r-1")
        user.set(who := uuid.uuid4())
        around.set("not chosen")
        refs = [await LooksInThread().dispatch(), *(await Batch([Looks()]).dispatch()).jobs]
        for ref in refs:
            assert await ref.result(30) == ["'import'", "None", "None", "'r-1'", repr(who)]


async def test_a_value_that_would_arrive_changed_is_refused_with_the_cure(dsn, schema):
    async with Queuety(dsn, schema=schema, propagate=[user]) as app:
        user.set(uuid.uuid4())
        with pytest.raises(PayloadError, match=r"propagate=\{user: UUID\}"):
            await Looks().dispatch()
        assert await counts(app) == {}


async def test_a_job_whose_variable_no_longer_fits_does_not_run_without_it(app):
    ref = await Looks().dispatch()
    await sql(app, """UPDATE queuety.live SET context = '{"user": "7", "unknown": "1"}'""")
    await app.worker().drain()
    assert (await reaches(ref, "buried")).errors[0].type == "PayloadError"


@pytest.mark.parametrize("listed", [user, ["user"], [user, ContextVar("user")]])
def test_a_bad_list_of_variables_is_refused(listed):
    with pytest.raises((TypeError, ValueError), match="propagate"):
        Queuety(propagate=listed)


async def test_tortoise_works_in_jobs_once_a_worker_lifespan_has_set_it_up(app):
    @app.worker_lifespan
    async def orm(app):
        await Tortoise.init(db_url="sqlite://:memory:", modules={"models": [__name__]})
        await Tortoise.generate_schemas()
        yield
        await Tortoise.close_connections()

    refs = await app.dispatch_many([WritesNote("one"), WritesNote("two")])
    await app.worker(concurrency=1).drain()
    assert [await ref.result() for ref in refs] == [1, 2]
