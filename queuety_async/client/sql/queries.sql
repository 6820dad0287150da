-- Statements that may run on a caller's connection cast their parameters, since psycopg guesses types.

-- name: enqueue
SELECT * FROM queuety.enqueue($1::text, $2::int[], $3::text[], $4::boolean, $5::boolean, $6::text)

-- name: enqueue_one
SELECT * FROM queuety.enqueue_one($1::text, $2::text, $3::boolean)

-- name: complete
SELECT * FROM queuety.complete($1::bigint, $2::int, $3::text, $4::int, $5::bigint[])

-- name: follow_transactions
SELECT queuety.follow_transactions($1)

-- name: cancel
SELECT queuety.cancel($1, $2)

-- name: info
SELECT id, name, queue, status, priority, attempts, max_attempts, payload, result, reason, errors::text, progress::text,
       worker, created_at, run_at, started_at, finished_at, tenant, in_order, deferrals, retry_for, expires_at,
       queuety.describe_steps(id) AS steps, (SELECT parent FROM queuety.children WHERE child = $1) AS parent
FROM queuety.stored_jobs WHERE id = $1

-- name: endings
SELECT * FROM queuety.endings($1)

-- name: watch_endings
SELECT queuety.channel('results'), pg_advisory_lock_shared(queuety.lock_space('queuety.history'), 0)

-- name: stats
SELECT queue, status, count(*) FROM queuety.live GROUP BY 1, 2
UNION ALL
SELECT queue, status, sum(n)::bigint FROM queuety.job_counts WHERE status <> 'failed' GROUP BY 1, 2 HAVING sum(n) > 0
ORDER BY 1
