-- Policies: how a gate changes with the successes and failures that its holders report.

-- What one process has to tell a gate's policy. It gives the gate's `need` if the gate may have no row.
CREATE TYPE queuety.lesson AS (
    id bigint, held bigint, counted bigint, successes int, failures int,
    close_for float8, back_off float8, longest_pause float8, need json
);

-- Closes a gate for a pause that doubles until a success resets it. A burst of failures counts once, since those that
-- arrive while the gate is closed change nothing.
CREATE FUNCTION queuety.back_off(INOUT g queuety.gates, first float8, longest float8, clock float8)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF g.closed_until > clock THEN RETURN; END IF;
    g.pause := least(coalesce(2 * g.pause, first), longest);
    g.closed_until := clock + g.pause;
END $$;

-- A throttle counts a streak of exceptions, which it forgets after `decay` seconds without one. Once the streak has
-- reached its capacity it is on probation, and lets in only that many at a time until one succeeds.
CREATE FUNCTION queuety.throttle(INOUT g queuety.gates, r queuety.lesson, clock float8) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    threshold int := coalesce(g.override, g.capacity);
BEGIN
    IF g.frees_at <= clock THEN
        g.used := 0;
        g.frees_at := NULL;
    END IF;
    IF r.successes > 0 AND g.used < threshold THEN
        g.probation := false;
    END IF;
    IF r.counted > 0 THEN
        g.used := g.used + r.counted;
        g.frees_at := clock + g.decay;
        g.probation := g.probation OR g.used >= threshold;
    END IF;
END $$;

-- The rate was last cut to `base` at `cut_at`, and `accepted` has been let through since. `climb` is for how many
-- units of time calls have succeeded since then, up to `climbed_at`. Each adds a share of `slope` to the rate.
CREATE TYPE queuety.adaptation AS (
    base float8, cut_at float8, accepted float8, climb float8, climbed_at float8, slope float8
);

-- Cuts an adaptive limit's rate to just under what the API was seen to accept. A rate that has held for a while is only
-- trimmed, since a stall and the burst after it would be misread. After a deep cut, which is a rough guess, the rate
-- climbs briskly. After a trim it stays nearly level, since each refusal may cost a pause.
CREATE FUNCTION queuety.cut_rate(g queuety.gates, m queuety.adaptation, failures int, clock float8)
RETURNS queuety.adaptation LANGUAGE plpgsql STABLE AS $$
DECLARE
    seen float8 := greatest(m.accepted * g.span / (clock - m.cut_at), (
        SELECT sum(amount) FROM queuety.charges WHERE gate = g.id AND expires_at > clock) - failures);
    lowest float8 := g.rate * CASE WHEN m.climb >= 3 THEN 0.92 ELSE 0.0625 END;
    rate float8 := greatest(least(0.96 * g.rate, 0.95 * seen), lowest, least(1, g.span, g.rate));
BEGIN
    RETURN (rate, clock, 0, 0, clock, CASE WHEN rate < 0.8 * g.rate THEN 0.04 ELSE 0.0015 END)::queuety.adaptation;
END $$;

-- An adaptive limit cuts its rate at most once in a unit of time, which is its window, from 1 to 10 seconds. Then it
-- climbs ever faster, as TCP's CUBIC does: past the rate that was refused in about 25 units, and to double in 44.
CREATE FUNCTION queuety.adapt(INOUT g queuety.gates, r queuety.lesson, clock float8) LANGUAGE plpgsql STABLE AS $$
DECLARE
    m queuety.adaptation := jsonb_populate_record(
        (g.rate, clock - g.span, 0, 0, clock, 0)::queuety.adaptation, g.memory);
    unit float8 := least(greatest(g.span, 1), 10);
BEGIN
    m.accepted := m.accepted + coalesce(r.successes, 0);
    IF r.failures > 0 THEN
        g := queuety.back_off(g, unit / 20, 30 * unit, clock);
        IF g.memory ->> 'climb' IS NULL OR (clock - m.cut_at >= unit AND m.accepted > 0) THEN
            m := queuety.cut_rate(g, m, r.failures, clock);
            g.rate := m.base;
        END IF;
    ELSIF g.memory ->> 'climb' IS NULL THEN
        g.rate := coalesce(g.override, g.capacity);  -- It follows a ceiling that has been raised.
    ELSE
        m.climb := m.climb + least((clock - m.climbed_at) / unit, 5);
        m.climbed_at := clock;
        g.rate := least(m.base * (1 + m.slope * m.climb + (m.climb / 44) ^ 6), coalesce(g.override, g.capacity));
    END IF;
    g.memory := CASE WHEN g.rate < coalesce(g.override, g.capacity) THEN to_jsonb(m) END;
