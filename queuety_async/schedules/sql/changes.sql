-- Declaring, storing, pausing and deleting schedules.
-- All but declaring and forgetting may run in a caller's transaction.

-- A declared rule counts as active while some worker has declared it this recently.
CREATE FUNCTION queuety.declaration_lifetime() RETURNS interval LANGUAGE sql IMMUTABLE AS $$
    SELECT interval '30 seconds'
$$;

-- Records that a worker has these rules in its code. `rules` is a JSON list of rule_tick, with each rule's first tick.
-- It leaves alone the schedules that are `busy` in another transaction, and those whose names are `taken` by
-- stored ones.
CREATE FUNCTION queuety.declare_schedules(rules text, OUT busy boolean, OUT taken text[]) LANGUAGE plpgsql AS $$
DECLARE
    given queuety.rule_tick[] := ARRAY(SELECT t FROM json_populate_recordset(NULL::queuety.rule_tick, rules::json) t);
    names text[] := ARRAY(SELECT DISTINCT name FROM unnest(given));
    locked text[];
BEGIN
    PERFORM queuety.prefer_indexes();
    INSERT INTO queuety.schedules (name, stored, settings, payload)
    SELECT name, false, settings, payload FROM unnest(given) d
    WHERE (SELECT true FROM queuety.schedules WHERE name = d.name) IS NULL ORDER BY name ON CONFLICT DO NOTHING;
    locked := queuety.try_lock_schedules(names);
    busy := cardinality(locked) < cardinality(names);
    taken := ARRAY(SELECT name FROM queuety.schedules WHERE name = ANY (names) AND stored);

    UPDATE queuety.schedules s SET settings = d.settings, payload = d.payload FROM unnest(given) d
    WHERE s.name BETWEEN d.name AND d.name AND d.name = ANY (locked) AND NOT s.stored
      AND (s.settings, s.payload) IS DISTINCT FROM (d.settings, d.payload);
    INSERT INTO queuety.schedule_rules (name, rule, stored, next_run, check_at)
    SELECT d.name, d.rule, false, d.following, CASE WHEN s.paused THEN 'infinity' ELSE d.following END
    FROM unnest(given) d, LATERAL (SELECT * FROM queuety.schedules WHERE name = d.name LIMIT 1) s
    WHERE d.name = ANY (locked) AND NOT s.stored
    ON CONFLICT (name, rule) DO UPDATE SET seen_at = now();
END $$;

-- Deletes the rules that no worker has declared for this many seconds, and the schedules that have no other.
CREATE FUNCTION queuety.forget_schedules(seconds float8) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    names text[];
BEGIN
    PERFORM queuety.prefer_indexes();
    names := queuety.try_lock_schedules(ARRAY(
        SELECT name FROM queuety.schedule_rules WHERE NOT stored AND seen_at < queuety.after(-seconds)));
    DELETE FROM queuety.schedule_rules WHERE name = ANY (names) AND NOT stored AND seen_at < queuety.after(-seconds);
    DELETE FROM queuety.schedules s
    WHERE name = ANY (names) AND NOT EXISTS (SELECT FROM queuety.schedule_rules WHERE name = s.name);
END $$;

CREATE FUNCTION queuety.is_declared(of_name text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM queuety.schedule_rules
                   WHERE name = of_name AND NOT stored
                     AND seen_at > statement_timestamp() - queuety.declaration_lifetime())
$$;

-- Stores a schedule, or replaces its job and its rule. An unchanged rule keeps its next run.
-- It returns false, and changes nothing, if a running worker declares this name.
CREATE FUNCTION queuety.put_schedule(definition text) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    d queuety.rule_tick := json_populate_record(NULL::queuety.rule_tick, definition::json);
    is_paused boolean;
BEGIN
    PERFORM queuety.commit_durably();
    INSERT INTO queuety.schedules AS s (name, stored, settings, payload)
    SELECT d.name, true, d.settings, d.payload WHERE NOT queuety.is_declared(d.name)
    ON CONFLICT (name) DO UPDATE SET stored = true, settings = d.settings, payload = d.payload, error = NULL
    RETURNING s.paused INTO is_paused;
    IF NOT FOUND THEN RETURN false; END IF;
    DELETE FROM queuety.schedule_rules WHERE name = d.name AND rule <> d.rule;
    INSERT INTO queuety.schedule_rules (name, rule, stored, next_run, check_at)
    VALUES (d.name, d.rule, true, d.following, CASE WHEN is_paused THEN 'infinity' ELSE d.following END)
    ON CONFLICT (name, rule) DO UPDATE SET stored = true, seen_at = now();
    RETURN true;
END $$;

CREATE FUNCTION queuety.delete_schedule(of_name text, OUT deleted boolean, OUT declared boolean)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM queuety.commit_durably();
    declared := queuety.is_declared(of_name);
    DELETE FROM queuety.schedules WHERE name = of_name AND NOT declared;
    deleted := FOUND;
END $$;

-- Returns whether that changed anything, or null if there is no such schedule. To resume, `next_runs` is a JSON object
-- of each rule's next tick, so that the ticks which fell in the pause are left out.
CREATE FUNCTION queuety.set_schedule_paused(of_name text, pause boolean, next_runs text) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    was_paused boolean;
BEGIN
    PERFORM queuety.commit_durably();
    SELECT paused INTO was_paused FROM queuety.schedules WHERE name = of_name FOR UPDATE;
    IF was_paused <> pause THEN
        UPDATE queuety.schedules SET paused = pause, error = NULL WHERE name = of_name;
        UPDATE queuety.schedule_rules
        SET (next_run, check_at) = (SELECT at, CASE WHEN pause THEN 'infinity' ELSE at END
                                    FROM coalesce((next_runs::jsonb ->> rule)::timestamptz, next_run) at)
        WHERE name = of_name;
    END IF;
    RETURN was_paused <> pause;
END $$;

-- Dispatches a schedule's job out of turn. `job` is null if there is no such schedule.
CREATE FUNCTION queuety.run_schedule_now(of_name text, OUT job bigint, OUT created boolean) LANGUAGE plpgsql AS $$
DECLARE
    s queuety.schedules;
BEGIN
    PERFORM queuety.prefer_indexes();
    SELECT * INTO s FROM queuety.schedules WHERE name = of_name AND payload IS NOT NULL FOR UPDATE;
    IF NOT FOUND THEN RETURN; END IF;
    SELECT d.ids[1], coalesce(d.created[1], true) INTO job, created
    FROM queuety.dispatch_ticks(ARRAY[(s.name, NULL, NULL, s.settings, s.payload)::queuety.rule_tick],
                                s.settings ? 'unique_key', '5s', queuety.schedule_clock()) d;
END $$;
