-- Every job, with its payload and its result just as they are stored, and why it waits.
CREATE VIEW queuety.stored_jobs AS
SELECT id, name, queue, status, priority, attempts, max_attempts,
       coalesce(payload, (SELECT p.payload FROM queuety.large_payloads p WHERE p.job = id)) AS payload,
       CAST(NULL AS text) AS result,
       CASE WHEN status = 'processing' THEN reason
            WHEN place = 'line' THEN (
                SELECT l.needs -> (array_position(l.gates, l.gate) - 1) ->> 'reason'
                       || CASE WHEN l.state = 'shelved' THEN ' (it has room, and waits for a worker)' ELSE '' END
                FROM queuety.lines l WHERE l.id = live.line)
            WHEN place = 'order' THEN coalesce((
                SELECT CASE WHEN EXISTS (SELECT FROM queuety.history h WHERE h.id = k.head AND h.status = 'buried')
                            THEN 'job ' || k.head || ', earlier in the order ''' || k.key
                                 || ''', was buried; retry it, or let the rest pass'
                            ELSE 'waits for job ' || coalesce(k.head, k.first_job) || ', earlier in the order '''
                                 || k.key || '''' END
                FROM queuety.order_keys k WHERE k.key = live.order_key), 'waits for its turn in the order')
            WHEN status = 'waiting' THEN reason
            WHEN queue IN (SELECT queue FROM queuety.paused) THEN 'the queue is paused'
            WHEN (SELECT NOT bool_or(live.name = ANY (w.names)) FROM queuety.workers w
                  WHERE w.queues IS NULL OR live.queue = ANY (w.queues))
                THEN 'no worker on this queue has defined ' || name
            ELSE reason END AS reason,
       coalesce(errors, '[]') AS errors, progress, claims, worker,
       created_at, run_at, started_at, CAST(NULL AS timestamptz) AS finished_at,
       nullif(tenant, '') AS tenant, order_key AS in_order, deferrals, retry_for, expires_at
FROM queuety.live
UNION ALL
SELECT id, name, queue, status, priority, attempts, max_attempts,
       coalesce(payload, (SELECT p.payload FROM queuety.large_payloads p WHERE p.job = id)), result, reason,
       coalesce(errors, '[]'), progress, claims, NULL, created_at, run_at, started_at, finished_at,
       nullif(tenant, ''), order_key, deferrals, retry_for, expires_at
FROM queuety.history;

-- This view is for users' own queries. PostgreSQL's JSON operators refuse a whole document that has a NUL
-- in any string, so here each NUL is shown as U+FFFD. Escaped backslashes are first put out of the way.
-- It is replaced and never dropped, so that grants on it and views over it last. New columns go at its end.
CREATE OR REPLACE VIEW queuety.jobs AS
SELECT id, name, queue, status, priority, attempts, max_attempts,
       CAST(CASE WHEN strpos(payload, $$\u0000$$) = 0 THEN payload ELSE replace(replace(
           payload, $$\\$$, $$\u005c$$), $$\u0000$$, $$\ufffd$$) END AS json) AS payload,
       CAST(CASE WHEN strpos(result, $$\u0000$$) = 0 THEN result ELSE replace(replace(
           result, $$\\$$, $$\u005c$$), $$\u0000$$, $$\ufffd$$) END AS json) AS result,
       reason, errors, progress, claims, worker, created_at, run_at, started_at, finished_at,
       tenant, in_order, deferrals, retry_for, expires_at
FROM queuety.stored_jobs;
