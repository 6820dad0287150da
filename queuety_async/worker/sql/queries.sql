-- name: join_workers
SELECT queuety.join_workers($1, $2, $3, $4, $5, $6), queuety.channel('workers'), queuety.lock_allowance()

-- name: heartbeat
-- It returns no row if this worker was given up for dead. Else it lists the others that look dead,
-- and says which releases may run.
WITH missing AS (
    SELECT id, seen_at FROM queuety.workers
    WHERE CASE WHEN id <> $1 THEN lost OR seen_at < queuety.after(-$5::float8) OR NOT queuety.is_connected(id) END
)
UPDATE queuety.workers
SET seen_at = clock_timestamp(), running = $2, locks = $3::text::jsonb, names = coalesce($4, names)
WHERE id = $1 AND NOT lost
RETURNING ARRAY(SELECT id FROM missing), ARRAY(SELECT seen_at FROM missing), seen_at, queuety.lock_allowance(),
          (SELECT ARRAY[version, oldest_version, pending_version] FROM queuety.compatibility)

-- name: stand_in_heartbeat
UPDATE queuety.workers SET seen_at = clock_timestamp() WHERE id = $1 AND NOT lost RETURNING id

-- name: rescue
SELECT queuety.rescue($1, $2)

-- name: resync
SELECT * FROM queuety.resync($1, $2, $3, $4)

-- name: leave_workers
SELECT queuety.leave_workers($1)

-- name: swap_locks
SELECT queuety.swap_locks($1::text::bigint[], $2::text::bigint[], $3)

-- name: poll
SELECT *, queuety.seconds(clock_timestamp()) - queuety.seconds(statement_timestamp()) AS seconds
FROM queuety.poll($1, $2, $3, $4, $5)

-- name: runs_to_stop
SELECT * FROM queuety.runs_to_stop($1, $2, $3)

-- name: locked_jobs
SELECT queuety.locked_jobs($1)

-- name: has_work
-- What is still in the outbox may release a job.
SELECT EXISTS (SELECT FROM queuety.outbox WHERE topic IN ('order', 'steps')) OR EXISTS (
    SELECT FROM queuety.live
    WHERE name = ANY ($1) AND ($2::text[] IS NULL OR queue = ANY ($2))
      AND (status = 'processing' OR queue NOT IN (SELECT queue FROM queuety.paused)
           AND CASE status WHEN 'pending' THEN run_at <= now()
                           ELSE place = 'line' OR (place = 'steps' AND wake_at <= now()) END))

-- name: deliver_outbox
SELECT queuety.deliver_left_messages()

-- name: continue_flows
SELECT queuety.continue_flows() FROM queuety.prefer_indexes()

-- name: expire_jobs
SELECT queuety.expire_jobs()

-- name: prune_history
SELECT queuety.prune_history($1)

-- name: compact_job_counts
SELECT queuety.compact_job_counts()

-- name: large_payloads
SELECT queuety.large_payload(job) FROM unnest($1::bigint[]) WITH ORDINALITY jobs(job, n) ORDER BY n
