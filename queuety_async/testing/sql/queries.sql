-- name: drop_schema
-- The name is found through a table, since only names within the schema are filled in.
DO $$ BEGIN
    EXECUTE format('DROP SCHEMA %s CASCADE',
                   (SELECT relnamespace::regnamespace FROM pg_class WHERE oid = 'queuety.live'::regclass));
END $$

-- name: unfinished_jobs
-- One row, unless there are none: the first few, and the seconds for which nothing will happen.
-- A gate also wakes just to look around, so the wait is until one can open.
WITH clock AS (SELECT queuety.epoch(clock_timestamp()) AS now), opening AS (
    SELECT min(at) - min(now) AS seconds
    FROM clock, queuety.gates g, unnest(ARRAY[
        resets_at, closed_until, (SELECT min(expires_at) FROM queuety.counts WHERE gate = g.id AND expires_at > now)]) at
    WHERE head IS NOT NULL AND at > now
)
SELECT (array_agg(format('%s #%s (%s)', name, id, concat_ws(': ', status, reason)) ORDER BY id))[:5],
       min(CASE status WHEN 'processing' THEN 0
                       WHEN 'pending' THEN queuety.epoch(run_at) - (SELECT now FROM clock)
                       ELSE (SELECT CASE WHEN wake > 0 THEN greatest(wake, seconds) ELSE 0 END
                             FROM opening, queuety.next_wake() wake) END)
FROM queuety.live
WHERE name = ANY ($1) AND ($2::text[] IS NULL OR queue = ANY ($2))
  AND queue NOT IN (SELECT queue FROM queuety.paused) AND (status <> 'waiting' OR gate IS NOT NULL)
HAVING count(*) > 0

-- name: lock_all_gates
SELECT queuety.lock_gates(ARRAY(SELECT generate_series(0, 63)))

-- name: pass_time
-- The database's clock cannot be moved on, so everything that waits for it is moved back.
WITH jobs AS (
    UPDATE queuety.live
    SET run_at = run_at - $1::float8 * interval '1 second', debounce_until = debounce_until - $1 * interval '1 second'
    WHERE id IN (SELECT id FROM queuety.live WHERE status = 'pending' AND run_at > now() FOR UPDATE SKIP LOCKED)
), windows AS (
    UPDATE queuety.counts SET expires_at = expires_at - $1
), limits AS (
    UPDATE queuety.gates
    SET resets_at = resets_at - $1, closed_until = closed_until - $1, called_until = called_until - $1,
        kept_since = kept_since - $1, wake_at = wake_at - $1
)
SELECT pg_notify(queuety.channel('work'), '["survey"]')
