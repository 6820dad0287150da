-- name: join_workers
SELECT queuety.join_workers($1, $2, $3, $4, $5, $6), queuety.channel('work')

-- name: heartbeat
-- Returns no row if this worker was given up for dead. Else it lists the others that look dead.
WITH missing AS (
    SELECT id, seen_at FROM queuety.workers
    WHERE CASE WHEN id <> $1 THEN seen_at < queuety.after(-$5::float8) OR NOT queuety.is_connected(id) END
)
UPDATE queuety.workers
SET seen_at = clock_timestamp(), running = $2, locks = $3::text::jsonb, names = coalesce($4, names)
WHERE id = $1
RETURNING ARRAY(SELECT id FROM missing), ARRAY(SELECT seen_at FROM missing)

-- name: vouch
UPDATE queuety.workers SET seen_at = clock_timestamp() WHERE id = $1 AND queuety.is_connected(id) RETURNING id

-- name: rescue
SELECT queuety.rescue($1, $2)

-- name: return_strays
SELECT queuety.return_strays($1, $2)

-- name: leave_workers
SELECT queuety.leave_workers($1)

-- name: swap_locks
SELECT queuety.swap_locks($1, $2)

-- name: survey
SELECT *, queuety.next_wake() FROM queuety.survey($1, $2)

-- name: claim
SELECT * FROM queuety.claim($1, $2, $3, $4, $5, $6, $7, $8, $9)

-- name: sync
SELECT * FROM queuety.sync($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)

-- name: audit
SELECT * FROM queuety.audit($1, $2)

-- name: is_locked
SELECT EXISTS (SELECT FROM queuety.live WHERE id = $1)
       AND NOT EXISTS (SELECT FROM queuety.live WHERE id = $1 FOR UPDATE SKIP LOCKED)

-- name: has_work
SELECT EXISTS (
    SELECT FROM queuety.live
    WHERE name = ANY ($1) AND ($2::text[] IS NULL OR queue = ANY ($2))
      AND (status = 'processing' OR queue NOT IN (SELECT queue FROM queuety.paused)
           AND CASE status WHEN 'pending' THEN run_at <= now() ELSE gate IS NOT NULL END))

-- name: prune_history
SELECT queuety.prune_history($1)

-- name: prune_gates
SELECT queuety.prune_gates()

-- name: fold_tallies
SELECT queuety.fold_tallies()
