-- name: admin_live_counts
-- It calls none of our functions, since that would keep it from running in parallel.
SELECT queue, status, count(*) AS jobs, count(*) FILTER (WHERE run_at <= now()) AS due,
       date_part('epoch', min(run_at)) AS since, name
FROM queuety.live GROUP BY queue, status, name

-- name: admin_queues
-- What is cheap to know: the totals of history, and the queues that are paused or that a worker names.
SELECT queue, status, sum(n)::bigint, queuety.seconds(now()) FROM queuety.job_counts
WHERE status <> 'failed' GROUP BY 1, 2 HAVING sum(n) > 0
UNION ALL SELECT queue, 'paused', 0, queuety.seconds(now()) FROM queuety.paused
UNION ALL SELECT unnest(queues), NULL, 0, queuety.seconds(now()) FROM queuety.workers
UNION ALL SELECT NULL, NULL, 0, queuety.seconds(now())

-- name: admin_has_queue
SELECT EXISTS (SELECT FROM queuety.paused WHERE queue = $1)
    OR EXISTS (SELECT FROM queuety.workers WHERE $1 = ANY (queues))
    OR EXISTS (SELECT FROM queuety.job_counts WHERE queue = $1)
    OR EXISTS (SELECT FROM queuety.live WHERE queue = $1)

-- name: admin_throughput
-- It gives $1 steps of $2 seconds, of which the last is $3 steps before the one in progress.
WITH steps AS (
    SELECT date_bin($2::int * interval '1 second', at, 'epoch') AS at,
           sum(n) FILTER (WHERE status IN ('completed', 'skipped')) AS finished,
           sum(n) FILTER (WHERE status IN ('failed', 'buried')) AS failed
    FROM queuety.job_counts
    WHERE at > queuety.after(-$2 * ($1::int + $3::int)) AND ($4::text IS NULL OR queue = $4) GROUP BY 1
)
SELECT at, coalesce(finished, 0)::bigint AS finished, coalesce(failed, 0)::bigint AS failed
FROM (SELECT date_bin($2 * interval '1 second', now(), 'epoch') - back * $2 * interval '1 second' AS at
      FROM generate_series($3, $3 + $1 - 1) back) wanted
LEFT JOIN steps USING (at) ORDER BY at

-- name: admin_now
SELECT statement_timestamp()

-- name: admin_backlog_exceeds
SELECT id FROM queuety.live ORDER BY id OFFSET $1 LIMIT 1

-- name: admin_search
SELECT answer::text, reached, reached_at FROM queuety.search($1, $2, $3, $4, $5, $6)

-- name: admin_jobs
SELECT j.* FROM unnest($1::bigint[]) WITH ORDINALITY ids(wanted, place), LATERAL (
    SELECT id, name, queue, status, priority, attempts, max_attempts,
           left(payload, $2) AS preview,
           reason, left(queuety.error_line(errors -> -1), $2) AS last_error, worker, created_at, run_at, started_at,
           finished_at, tenant, in_order,
           queuety.is_retryable(id, status) AND NOT EXISTS (
               SELECT FROM queuety.history h, LATERAL (
                   SELECT FROM queuety.live WHERE unique_key IN (h.unique_key, queuety.debounce_key(h.unique_key))
                   LIMIT 1) twin
               WHERE h.id = wanted AND h.unique_key IS NOT NULL) AS can_retry
    FROM queuety.stored_jobs WHERE id = wanted LIMIT 1) j
ORDER BY place

-- name: admin_flow_health
-- A flow's `stored` counts its jobs and callbacks that have not been deleted.
SELECT f.id, coalesce(c.buried, '{}'), (f.total + c.stored - f.stored)::int,
       c.buried IS NOT NULL OR f.buried > 0 AND queuety.flow_status(f) <> 'cancelled' AND EXISTS (
           SELECT FROM queuety.flow_spans s, LATERAL (
               SELECT FROM queuety.history WHERE status = 'buried' AND id BETWEEN s.first_job AND s.last_job LIMIT 1) j
           WHERE s.flow = f.id)
FROM queuety.flows f, LATERAL (
    SELECT array_agg(callback ORDER BY last_job) FILTER (WHERE status = 'buried') AS buried, count(status) AS stored
    FROM (SELECT callback, last_job, (SELECT status FROM queuety.stored_jobs WHERE id = last_job LIMIT 1) AS status
          FROM queuety.flow_spans WHERE flow = f.id AND callback IS NOT NULL) callbacks) c
