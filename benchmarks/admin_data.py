"""A large, week-old database for benchmarks/admin.py, written straight into the tables."""

import asyncpg

from queuety_async import Job, Queuety

KEYS = 10_000
BATCHES = 1000
SCHEDULES = 1000

PAYLOAD = """format('{"user_id":%s,"template":"welcome","order":{"order_id":%s}}', n % 1000, n)"""
FRAMES = "".join(
    f'  File "/srv/venv/lib/python3.13/site-packages/client/layer{depth}.py", line {depth}0, in send\n'
    "    response = await self._transport.handle_request(request)\n"
    for depth in range(8)
)
# Every message differs, and errors come from three places in each class.
ERRORS = f"""jsonb_build_array(jsonb_build_object(
    'attempt', 1, 'at', at, 'type', 'ConnectionError', 'message', 'no answer for order ' || n, 'traceback',
    format(E'Traceback (most recent call last):\\n  File "/srv/app/jobs.py", line %s, in handle\\n    await send()\\n'
           '%sConnectionError: no answer for order %s', 10 + n / 1000 % 3, '{FRAMES}', n)))"""

# Twenty classes on five queues for 1,000 tenants, and a class that ran once in 500,000 jobs. One in 1,001 is buried.
FINISHED = f"""
INSERT INTO queuety.history (
    id, created_at, run_at, started_at, finished_at, attempts, max_attempts, claims, priority,
    status, name, queue, tenant, payload, errors)
SELECT n, at, at, at, at, 1, 3, 1, 0, CASE WHEN n % 1001 = 7 THEN 'buried' ELSE 'completed' END,
       CASE WHEN n % 500000 = 1 THEN 'app.Rare' ELSE 'app.Job' || n % 20 END, 'queue' || n % 5, 'shop' || n % 1000,
       {PAYLOAD}, CASE WHEN n % 1001 = 7 THEN {ERRORS} END
FROM generate_series($1::int, $2::int) n, LATERAL (SELECT now() - interval '7 days' * (1 - n / $3::float8)) t(at)
"""
# Nine in ten wait, spread over the keys, each of which has one line. One in a hundred has failed and waits to retry.
LIVE = f"""
INSERT INTO queuety.live (run_at, max_attempts, priority, status, place, line, name, queue, tenant, payload, errors)
SELECT at, 3, 0, CASE WHEN n % 10 = 0 THEN 'pending' ELSE 'waiting' END,
       CASE WHEN n % 10 = 0 THEN 'lane' ELSE 'line' END, CASE WHEN n % 10 <> 0 THEN n / 10 % {KEYS} END,
       'app.Job' || n / 10 % 20, 'queue' || n / 10 % 5, 'shop' || n / 10 % 1000,
       {PAYLOAD}, CASE WHEN n % 100 = 0 THEN {ERRORS} END
FROM generate_series($1::int, $2::int) n, now() at
"""
GATES = f"""
INSERT INTO queuety.gates (id, version, used, capacity, kind, key, holders, span, frees_at, waiting, wake_at)
SELECT n, now, 5, 5, 'RateLimited', 'key_' || n, '{{}}', 86400, now + 86400, 0, now + 86400
FROM generate_series(0, {KEYS - 1}) n, date_part('epoch', now()) now;
INSERT INTO queuety.charges (gate, expires_at, amount) SELECT id, frees_at, used FROM queuety.gates;
INSERT INTO queuety.lines (id, gate, first_job, checked_at, priority, tenant, queue, name, gates, capacities, needs)
SELECT id, id, 0, version, 0, 'shop' || id % 1000, 'queue' || id % 5, 'app.Job' || id % 20, ARRAY[id], '{{5}}',
       jsonb_build_array(jsonb_build_object('id', id, 'reason', kind || ' ' || key))
FROM queuety.gates
"""
# Batch 1 is the oldest tenth of the finished jobs, and the other batches share the next tenth.
FLOWS = f"""
WITH spans AS (
    SELECT n AS flow, CASE WHEN n = 1 THEN 1 ELSE $1::int + (n - 2) * ($1 / {BATCHES}) + 1 END AS first_job,
           $1 + (n - 1) * ($1 / {BATCHES}) AS last_job
    FROM generate_series(1, {BATCHES}) n
), flows AS (
    INSERT INTO queuety.flows (finished_at, total, completed, buried, stored, allow_failures, kind, name)
    SELECT now(), total, total - buried, buried, total, true, 'batch', 'import' FROM spans, LATERAL (
        SELECT count(*) AS total, count(*) FILTER (WHERE status = 'buried') AS buried
        FROM queuety.history WHERE id BETWEEN first_job AND last_job) jobs
    ORDER BY flow
)
INSERT INTO queuety.flow_spans (flow, first_job, last_job) TABLE spans
"""


class Report(Job, name="app.Report"):
    async def handle(self) -> None:
        pass


async def load(db: asyncpg.Connection, dsn: str, finished: int, live: int) -> None:
    for first in range(1, finished + 1, 250_000):
        await db.execute(FINISHED, first, min(first + 249_999, finished), finished)
    await db.execute(f"ALTER TABLE queuety.live ALTER id RESTART {finished + 1}")
    await db.execute(LIVE, finished + 1, finished + live)
    await db.execute(GATES)
    await db.execute(FLOWS, finished // 10)
    async with Queuety(dsn) as app:
        for n in range(SCHEDULES):
            await app.schedules.put(f"report {n}", Report(), cron="0 3 1 1 *")
    await db.execute("VACUUM ANALYZE")
    await db.execute("CHECKPOINT")
