-- name: schedule_clock
SELECT queuety.schedule_clock()

-- name: schedule_clock_micros
SELECT queuety.to_micros(queuety.schedule_clock())

-- name: declare_schedules
SELECT * FROM queuety.declare_schedules($1)

-- name: due_rules
SELECT * FROM queuety.due_rules($1, $2, $3, $4, $5)

-- name: tick
SELECT queuety.tick($1, $2)

-- name: postpone_tick
SELECT queuety.postpone_tick($1, $2, $3, $4)

-- name: forget_schedules
SELECT queuety.forget_schedules($1)

-- name: put_schedule
SELECT queuety.put_schedule($1::text)

-- name: delete_schedule
SELECT * FROM queuety.delete_schedule($1::text)

-- name: schedule_rules
SELECT queuety.to_micros(queuety.schedule_clock()),
       ARRAY(SELECT rule FROM queuety.schedule_rules WHERE name = $1::text)

-- name: set_schedule_paused
SELECT queuety.set_schedule_paused($1::text, $2::boolean, $3::text)

-- name: run_schedule_now
SELECT * FROM queuety.run_schedule_now($1)

-- name: list_schedules
-- It reads up to $3 schedules whose names are from $1 to $2, and leaves out a declared rule that has been replaced.
SELECT s.name, r.rule, s.settings ->> 'name' AS job, s.settings ->> 'queue' AS queue,
       r.next_run, s.last_run, s.last_job,
       r.seen_at, NOT s.paused AND (s.stored OR r.seen_at > now() - queuety.declaration_lifetime()) AS active,
       s.stored, s.paused, s.payload, s.left_out, s.error,
       coalesce((SELECT status FROM queuety.live WHERE id = s.last_job),
                (SELECT status FROM queuety.history WHERE id = s.last_job)) AS last_status
FROM (SELECT * FROM queuety.schedules WHERE name >= $1 AND ($2::text IS NULL OR name <= $2) ORDER BY name LIMIT $3) s,
     LATERAL (SELECT *, max(seen_at) OVER () AS latest FROM queuety.schedule_rules WHERE name = s.name) r
WHERE r.seen_at > r.latest - queuety.declaration_lifetime()
ORDER BY active DESC, r.next_run, s.name