WHERE f.id = ANY ($1)

-- name: admin_flow_jobs
SELECT j.id FROM (SELECT * FROM queuety.flow_spans WHERE flow = $1 AND callback IS NULL AND last_job > $2
                  ORDER BY last_job) s, LATERAL (
    (SELECT id FROM queuety.live WHERE id BETWEEN greatest(first_job, $2 + 1) AND last_job ORDER BY id LIMIT $3)
    UNION ALL
    (SELECT id FROM queuety.history WHERE id BETWEEN greatest(first_job, $2 + 1) AND last_job ORDER BY id LIMIT $3)
    ORDER BY id) j
ORDER BY s.last_job, j.id LIMIT $3

-- name: admin_retry
SELECT queuety.retry($1, $2)

-- name: admin_retry_afresh
SELECT queuety.start_afresh(queuety.retry($1, $2))

-- name: admin_cancel_if
SELECT queuety.cancel_if($1, $2, $3)

-- name: admin_purge
SELECT queuety.purge($1, $2)

-- name: admin_pause
INSERT INTO queuety.paused (queue) VALUES ($1) ON CONFLICT DO NOTHING RETURNING queue

-- name: admin_resume
DELETE FROM queuety.paused WHERE queue = $1 RETURNING queuety.notify('workers', 'poll')::text

-- name: admin_workers
SELECT id, host, pid, queues, names, concurrency, running, started_at, seen_at,
       greatest(queuety.seconds(now()) - queuety.seconds(seen_at), 0) AS silent_for,
       NOT lost AND seen_at > queuety.after(-$1::float8) AND queuety.is_connected(id) AS alive
FROM queuety.workers ORDER BY id

-- name: admin_paused
SELECT queue FROM queuety.paused

-- name: admin_rank_limits
SELECT * FROM queuety.rank_limits($1, $2, $3, queuety.seconds(now()))

-- name: admin_limits
SELECT * FROM queuety.describe_gates($1)

-- name: admin_lock_holders
SELECT * FROM queuety.lock_holders($1)

-- name: admin_backlogs
SELECT gate, queuety.describe_backlog(gate, $2) FROM unnest($1::bigint[]) gate

-- name: admin_waiters_by_tenant
SELECT * FROM queuety.waiters_by_tenant($1, $2)

-- name: admin_run_times
SELECT name, queuety.run_time_of(name) FROM unnest($1::text[]) name

-- name: admin_place_in_line
SELECT * FROM queuety.place_in_line($1)

-- name: admin_place_in_queue
SELECT queuety.place_in_queue($1)

-- name: admin_blocked_keys
SELECT * FROM queuety.blocked_keys($1, $2, $3)

-- name: admin_children
SELECT child FROM (
    SELECT child FROM queuety.children
    WHERE parent = $1 AND ($2::text IS NULL OR step = $2) AND ($3::text IS NULL OR coalesce(status, 'unfinished') = $3)
      AND child + 0 > $4 ORDER BY child + 0 OFFSET 0) c
WHERE (SELECT true FROM queuety.stored_jobs WHERE id = child LIMIT 1) LIMIT $5

-- name: admin_step_outcomes
-- The start of each of these steps' results, or of a signal that is yet to be taken, and its children by status.
SELECT name, left(coalesce(s.result, (SELECT value FROM queuety.signals
                                      WHERE s.kind = 'signal' AND job = $1 AND name = s.name)), $3) AS result,
       (SELECT coalesce(json_object_agg(status, n), '{}') FROM (
            SELECT coalesce(status, 'unfinished'), count(*) FROM queuety.children
            WHERE s.kind = 'children' AND parent = $1 AND step = s.name GROUP BY 1) c(status, n))::text AS children
FROM queuety.steps s WHERE job = $1 AND name = ANY ($2)

-- name: admin_gates
SELECT id, kind, key, coalesce(override, capacity) AS capacity, span, decay FROM queuety.gates
WHERE key = ANY ($1) AND ($2::text IS NULL OR kind = $2) AND ($3::float8 IS NULL OR span = $3) ORDER BY kind, span

-- name: admin_override
SELECT queuety.override_gate($1, $2, $3, $4, $5)

-- name: admin_reopen
SELECT queuety.reopen_gates($1)

-- name: admin_unblock
SELECT queuety.unblock_order($1)
