"""Failures are grouped by class, type and place, and each group leads to its jobs."""

import re

import pytest

from queuety_async.admin import search
from tests.support import sql

from .jobs import Charge, Note, Refund, found


def its_jobs(group):
    return {"name": group.name, "error_type": group.type, "error_place": group.place}


@pytest.mark.parametrize("stretches", [(1000, 8000), (2, 3)])
async def test_errors_are_grouped_by_class_type_and_place_and_not_by_message(app, admin, monkeypatch, stretches):
    monkeypatch.setattr(search, "FIRST_STRETCHES", stretches)
    declined = await app.dispatch_many([Charge("declined", n) for n in range(4)])
    await app.worker().drain()
    declined += await app.dispatch_many([Charge("declined", n) for n in (8, 9)], max_attempts=2)
    await app.dispatch_many([Charge("expired", n) for n in range(3)] + [Refund("declined"), Note()])
    await app.worker().drain()
    groups = (await admin.errors()).groups
    assert [(g.name, g.type, g.count, g.buried, g.retrying) for g in groups] == [
        ("billing.Charge", "ValueError", 6, 4, 2),
        ("billing.Charge", "ValueError", 3, 3, 0),
        ("billing.Refund", "ValueError", 1, 1, 0),
    ]
    assert groups[0].place == groups[2].place != groups[1].place
    times = [(await ref.info()).errors[0].at for ref in declined]
    assert (groups[0].first_seen, groups[0].last_seen) == (min(times), max(times))
    assert (groups[0].job, groups[0].message) == (declined[-1].id, "card of order 9 was declined")
    assert await found(admin, **its_jobs(groups[0])) == [ref.id for ref in declined]
    assert [group.count for group in (await admin.errors(where="order_id=0")).groups] == [1, 1, 1]


async def test_the_place_is_in_the_users_code_whatever_library_or_message_is_below_it(app, admin):
    await app.dispatch_many([Charge(fault, n) for fault in ("grouped", "library", "wrapped") for n in range(2)])
    await app.worker().drain()
    groups = (await admin.errors()).groups
    assert [(group.count, re.sub(r"\d+", "N", group.place)) for group in groups] == [(2, "jobs.py:N in handle")] * 3


@pytest.mark.parametrize(
    ("paths", "place"),
    [
        (["/srv/v1/shop/mail.py", "/venv/lib/python3.13/site-packages/httpx/_models.py"], "mail.py:1 in f"),
        ([r"C:\shop\mail.py", r"C:\Python\Lib\json\decoder.py"], "mail.py:1 in f"),
        (["/venv/site-packages/shop/mail.py", "/usr/lib/python3/dist-packages/smtp.py"], "smtp.py:2 in f"),
        ([], "unknown"),
    ],
)
async def test_a_place_is_read_from_any_installation(app, paths, place):
    stack = "".join(f'  File "{path}", line {n}, in f\n    call()\n' for n, path in enumerate(paths, 1))
    assert await sql(app, "SELECT queuety.error_place($1)", f"Traceback:\n{stack}OSError") == [(place,)]


async def test_a_burial_with_no_exception_has_a_group(app, admin):
    ref = await Note().dispatch()
    await sql(app, "SELECT queuety.finish_all($1, 'buried', 'it lost its worker 5 times')", [ref.id])
    (group,) = (await admin.errors()).groups
    assert (group.type, group.place, group.message) == ("no exception", "unknown", "it lost its worker 5 times")
    assert await found(admin, **its_jobs(group)) == await found(admin, error="LOST its") == [ref.id]


async def test_a_job_that_completed_in_the_end_is_left_out_unless_asked_for(app, admin):
    ref = await Charge("declined").dispatch()
    await app.worker().drain()
    await admin.retry([ref.id])
    app.state.mended = True
    await app.worker().drain()
    assert (await admin.errors()).groups == await found(admin, error="declined") == []
    assert [(g.count, g.buried, g.retrying) for g in (await admin.errors(status="completed")).groups] == [(1, 0, 0)]
    assert await found(admin, error="declined", status="completed") == [ref.id]
