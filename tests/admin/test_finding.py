"""A filter finds the jobs that it should, and no others."""

import itertools
import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from queuety_async import Batch, Chain, Job, acquire
from queuety_async.admin import JobFilter, NotFound, search
from queuety_async.flows import FlowNotFound
from queuety_async.middleware import ConcurrencyLimited
from tests.support import has_counts, sql

from .jobs import Call, Charge, Note, found

PAYLOADS = {
    "number": {"order_id": 4711},
    "text": {"order_id": "4711"},
    "float": {"order_id": 4711.0, "price": 12.5, "tiny": 0.00001},
    "deep": {"event": {"lines": [{"sku": "a"}, {"order_id": 4711, "sku": "B-2"}]}},
    "listed": {"order_id": [1, 4711]},
    "longer": {"order_id": 47110, "other": 4711, "my_order_id": 4711},
    "quoted": {"note": '{"order_id":4711}', "path": "C:\\u0000\\tmp", "zip": "007"},
    "large": {"filler": "x" * 50_000, "order_id": 4711, "last": "Haystack"},
    "nul": {"order_id": 4711, "raw": "a\0b"},
    "odd": {"a.b": 1, "paid": True, "gone": None, "sum": "a=b 100%", "who": "Émile ЖУК", "big": 2**63 + 1, "blank": ""},
}
ORDER = ["number", "text", "float", "deep", "listed", "large", "nul"]


@pytest.fixture
async def which(app, admin):
    """Returns the names of the payloads that match. Half of their jobs have finished."""
    names = {}
    for n, (name, data) in enumerate(PAYLOADS.items()):
        names[(await Note(data).dispatch(delay=3600 * (n % 2))).id] = name
    await app.worker().drain()

    async def matching(**conditions):
        return [names[id] for id in await found(admin, **conditions)]

    return matching


async def test_a_field_is_found_at_any_depth_as_a_number_or_as_text(which):
    expected = {
        "order_id=4711": ORDER,
        " order_id = 4711 ": ORDER,
        'order_id="4711"': ["text"],
        "order_id=471": [],
        "lines.order_id=4711": ["deep"],
        "data.event.lines.sku=B-2": ["deep"],
        "event.sku=B-2": [],
        "sku=b-2": [],
        "price=12.50": ["float"],
        "tiny=0.00001": ["float"],
        "zip=007": ["quoted"],
        "zip=7": [],
        "path=C:\\u0000\\tmp": ["quoted"],
        "raw=a\0b": ["nul"],
        'raw="a\\u0000b"': ["nul"],
        "raw=a\1b": [],
        "a.b=1": ["odd"],
        "paid=true": ["odd"],
        "gone=null": ["odd"],
        "blank=": ["odd"],
        "sum=a=b 100%": ["odd"],
        "who=Émile ЖУК": ["odd"],
        f"big={2**63 + 1}": ["odd"],
        f"big={2**63}": [],
        '") || ($=1e999': [],
    }
    assert {where: await which(where=where) for where in expected} == expected
    assert await which(where=["order_id=4711", "sku=a"]) == ["deep"]


async def test_text_is_found_in_any_case_and_is_never_a_pattern(which):
    expected = {
        "haySTACK": ["large"],
        "éMILE жук": ["odd"],
        "èmile": [],
        "100%": ["odd"],
        "4%1": [],
        "4_11": [],
        "c:\\u0000\\tmp": ["quoted"],
        "a\0b": ["nul"],
        '"order_id":"4711"': ["text"],
        '(é["': [],
        "sku=B-2": ["deep"],
        "a=b 1": ["odd"],
        "sendnote": list(PAYLOADS),
    }
    assert {text: await which(text=text) for text in expected} == expected


async def test_any_stored_text_finds_its_own_job(app, admin):
    chance = random.Random(17)
    values = ["<" + "".join(chance.choices("aZ\\\"'%_.$*(?[\n\0\x7f é İß😀u0", k=6)) + ">" for _ in range(40)]
    refs = await app.dispatch_many([Note({value: 1, "value": value}) for value in values])
    for ref, value in zip(refs, values, strict=True):
        for conditions in {"text": value}, {"where": f"value={value}"}, {"where": f"{value}=1"}:
            assert await found(admin, **conditions) == [ref.id], conditions


class Remind(Job):
    at: datetime

    async def handle(self):
        pass


