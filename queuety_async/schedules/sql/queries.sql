-- name: schedule_clock
SELECT queuety.schedule_clock()

-- name: declare_schedules
-- In key order, as tick() locks them.
INSERT INTO queuety.schedules (name, rule, job, queue, next_run)
SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::timestamptz[]) s(name, rule)
ORDER BY s.name COLLATE "C", s.rule COLLATE "C"
ON CONFLICT (name, rule) DO UPDATE SET job = excluded.job, queue = excluded.queue, seen_at = now()
RETURNING name, rule, next_run

-- name: tick
SELECT queuety.tick($1, $2, $3, $4, $5, $6, $7, $8)

-- name: forget_schedules
DELETE FROM queuety.schedules WHERE (name, rule) IN (
    SELECT name, rule FROM queuety.schedules WHERE seen_at < queuety.after(-$1::float8) FOR UPDATE SKIP LOCKED)

-- name: list_schedules
-- Leaves out a rule that has been replaced.
SELECT name, rule, job, queue, next_run, last_run, last_job, seen_at, seen_at > queuety.after(-$1::float8) AS active
FROM (SELECT *, max(seen_at) OVER (PARTITION BY name) AS latest FROM queuety.schedules) s
WHERE seen_at > latest - $1 * interval '1 second'
ORDER BY active DESC, next_run, name
