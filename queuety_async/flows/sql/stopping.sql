-- Stopping a flow after a burial or on request, and resuming a batch whose buried jobs are retried.
--
-- A batch may have a million jobs, so a transaction moves only a portion of them, and the workers' polls move the rest.
-- Nothing here waits for a job's row, since a worker that holds one may be waiting for the flow's.

CREATE FUNCTION queuety.flow_portion() RETURNS int LANGUAGE sql IMMUTABLE AS $$ SELECT 20000 $$;

-- The reason that a burial gives to the jobs that it cancels. With '%' for the job, it is a pattern for any burial.
CREATE FUNCTION queuety.burial_reason(batch bigint, job text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT 'job ' || job || ' of batch ' || batch::text || ' was buried' $$;

CREATE FUNCTION queuety.stops_at_burial(f queuety.flows) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT f.kind = 'batch' AND NOT f.allow_failures AND NOT f.cancel_requested $$;

-- Cancels one portion of a flow's jobs, with the urgency of cancel(). Returns true if there may be more.
CREATE FUNCTION queuety.cancel_members(of_flow bigint, why text, urgency text) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN queuety.flow_portion() = cardinality(queuety.cancel(ARRAY(
        SELECT j.id FROM queuety.flow_spans s, LATERAL (
            SELECT id FROM queuety.live
            WHERE id BETWEEN s.first_job AND s.last_job AND (cancelling IS NULL OR cancelling NOT IN ('now', urgency))
            ORDER BY id FOR UPDATE SKIP LOCKED) j
        WHERE s.flow = of_flow AND s.callback IS NULL LIMIT queuety.flow_portion()), why, urgency));
END $$;

-- One step of cancelling a whole flow. `reached` is null if there is no such flow.
CREATE FUNCTION queuety.cancel_flow(of_flow bigint, OUT reached boolean, OUT more boolean)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    why text;
    f queuety.flows;
BEGIN
    SELECT format('%s %s was cancelled on request', kind, id) INTO why FROM queuety.flows WHERE id = of_flow;
    IF NOT FOUND THEN RETURN; END IF;
    PERFORM queuety.cancel_members(of_flow, why, 'now');
    UPDATE queuety.flows SET cancel_requested = true, stop_reason = why, restore_from = NULL
    WHERE id = of_flow AND finished_at IS NULL RETURNING * INTO f;
    reached := FOUND;
    IF reached THEN
        -- A batch that was being resumed may have no unfinished job, whose ending would finish it.
        PERFORM queuety.finish_flow_if_done(f);
    END IF;
    more := EXISTS (
        SELECT FROM queuety.flow_spans s, LATERAL (
            SELECT FROM queuety.live
            WHERE id BETWEEN s.first_job AND s.last_job AND cancelling IS DISTINCT FROM 'now' LIMIT 1) j
        WHERE s.flow = of_flow AND s.callback IS NULL);
END $$;

-- The flows whose jobs may not start. Those include a batch with a burial that this transaction has yet to commit.
CREATE FUNCTION queuety.stopped_flows() RETURNS TABLE (flow bigint, why text) LANGUAGE sql STABLE AS $$
    SELECT id, stop_reason FROM queuety.flows WHERE stop_reason IS NOT NULL
    UNION ALL
    SELECT f.id, queuety.burial_reason(f.id, job.id::text)
    FROM queuety.flow_changes c, unnest(c.ids, c.statuses, c.spans) job(id, status, span), LATERAL (
        SELECT f.id FROM queuety.flow_spans s JOIN queuety.flows f ON f.id BETWEEN s.flow AND s.flow
        WHERE s.last_job = job.span AND s.callback IS NULL AND queuety.stops_at_burial(f) LIMIT 1) f
    WHERE c.xact = pg_current_xact_id_if_assigned() AND c.ended
      AND 'buried' = ANY (c.statuses) AND job.status = 'buried'
$$;

-- Of the rows that a worker is about to claim, marks those of stopped flows, so that it cancels them without a start.
-- Returns the rows' addresses as they are afterwards.
CREATE FUNCTION queuety.mark_stopped_members(picked tid[]) RETURNS tid[] LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM queuety.stopped_flows()) THEN RETURN picked; END IF;
    WITH spans AS MATERIALIZED (
        SELECT s.first_job, s.last_job, f.why FROM queuety.stopped_flows() f, LATERAL (
            SELECT * FROM queuety.flow_spans WHERE flow = f.flow AND callback IS NULL OFFSET 0) s
    ), members AS MATERIALIZED (
        SELECT address, (SELECT why FROM spans WHERE j.id BETWEEN first_job AND last_job LIMIT 1) AS why
        FROM unnest(picked) address JOIN queuety.live j ON j.ctid = address WHERE j.cancelling IS NULL
    ), marked AS (
        UPDATE queuety.live j SET cancelling = 'after this run', reason = why
        FROM members WHERE j.ctid = address AND why IS NOT NULL RETURNING address, j.ctid AS new_address
    )
    SELECT array_agg(coalesce(new_address, address)) INTO picked
    FROM unnest(picked) p(address) LEFT JOIN marked USING (address);
    RETURN picked;