async def test_the_codecs_notes_are_not_fields(app, admin):
    ref = await Remind(datetime(2030, 1, 31, 9, tzinfo=ZoneInfo("Europe/Paris"))).dispatch()
    assert await found(admin, where="at=2030-01-31T09:00:00+01:00") == [ref.id]
    assert await found(admin, where="/at=Europe/Paris") == []


async def test_an_id_finds_its_job_and_a_bare_one_is_not_a_match(app, admin):
    first, second = await Note().dispatch(), await Note({"order": 1}).dispatch()
    assert await found(admin, text=f"#{first.id}") == [first.id]
    assert await found(admin, text="#99") == []
    page = await admin.jobs(text="1")
    assert (page.by_id.id, [job.id for job in page.jobs]) == (first.id, [second.id])
    assert await admin.cancel_matching(JobFilter(text="1")) == 1


async def test_conditions_combine_as_a_plain_query_does_however_the_search_is_cut_up(app, admin, monkeypatch):
    monkeypatch.setattr(search, "FIRST_STRETCHES", (2, 5))
    monkeypatch.setattr(search, "STRETCH", 9)
    chance = random.Random(5)
    for start in 4080, 8190, 10**12:
        await sql(app, f"ALTER TABLE queuety.live ALTER id RESTART {start}")
        for n in range(20):
            job = chance.choice([Note({"order_id": n % 2}), Charge("declined", n % 2), Charge("", n % 2)])
            options = {"tenant": chance.choice(["acme", None]), "queue": chance.choice(["a", "b"])}
            await job.dispatch(delay=chance.choice([0, 0, 3600]), **options)
    await app.worker().drain()
    await admin.cancel_all("pending", queue="b")
    middle = (await sql(app, "SELECT finished_at FROM queuety.history ORDER BY 1 OFFSET 25 LIMIT 1"))[0][0]
    choices = [
        ("status", ["buried", "unfinished"], "status IN ('buried', 'pending')"),
        ("status", ["completed", "cancelled"], "status IN ('completed', 'cancelled')"),
        ("queue", "a", "queue = 'a'"),
        ("name_contains", "CHARG", "name = 'billing.Charge'"),
        ("tenant", "acme", "tenant = 'acme'"),
        ("where", "order_id=1", """payload::text LIKE '%"order_id":1%'"""),
        ("error", "ORDER 1 was", "errors::text LIKE '%order 1 was%'"),
        ("since", middle, f"coalesce(finished_at, created_at) >= '{middle}'"),
        ("until", middle, f"coalesce(finished_at, created_at) < '{middle}'"),
    ]
    for chosen in [
        *zip(choices),
        *itertools.combinations(choices[1:], 2),
        *itertools.product(choices[:1], choices[2:]),
    ]:
        plain = await sql(app, f"SELECT id FROM queuety.jobs WHERE {' AND '.join(c[2] for c in chosen)} ORDER BY id")
        assert await found(admin, **{name: value for name, value, _ in chosen}) == [id for (id,) in plain], chosen


async def test_jobs_are_found_by_order_key_and_by_flow(app, admin):
    ordered = await app.dispatch_many([Note(), Note()], in_order="endpoint:7")
    batch = await Batch([Note(), Note()], then=Note()).dispatch()
    chain = await Chain([Charge("declined"), Note()]).dispatch()
    await app.worker().drain()
    assert await found(admin, order_key="endpoint:7") == await found(admin, text="point:7") == [r.id for r in ordered]
    assert await found(admin, flow=batch.id) == [ref.id for ref in batch.jobs]
    assert await found(admin, flow=chain.id, status="unfinished") == [chain.jobs[1].id]
    assert await found(admin, flow=(await Batch([]).dispatch()).id) == []


async def test_jobs_are_found_by_the_limit_that_they_wait_at(app, admin):
    long = "\x1b" + "long " * 100
    async with acquire(ConcurrencyLimited(1, "crm")), app.worker():
        await app.dispatch_many([Call("crm"), Call(long)])
        await has_counts(app, completed=2)
        rate, other, slot = await app.dispatch_many([Call("crm"), Call(long), Call("crm", "slot")])
        await has_counts(app, completed=2, waiting=3)
        assert await found(admin, limit_key="crm") == [rate.id, slot.id]
        assert await found(admin, limit_key="crm", limit_kind="ConcurrencyLimited") == [slot.id]
        for key in long, (await admin.job(other.id)).limit.key:
            assert await found(admin, limit_key=key) == [other.id]
        assert await found(admin, limit_key="unknown") == await found(admin, limit_key="crm", status="buried") == []


