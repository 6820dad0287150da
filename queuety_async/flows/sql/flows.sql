-- Chains and batches. The job tables know nothing of them: triggers on history report their jobs' endings.

CREATE FUNCTION queuety.flow_status(f queuety.flows) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN f.finished_at IS NULL
                    THEN CASE WHEN f.kind = 'chain' AND f.buried > 0 THEN 'blocked' ELSE 'running' END
                WHEN f.called_off THEN 'cancelled'
                WHEN f.allow_failures THEN 'completed'
                WHEN f.buried > 0 THEN 'failed'
                WHEN f.cancelled > 0 THEN 'cancelled'
                ELSE 'completed' END
$$;

CREATE FUNCTION queuety.flow_of(job bigint) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT flow FROM (SELECT * FROM queuety.flow_spans WHERE last_job >= job ORDER BY last_job LIMIT 1) s
    WHERE first_job <= job
$$;

CREATE FUNCTION queuety.call_back(batch bigint, which text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c queuety.flow_callbacks;
    job bigint;
BEGIN
    DELETE FROM queuety.flow_callbacks WHERE flow = batch AND callback = which RETURNING * INTO c;
    IF FOUND THEN
        job := (queuety.enqueue('[' || c.settings::text || ']', '{1}', ARRAY[c.payload])).ids[1];
        INSERT INTO queuety.flow_spans VALUES (job, job, batch, which);
        UPDATE queuety.flows SET stored = stored + 1 WHERE id = batch;
    END IF;
END $$;

CREATE FUNCTION queuety.call_back_if_due(f queuety.flows) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF f.buried > 0 THEN PERFORM queuety.call_back(f.id, 'catch'); END IF;
    IF queuety.flow_status(f) = 'completed' THEN PERFORM queuety.call_back(f.id, 'then'); END IF;
    IF f.finished_at IS NOT NULL THEN PERFORM queuety.call_back(f.id, 'finally'); END IF;
END $$;

CREATE FUNCTION queuety.chain_reason(chain bigint) RETURNS text
LANGUAGE sql STABLE AS $$ SELECT format('waits for the job before it in chain %s', chain) $$;

-- The first three arguments are those of enqueue(). The callbacks are a JSON list of {callback, settings, payload}.
CREATE FUNCTION queuety.enqueue_flow(
    settings text, ends int[], payloads text[], flow_kind text, flow_name text, lenient boolean, callbacks text,
    in_outbox boolean, OUT flow_id bigint, OUT ids bigint[], OUT xact text
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
DECLARE
    setting text := concat(queuety.commit_durably(), CASE WHEN in_outbox THEN queuety.use_outbox() END);
    n int := cardinality(payloads);
    f queuety.flows;
BEGIN
    INSERT INTO queuety.flows (kind, name, allow_failures, total, stored, finished_at)
    VALUES (flow_kind, flow_name, lenient, n, n, CASE WHEN n = 0 THEN statement_timestamp() END) RETURNING * INTO f;
    flow_id := f.id;
    IF flow_kind = 'chain' THEN
        ids := queuety.insert_jobs(settings::json, ends, payloads, 'chain', queuety.chain_reason(f.id));
        PERFORM queuety.release(ids[:1], 'chain');
    ELSE
        ids := queuety.insert_jobs(settings::json, ends, payloads);
    END IF;
    INSERT INTO queuety.flow_spans (last_job, first_job, flow)
    SELECT max(id), min(id), f.id FROM unnest(ids) WITH ORDINALITY j(id, place) GROUP BY id - place;
    INSERT INTO queuety.flow_callbacks (flow, callback, settings, payload)
    SELECT f.id, c.* FROM json_to_recordset(callbacks::json) c(callback text, settings jsonb, payload text);
    PERFORM queuety.call_back_if_due(f);
    xact := CASE WHEN in_outbox THEN pg_current_xact_id()::text END;
END $$;

-- Cancels a bounded number of a flow's jobs, and returns true if it may have more to do.
-- It waits for no row, since a worker that holds one may be waiting for the flow.
CREATE FUNCTION queuety.cancel_members(of_flow bigint, why text, running_too boolean) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN 20000 = cardinality(queuety.cancel(ARRAY(
        SELECT j.id FROM queuety.flow_spans s, LATERAL (
            SELECT id FROM queuety.live
            WHERE id BETWEEN s.first_job AND s.last_job AND cancelling IS NULL AND (running_too OR status <> 'processing')
            ORDER BY id FOR UPDATE SKIP LOCKED) j
        WHERE s.flow = of_flow AND s.callback IS NULL LIMIT 20000), why));
END $$;

-- One step of cancelling a whole flow. `reached` is null if there is no such flow.
CREATE FUNCTION queuety.cancel_flow(of_flow bigint, OUT reached boolean, OUT more boolean)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    why text;
BEGIN
    SELECT format('%s %s was cancelled on request', kind, id) INTO why FROM queuety.flows WHERE id = of_flow;
    IF NOT FOUND THEN RETURN; END IF;
    more := queuety.cancel_members(of_flow, why, true);
    UPDATE queuety.flows SET called_off = true, stopping = CASE WHEN more THEN why END
    WHERE id = of_flow AND finished_at IS NULL;
    reached := FOUND;
    more := EXISTS (
        SELECT FROM queuety.flow_spans s, LATERAL (
            SELECT FROM queuety.live WHERE id BETWEEN s.first_job AND s.last_job AND cancelling IS NULL LIMIT 1) j
        WHERE s.flow = of_flow AND s.callback IS NULL);
END $$;
