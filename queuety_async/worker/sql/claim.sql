-- Finding due jobs in lanes, and claiming them. A worker keeps a cursor in each lane; see worker/lanes.py.

-- The first job at or after a cursor that this worker could run now, or else the first that is not yet due.
-- That may be of any class, so that a backlog of another program's delayed jobs is never walked.
CREATE FUNCTION queuety.lane_head(
    names text[], in_queue text, in_priority int, in_tenant text, at timestamptz, from_id bigint
) RETURNS TABLE (head text) LANGUAGE sql STABLE AS $$
    SELECT queuety.head(queue, priority, tenant, run_at, id) FROM queuety.live
    WHERE place = 'lane' AND queue = in_queue AND priority = in_priority AND tenant = in_tenant
      AND (run_at, id) >= (at, from_id) AND status = 'pending'
      AND (run_at > statement_timestamp() OR name = ANY (names))
    ORDER BY run_at, id LIMIT 1
$$;

CREATE FUNCTION queuety.due_suspects(me queuety.process) RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT id FROM queuety.live
    WHERE place = 'suspects' AND status = 'pending' AND run_at <= statement_timestamp() AND name = ANY (me.names)
      AND (me.served IS NULL OR queue = ANY (me.served)) AND queue <> ALL (me.paused)
    ORDER BY run_at
$$;

-- The heads of up to 500 lanes, from the start of each. `last_lane` is where to go on from, if there may be more.
-- With a `depth`, it passes over no more than that many due jobs of unknown classes in each lane.
CREATE FUNCTION queuety.find_lanes(me queuety.process, depth int, INOUT last_lane text, OUT heads text) LANGUAGE plpgsql
SET enable_sort = off AS $$
DECLARE
    last json := coalesce(last_lane, '["", 0, ""]');
BEGIN
    WITH RECURSIVE lanes(queue, priority, tenant, n) AS (
        SELECT (last ->> 0) COLLATE "C", (last ->> 1)::smallint, (last ->> 2) COLLATE "C", 0
        UNION ALL
        SELECT later.*, n + 1 FROM lanes, LATERAL (
            SELECT j.queue, j.priority, j.tenant FROM queuety.live j
            WHERE j.place = 'lane' AND (j.queue, j.priority, j.tenant) > (lanes.queue, lanes.priority, lanes.tenant)
            ORDER BY j.queue, j.priority, j.tenant LIMIT 1) later
        WHERE n < 500
    )
    SELECT (SELECT json_build_array(queue, priority, tenant) FROM lanes WHERE n = 500),
           (SELECT '[' || string_agg(head, ',') || ']'
            FROM lanes, LATERAL (
                SELECT queuety.head(lanes.queue, lanes.priority, lanes.tenant, run_at, id) FROM (
                    SELECT j.name, j.run_at, j.id FROM queuety.live j
                    WHERE j.place = 'lane' AND j.queue = lanes.queue AND j.priority = lanes.priority
                      AND j.tenant = lanes.tenant AND j.status = 'pending'
                    ORDER BY j.run_at, j.id LIMIT depth) firsts
                WHERE run_at > statement_timestamp() OR name = ANY (me.names) ORDER BY run_at, id LIMIT 1) first(head)
            WHERE n > 0 AND (me.served IS NULL OR queue = ANY (me.served)) AND queue <> ALL (me.paused))
    INTO last_lane, heads;
END $$;

-- A lane, the cursor from which to claim in it, and the most jobs to take.
CREATE TYPE queuety.lane AS (queue text, priority int, tenant text, run_at bigint, id bigint, quota int);

-- Locks up to `wanted` jobs, from the lanes in the order given, and stops once their payloads pass 8 MB.
-- It returns their rows and their ids, and what is the head of each lane without them.
CREATE FUNCTION queuety.pick_jobs(
    me queuety.process, lane_list text, wanted int, OUT picked tid[], OUT ids bigint[], OUT heads text
) LANGUAGE plpgsql AS $$
DECLARE
    lanes queuety.lane[] := ARRAY(
        SELECT l FROM json_populate_recordset(NULL::queuety.lane, lane_list::json) l WHERE queue <> ALL (me.paused));
    numbers int[];
    times timestamptz[];
    sizes int[];
    bytes bigint;
