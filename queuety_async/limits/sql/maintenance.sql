-- Keeping the limits in order: holders that are gone, rows that say nothing, deploys, and a clock that has stepped.

CREATE FUNCTION queuety.gates_held_by(holder bigint) RETURNS bigint[] LANGUAGE sql STABLE SET enable_seqscan = on AS $$
    SELECT ARRAY(SELECT id FROM queuety.gates WHERE held > 0 AND holders ? holder::text)
$$;

-- Frees all that a holder holds. It may have used the slots of windows that it never reported on, so those are charged.
CREATE FUNCTION queuety.forget_holder(holder bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ids bigint[] := queuety.gates_held_by(holder);
    clock float8;
BEGIN
    IF ids = '{}' AND NOT EXISTS (SELECT FROM queuety.lines WHERE caller = holder) THEN RETURN; END IF;
    PERFORM queuety.lock_gates();
    clock := queuety.seconds(clock_timestamp());
    PERFORM queuety.apply_reports(holder, ARRAY(
        SELECT queuety.release_report(id, ((g).holders -> holder::text ->> 0)::bigint)
        FROM unnest(ids) id, queuety.find_gate(id)), clock);
    WITH gone AS (DELETE FROM queuety.lines WHERE caller = holder RETURNING gate)
    SELECT ids || ARRAY(TABLE gone) INTO ids;
    PERFORM queuety.wake_gates(ids);
END $$;

CREATE FUNCTION queuety.forget_callers(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    caller bigint;
BEGIN
    FOR caller IN DELETE FROM queuety.callers WHERE id = ANY (ids) RETURNING id LOOP
        PERFORM queuety.forget_holder(caller);
    END LOOP;
END $$;

-- Frees what is held by callers whose leases have run out. With no worker left to rescue a dead one, a caller would
-- wait for its slots for ever, so after a minute those are freed too.
CREATE FUNCTION queuety.forget_dead_holders(lease float8) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    dead bigint[] := ARRAY(SELECT id FROM queuety.callers WHERE seen_at < queuety.after(-lease) FOR UPDATE SKIP LOCKED);
BEGIN
    PERFORM queuety.prefer_indexes();
    PERFORM queuety.forget_callers(dead) WHERE dead <> '{}';
    PERFORM queuety.forget_holder(id) FROM queuety.workers WHERE seen_at < queuety.after(-60);
END $$;

-- After the server's clock has stepped back, the gates that were last changed in the future are brought back to the
-- present. They are stricter for one window at most.
CREATE FUNCTION queuety.rewind_gates(ids bigint[], clock float8) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH future AS (
        DELETE FROM queuety.charges c USING unnest(ids) id, queuety.find_gate(id)
        WHERE c.gate BETWEEN id AND id AND c.expires_at >= clock + (g).span RETURNING gate, amount, (g).span
    )
    INSERT INTO queuety.charges (gate, expires_at, amount)
    SELECT gate, clock + span, sum(amount) FROM future GROUP BY gate, span;
    UPDATE queuety.lines SET lapses_at = least(lapses_at, clock), reserved_until = NULL WHERE gate = ANY (ids);
    UPDATE queuety.gates
    SET version = floor(clock), closed_until = closed_until - (version - clock), memory = NULL,
        paced_until = paced_until - (version - clock),
        frees_at = CASE WHEN frees_at > clock + coalesce(span, decay) THEN clock + coalesce(span, decay)
                        ELSE frees_at END
    WHERE id = ANY (ids);
    UPDATE queuety.callers SET seen_at = clock_timestamp() WHERE id IN (
        SELECT id FROM queuety.callers WHERE seen_at > clock_timestamp() FOR UPDATE SKIP LOCKED);
    PERFORM queuety.wake_gates(ids);
END $$;

-- A gate's row can go once it says the same as no row. What a policy has learned is kept for a day.
CREATE FUNCTION queuety.is_idle(g queuety.gates, clock float8) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT g.held = 0 AND g.waiting IS NULL AND NOT g.has_shelved AND g.override IS NULL
       AND (g.span IS NULL OR g.frees_at IS NULL)
       AND greatest(g.version, g.frees_at, g.closed_until, g.paced_until) < clock - CASE
           WHEN g.probation OR g.ceiling = 1 OR g.rate < g.capacity THEN 86400
           WHEN g.memory IS NOT NULL OR g.pause IS NOT NULL THEN coalesce(g.span, 60) ELSE 5 END
$$;

-- Does a bounded part of the gates' maintenance, and returns true if there may be more to do.
CREATE FUNCTION queuety.maintain_gates() RETURNS boolean LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    clock float8 := queuety.seconds(clock_timestamp());
    ids bigint[];
    future bigint[];
    empty bigint[];
BEGIN
    SELECT array_agg(id), array_agg(id) FILTER (WHERE version > clock + 1) INTO ids, future FROM (
        SELECT id, version FROM queuety.gates g
        WHERE queuety.is_idle(g, clock) OR version > clock + 1 OR (span IS NOT NULL AND frees_at < clock - 5)
        LIMIT 1000) work;
    empty := ARRAY(SELECT id FROM queuety.lines l WHERE state = 'shelved' AND caller IS NULL
                   AND NOT EXISTS (SELECT FROM queuety.first_job_of(l)) LIMIT 1000);
    IF ids IS NULL AND empty = '{}' THEN RETURN false; END IF;

    PERFORM queuety.prefer_indexes(), queuety.lock_gates();
    clock := queuety.seconds(clock_timestamp());
    PERFORM queuety.rewind_gates(future, clock) WHERE future IS NOT NULL;
    PERFORM queuety.refresh_gates(ids, clock);
    PERFORM queuety.schedule_gates(queuety.trim_lines(empty), clock);
    DELETE FROM queuety.gates g WHERE id = ANY (ids) AND queuety.is_idle(g, clock);
    RETURN greatest(cardinality(ids), cardinality(empty)) = 1000;
END $$;

-- A deploy may have raised or removed limits. So when a worker starts or stops, the first job of each line asks again,
-- unless its gate is about to open anyway. This does one page of the lines that have not been checked for `age`
-- seconds, and returns the id after which to go on.
CREATE FUNCTION queuety.recheck_lines(names text[], served text[], age float8, after bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    clock float8 := queuety.seconds(clock_timestamp());
    page bigint[];
    ids bigint[];
BEGIN
    PERFORM queuety.prefer_indexes();
    page := ARRAY(SELECT id FROM queuety.lines WHERE id > after ORDER BY id LIMIT 100);
    WITH checked AS (
        UPDATE queuety.lines SET checked_at = clock WHERE id = ANY (ARRAY(
            SELECT id FROM queuety.lines
            WHERE id = ANY (page) AND checked_at < clock - age
              AND name = ANY (names) AND (served IS NULL OR queue = ANY (served))
              AND (SELECT (g).wake_at > clock + 2 FROM queuety.find_gate(gate))
            FOR UPDATE SKIP LOCKED))
        RETURNING id
    )
    SELECT array_agg(id) INTO ids FROM checked;
    PERFORM queuety.recheck(ids, array_fill(1, ARRAY[cardinality(ids)])) WHERE ids IS NOT NULL;
    RETURN page[100];
END $$;
