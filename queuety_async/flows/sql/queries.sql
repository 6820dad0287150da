-- name: enqueue_flow
SELECT * FROM queuety.enqueue_flow(
    $1::text, $2::int[], $3::text[], $4::text, $5::text, $6::boolean, $7::text, $8::boolean)

-- name: cancel_flow
SELECT * FROM queuety.cancel_flow($1)

-- name: flow_of
SELECT queuety.flow_of($1)

-- name: flows
-- It returns the newest $3 with ids from $1 to $2.
SELECT i.* FROM (SELECT id FROM queuety.flows WHERE id BETWEEN $1 AND $2 ORDER BY id DESC LIMIT $3) f,
     queuety.flow_info(f.id) i
ORDER BY i.id DESC

-- name: flow_endings
-- It leaves out the flows that are running. A flow that is not there comes back with no status.
SELECT wanted, i.* FROM unnest($1::bigint[]) wanted LEFT JOIN queuety.flow_info(wanted) i ON true
WHERE i.status IS DISTINCT FROM 'running'

-- name: flow_jobs
SELECT job FROM (SELECT * FROM queuety.flow_spans WHERE flow = $1 AND callback IS NULL AND last_job > $2
                 ORDER BY last_job LIMIT $3::bigint) s,
     generate_series(greatest(first_job, $2 + 1), least(last_job, greatest(first_job, $2 + 1) + $3)) job
ORDER BY job LIMIT $3
