"""The backend for `django.tasks`."""

import django
import pytest

from tests.support import counts, sql

pytestmark = pytest.mark.skipif(django.VERSION < (6,), reason="django.tasks is in Django 6, for Python 3.12 and later")

TASKS = """
    import json
    from django.dispatch import receiver
    from django.tasks import task
    from django.tasks.signals import task_finished
    from queuety_async.django.backend import job_options
    from queuety_async.middleware import RateLimited

    @task
    def add(a, b):
        print("add", a, flush=True)
        return (a + b, "sum")

    @task(takes_context=True)
    @job_options(max_attempts=2, backoff=0)
    async def flaky(context):
        assert context.attempt == 2
        return context.task_result.id

    @task
    def broken():
        json.loads("")

    @task
    @job_options(tenant="{args[0]}", middleware=lambda shop: [RateLimited(1, 3600, key=shop)])
    def limited(shop): ...

    @receiver(task_finished)
    def tell(task_result, **_):
        print("finished", task_result.task.name, task_result.status, flush=True)
"""
START = """
    import time
    from datetime import timedelta
    from django.db import transaction
    from django.tasks import default_task_backend
    from django.tasks.exceptions import TaskResultDoesNotExist
    from django.utils import timezone
    from shop.tasks import *

    def finished(result):
        deadline = time.monotonic() + 30
        while not result.is_finished and time.monotonic() < deadline:
            time.sleep(0.02)
            result.refresh()
        return result
"""


@pytest.fixture(autouse=True)
def _tasks(shop):
    shop.add("shop/settings.py", 'TASKS = {"default": {"BACKEND": "queuety_async.django.backend.QueuetyBackend"}}')
    shop.add("shop/tasks.py", TASKS)


async def test_tasks_have_results_errors_retries_deferral_and_middleware(shop, app):
    worker = await shop.start_worker()
    checks = """
    later = add.using(run_after=timezone.now() + timedelta(hours=1)).enqueue(0, 0)
    result = finished(add.enqueue(1, b=2))
    assert (result.status, result.return_value, result.attempts) == ("SUCCESSFUL", [3, "sum"], 1), result
    assert result.enqueued_at <= result.started_at <= result.finished_at
    assert add.get_result(result.id).kwargs == {"b": 2}

    result = finished(flaky.enqueue())
    assert (result.return_value, result.attempts) == (result.id, 2), result
    assert result.errors[0].exception_class is AssertionError

    result = finished(broken.enqueue())
    assert (result.status, result.attempts) == ("FAILED", 1), result
    assert result.errors[0].exception_class is json.JSONDecodeError

    finished(limited.enqueue("a"))
    waits = limited.enqueue("a")
    finished(limited.enqueue("b"))
    for result in later, waits:
        result.refresh()
        assert not result.is_finished
    """
    await shop.python(START + checks)
    assert "finished add SUCCESSFUL" in worker.log and "finished broken FAILED" in worker.log
    assert await sql(app, "SELECT DISTINCT tenant FROM queuety.jobs WHERE name LIKE '%limited' ORDER BY 1") == [
        ("a",),
        ("b",),
    ]
    assert "finished flaky FAILED" not in worker.log


async def test_tasks_join_the_transaction_and_run_by_priority(shop, app):
    enqueue = """
    with transaction.atomic():
        add.enqueue(0, 0)
        transaction.set_rollback(True)
    with transaction.atomic():
        for priority in -5, 100, 7:
            add.using(priority=priority).enqueue(priority, 0)
    """
    await shop.python(START + enqueue)
    output = await shop.run("-m", "queuety_async", "worker", "--drain", "--concurrency", "1")
    assert [line for line in output.splitlines() if line.startswith("add ")] == ["add 100", "add 7", "add -5"]


async def test_nothing_is_imported_or_called_because_the_database_names_it(shop, app):
    shop.add("shop/unlisted.py", "raise SystemExit('imported')")
    await shop.python(START + "    add.enqueue(1, 2)")
    await sql(app, "UPDATE queuety.live SET name = 'shop.unlisted.add'")
    await shop.run("-m", "queuety_async", "worker", "--drain")
    assert await counts(app) == {"pending": 1}
    look_up = """
    for id in "1", "999", "-1", "nonsense":
        try:
            default_task_backend.get_result(id)
        except TaskResultDoesNotExist:
            print("none")
    """
    assert await shop.python(START + look_up) == "none\n" * 4
