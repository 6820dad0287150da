-- What an operator sees of limits, and does to them. How much room a gate has is left to limits/sql/gates.sql.

-- A gate as the next request would find it, with what time has freed taken off. Unlike a request, this writes nothing.
CREATE FUNCTION queuety.gate_as_of(INOUT g queuety.gates, clock float8) LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF g.decay IS NOT NULL THEN
        g := queuety.throttle(g, NULL, clock);
    ELSIF g.frees_at <= clock THEN
        SELECT coalesce(sum(amount), 0), min(expires_at) INTO g.used, g.frees_at
        FROM queuety.charges WHERE gate = g.id AND expires_at > clock;
    END IF;
END $$;

-- Limit.state, in admin/records.py, describes these.
CREATE FUNCTION queuety.state_of(g queuety.gates, is_full boolean, clock float8) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN g.closed_until > clock THEN CASE WHEN g.ceiling = 1 THEN 'tripped' ELSE 'paused' END
                WHEN g.decay IS NOT NULL AND g.used >= coalesce(g.override, g.capacity) THEN 'tripped'
                WHEN g.ceiling = 1 THEN 'probing'
                WHEN g.probation OR g.held >= g.ceiling THEN 'probation'
                WHEN is_full THEN 'full' ELSE 'admitting' END
$$;

-- The jobs that hold locks and slots, at these keys or at all. Only a heartbeat names them, and it may be a second old,
-- so a job counts only while the run that the heartbeat saw goes on.
CREATE FUNCTION queuety.lock_holders(keys text[])
RETURNS TABLE (kind text, key text, worker int, slots bigint, job bigint, name text, running_for float8)
LANGUAGE sql STABLE SET enable_seqscan = off SET enable_nestloop = on SET jit = off AS $$
    SELECT r.kind, r.key, w.id, r.slots, j.id, j.name,
           greatest(queuety.seconds(now()) - queuety.seconds(j.started_at), 0)
    FROM queuety.workers w, LATERAL (
        SELECT lock ->> 0, lock ->> 1, (lock ->> 2)::bigint, max(coalesce((lock ->> 3)::bigint, 1))
        FROM jsonb_array_elements(w.locks) lock
        WHERE keys IS NULL OR lock ->> 1 IN (SELECT unnest(keys)) GROUP BY 1, 2, 3
    ) r(kind, key, job, slots), LATERAL (SELECT * FROM queuety.live WHERE id = r.job LIMIT 1) j
    WHERE j.worker = w.id AND j.started_at <= w.seen_at ORDER BY j.started_at, j.id
$$;

-- One page of the limits whose kind or key contains `search`: those with the most waiters first, then those that hold
-- anyone back or are overridden. An advisory lock may have no gate.
CREATE FUNCTION queuety.rank_limits(search text, most int, skip int, clock float8)
RETURNS TABLE (gate bigint, kind text, key text, waiters bigint, total bigint)
LANGUAGE sql STABLE SET enable_nestloop = off SET work_mem = '64MB' SET jit = off AS $$
    WITH waiting AS MATERIALIZED (
        SELECT l.gate AS id, sum(coalesce(c.jobs, 1)::float8) AS waiters, min(first_job) AS oldest
        FROM queuety.lines l LEFT JOIN queuety.count_lines() c ON c.line = l.id
        WHERE coalesce(c.jobs, l.caller) IS NOT NULL
        GROUP BY 1 ORDER BY 2 DESC, 3, 1 LIMIT CASE WHEN search = '' THEN most + skip END
    ), locks AS MATERIALIZED (
        SELECT DISTINCT kind, key FROM queuety.lock_holders(NULL) h
        WHERE NOT EXISTS (SELECT FROM queuety.gates g WHERE (g.kind, g.key) = (h.kind, h.key))
    ), matching AS NOT MATERIALIZED (
        SELECT * FROM (
            SELECT id, kind, key, span,
                   probation OR override IS NOT NULL OR rate < capacity OR closed_until > clock
                   OR (queuety.room(g, capacity, 1, clock) < 1 AND (frees_at <= clock) IS NOT true) AS is_notable
            FROM queuety.gates g
            UNION ALL SELECT NULL, kind, key, NULL, true FROM locks) listed
        WHERE search = '' OR strpos(lower(kind || ' ' || key), lower(search)) > 0
    )
    -- If those with waiters fill the page, the rest need not be sorted.
    SELECT id, kind, key, coalesce(w.waiters, 0)::bigint, (SELECT count(*) FROM matching)
    FROM matching LEFT JOIN waiting w USING (id)
    WHERE w.id IS NOT NULL OR search <> '' OR (SELECT count(*) < most + skip FROM waiting)
    ORDER BY w.waiters DESC NULLS LAST, oldest, w.id, is_notable IS NOT true, kind COLLATE "C", key COLLATE "C", span
    LIMIT most OFFSET skip
