-- Statements that may run on a caller's connection cast their parameters, since psycopg guesses types.

-- name: enqueue
SELECT queuety.enqueue(
    $1::text[], $2::text[], $3::int[], $4::int[], $5::float8[], $6::float8[], $7::text[], $8::text[]), NULL

-- name: enqueue_unique
SELECT * FROM queuety.enqueue_unique(
    $1::text[], $2::text[], $3::int[], $4::int[], $5::float8[], $6::float8[], $7::text[], $8::text[],
    $9::text[], $10::float8[])

-- name: enqueue_unique_or_yield
-- A key that an open transaction has written must not hold up the rest of a batch.
SELECT e.* FROM set_config('lock_timeout', '100ms', true) impatience, queuety.enqueue_unique(
    CASE WHEN impatience IS NOT NULL THEN $1::text[] END, $2, $3, $4, $5, $6, $7, $8, $9, $10) e

-- name: complete
SELECT cardinality(queuety.finish(
    ARRAY[$1::bigint], ARRAY[$2::int], '{completed}', ARRAY[$3::text], NULL, NULL)) = 1

-- name: cancel
SELECT queuety.cancel($1, $2)

-- name: info
SELECT id, name, queue, status, priority, attempts, max_attempts, payload::text, result::text, reason,
       errors::text, progress::text, worker, created_at, run_at, started_at, finished_at
FROM queuety.jobs WHERE id = $1

-- name: endings
SELECT * FROM queuety.endings($1)

-- name: watch_endings
SELECT queuety.channel('done'), pg_advisory_lock_shared(queuety.lock_space('queuety.history'), 0)

-- name: stats
SELECT queue, status, count(*) FROM queuety.live GROUP BY 1, 2
UNION ALL
SELECT queue, status, sum(n)::bigint FROM queuety.tallies WHERE status <> 'failed' GROUP BY 1, 2 HAVING sum(n) > 0
ORDER BY 1
