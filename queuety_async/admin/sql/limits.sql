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
        PERFORM queuety.hold(me, ARRAY[need], NULL);
    END IF;
    UPDATE queuety.gates
    SET override = most, paced_until = CASE WHEN paced_until > me.clock THEN me.clock ELSE paced_until END,
        rate = CASE WHEN rate IS NOT NULL
                    THEN least(coalesce(most, capacity), CASE WHEN memory IS NOT NULL THEN rate END) END
    WHERE id = gate;
    DELETE FROM queuety.gates g WHERE id = gate AND capacity IS NULL AND queuety.is_idle(g, 'infinity');
    PERFORM queuety.wake_gates(ARRAY[gate]);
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
