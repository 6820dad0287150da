-- Chains and batches. The job tables know nothing of them: triggers on history report their jobs' endings.

CREATE TABLE queuety.flows (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT statement_timestamp(),
    finished_at timestamptz,
    total int NOT NULL,
    completed int NOT NULL DEFAULT 0,
    skipped int NOT NULL DEFAULT 0,
    buried int NOT NULL DEFAULT 0,
    cancelled int NOT NULL DEFAULT 0,
    stored int NOT NULL,                        -- its jobs and callbacks that have not been deleted
    allow_failures boolean NOT NULL,
    called_off boolean NOT NULL DEFAULT false,  -- someone cancelled the whole flow
    kind text NOT NULL,                         -- 'chain' or 'batch'
    name text NOT NULL,
    stopping text                               -- while a batch has jobs left to cancel, the reason
) WITH (fillfactor = 70);
CREATE INDEX flows_empty ON queuety.flows (created_at) WHERE total = 0;

-- A flow's jobs, as runs of consecutive ids. A chain runs in the order of its ids.
CREATE TABLE queuety.flow_spans (
    last_job bigint PRIMARY KEY,
    first_job bigint NOT NULL,
    flow bigint NOT NULL REFERENCES queuety.flows ON DELETE CASCADE,
    callback text                               -- 'then', 'catch' or 'finally' if the one job is a callback
);
CREATE INDEX flow_spans_of_flow ON queuety.flow_spans (flow, last_job);
CREATE INDEX flow_spans_of_callbacks ON queuety.flow_spans (flow) WHERE callback IS NOT NULL;

-- Callbacks that have not been dispatched. Dispatching one deletes it, so that happens once.
CREATE TABLE queuety.flow_callbacks (
    flow bigint REFERENCES queuety.flows ON DELETE CASCADE,
    callback text,
    name text NOT NULL,
    queue text NOT NULL,
    priority int NOT NULL,
    max_attempts int NOT NULL,
    payload text NOT NULL,
    trace text,
    PRIMARY KEY (flow, callback)
);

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
        job := (queuety.enqueue(ARRAY[c.name], ARRAY[c.queue], ARRAY[c.priority], ARRAY[c.max_attempts],
                                '{0}', NULL, ARRAY[c.payload], ARRAY[c.trace]))[1];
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

-- A job that waits at no gate is held by its chain.
CREATE FUNCTION queuety.chain_reason(chain bigint) RETURNS text
LANGUAGE sql STABLE AS $$ SELECT format('waits for the job before it in chain %s', chain) $$;

-- The arrays are those of enqueue(): the jobs, and after them one entry for each of the callbacks.
CREATE FUNCTION queuety.enqueue_flow(
    flow_kind text, flow_name text, lenient boolean, callbacks text[],
    names text[], queues text[], priorities int[], attempt_limits int[], delays float8[], times float8[],
    payloads text[], traces text[], OUT flow_id bigint, OUT ids bigint[]
) LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    n int := cardinality(names) - cardinality(callbacks);
    f queuety.flows;
BEGIN
    INSERT INTO queuety.flows (kind, name, allow_failures, total, stored, finished_at)
    VALUES (flow_kind, flow_name, lenient, n, n, CASE WHEN n = 0 THEN statement_timestamp() END) RETURNING * INTO f;
    flow_id := f.id;
    ids := coalesce(queuety.enqueue(
        names[:n], queues[:n], priorities[:n], attempt_limits[:n], delays[:n], times[:n], payloads[:n], traces[:n]),
        '{}');
    INSERT INTO queuety.flow_spans (last_job, first_job, flow)
    SELECT max(id), min(id), f.id FROM unnest(ids) WITH ORDINALITY j(id, place) GROUP BY id - place;
    INSERT INTO queuety.flow_callbacks
    SELECT f.id, * FROM unnest(callbacks, names[n + 1:], queues[n + 1:], priorities[n + 1:],
                               attempt_limits[n + 1:], payloads[n + 1:], traces[n + 1:]);
    IF flow_kind = 'chain' THEN
        UPDATE queuety.live SET status = 'waiting', reason = queuety.chain_reason(f.id), run_at = created_at
        WHERE id = ANY (ids[2:]);
    END IF;
    PERFORM queuety.call_back_if_due(f);
END $$;

-- Cancels a bounded number of a flow's jobs, and returns true if it may have more to do.
-- It waits for no row, since a worker that holds one may be waiting for the flow.
CREATE FUNCTION queuety.cancel_members(of_flow bigint, why text, running_too boolean) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN 20000 = cardinality(queuety.cancel(ARRAY(
        SELECT j.id FROM queuety.flow_spans s, LATERAL (
            SELECT id FROM queuety.live
            WHERE id BETWEEN s.first_job AND s.last_job AND NOT cancelling AND (running_too OR worker IS NULL)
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
            SELECT FROM queuety.live WHERE id BETWEEN s.first_job AND s.last_job AND NOT cancelling LIMIT 1) j
        WHERE s.flow = of_flow AND s.callback IS NULL);
END $$;
