-- Chains and batches. The job tables know nothing of them: triggers on history report their jobs' endings.
-- A flow's members are its jobs other than callbacks. A span is a range of consecutive job ids that belong to one flow.

CREATE FUNCTION queuety.flow_status(f queuety.flows) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN f.finished_at IS NULL
                    THEN CASE WHEN f.kind = 'chain' AND f.buried > 0 THEN 'blocked' ELSE 'running' END
                WHEN f.cancel_requested THEN 'cancelled'
                WHEN f.allow_failures THEN 'completed'
                WHEN f.buried > 0 THEN 'failed'
                WHEN f.cancelled > 0 THEN 'cancelled'
                ELSE 'completed' END
$$;

CREATE FUNCTION queuety.flow_of(job bigint) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT flow FROM (SELECT * FROM queuety.flow_spans WHERE last_job >= job ORDER BY last_job LIMIT 1) s
    WHERE first_job <= job
$$;

CREATE FUNCTION queuety.dispatch_callback(batch bigint, which text) RETURNS void LANGUAGE plpgsql AS $$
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

CREATE FUNCTION queuety.dispatch_due_callbacks(f queuety.flows) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF f.buried > 0 THEN PERFORM queuety.dispatch_callback(f.id, 'catch'); END IF;
    IF queuety.flow_status(f) = 'completed' THEN PERFORM queuety.dispatch_callback(f.id, 'then'); END IF;
    IF f.finished_at IS NOT NULL THEN PERFORM queuety.dispatch_callback(f.id, 'finally'); END IF;
END $$;

-- The first three arguments are those of enqueue(). The callbacks are a JSON list of {callback, settings, payload}.
CREATE FUNCTION queuety.enqueue_flow(
    settings text, ends int[], payloads text[], flow_kind text, flow_name text, allows_failures boolean, callbacks text,
    in_outbox boolean, OUT flow_id bigint, OUT ids bigint[], OUT xact text
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
DECLARE
    setting text := concat(queuety.commit_durably(), CASE WHEN in_outbox THEN queuety.use_outbox() END);
    n int := cardinality(payloads);
    f queuety.flows;
BEGIN
    INSERT INTO queuety.flows (kind, name, allow_failures, total, stored, finished_at)
    VALUES (flow_kind, flow_name, allows_failures, n, n, CASE WHEN n = 0 THEN statement_timestamp() END)
    RETURNING * INTO f;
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
    PERFORM queuety.dispatch_due_callbacks(f);
    xact := CASE WHEN in_outbox THEN pg_current_xact_id()::text END;
END $$;

-- The columns are the fields of FlowInfo.
CREATE FUNCTION queuety.flow_info(of_flow bigint) RETURNS TABLE (
    id bigint, kind text, name text, status text, total int, completed int, skipped int, buried int, cancelled int,
    allow_failures boolean, callbacks text, created_at timestamptz, finished_at timestamptz
) LANGUAGE sql STABLE AS $$
    SELECT id, kind, name, queuety.flow_status(f), total, completed, skipped, buried, cancelled, allow_failures,
           (SELECT coalesce(json_object_agg(callback, last_job ORDER BY last_job), '{}')::text FROM queuety.flow_spans
            WHERE flow = f.id AND callback IS NOT NULL),
           created_at, finished_at
    FROM queuety.flows f WHERE id = of_flow LIMIT 1
$$;