$$;

-- What a gate's row says of its holders, as JSON: a worker, a process that calls acquire(), or a job that keeps a lock.
CREATE FUNCTION queuety.gate_holders(g queuety.gates) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(json_build_object(
        'worker', CASE WHEN holder > 0 THEN holder ELSE j.worker END, 'slots', h.value -> 0, 'job', j.id, 'name', j.name
    )), '[]')::text
    FROM jsonb_each(g.holders) h CROSS JOIN CAST(h.key AS bigint) holder
    LEFT JOIN LATERAL (SELECT job FROM queuety.kept_locks WHERE job = -holder AND gate = g.id LIMIT 1) kept ON true
    LEFT JOIN LATERAL (SELECT * FROM queuety.live WHERE id = kept.job LIMIT 1) j ON true
    WHERE kept.job IS NULL OR j.id IS NOT NULL
$$;

-- Those of these gates that have rows. Limit, in admin/limit_records.py, describes the columns.
CREATE FUNCTION queuety.describe_gates(ids bigint[]) RETURNS TABLE (
    id bigint, kind text, key text, capacity int, declared int, override int, "window" float8, decay float8,
    rate float8, failure_rate float8, used bigint, holders text, is_full boolean, opens_in float8, state text,
    at_a_time int
) LANGUAGE sql STABLE SET enable_seqscan = off SET jit = off AS $$
    WITH current AS MATERIALIZED (
        SELECT queuety.gate_as_of(g, clock) AS g, clock
        FROM unnest(ids) id, queuety.find_gate(id), queuety.seconds(now()) clock
    )
    SELECT (g).id, (g).kind, (g).key, coalesce((g).override, (g).capacity), (g).capacity, (g).override, (g).span,
           (g).decay, (g).rate, ((g).policy ->> 'failure_rate')::float8,
           (g).used + CASE WHEN (g).decay IS NULL THEN (g).held ELSE 0 END,
           CASE WHEN (g).held = 0 THEN '[]' ELSE queuety.gate_holders(g) END, is_full,
           CASE WHEN is_full AND opens_at > clock THEN opens_at - clock END, queuety.state_of(g, is_full, clock),
           CASE WHEN (g).probation THEN (coalesce((g).override, (g).capacity) - (g).used)::int ELSE (g).ceiling END
    FROM current, LATERAL (
        SELECT queuety.room(g, (g).capacity, 1, clock) < 1 AS is_full,
               coalesce(queuety.opens_at(g, clock), min((value ->> 1)::float8) / 1000) AS opens_at
        FROM jsonb_each((g).holders)) h
$$;

-- Sets a gate's override, or removes it if `most` is null, and returns the one before. A gate that nothing has used yet
-- gets a row, whose definition the first request fills in.
CREATE FUNCTION queuety.override_gate(gate bigint, of_kind text, of_key text, of_span float8, most int) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    need queuety.need;
    me queuety.process;
    before queuety.gates;
BEGIN
    PERFORM queuety.lock_gates(ARRAY[gate]);
    me.id := 0;
    me.clock := queuety.seconds(clock_timestamp());
    SELECT (g).* INTO before FROM queuety.find_gate(gate);
    IF NOT FOUND THEN
        SELECT gate, of_kind, of_key, of_span INTO need.id, need.kind, need.key, need.span;
        PERFORM queuety.hold(me, ARRAY[need]);
    END IF;
    UPDATE queuety.gates
    SET override = most, paced_until = CASE WHEN paced_until > me.clock THEN me.clock ELSE paced_until END,
        rate = CASE WHEN rate IS NOT NULL
                    THEN least(coalesce(most, capacity), CASE WHEN memory IS NOT NULL THEN rate END) END
    WHERE id = gate;
    DELETE FROM queuety.gates g WHERE id = gate AND capacity IS NULL AND queuety.is_idle(g, 'infinity');
    PERFORM queuety.wake_gates(ARRAY[gate]), queuety.notify('workers', 'changed', gate::text);
    RETURN before.override;
END $$;

-- Forgets all that failures have taught these gates. The starts in a window, and slots that are held, still count.
CREATE FUNCTION queuety.reopen_gates(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.lock_gates(ids);
    UPDATE queuety.gates
    SET closed_until = NULL, pause = NULL, probation = false, ceiling = NULL, memory = NULL, paced_until = NULL,
        rate = CASE WHEN rate IS NOT NULL THEN coalesce(override, capacity) END,
        used = CASE WHEN decay IS NULL THEN used ELSE 0 END, frees_at = CASE WHEN decay IS NULL THEN frees_at END
    WHERE id = ANY (ids);
    PERFORM queuety.wake_gates(ids);
END $$;
