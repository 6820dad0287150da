-- Flows move on in the transaction that ends their jobs, so a crash loses no step and repeats none.
-- A statement only notes what it did, and the work is done as the transaction commits. A flow's row is thus the
-- last lock that anyone takes, always in id order, and a handler that completes its job in a long transaction
-- of its own holds up no other job of its batch.

-- For ids in rising order, the key of each one's span, or 0. It looks up once per span, not once per job.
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

CREATE FUNCTION queuety.note_flow_news() RETURNS trigger
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$
BEGIN
    -- This one probe is all that plain jobs pay.
    IF (SELECT first_job <= (SELECT max(id) FROM changed) FROM queuety.flow_spans
        WHERE last_job >= (SELECT min(id) FROM changed) ORDER BY last_job LIMIT 1) THEN
        INSERT INTO queuety.flow_news (ended, ids, statuses, spans)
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

-- `n` jobs of one flow, which have or had this status, and were 'ended', 'retried' or 'deleted'.
CREATE TYPE queuety.flow_event AS (
    flow bigint, kind text, is_member boolean, change text, status text, n int, first_job bigint, last_job bigint
);

CREATE FUNCTION queuety.steer_chain(e queuety.flow_event) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    held bigint[];
BEGIN
    IF e.change = 'ended' AND e.status = 'completed' THEN
        PERFORM queuety.release(ARRAY(
            SELECT greatest(first_job, e.last_job + 1) FROM queuety.flow_spans
            WHERE flow = e.flow AND last_job > e.last_job ORDER BY last_job LIMIT 1), 'chain');
    ELSIF e.change = 'ended' OR e.status = 'buried' THEN
        held := ARRAY(
            SELECT j.id FROM (SELECT * FROM queuety.flow_spans WHERE flow = e.flow ORDER BY last_job) s, LATERAL (
                SELECT id FROM queuety.live
                WHERE id BETWEEN greatest(s.first_job, e.first_job + 1) AND s.last_job
                  AND place = 'chain'
                ORDER BY id FOR UPDATE) j);
        IF e.status <> 'buried' OR e.change = 'deleted' THEN
            PERFORM queuety.cancel(held, format('job %s, earlier in chain %s, was %s', e.first_job, e.flow,
                                                CASE e.status WHEN 'buried' THEN 'buried and deleted' ELSE e.status END));
        ELSE
            UPDATE queuety.live SET reason = CASE e.change WHEN 'retried' THEN queuety.chain_reason(e.flow) ELSE
                format('job %s, earlier in chain %s, was buried: retry it for the chain to go on', e.first_job, e.flow) END
            WHERE id = ANY (held);
        END IF;
    END IF;
END $$;

CREATE FUNCTION queuety.settle_flows() RETURNS trigger
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
DECLARE
    events queuety.flow_event[];
    d record;
    f queuety.flows;
BEGIN
    WITH news AS (
        DELETE FROM queuety.flow_news WHERE xact = pg_current_xact_id() RETURNING *
    ), by_span AS (
        SELECT span, status, count(*) AS n, min(id) AS first_job, max(id) AS last_job,
               CASE WHEN ended THEN 'ended'
                    WHEN (SELECT true FROM queuety.live WHERE id = j.id) THEN 'retried' ELSE 'deleted' END AS change
        FROM (SELECT ended, unnest(ids) AS id, unnest(statuses) AS status, unnest(spans) AS span FROM news) j
        WHERE span > 0 GROUP BY span, status, change
    )
    SELECT array_agg((s.flow, (SELECT kind FROM queuety.flows WHERE id = s.flow), s.callback IS NULL,
                      b.change, b.status, b.n, b.first_job, b.last_job)::queuety.flow_event ORDER BY b.first_job)
    INTO events FROM by_span b, LATERAL (SELECT * FROM queuety.flow_spans WHERE last_job = b.span LIMIT 1) s;

    -- Chains first, since this may wait for a job's row, and must not hold a flow's while it does.
    PERFORM queuety.steer_chain(e) FROM unnest(events) e WHERE e.kind = 'chain';

    FOR d IN
        SELECT flow, sum(step) AS ended,
               coalesce(sum(step) FILTER (WHERE status = 'completed'), 0) AS completed,
               coalesce(sum(step) FILTER (WHERE status = 'skipped'), 0) AS skipped,
               coalesce(sum(step) FILTER (WHERE status = 'buried'), 0) AS buried,
               coalesce(sum(step) FILTER (WHERE status = 'cancelled'), 0) AS cancelled,
               coalesce(sum(n) FILTER (WHERE change = 'deleted'), 0) AS deleted,
               min(first_job) FILTER (WHERE step > 0 AND status = 'buried') AS casualty
        FROM (SELECT *, CASE WHEN NOT is_member OR change = 'deleted' THEN 0
                             WHEN change = 'ended' THEN n ELSE -n END AS step FROM unnest(events)) e
        GROUP BY flow ORDER BY flow
    LOOP
        UPDATE queuety.flows
        SET completed = completed + d.completed, skipped = skipped + d.skipped, buried = buried + d.buried,
            cancelled = cancelled + d.cancelled, stored = stored - d.deleted,
            finished_at = CASE WHEN completed + skipped + buried + cancelled + d.ended = total
                               THEN coalesce(finished_at, clock_timestamp()) END,
            stopping = coalesce(stopping, CASE WHEN kind = 'batch' AND NOT allow_failures AND buried = 0
                                               THEN 'job ' || d.casualty || ' of batch ' || id || ' was buried' END)
        WHERE id = d.flow RETURNING * INTO f;
        IF f.kind = 'batch' THEN
            -- Jobs cancelled here are news in turn. That round cancels no more, so one commit's work is bounded.
            IF f.stopping IS NOT NULL AND (d.ended > d.cancelled OR f.finished_at IS NOT NULL) THEN
                IF NOT queuety.cancel_members(f.id, f.stopping, false) THEN
                    UPDATE queuety.flows SET stopping = NULL WHERE id = f.id;
                END IF;
            END IF;
            PERFORM queuety.call_back_if_due(f);
        END IF;
        IF f.stored = 0 THEN
            DELETE FROM queuety.flows WHERE id = f.id AND stored = 0;  -- unless a callback was just dispatched
        END IF;
    END LOOP;
    RETURN NULL;
END $$;
