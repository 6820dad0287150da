-- Flows move on in the transaction that ends their jobs, so a crash loses no step and repeats none.
-- A statement only notes what it did, and the work is done as the transaction commits. A flow's row is thus the
-- last lock that anyone takes, always in id order, and a handler that completes its job in a long transaction
-- of its own holds up no other job of its batch.

-- Given job ids in rising order, returns the key of each one's span, or 0. It reads once per span, not once per job.
CREATE FUNCTION queuety.spans_of(ids bigint[], OUT spans bigint[]) LANGUAGE plpgsql STABLE AS $$
DECLARE
    s queuety.flow_spans;
    passed int := 0;
    low int;
BEGIN
    WHILE passed < cardinality(ids) LOOP
        SELECT * INTO s FROM queuety.flow_spans WHERE last_job >= ids[passed + 1] ORDER BY last_job LIMIT 1;
        EXIT WHEN NOT FOUND;
        low := width_bucket(s.first_job - 1, ids) + 1;
        passed := width_bucket(s.last_job, ids);
        IF low <= passed THEN
            spans := coalesce(spans, array_fill(0::bigint, ARRAY[cardinality(ids)]));
            spans[low:passed] := array_fill(s.last_job, ARRAY[passed - low + 1]);
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION queuety.note_flow_changes() RETURNS trigger
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$
BEGIN
    -- This one probe is all that plain jobs pay.
    IF (SELECT first_job <= (SELECT max(id) FROM changed) FROM queuety.flow_spans
        WHERE last_job >= (SELECT min(id) FROM changed) ORDER BY last_job LIMIT 1) THEN
        INSERT INTO queuety.flow_changes (ended, ids, statuses, spans)
        SELECT TG_OP = 'INSERT', ids, statuses, spans
        FROM (SELECT array_agg(id) AS ids, array_agg(status) AS statuses
              FROM (SELECT id, status FROM changed ORDER BY id) sorted) jobs, queuety.spans_of(ids)
        WHERE spans IS NOT NULL;
    END IF;
    IF TG_OP = 'DELETE' THEN
        -- An empty batch may have no job to be pruned with, so it goes with any job that is younger.
        DELETE FROM queuety.flows WHERE id = ANY (ARRAY(
            SELECT id FROM queuety.flows
            WHERE total = 0 AND stored = 0
              AND created_at < (SELECT max(finished_at) FROM changed WHERE status = 'completed')
            LIMIT 2000 FOR UPDATE SKIP LOCKED));
    END IF;
    RETURN NULL;
END $$;

-- An event is `n` jobs of one flow that have or had one status. Their change is 'ended', 'retried' or 'deleted'.
CREATE TYPE queuety.flow_event AS (
    flow bigint, kind text, is_member boolean, change text, status text, n int, first_job bigint, last_job bigint
);

-- How one transaction changes a flow's counts. A member that is retried takes one off the count that it was in.
CREATE TYPE queuety.flow_delta AS (
    flow bigint, completed int, skipped int, buried int, cancelled int, deleted int, retried int,
    first_buried bigint, first_cancelled bigint
);

-- Takes the changes that this transaction has noted, and groups them into events.
CREATE FUNCTION queuety.take_flow_events(OUT events queuety.flow_event[]) LANGUAGE plpgsql AS $$
BEGIN
    WITH changes AS (
        DELETE FROM queuety.flow_changes WHERE xact = pg_current_xact_id() RETURNING *
    ), by_span AS (
        SELECT span, status, count(*) AS n, min(id) AS first_job, max(id) AS last_job,
               CASE WHEN ended THEN 'ended'
                    WHEN (SELECT true FROM queuety.live WHERE id = j.id) THEN 'retried' ELSE 'deleted' END AS change
        FROM (SELECT ended, unnest(ids) AS id, unnest(statuses) AS status, unnest(spans) AS span FROM changes) j
        WHERE span > 0 GROUP BY span, status, change
    )
    SELECT array_agg((s.flow, (SELECT kind FROM queuety.flows WHERE id = s.flow), s.callback IS NULL,
                      b.change, b.status, b.n, b.first_job, b.last_job)::queuety.flow_event ORDER BY b.first_job)
    INTO events FROM by_span b, LATERAL (SELECT * FROM queuety.flow_spans WHERE last_job = b.span LIMIT 1) s;
END $$;

