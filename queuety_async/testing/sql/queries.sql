-- name: drop_schema
-- The name is found through a table, since only names within the schema are filled in.
DO $$ BEGIN
    EXECUTE format('DROP SCHEMA %s CASCADE',
                   (SELECT relnamespace::regnamespace FROM pg_class WHERE oid = 'queuety.live'::regclass));
END $$

-- name: unfinished_jobs
-- It has one row, unless there are none: the first few jobs, and the seconds for which nothing will happen.
-- A gate may also be looked at before it can open, so the wait is until one can. $3 are the lines in which blocks of
-- the running jobs $4 wait. A job that waits for a signal only counts if $5 says to wait for its timeout.
WITH clock AS (SELECT queuety.seconds(clock_timestamp()) AS now), gates AS (
    SELECT CASE WHEN min(wake_at) <= min(now) OR EXISTS (
                    SELECT FROM queuety.lines
                    WHERE state <> 'waiting' AND (name = ANY ($1) OR id = ANY ($3::bigint[])))
                THEN 0 ELSE coalesce(min(queuety.opens_at(g, now)) - min(now), 0) END AS idle_for
    FROM clock, queuety.gates g WHERE waiting IS NOT NULL
)
SELECT (array_agg(format('%s #%s (%s)', name, id, concat_ws(': ', status, (
           SELECT reason FROM queuety.stored_jobs s WHERE s.id = live.id))) ORDER BY id))[:5],
       min(least(CASE WHEN status <> 'processing' THEN queuety.seconds(expires_at) - now END, CASE
           WHEN id IN (SELECT job FROM unnest($3, $4::bigint[]) w(line, job)
                       WHERE w.line IN (SELECT id FROM queuety.lines)) THEN (SELECT idle_for FROM gates)
           WHEN status = 'processing' THEN 0
           WHEN status = 'pending' THEN queuety.seconds(run_at) - now
           WHEN place = 'line' THEN (SELECT idle_for FROM gates)
           WHEN is_unannounced THEN 0
           WHEN place = 'steps' THEN queuety.seconds(wake_at) - now END))
FROM queuety.live, clock,
     LATERAL (SELECT EXISTS (SELECT FROM queuety.outbox o WHERE o.order_key = live.order_key)
                     OR (place = 'steps' AND EXISTS (SELECT FROM queuety.outbox WHERE topic = 'steps'))
     ) word(is_unannounced)
WHERE name = ANY ($1) AND ($2::text[] IS NULL OR queue = ANY ($2)) AND queue NOT IN (SELECT queue FROM queuety.paused)
  AND (status <> 'waiting' OR place = 'line' OR is_unannounced OR expires_at IS NOT NULL
       OR (place = 'steps' AND EXISTS (
           SELECT FROM queuety.steps s WHERE s.job = live.id AND s.status = 'waiting'
             AND (s.due_at <= now() OR (s.due_at IS NOT NULL AND (s.kind = 'sleep' OR $5))))))
HAVING count(*) > 0

-- name: lock_all_gates
SELECT queuety.lock_gates()

-- name: pass_time
-- The database's clock cannot be moved on, so everything that waits for it is moved back.
WITH jobs AS (
    UPDATE queuety.live
    SET run_at = run_at - CASE WHEN run_at > now() THEN step ELSE '0' END, debounce_until = debounce_until - step,
        retry_until = retry_until - step, expires_at = expires_at - step, wake_at = wake_at - step
    FROM (SELECT $1::float8 * interval '1 second') s(step)
    WHERE id IN (SELECT id FROM queuety.live
                 WHERE status <> 'processing' AND (run_at > now() OR num_nonnulls(retry_until, expires_at, wake_at) > 0)
                 FOR UPDATE SKIP LOCKED)
), waits AS (
    UPDATE queuety.steps SET due_at = due_at - $1 * interval '1 second' WHERE status = 'waiting' AND due_at IS NOT NULL
), signals AS (
    UPDATE queuety.signals SET sent_at = sent_at - $1 * interval '1 second'
), windows AS (
    UPDATE queuety.charges SET expires_at = expires_at - $1, holder_time = NULL
), limits AS (
    UPDATE queuety.gates
    SET frees_at = frees_at - $1, closed_until = closed_until - $1, paced_until = paced_until - $1,
        wake_at = wake_at - $1
)
SELECT queuety.notify('workers', 'poll')
