"""The example shop, under gunicorn and the worker command."""

import asyncio
import socket
import subprocess
import sys

import httpx
import pytest

from tests.support import counts, eventually, has_counts, sql

DROP_CONNECTIONS = """
    SELECT count(pg_terminate_backend(pid, 5000)) FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = 'worker-orm'
"""


@pytest.fixture
async def client(shop):
    await shop.run("manage.py", "migrate")
    shop.there["env"]["HOME"] = str(shop.folder)  # gunicorn keeps a socket there.
    # The parent dispatches before it forks, so each child inherits an open app.
    shop.add("shop/wsgi.py", "from .jobs import SendReceipt\nSendReceipt(0).dispatch_sync(delay=3600)\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = f"--bind fd://{listener.fileno()} --workers 2 --threads 4 --preload"
        command = [sys.executable, "-m", "gunicorn", "shop.wsgi", *options.split()]
        shop.processes.append(subprocess.Popen(command, pass_fds=[listener.fileno()], **shop.there))
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60) as client:
            yield client


async def order(client, sku, count):
    responses = await asyncio.gather(
        *[client.post("/orders/", data={"sku": sku, "email": "ada"}) for _ in range(count)]
    )
    return {response.status_code for response in responses}


async def test_a_rollback_leaves_no_job_and_dropped_connections_bury_none(shop, client, app):
    assert await order(client, "unicorn", 10) == {409}
    assert await counts(app) == {"pending": 1}
    assert await order(client, "teapot", 20) == {201}
    assert await counts(app) == {"pending": 21}

    shop.there["env"] |= {"PGAPPNAME": "worker-orm"}
    worker = await shop.start_worker()
    await has_counts(app, completed=40, pending=1)
    await eventually(lambda: worker.log.count("completed in") == 40)
    assert "INFO [shop.jobs.SendReceipt #" in worker.log and "] sent a receipt to 'ada'" in worker.log
    ((dropped,),) = await sql(app, DROP_CONNECTIONS)
    assert 2 <= dropped <= 17

    assert await order(client, "kettle", 20) == {201}
    ((order_id,),) = await sql(app, "SELECT max(id) FROM public.shop_order")
    assert (await client.post(f"/orders/{order_id}/receipt/")).status_code == 202
    await has_counts(app, completed=81, pending=1)
    assert await sql(app, "SELECT status, count(*) FROM public.shop_order GROUP BY 1") == [("paid", 40)]
    assert "leave out --dsn" in await shop.run("-m", "queuety_async", "worker", "--dsn", app.dsn, fails=True)
    assert '"completed": 81' in await shop.run("-m", "queuety_async", "status", "--json")


async def test_djangos_test_runner_uses_its_own_database_and_can_drop_it(shop, app):
    assert "Ran 3 tests" in await shop.run("manage.py", "test", "--noinput")
    assert await counts(app) == {}


async def test_the_settings_reach_the_app_and_every_form_joins_the_transaction(shop):
    shop.add("shop/context.py", "import contextvars\nrequest_id = contextvars.ContextVar('request_id')\n")
    shop.add(
        "shop/settings.py",
        """
        from queuety_async.middleware import Timeout
        QUEUETY = {"SCHEMA": "jobs", "MIDDLEWARE": [Timeout(5)], "PROPAGATE": ["shop.context.request_id"]}
        DATABASES["default"]["OPTIONS"] = {"application_name": "it's a \\\\ shop", "server_side_binding": True}
        """,
    )
    output = await shop.python("""
        from django.db import transaction
        from queuety_async import Chain
        from queuety_async.django import app
        from shop.jobs import SendReceipt

        for rollback in True, False:
            with transaction.atomic():
                app.dispatch_many_sync([SendReceipt(1), SendReceipt(2)], unique=True)
                Chain([SendReceipt(3)]).dispatch_sync()
                SendReceipt(4).dispatch_sync(connection=None, queue="regardless")
                transaction.set_rollback(rollback)
        print({queue: counts["pending"] for queue, counts in sorted(app.call_sync(app.stats).items())})
        print(app.schema, len(app.middleware), *app.propagation.variables)
    """)
    assert output == "{'default': 3, 'regardless': 2}\njobs 1 request_id\n"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("QUEUETY = {'SHEMA': 'x'}", "unknown key 'SHEMA'"),
        ("QUEUETY = {'DATABASE': 'other'}", "DATABASES['other'], which must exist and be PostgreSQL"),
        ("DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3'}}", "must exist and be PostgreSQL"),
    ],
)
async def test_a_bad_setting_is_named(shop, setting, message):
    shop.add("shop/settings.py", setting)
    assert message in await shop.run("-m", "queuety_async", "status", fails=True)
