-- name: enqueue_flow
SELECT * FROM queuety.enqueue_flow(
    $1::text, $2::int[], $3::text[], $4::text, $5::text, $6::boolean, $7::text, $8::boolean)

-- name: cancel_flow
SELECT * FROM queuety.cancel_flow($1)

-- name: flow_of
SELECT queuety.flow_of($1)

-- name: flows
-- The newest $3 with ids from $1 to $2.
SELECT id, kind, name, queuety.flow_status(f) AS status, total, completed, skipped, buried, cancelled, allow_failures,
       (SELECT coalesce(json_object_agg(callback, last_job ORDER BY last_job), '{}')::text FROM queuety.flow_spans
        WHERE flow = f.id AND callback IS NOT NULL) AS callbacks,
       created_at, finished_at
FROM queuety.flows f WHERE id BETWEEN $1 AND $2 ORDER BY id DESC LIMIT $3

-- name: flow_jobs
SELECT job FROM (SELECT * FROM queuety.flow_spans WHERE flow = $1 AND callback IS NULL AND last_job > $2
                 ORDER BY last_job LIMIT $3::bigint) s,
     generate_series(greatest(first_job, $2 + 1), least(last_job, greatest(first_job, $2 + 1) + $3)) job
ORDER BY job LIMIT $3
