-- name: forget_dead_holders
SELECT queuety.forget_dead_holders($1)

-- name: maintain_gates
SELECT queuety.maintain_gates()

-- name: recheck_lines
SELECT queuety.recheck_lines($1, $2, $3, $4)

-- name: probe_advisory_lock
SELECT pg_try_advisory_xact_lock($1)

-- name: renew_caller
UPDATE queuety.callers SET seen_at = clock_timestamp() WHERE id = $1 RETURNING id

-- name: forget_callers
SELECT queuety.forget_callers($1)