BEGIN
    SELECT array_agg(ctid), array_agg(number), array_agg(run_at), array_agg(id), array_agg(size), sum(size)
    INTO picked, numbers, times, ids, sizes, bytes FROM (
        SELECT l.ordinality::int AS number, due.* FROM unnest(lanes) WITH ORDINALITY l, LATERAL (
            SELECT j.ctid, j.run_at, j.id, octet_length(queuety.payload_of(j.id, j.payload)) AS size FROM queuety.live j
            WHERE j.place = 'lane' AND j.queue = l.queue AND j.priority = l.priority AND j.tenant = l.tenant
              AND (j.run_at, j.id) >= (queuety.from_micros(l.run_at), l.id) AND j.run_at <= statement_timestamp()
              AND j.status = 'pending' AND j.name = ANY (me.names)
            ORDER BY j.run_at, j.id LIMIT l.quota FOR UPDATE SKIP LOCKED) due
        LIMIT wanted) jobs;
    WHILE bytes - sizes[cardinality(picked)] > 8000000 LOOP
        bytes := bytes - sizes[cardinality(picked)];
        picked := trim_array(picked, 1);
    END LOOP;
    numbers := numbers[:cardinality(picked)];
    ids := ids[:cardinality(picked)];

    -- The numbers rise, so width_bucket() finds the last job that was picked from each lane.
    SELECT '[' || string_agg(head, ',') || ']' INTO heads
    FROM (SELECT *, CASE WHEN numbers[width_bucket(ordinality::int, numbers)] = ordinality
                         THEN width_bucket(ordinality::int, numbers) END AS last
          FROM unnest(lanes) WITH ORDINALITY OFFSET 0) l,
         queuety.lane_head(me.names, queue, priority, tenant,
                           coalesce(times[last], queuety.from_micros(run_at)), coalesce(ids[last] + 1, id));
END $$;

-- What few jobs have, and a run needs to know. Times are seconds from now.
CREATE FUNCTION queuety.run_details(j queuety.live) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT json_strip_nulls(json_build_object(
        'losses', j.losses, 'is_suspect', queuety.is_suspect(j.losses),
        'deferrals', j.deferrals, 'excused', j.excused, 'deferred', j.deferred,
        'trace', j.trace, 'context', j.context, 'line', j.line, 'stack', j.stack,
        'retry_for', j.retry_for, 'has_steps', j.has_steps,
        'kept_locks', CASE WHEN j.has_steps THEN queuety.locks_kept_by(j.id) END,
        'cancel_reason', CASE WHEN j.cancelling IS NOT NULL THEN coalesce(j.reason, 'cancelled') END,
        'expires_in', queuety.seconds(j.expires_at) - queuety.seconds(statement_timestamp()),
        'retry_in', coalesce(queuety.seconds(j.retry_until), queuety.seconds(j.run_at) + j.retry_for)
                    - queuety.seconds(statement_timestamp())))::text
$$;

CREATE TYPE queuety.runs AS (
    ids bigint[], claims int[], names text[], queues text[], priorities smallint[], tenants text[], payloads text[],
    attempts int[], max_attempts int[], waits float8[], ordered boolean[], details text[]
);

-- Marks rows that this transaction has locked as running on a worker. Each claim raises a job's `claims`, and only
-- the run that has the latest number can record an outcome. The runs come in no particular order.
CREATE FUNCTION queuety.claim(me int, picked tid[], OUT runs queuety.runs) LANGUAGE plpgsql AS $$
DECLARE
    clock float8 := queuety.seconds(statement_timestamp());
BEGIN
    WITH claimed AS (
        UPDATE queuety.live j
        SET status = 'processing', worker = me, attempts = j.attempts + 1, claims = j.claims + 1,
            started_at = statement_timestamp(), reason = CASE WHEN j.cancelling IS NOT NULL THEN j.reason END
        WHERE j.ctid = ANY (picked)
        RETURNING j.id, j.claims, j.name, j.queue, j.priority, j.tenant, j.attempts, j.max_attempts,
                  coalesce(j.payload, queuety.large_payload(j.id, 8000)) AS payload,  -- See worker/payloads.py.
                  clock - queuety.seconds(j.run_at) AS waited, j.order_key IS NOT NULL AS ordered,
                  CASE WHEN j.losses + j.deferrals > 0 OR j.has_steps
                         OR num_nonnulls(j.trace, j.context, j.line, j.cancelling, j.expires_at, j.retry_for) > 0
                       THEN queuety.run_details(j) END AS details
    )
    SELECT array_agg(id), array_agg(claims), array_agg(name), array_agg(queue), array_agg(priority), array_agg(tenant),
           array_agg(payload), array_agg(attempts), array_agg(max_attempts), array_agg(waited), array_agg(ordered),
           array_agg(details)
    INTO runs FROM claimed;
END $$;
