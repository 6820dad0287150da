"""Text and numbers that JSON or PostgreSQL cannot hold as they are."""

import math
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pydantic
import pytest

from queuety_async import Job, NoResult, PayloadError
from queuety_async.middleware import RateLimited, UniqueJob, WithoutOverlapping
from tests.support import counts, sql

from .jobs import CLEAN, ended

AWKWARD = {"nul": "a\0b", "surrogate": "a\ud800b", "nan": math.nan}


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text for you")


class Echo(Job):
    value: str | float

    async def handle(self):
        return self.value


class Awkward(Job, max_attempts=1):
    what: str
    where: str

    def middleware(self):
        if self.where != "key":
            return []
        key = AWKWARD[self.what]
        return [UniqueJob(key), WithoutOverlapping(key), RateLimited(5, 1, key=key)]

    async def handle(self):
        if self.where == "error":
            raise ValueError(AWKWARD[self.what]) if self.what in AWKWARD else Unprintable()
        return AWKWARD[self.what] if self.where == "result" else None


class Patch(pydantic.BaseModel, extra="allow"):
    name: str | None = None
    email: str | None = None


class Update(Job):
    patch: Patch
    at: datetime | None = None

    async def handle(self):
        return [self.patch.model_dump(exclude_unset=True), self.at and str(self.at.tzinfo)]


@pytest.fixture
async def worker(app):
    async with app.worker() as worker:
        yield worker


async def test_nul_is_kept_exactly_in_a_field_and_a_result(worker):
    ref = await Echo("a\0b").dispatch()
    assert await ref.result(30) == "a\0b"
    assert (await ref.info()).payload == {"value": "a\0b"}


@pytest.mark.parametrize("what", ["surrogate", "nan"])
async def test_a_field_that_json_cannot_hold_is_refused_by_name(app, what):
    with pytest.raises(PayloadError, match="`value`"):
        await app.dispatch_many([Echo("fine"), Echo(AWKWARD[what])])
    assert await counts(app) == {}


@pytest.mark.parametrize("what", ["surrogate", "nan"])
async def test_a_result_that_json_cannot_hold_does_not_rerun_the_job(worker, what):
    ref = await Awkward(what, "result").dispatch()
    assert await ended(ref) == CLEAN
    with pytest.raises(NoResult, match="could not be stored"):
        await ref.result(30)


@pytest.mark.parametrize("what", ["nul", "surrogate"])
async def test_any_text_serves_as_a_key(worker, what):
    assert await ended(await Awkward(what, "key").dispatch(unique=AWKWARD[what])) == CLEAN


@pytest.mark.parametrize(
    ("what", "stored"),
    [("nul", r"a\x00b"), ("surrogate", r"a\ud800b"), ("nan", "nan"), ("unprintable", "<its __str__ failed>")],
)
async def test_error_text_is_escaped_and_stored(worker, what, stored):
    ref = await Awkward(what, "error").dispatch()
    assert (await ended(ref))[0] == "buried"
    assert [error.message for error in (await ref.info()).errors] == [stored]


@pytest.mark.parametrize("queue", ["ü列" * 100, "".join(chr(0x1F300 + n) for n in range(255))], ids=["200", "255"])
async def test_a_long_non_ascii_queue_name_works(app, queue):
    async with app.worker([queue]):
        assert await ended(await Echo("").dispatch(queue=queue)) == CLEAN
    assert list(await app.stats()) == [queue]


async def test_a_megabyte_payload_runs(worker):
    text = "é" * 500_000
    assert await (await Echo(text).dispatch()).result(30) == text


async def test_what_is_too_long_is_refused_with_the_limit(app):
    with pytest.raises(ValueError, match="queue must be at most 255 characters"):
        await Echo("").dispatch(queue="q" * 256)
    with pytest.raises(PayloadError, match="over the limit of 2,097,152"):
        await Echo("x" * 3_000_000).dispatch()
    assert await counts(app) == {}


async def test_a_naive_datetime_is_refused(app):
    with pytest.raises(ValueError, match="time zone"):
        await Echo("").dispatch(at=datetime.now())
    at = datetime.now(UTC) + timedelta(hours=1)
    assert (await (await Echo("").dispatch(at=at)).info()).run_at == at


async def test_set_fields_and_zones_reach_the_handler_and_the_fields_stay_readable(app, worker):
    at = datetime(2030, 1, 31, 9, tzinfo=ZoneInfo("Europe/Paris"))
    ref = await Update(Patch(name="x"), at).dispatch()
    assert await ref.result(30) == [{"name": "x"}, "Europe/Paris"]
    payload = (await ref.info()).payload
    assert (payload["patch"]["name"], payload["at"]) == ("x", "2030-01-31T09:00:00+01:00")


async def test_models_that_differ_only_in_an_extra_are_not_twins(app):
    refs = [await Update(Patch(colour=colour)).dispatch(unique=True) for colour in ("red", "blue", "red")]
    assert [ref.created for ref in refs] == [True, True, False]


@pytest.mark.parametrize(
    ("value", "shown"), [("a\0b", "a\ufffdb"), ("\\\0", "\\\ufffd"), ("\\u0000", "\\u0000"), ("plain", "plain")]
)
async def test_a_nul_does_not_break_queries_on_the_jobs_view(app, worker, value, shown):
    await (await Echo(value).dispatch()).result(30)
    await Echo(value).dispatch(delay=600)
    rows = await sql(app, "SELECT payload ->> 'value', result #>> '{}' FROM queuety.jobs ORDER BY id")
    assert [tuple(row) for row in rows] == [(shown, shown), (shown, None)]