CREATE FUNCTION queuety.flow_deltas(events queuety.flow_event[]) RETURNS SETOF queuety.flow_delta
LANGUAGE sql IMMUTABLE AS $$
    SELECT flow,
           coalesce(sum(step) FILTER (WHERE status = 'completed'), 0)::int,
           coalesce(sum(step) FILTER (WHERE status = 'skipped'), 0)::int,
           coalesce(sum(step) FILTER (WHERE status = 'buried'), 0)::int,
           coalesce(sum(step) FILTER (WHERE status = 'cancelled'), 0)::int,
           coalesce(sum(n) FILTER (WHERE change = 'deleted'), 0)::int,
           coalesce(sum(n) FILTER (WHERE step < 0), 0)::int,
           min(first_job) FILTER (WHERE step > 0 AND status = 'buried'),
           min(first_job) FILTER (WHERE step > 0 AND status = 'cancelled')
    FROM (SELECT *, CASE WHEN NOT is_member OR change = 'deleted' THEN 0
                         WHEN change = 'ended' THEN n ELSE -n END AS step FROM unnest(events)) e
    GROUP BY flow
$$;

-- A burial stops a batch, and any retry lifts the stop. Once no job is buried, those that were cancelled come back.
CREATE FUNCTION queuety.apply_flow_delta(d queuety.flow_delta) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    f queuety.flows;
BEGIN
    UPDATE queuety.flows
    SET completed = completed + d.completed, skipped = skipped + d.skipped, buried = buried + d.buried,
        cancelled = cancelled + d.cancelled, stored = stored - d.deleted,
        stop_reason = CASE WHEN d.retried = 0 THEN stop_reason END
    WHERE id = d.flow RETURNING * INTO f;
    IF queuety.stops_at_burial(f) AND d.first_buried IS NOT NULL THEN
        UPDATE queuety.flows
        SET stop_reason = coalesce(stop_reason, queuety.burial_reason(id, d.first_buried::text)),
            resumed = false, restore_from = NULL
        WHERE id = f.id RETURNING * INTO f;
    ELSIF queuety.stops_at_burial(f) AND f.buried = 0
          AND (d.buried < 0 OR f.resumed AND d.first_cancelled IS NOT NULL) THEN
        -- A job that was running at the burial may end as cancelled only after the retry. It comes back too.
        UPDATE queuety.flows
        SET resumed = true, restore_from = CASE WHEN resumed THEN least(restore_from, d.first_cancelled) ELSE 0 END
        WHERE id = f.id RETURNING * INTO f;
        PERFORM queuety.restore_members(f);
        RETURN;
    END IF;
    PERFORM queuety.finish_flow_if_done(f);
END $$;

-- Finishes or reopens a flow as its counts say, dispatches its due callbacks, and tells those who wait for it.
CREATE FUNCTION queuety.finish_flow_if_done(f queuety.flows) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    is_done boolean := f.completed + f.skipped + f.buried + f.cancelled = f.total AND f.restore_from IS NULL;
BEGIN
    IF is_done <> (f.finished_at IS NOT NULL) THEN
        UPDATE queuety.flows
        SET finished_at = CASE WHEN is_done THEN clock_timestamp() END,
            stop_reason = CASE WHEN NOT is_done THEN stop_reason END
        WHERE id = f.id RETURNING * INTO f;
    END IF;
    IF f.kind = 'batch' THEN
        PERFORM queuety.dispatch_due_callbacks(f);
    END IF;
    IF queuety.flow_status(f) <> 'running' THEN
        PERFORM queuety.notify_waiters('flows', f.id, f.id);
    END IF;
    IF f.stored = 0 THEN
        -- The count is read again, since a callback may just have been dispatched.
        DELETE FROM queuety.flows WHERE id = f.id AND stored = 0;
    END IF;
END $$;

-- The jobs that are cancelled or restored here are changes too, so the trigger fires again for them.
CREATE FUNCTION queuety.settle_flows() RETURNS trigger
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
DECLARE
    events queuety.flow_event[] := queuety.take_flow_events();
    d queuety.flow_delta;
BEGIN
    -- Jobs are moved first. That may wait for a job or an order key, and must not hold a flow's row while it does.
    PERFORM queuety.advance_chain(e) FROM unnest(events) e WHERE e.kind = 'chain';
    PERFORM queuety.cancel_members(flow, queuety.burial_reason(flow, first_buried::text), 'after this run')
    FROM queuety.flow_deltas(events)
    WHERE first_buried IS NOT NULL
      AND (SELECT queuety.stops_at_burial(f) AND stop_reason IS NULL FROM queuety.flows f WHERE id = flow);
    FOR d IN SELECT * FROM queuety.flow_deltas(events) ORDER BY flow LOOP
        PERFORM queuety.apply_flow_delta(d);
    END LOOP;
    RETURN NULL;
END $$;
