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

-- name: find_schedules
SELECT queuety.find_schedules($1, $2, $3, $4)

-- name: count_troubled_schedules
SELECT count(*) FROM queuety.troubled_schedules()

-- name: read_schedules
-- It leaves out a declared rule that has been replaced.
SELECT (s).name, r.rule, (s).settings ->> 'name' AS job, (s).settings ->> 'queue' AS queue, r.next_run, (s).last_run,
       (s).last_job, r.seen_at, queuety.is_active(s, r.seen_at) AS active, (s).stored, (s).paused, (s).payload,
       (s).left_out, (s).error, j.status AS last_status, j.reason AS last_reason,
       queuety.problem_of(s, r.seen_at, r.next_run, j.status) AS problem
FROM unnest($1::text[]) wanted
CROSS JOIN LATERAL (SELECT schedules AS s FROM queuety.schedules WHERE name = wanted LIMIT 1) found
CROSS JOIN LATERAL (SELECT *, max(seen_at) OVER () AS latest FROM queuety.schedule_rules WHERE name = wanted) r
LEFT JOIN LATERAL queuety.last_job_of(s) j ON true
WHERE r.seen_at + queuety.declaration_lifetime()
      > CASE WHEN r.latest + queuety.declaration_lifetime() > now() THEN now() ELSE r.latest END
ORDER BY active DESC, r.next_run, (s).name
