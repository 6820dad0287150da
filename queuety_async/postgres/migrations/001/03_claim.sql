-- A queue table goes from empty to huge between two ANALYZEs, so the functions that read it switch off
-- the plans that only look good while it is small.

-- The first job at or after each cursor that this worker could run, now or later.
CREATE FUNCTION queuety.heads(names text[], queues text[], priorities int[], times float8[], ids bigint[])
RETURNS TABLE (queue text, priority int, run_at float8, id bigint, due_in float8)
LANGUAGE sql STABLE AS $$
    SELECT lane.queue, lane.priority, queuety.epoch(head.run_at), head.id,
           queuety.epoch(head.run_at) - queuety.epoch(statement_timestamp())
    FROM unnest(queues, priorities, times, ids) lane(queue, priority, at, id), LATERAL (
        SELECT j.run_at, j.id FROM queuety.live j
        WHERE j.status = 'pending' AND j.losses < 2 AND j.queue = lane.queue AND j.priority = lane.priority
          AND (j.run_at, j.id) >= (to_timestamp(lane.at), lane.id) AND j.name = ANY (names)
        ORDER BY j.run_at, j.id LIMIT 1
    ) head
    WHERE NOT EXISTS (SELECT FROM queuety.paused p WHERE p.queue = lane.queue)
$$;

CREATE FUNCTION queuety.suspects(names text[], served text[]) RETURNS SETOF bigint
LANGUAGE sql STABLE AS $$
    SELECT id FROM queuety.live j
    WHERE status = 'pending' AND losses >= 2 AND run_at <= statement_timestamp() AND name = ANY (names)
      AND (served IS NULL OR queue = ANY (served))
      AND NOT EXISTS (SELECT FROM queuety.paused p WHERE p.queue = j.queue)
    ORDER BY run_at
$$;

-- Finds every lane from the start of the index. It backs NOTIFY up, and is all that rewinds a cursor fully.
CREATE FUNCTION queuety.survey(names text[], served text[], OUT heads text, OUT suspects boolean)
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    WITH RECURSIVE lanes AS (
        (SELECT queue, priority FROM queuety.live WHERE status = 'pending' AND losses < 2
         ORDER BY queue, priority LIMIT 1)
        UNION ALL
        SELECT later.* FROM lanes, LATERAL (
            SELECT j.queue, j.priority FROM queuety.live j
            WHERE j.status = 'pending' AND j.losses < 2 AND (j.queue, j.priority) > (lanes.queue, lanes.priority)
            ORDER BY j.queue, j.priority LIMIT 1) later
    )
    SELECT json_agg(json_build_array(h.queue, h.priority, h.run_at, h.id, h.due_in)) INTO heads
    FROM lanes, queuety.heads(names, ARRAY[lanes.queue], ARRAY[lanes.priority::int], '{0}', '{0}') h
    WHERE served IS NULL OR lanes.queue = ANY (served);
    suspects := EXISTS (SELECT FROM queuety.suspects(names, served));
END $$;

-- Claims from the lanes in the order given. The last row is no job: its payload lists the lanes' new heads.
CREATE FUNCTION queuety.claim(
    me int, wanted int, names text[], served text[], take_suspect boolean,
    queues text[], priorities int[], times float8[], ids bigint[]
) RETURNS TABLE (
    id bigint, name text, queue text, priority smallint, payload text, attempts int, max_attempts int,
    claims int, losses smallint, gate bigint, trace text, waited float8
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_bitmapscan = off SET enable_sort = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off AS $$
DECLARE
    picked tid[] := '{}';
    clock float8 := queuety.epoch(statement_timestamp());
BEGIN
    -- A worker that freezes before reading a large answer leaves this open. The lock lets evict() find it.
    PERFORM pg_advisory_xact_lock_shared(queuety.lock_space('queuety.live'), me);
    IF take_suspect THEN
        picked := ARRAY(
            SELECT j.ctid FROM queuety.suspects(names, served) s JOIN queuety.live j ON j.id BETWEEN s AND s
            WHERE j.status = 'pending' LIMIT 1 FOR UPDATE OF j SKIP LOCKED);
    END IF;
    picked := picked || ARRAY(
        SELECT due.ctid FROM unnest(queues, priorities, times, ids) lane(queue, priority, at, id), LATERAL (
            SELECT j.ctid FROM queuety.live j
            WHERE j.status = 'pending' AND j.losses < 2 AND j.queue = lane.queue AND j.priority = lane.priority
              AND (j.run_at, j.id) >= (to_timestamp(lane.at), lane.id) AND j.run_at <= statement_timestamp()
              AND j.name = ANY (names) AND NOT EXISTS (SELECT FROM queuety.paused p WHERE p.queue = lane.queue)
            ORDER BY j.run_at, j.id LIMIT wanted FOR UPDATE SKIP LOCKED) due
        WHERE EXISTS (SELECT FROM queuety.workers w WHERE w.id = me)
        LIMIT wanted - cardinality(picked));

    RETURN QUERY
    UPDATE queuety.live j
    SET status = 'processing', worker = me, attempts = j.attempts + 1, claims = j.claims + 1,
        started_at = statement_timestamp(), reason = NULL,
        unique_key = CASE WHEN j.debounce_until IS NULL THEN j.unique_key END
    FROM unnest(picked) p WHERE j.ctid = p
    RETURNING j.id, j.name, j.queue, j.priority, j.payload, j.attempts, j.max_attempts, j.claims, j.losses,
              j.gate, j.trace, clock - queuety.epoch(j.run_at);

    SELECT json_agg(json_build_array(h.queue, h.priority, h.run_at, h.id, h.due_in)) INTO payload
    FROM queuety.heads(names, queues, priorities, times, ids) h;
    RETURN NEXT;
END $$;
