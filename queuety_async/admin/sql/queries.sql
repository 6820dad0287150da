-- name: admin_live_counts
SELECT queue, status, count(*), count(*) FILTER (WHERE run_at <= now()),
       queuety.seconds(min(run_at) FILTER (WHERE run_at <= now()))
FROM queuety.live GROUP BY 1, 2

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
-- The step in progress is left out, since it would always look like a drop.
WITH steps AS (
    SELECT date_bin('5 seconds', at, 'epoch') AS at,
           sum(n) FILTER (WHERE status IN ('completed', 'skipped')) AS finished,
           sum(n) FILTER (WHERE status IN ('failed', 'buried')) AS failed
    FROM queuety.job_counts WHERE at > queuety.after(-5 * $1::int - 5) AND ($2::text IS NULL OR queue = $2) GROUP BY 1
)
SELECT at, coalesce(finished, 0)::bigint AS finished, coalesce(failed, 0)::bigint AS failed
FROM (SELECT date_bin('5 seconds', now(), 'epoch') - back * interval '5 seconds' AS at
      FROM generate_series(1, $1::int) back) wanted
LEFT JOIN steps USING (at) ORDER BY at

-- name: admin_now
SELECT statement_timestamp()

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
SELECT f.id, coalesce(c.buried, '{}'), (f.total + c.stored - f.stored)::int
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

-- name: admin_gate_of
SELECT l.gate FROM queuety.live j JOIN queuety.lines l ON l.id = j.line WHERE j.id = $1 AND j.place = 'line'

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

-- name: admin_limits
-- Gates, and the locks that workers reported at their last heartbeat, which name the jobs that hold them.
WITH clock AS (SELECT queuety.seconds(now()) AS now), waiting AS MATERIALIZED (
    SELECT l.gate AS id, sum(coalesce(j.n, (l.caller IS NOT NULL)::int))::bigint AS waiters
    FROM queuety.lines l
    LEFT JOIN (SELECT line, count(*) AS n FROM queuety.live
               WHERE place = 'line'
                 AND ($1::bigint IS NULL OR line = ANY (ARRAY(SELECT id FROM queuety.lines WHERE gate = $1)))
               GROUP BY line) j ON j.line = l.id
    GROUP BY l.gate
), current AS MATERIALIZED (
    SELECT queuety.gate_as_of(gates, now) AS g, now FROM clock, queuety.gates WHERE $1::bigint IS NULL OR id = $1
), gates AS MATERIALIZED (
    SELECT (g).id, (g).kind, (g).key, (g).capacity AS declared, (g).override, (g).span, (g).decay, (g).rate,
           ((g).policy ->> 'failure_rate')::float8 AS failure_rate, h.holders, is_full,
           (g).used + CASE WHEN (g).decay IS NULL THEN (g).held ELSE 0 END AS used,
           CASE WHEN is_full THEN coalesce(queuety.opens_at(g, now), h.expires) - now END AS opens_in,
           queuety.state_of(g, is_full, now) AS state
    FROM current, LATERAL (
        SELECT queuety.room(g, (g).capacity, 1, now) < 1 AS is_full, min((value ->> 1)::float8) / 1000 AS expires,
               jsonb_agg(jsonb_build_object('worker', CASE WHEN e.key::bigint > 0 THEN e.key::bigint END,
                                            'slots', value -> 0, 'job', NULL)) AS holders
        FROM jsonb_each((g).holders) e
    ) h
), locks AS (
    SELECT lock ->> 0 AS kind, lock ->> 1 AS key,
           jsonb_agg(jsonb_build_object('worker', w.id, 'slots', 1, 'job', lock -> 2) ORDER BY lock -> 2) AS holders
    FROM queuety.workers w, jsonb_array_elements(locks) lock
    WHERE (SELECT worker FROM queuety.live WHERE id = (lock ->> 2)::bigint) = w.id GROUP BY 1, 2
)
SELECT kind, key, coalesce(override, declared, CASE WHEN id IS NULL THEN 1 END) AS capacity,
       CASE WHEN id IS NULL THEN 1 ELSE declared END AS declared, override, span AS window, decay, rate, failure_rate,
       greatest(used, (l.holders IS NOT NULL)::int) AS used, coalesce(l.holders, g.holders, '[]')::text AS holders,
       coalesce(waiters, 0) AS waiters, CASE WHEN opens_in > 0 THEN opens_in END AS opens_in,
       coalesce(is_full, true) AS is_full, coalesce(state, 'full') AS state, count(*) OVER () AS total
FROM gates g FULL JOIN locks l USING (kind, key) LEFT JOIN waiting USING (id)
WHERE ($1::bigint IS NULL OR id = $1) AND strpos(lower(kind || ' ' || key), lower($2)) > 0
ORDER BY waiters DESC, is_full DESC, kind COLLATE "C", key COLLATE "C", span LIMIT $3 OFFSET $4

-- name: admin_gates
SELECT id, kind, key, coalesce(override, capacity) AS capacity, span, decay FROM queuety.gates
WHERE key = ANY ($1) AND ($2::text IS NULL OR kind = $2) AND ($3::float8 IS NULL OR span = $3) ORDER BY kind, span

-- name: admin_override
SELECT queuety.override_gate($1, $2, $3, $4, $5)

-- name: admin_reopen
SELECT queuety.reopen_gates($1)

-- name: admin_unblock
SELECT queuety.unblock_order($1)