END $$;

-- Brings back one portion of the jobs that a burial cancelled. The caller has locked the batch's row.
CREATE FUNCTION queuety.restore_members(f queuety.flows) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    portion int := queuety.flow_portion();
    ids bigint[] := ARRAY(
        SELECT j.id FROM (SELECT * FROM queuety.flow_spans WHERE flow = f.id AND callback IS NULL ORDER BY last_job) s,
        LATERAL (
            SELECT id FROM queuety.history
            WHERE id BETWEEN greatest(s.first_job, f.restore_from) AND s.last_job
              AND (status = 'cancelled' AND reason LIKE queuety.burial_reason(f.id, '%')) IS TRUE
            ORDER BY id FOR UPDATE SKIP LOCKED) j
        LIMIT portion + 1);
BEGIN
    UPDATE queuety.flows SET restore_from = ids[portion + 1] WHERE id = f.id RETURNING * INTO f;
    -- The jobs that come back are changes of their own, which settle_flows() will count.
    IF queuety.restore(ids[:portion], true) = '{}' THEN
        PERFORM queuety.finish_flow_if_done(f);
    END IF;
END $$;

-- Of the rows of history that are about to be pruned, spares those that retrying a buried job would bring back.
-- Their finished_at starts afresh, so that pruning does not have to walk past them each time.
CREATE FUNCTION queuety.renew_restorable_jobs(addresses tid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH cancelled AS MATERIALIZED (
        SELECT ctid AS address, queuety.flow_of(id) AS flow, reason FROM queuety.history
        WHERE ctid = ANY (addresses) AND (status = 'cancelled') IS TRUE
    ), resumable AS MATERIALIZED (
        SELECT f.id FROM queuety.flows f
        WHERE f.id = ANY (ARRAY(SELECT flow FROM cancelled)) AND queuety.stops_at_burial(f)
          AND (f.restore_from IS NOT NULL OR EXISTS (
              SELECT FROM queuety.flow_spans s, LATERAL (
                  SELECT FROM queuety.history
                  WHERE status = 'buried' AND id BETWEEN s.first_job AND s.last_job LIMIT 1) j
              WHERE s.flow = f.id AND s.callback IS NULL))
    )
    UPDATE queuety.history SET finished_at = clock_timestamp() WHERE ctid = ANY (ARRAY(
        SELECT address FROM cancelled
        WHERE flow IN (SELECT id FROM resumable) AND reason LIKE queuety.burial_reason(flow, '%')));
END $$;

-- Moves one more portion of each flow that is being stopped, and of one that is being resumed.
-- Returns true if there may be more.
CREATE FUNCTION queuety.continue_flows() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    f queuety.flows;
BEGIN
    FOR f IN SELECT * FROM queuety.flows WHERE stop_reason IS NOT NULL LOOP
        IF queuety.cancel_members(f.id, f.stop_reason,
                                  CASE WHEN f.cancel_requested THEN 'now' ELSE 'after this run' END) THEN
            RETURN true;
        END IF;
    END LOOP;
    SELECT * INTO f FROM queuety.flows WHERE restore_from IS NOT NULL LIMIT 1 FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN RETURN false; END IF;
    PERFORM queuety.restore_members(f);
    RETURN true;
END $$;
