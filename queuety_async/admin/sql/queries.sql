-- name: admin_live_counts
SELECT queue, status, count(*), count(*) FILTER (WHERE run_at <= now()),
       queuety.epoch(min(run_at) FILTER (WHERE run_at <= now()))
FROM queuety.live GROUP BY 1, 2

-- name: admin_queues
-- What is cheap to know: the totals of history, and the queues that are paused or that a worker names.
SELECT queue, status, sum(n)::bigint, queuety.epoch(now()) FROM queuety.tallies
WHERE status <> 'failed' GROUP BY 1, 2 HAVING sum(n) > 0
UNION ALL SELECT queue, 'paused', 0, queuety.epoch(now()) FROM queuety.paused
UNION ALL SELECT unnest(queues), NULL, 0, queuety.epoch(now()) FROM queuety.workers
UNION ALL SELECT NULL, NULL, 0, queuety.epoch(now())

-- name: admin_has_queue
SELECT EXISTS (SELECT FROM queuety.paused WHERE queue = $1)
    OR EXISTS (SELECT FROM queuety.workers WHERE $1 = ANY (queues))
    OR EXISTS (SELECT FROM queuety.tallies WHERE queue = $1)
    OR EXISTS (SELECT FROM queuety.live WHERE queue = $1)

-- name: admin_throughput
-- The step in progress is left out, since it would always look like a drop.
WITH steps AS (
    SELECT date_bin('5 seconds', at, 'epoch') AS at,
           sum(n) FILTER (WHERE status IN ('completed', 'skipped')) AS finished,
           sum(n) FILTER (WHERE status IN ('failed', 'buried')) AS failed
    FROM queuety.tallies WHERE at > queuety.after(-5 * $1::int - 5) AND ($2::text IS NULL OR queue = $2) GROUP BY 1
)
SELECT at, coalesce(finished, 0)::bigint AS finished, coalesce(failed, 0)::bigint AS failed
FROM (SELECT date_bin('5 seconds', now(), 'epoch') - back * interval '5 seconds' AS at
      FROM generate_series(1, $1::int) back) wanted
LEFT JOIN steps USING (at) ORDER BY at

-- name: admin_find
SELECT queuety.find_jobs($1, $2, $3, $4, $5, $6)

-- name: admin_jobs
SELECT j.* FROM unnest($1::bigint[]) WITH ORDINALITY ids(wanted, place), LATERAL (
    SELECT id, name, queue, status, priority, attempts, max_attempts,
           coalesce((SELECT left(payload, $2) FROM queuety.live WHERE id = wanted),
                    (SELECT left(payload, $2) FROM queuety.history WHERE id = wanted)) AS preview,
           reason, left((errors -> -1 ->> 'type') || coalesce(': ' || nullif(errors -> -1 ->> 'message', ''), ''), $2)
           AS last_error, worker, created_at, run_at, started_at, finished_at
    FROM queuety.jobs WHERE id = wanted LIMIT 1) j
ORDER BY place

-- name: admin_count
SELECT count(*) FROM queuety.jobs
WHERE queuety.passes(status, queue, name, $1, $2, $3)
  AND ($4::float8 IS NULL OR coalesce(finished_at, created_at) < queuety.after(-$4))

-- name: admin_gate_of
SELECT gate FROM queuety.live WHERE id = $1 AND status = 'waiting' AND gate IS NOT NULL

-- name: admin_retry
SELECT queuety.retry($1, $2)

-- name: admin_cancel_if
SELECT queuety.cancel_if($1, $2, $3)

-- name: admin_purge
SELECT queuety.purge($1, $2)

-- name: admin_pause
INSERT INTO queuety.paused (queue) VALUES ($1) ON CONFLICT DO NOTHING RETURNING queue

-- name: admin_resume
DELETE FROM queuety.paused WHERE queue = $1 RETURNING pg_notify(queuety.channel('work'), '["survey"]')::text

-- name: admin_workers
SELECT id, host, pid, queues, names, concurrency, running, started_at, seen_at,
       greatest(queuety.epoch(now()) - queuety.epoch(seen_at), 0) AS silent_for,
       seen_at > queuety.after(-$1::float8) AND queuety.is_connected(id) AS alive
FROM queuety.workers ORDER BY id

-- name: admin_limits
-- Gates, and the advisory locks that workers reported at their last heartbeat. A lock with a line is both.
WITH waiting AS MATERIALIZED (
    SELECT gate AS id, count(*) AS waiters FROM queuety.live
    WHERE status = 'waiting' AND ($1::bigint IS NULL OR gate = $1) GROUP BY 1
), gates AS MATERIALIZED (
    SELECT g.id, g.kind, g.key, g.capacity, g.span, g.decay, g.closed_until, h.holders, h.expires, h.held,
           CASE WHEN g.span IS NOT NULL THEN coalesce(g.total - c.total_before, 0) + h.held
                WHEN g.decay IS NULL THEN h.held
                WHEN g.resets_at > queuety.epoch(now()) THEN g.total ELSE 0 END AS used,
           coalesce(c.expires_at, g.resets_at) AS frees_at
    FROM queuety.gates g
    LEFT JOIN LATERAL (
        SELECT total_before, expires_at FROM queuety.counts
        WHERE g.span IS NOT NULL AND gate = g.id AND expires_at > queuety.epoch(now()) ORDER BY expires_at LIMIT 1
    ) c ON true, LATERAL (
        SELECT coalesce(sum((value ->> 0)::int), 0) AS held, min((value ->> 1)::float8) AS expires,
               jsonb_agg(jsonb_build_object('worker', e.key::int, 'slots', value -> 0, 'job', value -> 2)) AS holders
        FROM jsonb_each(g.holders) e WHERE e.key::int = ANY (ARRAY(SELECT id FROM queuety.workers))
    ) h
    WHERE $1::bigint IS NULL OR g.id = $1
), locks AS (
    SELECT lock ->> 0 AS kind, lock ->> 1 AS key,
           jsonb_agg(jsonb_build_object('worker', id, 'slots', 1, 'job', lock -> 2)) AS holders
    FROM queuety.workers, jsonb_array_elements(locks) lock GROUP BY 1, 2
), limits AS (
    SELECT kind, key, CASE WHEN g.id IS NULL THEN 1 ELSE capacity END AS capacity, span, decay, id,
           greatest(used, (l.holders IS NOT NULL)::int) AS used, coalesce(l.holders, g.holders, '[]') AS holders,
           greatest(closed_until, CASE WHEN used >= capacity THEN coalesce(frees_at, expires) END)
           - queuety.epoch(now()) AS opens_in
    FROM gates g FULL JOIN locks l USING (kind, key)
    WHERE ($1::bigint IS NULL OR g.id = $1) AND strpos(lower(kind || ' ' || key), lower($2)) > 0
)
SELECT kind, key, capacity, span AS window, decay, used::bigint, holders::text, coalesce(waiters, 0) AS waiters,
       CASE WHEN opens_in > 0 THEN opens_in END AS opens_in,
       coalesce(used >= capacity OR opens_in > 0, false) AS is_full, count(*) OVER () AS total
FROM limits LEFT JOIN waiting USING (id)
ORDER BY waiters DESC, is_full DESC, kind COLLATE "C", key COLLATE "C", span LIMIT $3 OFFSET $4

-- name: admin_reset_throttle
SELECT queuety.reset_throttle($1, $2)
