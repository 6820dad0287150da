-- Gates: how much room each has, and how that is taken and given back. docs/admission.md explains the whole.

-- The process that runs a statement: a worker, or one with callers of acquire(). It can start `slots` parked jobs,
-- of which `suspects` may be suspects. It is `lead` seconds early, to make up for its distance.
CREATE TYPE queuety.process AS (
    id bigint, names text[], served text[], paused text[], slots int, suspects int, lead float8, clock float8
);

-- A gate's definition, as a request gives it, and the amount of its room that is needed.
CREATE TYPE queuety.need AS (
    id bigint, kind text, key text, capacity int, span float8, decay float8, expires float8, policy jsonb, amount bigint
);

-- What a process now holds at a gate, and what it has counted there. `held` is a level and not a change, so a report
-- can be sent again. `counted_at` is by the process's own clock.
CREATE TYPE queuety.report AS (id bigint, held bigint, counted bigint, counted_at float8);

-- Gates and their lines change only under these locks. There are 64, however many keys there are. A transaction
-- waits for them once, in order, so they cannot deadlock. Without ids, it takes them all.
CREATE FUNCTION queuety.lock_gates(ids bigint[] DEFAULT NULL) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(queuety.lock_space('queuety.gates'), stripe)
    FROM (SELECT (unnest(ids) & 63)::int UNION SELECT generate_series(0, 63) WHERE ids IS NULL ORDER BY 1) s(stripe);
END $$;

