-- Whatever makes jobs pending announces the earliest of them in each lane (a queue and a priority),
-- so that workers wake and move their cursors back.
CREATE FUNCTION queuety.announce(queue text, priority int, run_at timestamptz, id bigint) RETURNS void
LANGUAGE sql AS $$
    SELECT pg_notify(queuety.channel('work'), json_build_array(
        'due', queue, priority, queuety.epoch(run_at), id,
        queuety.epoch(run_at) - queuety.epoch(clock_timestamp()))::text)
$$;

CREATE FUNCTION queuety.start_time(delay float8, at float8) RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT greatest(queuety.after(delay), to_timestamp(at)) $$;

-- A dispatch that returned must be durable, also on a server that is set to be lax.
CREATE FUNCTION queuety.commit_durably() RETURNS text
LANGUAGE sql AS $$
    SELECT CASE WHEN current_setting('synchronous_commit') = 'off'
                THEN set_config('synchronous_commit', 'on', true) END
$$;

-- Each of the first five arrays may have one element for all the jobs. Times and traces may be left short.
CREATE FUNCTION queuety.enqueue(
    names text[], queues text[], priorities int[], attempt_limits int[], delays float8[], times float8[],
    payloads text[], traces text[], OUT ids bigint[]
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    setting text := queuety.commit_durably();
    due timestamptz;
BEGIN
    -- Someone is waiting on a lone job, and setting up the plan for a batch would be most of its cost.
    IF cardinality(payloads) = 1 THEN
        due := queuety.start_time(delays[1], times[1]);
        INSERT INTO queuety.live (name, queue, priority, max_attempts, run_at, payload, trace)
        VALUES (names[1], queues[1], priorities[1], attempt_limits[1], due, payloads[1], traces[1])
        RETURNING ARRAY[id] INTO ids;
        PERFORM queuety.announce(queues[1], priorities[1], due, ids[1]);
        RETURN;
    END IF;
    WITH added AS (
        INSERT INTO queuety.live (name, queue, priority, max_attempts, run_at, payload, trace)
        SELECT coalesce(j.name, names[1]), coalesce(j.queue, queues[1]), coalesce(j.priority, priorities[1]),
               coalesce(j.max_attempts, attempt_limits[1]), queuety.start_time(coalesce(j.delay, delays[1]), j.at),
               j.payload, j.trace
        FROM (SELECT unnest(names), unnest(queues), unnest(priorities), unnest(attempt_limits),
                     unnest(delays), unnest(times), unnest(payloads), unnest(traces))
             j(name, queue, priority, max_attempts, delay, at, payload, trace)
        RETURNING id, queue, priority, run_at
    )
    SELECT array_agg(id) INTO ids FROM added
    WHERE (SELECT count(*) FROM (SELECT queuety.announce(queue, priority, min(run_at), min(id))
                                 FROM added GROUP BY queue, priority) lanes) > 0;
END $$;

-- A key belongs to one unfinished job. A debounced job gives its key up when it is claimed,
-- since a run that has begun can no longer take the latest payload. It is stored under a key derived from
-- the given one, which a running job may hold: locking that row in a caller's transaction would stall its worker.
CREATE FUNCTION queuety.enqueue_unique(
    names text[], queues text[], priorities int[], attempt_limits int[], delays float8[], times float8[],
    payloads text[], traces text[], keys text[], max_waits float8[], OUT ids bigint[], OUT created boolean[]
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
DECLARE
    setting text := queuety.commit_durably();
    j record;
    job bigint;
BEGIN
    ids := array_fill(NULL::bigint, ARRAY[cardinality(keys)]);
    created := array_fill(false, ARRAY[cardinality(keys)]);
    -- In key order, so that two batches cannot deadlock.
    FOR j IN
        SELECT *, queuety.start_time(delay, at) AS run_at, md5(key::text)::uuid AS debounce_key
        FROM unnest(names, queues, priorities, attempt_limits, delays, times, payloads, traces,
                    keys::uuid[], max_waits) WITH ORDINALITY
             u(name, queue, priority, max_attempts, delay, at, payload, trace, key, max_wait, n)
        ORDER BY key, n
    LOOP
        LOOP
            IF j.max_wait IS NULL THEN
                SELECT id INTO job FROM queuety.live WHERE unique_key IN (j.key, j.debounce_key);
            ELSE
                UPDATE queuety.live
                SET name = j.name, payload = j.payload, trace = j.trace,
                    debounce_until = coalesce(debounce_until, queuety.after(j.max_wait)),
                    run_at = least(j.run_at, coalesce(debounce_until, queuety.after(j.max_wait)))
                WHERE status <> 'processing' AND id = (
                    SELECT max(id + 0) FROM queuety.live
                    WHERE unique_key IN (j.key, j.debounce_key) AND status <> 'processing')
                RETURNING id INTO job;
            END IF;
            EXIT WHEN FOUND;
            INSERT INTO queuety.live (
                name, queue, priority, max_attempts, run_at, payload, trace, unique_key, debounce_until)
            VALUES (j.name, j.queue, j.priority, j.max_attempts, j.run_at, j.payload, j.trace,
                    CASE WHEN j.max_wait IS NULL THEN j.key ELSE j.debounce_key END, queuety.after(j.max_wait))
            ON CONFLICT (unique_key) WHERE unique_key IS NOT NULL DO NOTHING RETURNING id INTO job;
            created[j.n] := FOUND;
            EXIT WHEN FOUND;
        END LOOP;
        ids[j.n] := job;
    END LOOP;
    PERFORM queuety.announce(queue, priority, min(run_at), min(id))
    FROM queuety.live WHERE id = ANY (ids) AND status = 'pending' GROUP BY queue, priority;
END $$;