async def test_a_search_that_runs_out_of_time_says_how_far_it_looked_and_goes_on(app, admin, monkeypatch):
    monkeypatch.setattr(search, "FIRST_STRETCHES", (10, 10))
    refs = await app.dispatch_many([Note({"n": n % 40}) for n in range(100)])
    pages = [await admin.jobs(where="n=7", within=0)]
    while pages[-1].next is not None:
        assert pages[-1].reach.id == pages[-1].next
        assert pages[-1].reach.at == (await refs[0].info()).created_at
        pages.append(await admin.jobs(where="n=7", within=0, before=pages[-1].next))
    assert len(pages) == 5 and pages[-1].reach is None
    assert [job.id for page in pages for job in page.jobs] == [refs[n].id for n in (87, 47, 7)]
    tally = await admin.tally(where="n=7", within=0)
    assert (tally.total, tally.reach) == (1, pages[0].reach)


async def test_a_large_backlog_is_not_counted_whole_when_time_is_up(app, admin, monkeypatch):
    monkeypatch.setattr(search, "FIRST_STRETCHES", (4, 4))
    await app.dispatch_many([Note()] * 30)
    assert (await admin.tally(within=0)).total == 30
    monkeypatch.setattr(search, "LARGE_BACKLOG", 20)
    hurried, patient = await admin.tally(within=0), await admin.tally(within=1)
    assert (hurried.total, bool(hurried.reach), patient.total, patient.reach) == (10, True, 30, None)


async def test_large_payloads_are_searched_a_few_at_a_time(app, admin):
    refs = await app.dispatch_many([Note({"n": n, "filler": "x" * 2_000_000}) for n in range(20)])
    assert (await admin.jobs(where="n=0", within=0)).reach.id > refs[0].id
    assert await found(admin, where="n=0") == [refs[0].id]


async def test_a_busy_period_long_ago_is_found_without_reading_what_came_after(app, admin):
    start = datetime(2020, 1, 1, tzinfo=UTC)
    fill = """
        INSERT INTO queuety.history (id, created_at, run_at, finished_at, attempts, max_attempts, claims, priority,
                                     status, name, queue, payload)
        SELECT n, at, at, at + interval '5 s', 1, 1, 1, 0, 'completed', 'old', 'default', '{}'
        FROM generate_series(1, 45000) n, LATERAL (SELECT $1::timestamptz + n * interval '1 s') t(at)"""
    await sql(app, fill, start)
    for seconds in 100, 22_000:
        period = {"since": start, "until": start + timedelta(seconds=seconds)}
        assert (await admin.jobs(within=0, **period)).jobs[0].id == seconds - 6
        assert await admin.count(**period) == seconds - 6


@pytest.mark.parametrize(
    ("conditions", "error", "message"),
    [
        ({"where": "order_id"}, ValueError, "FIELD=VALUE"),
        ({"where": "=1"}, ValueError, "FIELD=VALUE"),
        ({"where": {"order_id": 1}}, TypeError, "must be a string"),
        ({"text": ""}, ValueError, "must not be empty"),
        ({"text": "x" * 1001}, ValueError, "at most 1,000"),
        ({"text": "\udc80"}, ValueError, "valid Unicode"),
        ({"since": datetime(2030, 1, 1)}, ValueError, "time zone"),
        ({"since": datetime.now(UTC), "until": datetime(2020, 1, 1, tzinfo=UTC)}, ValueError, "later than until"),
        ({"limit_kind": "RateLimited"}, ValueError, "needs its key"),
        ({"status": ["buried", "lost"]}, ValueError, "no status 'lost'"),
        ({"tennant": "acme"}, TypeError, "tennant"),
        ({"queue": "typo", "text": "x"}, NotFound, "no queue 'typo'"),
        ({"flow": 7}, FlowNotFound, "no chain or batch 7"),
    ],
)
async def test_a_bad_filter_is_refused_by_every_reading(admin, conditions, error, message):
    for reading in admin.jobs, admin.count, admin.errors:
        with pytest.raises(error, match=message):
            await reading(**conditions)