CREATE FUNCTION queuety.try_lock_gates(ids bigint[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT bool_and(pg_try_advisory_xact_lock(queuety.lock_space('queuety.gates'), stripe))
            FROM (SELECT DISTINCT (unnest(ids) & 63)::int) s(stripe));
END $$;

-- A gate's row, if it has one, and where that is.
CREATE FUNCTION queuety.find_gate(gate bigint) RETURNS TABLE (address tid, g queuety.gates) LANGUAGE sql STABLE AS $$
    SELECT ctid, gates FROM queuety.gates WHERE id = gate ORDER BY version DESC LIMIT 1
$$;

-- A paced gate lets this many seconds' worth of starts through at once, to make up for late timers.
CREATE FUNCTION queuety.pacing_slack() RETURNS float8 LANGUAGE sql IMMUTABLE AS $$ SELECT 0.05::float8 $$;

-- How much a gate can admit now, for a request with this capacity and cost. A gate with no row is unused.
-- The room is negative at a gate that is closed or in debt, which refuses even what costs nothing.
CREATE FUNCTION queuety.room(g queuety.gates, capacity int, cost int, clock float8) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN g.closed_until > clock OR g.paced_until > clock THEN -1 ELSE least(
        CASE WHEN g.decay IS NULL THEN coalesce(g.override, capacity) - coalesce(g.used + g.held, 0)
             WHEN g.frees_at > clock AND (g.probation OR g.used >= coalesce(g.override, capacity))
                 THEN coalesce(g.override, capacity) - g.used - g.held
             WHEN g.probation THEN coalesce(g.override, capacity) - g.held END,
        g.ceiling - g.held,
        cost + floor(least(clock - g.paced_until, queuety.pacing_slack()) * g.rate / g.span)::bigint,
        1000000000000) END
$$;

-- When time alone will next give a gate more room, if it will.
CREATE FUNCTION queuety.opens_at(g queuety.gates, clock float8) RETURNS float8 LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN greatest(g.closed_until, g.paced_until) > clock THEN greatest(g.closed_until, g.paced_until)
                WHEN g.frees_at > clock THEN g.frees_at END
$$;

-- Adds to what a process holds at each of these distinct gates, and stores their definitions.
-- Where a need has no amount, it only makes sure that the gate has a row.
CREATE FUNCTION queuety.hold(me queuety.process, needs queuety.need[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    holder text := me.id;
    clock float8 := me.clock;
BEGIN
    WITH wanted AS MATERIALIZED (
        SELECT id, kind, key, capacity, span, decay, expires, policy, coalesce(amount, 0) AS amount,
               ceil((clock + expires) * 1000)::bigint AS expiry,
               CASE WHEN policy ->> 'name' = 'adaptive' THEN capacity END AS top_rate,
               (SELECT address FROM queuety.find_gate(n.id)) AS address
        FROM unnest(needs) n
    ), changed AS (
        UPDATE queuety.gates g
        SET version = greatest(g.version, floor(clock)), capacity = w.capacity, decay = w.decay, expires = w.expires,
            policy = w.policy, held = g.held + amount,
            holders = CASE WHEN amount = 0 THEN g.holders ELSE g.holders || queuety.holding(
                holder, coalesce((g.holders -> holder -> 0)::bigint, 0) + amount, expiry) END,
            rate = CASE WHEN top_rate IS NOT NULL
                        THEN least(coalesce(g.rate, (g.memory ->> 'base')::float8), coalesce(g.override, top_rate)) END,
            paced_until = CASE WHEN top_rate IS NOT NULL THEN greatest(g.paced_until, clock - queuety.pacing_slack())
                                                              + amount * g.span / coalesce(g.rate, top_rate) END
        FROM wanted w WHERE g.ctid = w.address AND w.address IS NOT NULL
    )
    INSERT INTO queuety.gates (
        id, version, kind, key, capacity, span, decay, expires, policy, rate, paced_until, held, holders)
    SELECT id, floor(clock), kind, key, capacity, span, decay, expires, policy, top_rate,
           clock + amount * span / top_rate, amount,
           CASE WHEN amount = 0 THEN '{}' ELSE queuety.holding(holder, amount, expiry) END
    FROM wanted WHERE address IS NULL;
END $$;

-- One entry of a gate's `holders`. Parsing it costs half of what the functions that build JSON do.
CREATE FUNCTION queuety.holding(holder text, amount bigint, expiry bigint) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT ('{"' || holder || '":[' || amount::text || ',' || coalesce(expiry::text, 'null') || ']}')::jsonb
$$;

-- Applies one holder's reports, and returns the gates among them that have waiters. A lock that is free needs no row,
-- unless a line waits there. The row does not yet say so of a line that this transaction has parked.
CREATE FUNCTION queuety.apply_reports(reporter bigint, reports queuety.report[], clock float8, OUT contended bigint[])
LANGUAGE plpgsql AS $$
DECLARE
    name text := reporter;
BEGIN
    WITH found AS MATERIALIZED (
        SELECT r.id, r.counted_at, r.held AS level, g.* FROM unnest(reports) r, LATERAL (
            SELECT ctid AS address, waiting, clock + span AS expires_at,
                   r.held - coalesce((holders -> name -> 0)::bigint, 0) AS change,
                   CASE WHEN span IS NULL THEN 0 ELSE r.counted END AS charge,
                   r.held = 0 AND NOT has_shelved AND num_nonnulls(span, decay, override, waiting, closed_until) = 0
                       AND holders - name = '{}'
                       AND (SELECT true FROM queuety.lines WHERE gate = r.id LIMIT 1) IS NULL AS is_unused
            FROM queuety.gates WHERE id = r.id ORDER BY version DESC LIMIT 1) g
    ), freed AS (
        DELETE FROM queuety.gates WHERE ctid = ANY (ARRAY(SELECT address FROM found WHERE is_unused))
    ), charged AS (
        INSERT INTO queuety.charges SELECT id, expires_at, charge, reporter, counted_at
        FROM found WHERE charge > 0
    ), changed AS (
        UPDATE queuety.gates g
        SET version = greatest(g.version, floor(clock)), held = g.held + change, used = g.used + charge,
            frees_at = CASE WHEN charge > 0 THEN least(g.frees_at, expires_at) ELSE g.frees_at END,
            holders = CASE WHEN level = 0 THEN g.holders - name
                           ELSE g.holders || queuety.holding(name, level, (g.holders -> name ->> 1)::bigint) END
        FROM found WHERE g.ctid = address AND NOT is_unused AND (change <> 0 OR charge > 0)
    )
    SELECT ARRAY(SELECT id FROM found WHERE waiting IS NOT NULL) INTO contended;
END $$;

-- Corrects charges that are still in their windows. Each is named by its gate and by when it was made.
CREATE FUNCTION queuety.settle(settlements json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH corrected AS (
        UPDATE queuety.charges c SET amount = c.amount + s.change
        FROM json_to_recordset(settlements) s(gate bigint, charged_at float8, change bigint), queuety.find_gate(s.gate)
        WHERE c.gate BETWEEN s.gate AND s.gate AND c.expires_at = s.charged_at + (g).span
        RETURNING address, s.change
    )
    UPDATE queuety.gates g SET used = g.used + total
    FROM (SELECT address, sum(change) AS total FROM corrected GROUP BY address) c WHERE g.ctid = address;
END $$;

-- Whether a holder has been heard from in the last three seconds.
CREATE FUNCTION queuety.is_heard(holder bigint) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM queuety.workers WHERE id = holder AND seen_at > queuety.after(-3) AND NOT lost)
        OR EXISTS (SELECT FROM queuety.callers WHERE id = holder AND seen_at > queuety.after(-3))
$$;

-- Frees what time has freed at these gates: charges that have left their windows, and expired holds. A hold is only
-- taken over once its holder is silent too, since one that still answers is stopping its job and will release it.
CREATE FUNCTION queuety.refresh_gates(ids bigint[], clock float8, OUT any_freed boolean) LANGUAGE plpgsql AS $$
BEGIN
    WITH stale AS MATERIALIZED (
        SELECT address, (g).id, (g).frees_at FROM (SELECT DISTINCT unnest(ids) AS id) w, queuety.find_gate(w.id)
        WHERE (g).span IS NOT NULL AND (g).frees_at <= clock
    ), expired AS (
        DELETE FROM queuety.charges c USING stale
        WHERE c.gate BETWEEN stale.id AND stale.id AND c.expires_at BETWEEN stale.frees_at AND clock
        RETURNING address, amount
    )
    UPDATE queuety.gates g
    SET used = g.used - freed,
        frees_at = (SELECT min(expires_at) FROM queuety.charges WHERE gate = g.id AND expires_at > clock)
    FROM (SELECT address, sum(amount) AS freed
          FROM (TABLE expired UNION ALL SELECT address, 0 FROM stale) e GROUP BY 1) f
    WHERE g.ctid = address;
    any_freed := FOUND;

    PERFORM queuety.apply_reports(h.key::bigint, ARRAY[queuety.release_report(w.id, 0)], clock)
    FROM (SELECT DISTINCT unnest(ids) AS id) w, queuety.find_gate(w.id), jsonb_each((g).holders) h
    WHERE (g).expires IS NOT NULL
      AND CASE WHEN (h.value ->> 1)::bigint < clock * 1000 THEN NOT queuety.is_heard(h.key::bigint) END;
    any_freed := any_freed OR FOUND;
END $$;

CREATE FUNCTION queuety.release_report(gate bigint, counted bigint) RETURNS queuety.report
LANGUAGE sql IMMUTABLE AS $$ SELECT (gate, 0, coalesce(counted, 0), NULL)::queuety.report $$;

-- Whether a gate's holders are all known to be running jobs. Only then may a job be skipped on their account.
CREATE FUNCTION queuety.holders_are_running(g queuety.gates, clock float8) RETURNS boolean LANGUAGE sql AS $$
    SELECT NOT EXISTS (SELECT FROM queuety.lingering_locks WHERE gate = g.id) AND NOT EXISTS (
        SELECT FROM jsonb_each(g.holders) h
        WHERE (h.value ->> 1)::bigint < clock * 1000 OR NOT queuety.is_heard(h.key::bigint)
           OR CASE WHEN h.key::bigint > 0 THEN NOT queuety.is_connected(h.key::int) END)
$$;
