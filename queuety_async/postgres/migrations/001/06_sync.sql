-- A worker's one write path. Outcomes and gate visits commit together, so a finished job's lock is free
-- and a parked job's gate knows of it.
CREATE FUNCTION queuety.sync(
    me int, my_epoch int, progress text, visits text, sweep boolean,
    done_ids bigint[], done_claims int[], statuses text[], results text[], done_reasons text[], done_errors text[],
    back_ids bigint[], back_claims int[], delays float8[], gates bigint[], back_reasons text[], back_errors text[],
    OUT known boolean, OUT recorded bigint[], OUT answers bigint[], OUT wake_in float8
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    asked queuety.visit[] := '{}';
    due bigint[] := '{}';
    v queuety.visit;
    visited record;
    latest_epoch int;
    clock float8 := queuety.epoch(clock_timestamp());
    soonest float8;
BEGIN
    known := true;
    recorded := '{}';
    answers := '{}';
    IF progress IS NOT NULL THEN
        PERFORM queuety.set_progress(progress);
    END IF;
    IF done_ids IS NOT NULL THEN
        recorded := queuety.finish(done_ids, done_claims, statuses, results, done_reasons, done_errors);
    END IF;
    IF back_ids IS NOT NULL THEN
        recorded := recorded || queuety.requeue(back_ids, back_claims, delays, gates, back_reasons, back_errors, false);
    END IF;
    IF cardinality(recorded) = coalesce(cardinality(done_ids), 0) + coalesce(cardinality(back_ids), 0) THEN
        recorded := NULL;  -- all of them
    END IF;
    IF visits IS NULL AND NOT sweep THEN RETURN; END IF;

    asked := ARRAY(SELECT json_populate_recordset(NULL::queuety.visit, visits::json));
    IF sweep THEN
        due := ARRAY(SELECT g.id FROM queuety.gates g WHERE g.wake_at <= clock ORDER BY g.wake_at LIMIT 200);
    END IF;
    -- In the order that rescue() takes them. The shared lock lets evict() find this statement, as in claim().
    IF my_epoch > 0 THEN
        PERFORM FROM queuety.workers WHERE id = me AND epoch < my_epoch FOR NO KEY UPDATE;
    END IF;
    PERFORM pg_advisory_xact_lock_shared(queuety.lock_space('queuety.live'), me);
    PERFORM queuety.lock_gates(due || ARRAY(SELECT a.id FROM unnest(asked) a));

    -- A visit states how many slots the worker holds. A statement that it gave up on may still arrive,
    -- and must not overwrite what it has said since.
    SELECT epoch INTO latest_epoch FROM queuety.workers WHERE id = me;
    known := FOUND;
    IF latest_epoch > my_epoch THEN
        RAISE 'a later statement of this worker has overtaken this one';
    ELSIF latest_epoch < my_epoch THEN
        UPDATE queuety.workers SET epoch = my_epoch WHERE id = me;
    END IF;

    IF known AND cardinality(asked) > 4 THEN
        SELECT * INTO answers, asked FROM queuety.visit_lone_locks(me::text, asked);
    END IF;
    FOREACH v IN ARRAY asked LOOP
        IF NOT known THEN
            v.held := 0; v.called := 0; v.rerouted := 0; v.fresh := 0;
        END IF;
        visited := queuety.visit_gate(me::text, v);
        answers := answers || (v.id || visited.answer::bigint[]);
        soonest := least(soonest, visited.wake_at);
    END LOOP;
    v := NULL;
    FOREACH v.id IN ARRAY due LOOP
        visited := queuety.visit_gate(me::text, v);
    END LOOP;
    wake_in := CASE WHEN sweep THEN queuety.next_wake() ELSE soonest - queuety.epoch(clock_timestamp()) END;
END $$;

-- A lock that nobody else holds or waits for, as with one key per job, is taken or freed by a single write.
-- Doing those as a set is three times as fast as visit_gate(), which gets all the other visits.
CREATE FUNCTION queuety.visit_lone_locks(me text, asked queuety.visit[], OUT answers bigint[], OUT others queuety.visit[])
LANGUAGE plpgsql SET enable_hashjoin = off SET enable_mergejoin = off AS $$
DECLARE
    clock float8 := queuety.epoch(clock_timestamp());
BEGIN
    WITH lone AS (
        SELECT id, kind, key, capacity, expires, job, fresh FROM unnest(asked)
        WHERE held = 0 AND num_nonnulls(span, decay, close_for, called, rerouted, first_job) = 0
    ), freed AS (
        DELETE FROM queuety.gates g USING lone v
        WHERE g.id BETWEEN v.id AND v.id AND v.fresh IS NULL
          AND g.holders - me = '{}' AND g.called + g.kept = 0 AND num_nonnulls(g.head, g.closed_until) = 0
        RETURNING g.id
    ), taken AS (
        INSERT INTO queuety.gates (id, visited_at, capacity, kind, key, holders)
        SELECT id, clock, capacity, kind, key, jsonb_build_object(me, jsonb_build_array(1, clock + expires, job))
        FROM lone v WHERE fresh = 1 AND (SELECT true FROM queuety.gates g WHERE g.id = v.id LIMIT 1) IS NULL
        RETURNING id
    )
    SELECT ARRAY(SELECT unnest(ARRAY[id, 1, 0]) FROM taken),
           ARRAY(SELECT v FROM unnest(asked) v WHERE v.id NOT IN (TABLE freed UNION ALL TABLE taken))
    INTO answers, others;
END $$;

-- Skips a row that is locked, as it is while its handler completes the job in a transaction of its own.
CREATE FUNCTION queuety.set_progress(reports text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.live SET progress = mine.progress
    FROM (SELECT j.id, r -> 2 AS progress FROM jsonb_array_elements(reports::jsonb) r, LATERAL (
              SELECT id FROM queuety.live WHERE id = (r ->> 0)::bigint AND claims = (r ->> 1)::int
              FOR UPDATE SKIP LOCKED) j) mine
    WHERE live.id BETWEEN mine.id AND mine.id;
END $$;