END $$;

-- Recent calls and failures as of `at`, and the failures since the last success.
CREATE TYPE queuety.breaker AS (calls float8, failures float8, at float8, streak int);

-- A circuit breaker weighs recent calls the most: they fade over its window, and as later calls outnumber them, so
-- that a long healthy spell does not hide an outage. Calls that are still running count as not having failed, since
-- failures tend to return first. Once open, its ceiling is one probe, and each success raises that by one.
CREATE FUNCTION queuety.trip(INOUT g queuety.gates, r queuety.lesson, running bigint, clock float8)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m queuety.breaker := jsonb_populate_record((0, 0, clock, 0)::queuety.breaker, g.memory);
    failures int := coalesce(r.failures, 0);
    successes int := coalesce(r.successes, 0);
    min_calls int := g.policy ->> 'min_calls';
    fade float8 := least(exp(-least((clock - m.at) / g.span, 100)),
                         greatest(100, 4 * min_calls, 4 * running) / greatest(m.calls, 1));
BEGIN
    IF g.closed_until > clock THEN RETURN; END IF;
    m := (m.calls * fade + successes + failures, m.failures * fade + failures, clock,
          CASE WHEN successes > 0 THEN 0 ELSE m.streak + failures END);
    IF failures > 0 AND (
        g.ceiling = 1 OR (round(m.calls) >= min_calls
                          AND m.failures >= (g.policy ->> 'failure_rate')::float8 * (m.calls + running))
    ) THEN
        g := queuety.back_off(g, least(g.span / 4, 1), g.span / 2, clock);
        g.ceiling := 1;
        m := (0, 0, clock, m.streak);
    ELSE
        g.ceiling := CASE WHEN g.ceiling + successes < 1000 THEN g.ceiling + successes END;
    END IF;
    g.memory := to_jsonb(m);
END $$;

-- Applies lessons. Most are successes, at gates that have nothing to learn from them.
CREATE FUNCTION queuety.learn(me queuety.process, lesson_list json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lessons queuety.lesson[] := ARRAY(SELECT json_populate_recordset(NULL::queuety.lesson, lesson_list));
    r queuety.lesson;
    gate queuety.gates;
BEGIN
    PERFORM queuety.hold(me, array_agg(json_populate_record(NULL::queuety.need, need))) FROM unnest(lessons) given
    WHERE CASE WHEN need IS NOT NULL THEN (SELECT address FROM queuety.find_gate(given.id)) IS NULL END;
    FOR r IN
        SELECT given.* FROM unnest(lessons) given, queuety.find_gate(given.id)
        WHERE num_nonnulls(close_for, back_off, failures) > 0 OR (counted > 0 AND (g).decay IS NOT NULL)
           OR (successes > 0 AND ((g).probation OR (g).policy IS NOT NULL OR (g).pause IS NOT NULL))
    LOOP
        SELECT (g).* INTO gate FROM queuety.find_gate(r.id);
        IF r.successes > 0 AND (gate.closed_until > me.clock) IS NOT true THEN
            gate.pause := NULL;
        END IF;
        gate := CASE WHEN gate.decay IS NOT NULL THEN queuety.throttle(gate, r, me.clock)
                     WHEN r.successes IS NULL AND r.failures IS NULL THEN gate
                     WHEN gate.policy ->> 'name' = 'adaptive' THEN queuety.adapt(gate, r, me.clock)
                     WHEN gate.policy ->> 'name' = 'breaker' THEN queuety.trip(
                         gate, r, gate.held - coalesce((gate.holders -> me.id::text ->> 0)::bigint, 0) + r.held,
                         me.clock)
                     ELSE gate END;
        IF r.back_off IS NOT NULL THEN
            gate := queuety.back_off(gate, r.back_off, r.longest_pause, me.clock);
        END IF;
        UPDATE queuety.gates
        SET version = greatest(version, floor(me.clock)), used = gate.used, frees_at = gate.frees_at,
            probation = gate.probation, pause = gate.pause, ceiling = gate.ceiling,
            rate = gate.rate, memory = gate.memory,
            closed_until = greatest(gate.closed_until, me.clock + r.close_for)
        WHERE id = gate.id AND version = gate.version;
        IF gate.span IS NOT NULL AND gate.policy IS NULL AND num_nonnulls(r.close_for, r.back_off) > 0 THEN
            PERFORM queuety.notify('workers', 'changed', gate.id::text);    -- They may have advances here.
        END IF;
    END LOOP;
END $$;
