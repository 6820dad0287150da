-- name: load_steps
SELECT array_agg(name), array_agg(kind), array_agg(status), array_agg(result),
       (SELECT count(*) FROM queuety.children WHERE parent = $1)
FROM queuety.steps WHERE job = $1

-- name: start_children
SELECT queuety.start_children($1, $2, $3, $4, $5, $6)

-- name: child_endings
SELECT child, name, status, result, reason, last_error FROM queuety.children
WHERE parent = $1 AND step = $2 ORDER BY child

-- name: keep_locks
SELECT queuety.keep_locks($1, $2, $3)

-- name: wake_sleepers
SELECT queuety.wake_sleepers()

-- name: signal
SELECT * FROM queuety.signal($1::bigint, $2::text, $3::text)

-- name: job_version
-- This changes whenever a job's status, progress or steps do, and is much smaller than its info.
SELECT concat_ws(' ', status, attempts, progress, reason, (
           SELECT concat_ws(' ', count(*), count(finished_at)) FROM queuety.steps WHERE job = $1), (
           SELECT count(*) FROM queuety.children WHERE parent = $1 AND status IS NULL))
FROM queuety.stored_jobs WHERE id = $1
