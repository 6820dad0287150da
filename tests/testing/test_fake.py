"""The recording fake. No test here has a database."""

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from queuety_async import Batch, Chain, ConfigurationError, Job, PayloadError, Queuety
from queuety_async.schedules import ScheduleNotFound
from queuety_async.testing import Dispatched, FakeQueue


class Mail(Job, queue="mail"):
    to: list[str]

    async def handle(self):
        raise AssertionError("the fake must run nothing")


class Other(Job):
    async def handle(self): ...


async def test_jobs_are_matched_by_class_value_function_and_options(fake_queue):
    fake_queue.assert_nothing_dispatched()
    refs = [await Mail(["a"]).dispatch(delay=60), *await Queuety().dispatch_many([Mail(["b"])] * 2, queue="bulk")]
    assert len({ref.id for ref in refs}) == 3
    assert fake_queue.dispatched(Mail) == [Mail(["a"]), Mail(["b"]), Mail(["b"])]
    fake_queue.assert_dispatched(Mail(["a"]), queue="mail", delay=60, priority=0, times=1)
    fake_queue.assert_dispatched(Mail, lambda job: "b" in job.to, queue="bulk", times=2)
    fake_queue.assert_not_dispatched(Mail(["a"]), queue="bulk")
    fake_queue.assert_not_dispatched(Other)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda fake: fake.assert_dispatched(Other), "at least 1 of Other, and found 0"),
        (lambda fake: fake.assert_dispatched(Mail(["b"])), r"of Mail\(to=\['b'\]\), and found 0"),
        (lambda fake: fake.assert_dispatched(Mail, times=2), "2 of Mail, and found 1"),
        (lambda fake: fake.assert_dispatched(Mail, delay=5), "with {'delay': 5}"),
        (lambda fake: fake.assert_dispatched(Mail, lambda job: not job.to), "function"),
        (lambda fake: fake.assert_not_dispatched(Mail), "0 of Mail, and found 1"),
        (lambda fake: fake.assert_nothing_dispatched(), "expected no dispatch"),
    ],
)
async def test_a_failed_assertion_lists_what_was_dispatched(fake_queue, check, message):
    await Mail(["a"]).dispatch()
    with pytest.raises(AssertionError, match=message) as caught:
        check(fake_queue)
    assert "\n  Mail(to=['a'])" in str(caught.value)


def test_a_question_that_could_never_match_is_refused(fake_queue):
    with pytest.raises(TypeError, match="to is not a dispatch option"):
        fake_queue.assert_not_dispatched(Mail, to=["a"])
    with pytest.raises(TypeError, match="a job or its class"):
        fake_queue.assert_not_dispatched("Mail")


async def test_what_a_real_dispatch_refuses_is_refused_and_not_recorded(fake_queue):
    with pytest.raises(PayloadError, match="to"):
        await Queuety().dispatch_many([Mail(["a"]), Mail([7])])
    with pytest.raises(TypeError, match="no option dealy"):
        await Other().dispatch(dealy=5)
    with pytest.raises(ValueError, match="debounce needs unique"):
        await Other().dispatch(debounce=5)
    fake_queue.assert_nothing_dispatched()


async def test_a_job_is_recorded_as_it_was_when_dispatched(fake_queue):
    job = Mail(["a"])
    await job.dispatch()
    job.to.clear()
    fake_queue.assert_dispatched(Mail(["a"]))


async def test_chains_and_batches_are_recorded_with_their_jobs_and_not_their_callbacks(fake_queue):
    flows = [Chain([Mail(["a"]), Mail(["b"])]), Batch([Mail(["c"])], then=Other())]
    assert [len((await flow.dispatch(priority=5)).jobs) for flow in flows] == [2, 1]
    with pytest.raises(PayloadError):
        await Batch([Other()], catch=Mail([7])).dispatch()
    assert fake_queue.flows == flows
    fake_queue.assert_dispatched(Mail, priority=5, times=3)
    fake_queue.assert_not_dispatched(Other)


def test_a_web_app_runs_unchanged_and_never_connects(fake_queue, tmp_path):
    app = Queuety(f"postgresql:///none?host={tmp_path}")
    api = FastAPI(lifespan=app.lifespan())

    @api.post("/")
    async def index():
        await Mail(["a"]).dispatch()
        await app.dispatch(Other())

    with TestClient(api) as client:
        client.post("/").raise_for_status()
    TestClient(api).post("/").raise_for_status()  # with no lifespan
    assert fake_queue.dispatched(Job) == [Mail(["a"]), Other()] * 2


async def test_the_fake_has_no_results_and_ends_with_its_block():
    with FakeQueue(), pytest.raises(ConfigurationError, match="use the `queuety` fixture"):
        await (await Other().dispatch()).result()
    with pytest.raises(ConfigurationError, match="no app is open"):
        await Other().dispatch()
    with pytest.raises(ConfigurationError, match="no database was chosen"):
        await Queuety().__aenter__()


async def test_stored_schedules_are_kept_in_memory(fake_queue):
    schedules = Queuety().schedules
    await schedules.put("digest", Mail(["a"]), every=60)
    assert [await schedules.pause("digest"), await schedules.pause("digest")] == [True, False]
    await schedules.put("digest", Mail(["b"]), cron="0 3 * * *", connection=object())
    assert fake_queue.schedules == {"digest": Dispatched(Mail(["b"]), {"cron": "0 3 * * *"})}
    assert fake_queue.paused_schedules == {"digest"}
    assert [await schedules.resume("digest"), await schedules.resume("digest")] == [True, False]
    await schedules.pause("digest")
    assert [await schedules.delete("digest"), await schedules.delete("digest")] == [True, False]
    assert (fake_queue.schedules, fake_queue.paused_schedules) == ({}, set())
    fake_queue.assert_nothing_dispatched()


async def test_schedules_are_checked_as_real_ones_are(fake_queue):
    app = Queuety()
    app.schedule(Other(), every=60, name="declared")
    assert await app.schedules.pause("declared")
    for change in app.schedules.put("declared", Other(), every=60), app.schedules.delete("declared"):
        with pytest.raises(ValueError, match="is declared"):
            await change
    with pytest.raises(ValueError, match="cron"):
        await app.schedules.put("digest", Other(), cron="daily")
    with pytest.raises(ScheduleNotFound):
        await app.schedules.resume("digest")
    with pytest.raises(ConfigurationError, match="`queuety` fixture"):
        await app.schedules.run_now("declared")
