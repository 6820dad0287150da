-- Ticking. A worker reads which rules are due, works out their following ticks, and has tick() dispatch them as a set.
-- Neither waits for a schedule's row, which a user's transaction may be changing.

CREATE FUNCTION queuety.schedule_clock() RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT statement_timestamp() $$;

-- Finds up to `most` due rules, oldest first: of the declared ones that are given and, with_stored, of all stored ones
-- but the unreadable. `due` is a JSON list of the DueRule of ticker.py. `next_check` is when another falls due.
CREATE FUNCTION queuety.due_rules(
    names text[], rules text[], with_stored boolean, unreadable text[], most int,
    OUT clock timestamptz, OUT due text, OUT latest timestamptz, OUT next_check timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    declared queuety.schedule_rules[];
BEGIN
    PERFORM queuety.prefer_indexes();
    clock := queuety.schedule_clock();
    declared := ARRAY(
        SELECT r FROM unnest(names, rules) d(name, rule), LATERAL (
            SELECT * FROM queuety.schedule_rules WHERE name = d.name AND rule = d.rule LIMIT 1) r
        WHERE NOT r.stored);
    SELECT coalesce(json_agg(json_build_array(name, rule, stored, has_failed) ORDER BY check_at), '[]'), max(check_at)
    INTO due, latest FROM (
        SELECT r.*, s.* FROM (
            (SELECT * FROM unnest(declared) WHERE check_at <= clock ORDER BY check_at)
            UNION ALL
            (SELECT * FROM queuety.schedule_rules
             WHERE with_stored AND stored AND check_at <= clock AND rule <> ALL (unreadable) ORDER BY check_at)
        ) r, LATERAL (
            SELECT error IS NOT NULL AS has_failed FROM queuety.schedules WHERE name = r.name FOR UPDATE SKIP LOCKED) s
        LIMIT most) found;
    next_check := nullif(least(
        (SELECT min(check_at) FROM unnest(declared) WHERE check_at > clock),
        (SELECT min(check_at) FROM queuety.schedule_rules WHERE with_stored AND stored AND check_at > clock)),
        'infinity');
END $$;

-- Locks and returns those of these schedules that nobody else has locked.
CREATE FUNCTION queuety.try_lock_schedules(names text[]) RETURNS text[] LANGUAGE sql AS $$
    SELECT ARRAY(SELECT s.name FROM unnest(names) wanted, LATERAL (
        SELECT name FROM queuety.schedules WHERE name = wanted FOR UPDATE SKIP LOCKED) s)
$$;

-- A tick of one rule, and the tick that follows it. A declared schedule's job is that of the worker's own code.
CREATE TYPE queuety.rule_tick AS (name text, rule text, following timestamptz, settings jsonb, payload text);

-- Stores the jobs of these ticks, which are all unique or all not, and notes each on its schedule.
-- A unique key may be held by an open transaction, and is waited for only up to `patience`.
CREATE FUNCTION queuety.dispatch_ticks(
    ticks queuety.rule_tick[], is_unique boolean, patience text, clock timestamptz,
    OUT ids bigint[], OUT created boolean[]
) LANGUAGE plpgsql STRICT AS $$
DECLARE
    usual_patience text := current_setting('lock_timeout');
BEGIN
    SELECT e.ids, e.created INTO ids, created
    FROM (SELECT jsonb_agg(settings)::text AS settings, array_agg(ordinality::int) AS ends,
                 array_agg(payload) AS payloads
          FROM unnest(ticks) WITH ORDINALITY) t,
         queuety.enqueue(t.settings, t.ends, t.payloads, is_unique, false, CASE WHEN is_unique THEN patience END) e;
    PERFORM set_config('lock_timeout', usual_patience, true);
    UPDATE queuety.schedules s
    SET last_job = t.id, left_out = t.is_new IS FALSE,
        last_run = CASE WHEN t.is_new IS FALSE THEN last_run ELSE clock END
    FROM (SELECT (unnest(ticks)).name, unnest(ids) AS id, unnest(created) AS is_new) t
    WHERE s.name BETWEEN t.name AND t.name;
END $$;

-- Dispatches those of these ticks that were due at `seen` and still are, and moves their rules on.
-- `ticks` is a JSON list of rule_tick.
CREATE FUNCTION queuety.tick(seen timestamptz, ticks text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    given queuety.rule_tick[] := ARRAY(SELECT t FROM json_populate_recordset(NULL::queuety.rule_tick, ticks::json) t);
    locked text[];
    plain_ticks queuety.rule_tick[];
    unique_ticks queuety.rule_tick[];
BEGIN
    PERFORM queuety.prefer_indexes();
    -- A worker that was frozen after reading the clock must read it again, or it would catch up twice.
    IF seen < queuety.schedule_clock() - interval '10 seconds' THEN RETURN; END IF;
    locked := queuety.try_lock_schedules(ARRAY(SELECT name FROM unnest(given)));
    WITH due AS MATERIALIZED (
        SELECT t.name, t.rule, t.following, r.address, r.next_run > coalesce(s.last_tick, '-infinity') AS is_new,
               CASE WHEN s.stored THEN s.settings ELSE t.settings END AS settings,
               CASE WHEN s.stored THEN s.payload ELSE t.payload END AS payload
        FROM unnest(given) t,
             LATERAL (SELECT ctid AS address, * FROM queuety.schedule_rules
                      WHERE name = t.name AND rule = t.rule LIMIT 1) r,
             LATERAL (SELECT * FROM queuety.schedules WHERE name = t.name LIMIT 1) s
        WHERE t.name = ANY (locked) AND r.check_at <= seen AND s.stored = (t.payload IS NULL)
    ), moved AS (
        UPDATE queuety.schedule_rules r SET next_run = following, check_at = following FROM due WHERE r.ctid = address
    ), fresh AS MATERIALIZED (
        -- A tick that two rules of one name share is dispatched by whichever comes first.
        SELECT DISTINCT ON (name) name, settings ? 'unique_key' AS is_unique,
               (name, rule, following, settings, payload)::queuety.rule_tick AS tick
        FROM due WHERE is_new ORDER BY name
    ), noted AS (
        UPDATE queuety.schedules s SET last_tick = seen, error = NULL
        FROM fresh WHERE s.name BETWEEN fresh.name AND fresh.name
    )
    SELECT array_agg(tick) FILTER (WHERE NOT is_unique), array_agg(tick) FILTER (WHERE is_unique)
    INTO plain_ticks, unique_ticks FROM fresh;
    PERFORM queuety.dispatch_ticks(unique_ticks, true, '5ms', seen),
            queuety.dispatch_ticks(plain_ticks, false, '0', seen);
END $$;

-- Notes why a schedule's tick could not be dispatched, and has it tried again after a pause.
CREATE FUNCTION queuety.postpone_tick(of_name text, of_rule text, why text, seconds float8) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.prefer_indexes();
    IF queuety.try_lock_schedules(ARRAY[of_name]) = '{}' THEN RETURN; END IF;
    UPDATE queuety.schedule_rules SET check_at = queuety.schedule_clock() + seconds * interval '1 second'
    WHERE name = of_name AND rule = of_rule AND check_at <= queuety.schedule_clock();
    IF FOUND THEN
        UPDATE queuety.schedules SET error = why WHERE name = of_name;
    END IF;
END $$;
