-- Storing jobs. Consecutive jobs that have the same options share one set of them; see client/rows.py.

CREATE TYPE queuety.settings AS (
    name text, queue text, priority int, max_attempts int, tenant text, order_key text, block_on_burial boolean,
    delay float8, at float8, retry_for float8, expires_in float8, expires_at float8, trace text, context text,
    unique_key uuid, max_wait float8
);

CREATE FUNCTION queuety.start_time(s queuety.settings) RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT greatest(queuety.after(coalesce(s.delay, 0)), to_timestamp(s.at))
$$;

CREATE FUNCTION queuety.expiry_time(s queuety.settings) RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT coalesce(to_timestamp(s.expires_at), queuety.after(s.expires_in))
$$;

-- A job with an order key is stored waiting, and advance_order() releases it in its turn.
CREATE FUNCTION queuety.first_place(order_key text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT CASE WHEN order_key IS NULL THEN 'lane' ELSE 'order' END $$;

-- The status of a job that is kept in this place, and is not running.
CREATE FUNCTION queuety.status_in(place text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT CASE WHEN place IN ('lane', 'suspects') THEN 'pending' ELSE 'waiting' END $$;

-- Stores jobs, of which set n of the settings applies up to number ends[n]. With held_in, they are stored waiting in
-- that place, for something else to release.
CREATE FUNCTION queuety.insert_jobs(
    settings json, ends int[], payloads text[], held_in text DEFAULT NULL, held_for text DEFAULT NULL, OUT ids bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    heads text[];
    keys text[];
    has_large boolean;
BEGIN
    WITH sets AS MATERIALIZED (
        SELECT s.*, queuety.start_time(s) AS run_at, queuety.expiry_time(s) AS expiry,
               coalesce(held_in, queuety.first_place(order_key)) AS place, row_number() OVER ()::int AS n
        FROM json_populate_recordset(NULL::queuety.settings, settings) s
    ), added AS (
        INSERT INTO queuety.live (
            name, queue, priority, max_attempts, tenant, order_key, block_on_burial, retry_for, trace, context,
            run_at, expires_at, place, status, reason, payload)
        SELECT name, queue, priority, max_attempts, coalesce(tenant, ''), order_key, block_on_burial, retry_for, trace,
               context, run_at, expiry, place, queuety.status_in(place), held_for, queuety.unless_large(payload)
        FROM (SELECT *, payloads[generate_series(coalesce(ends[n - 1], 0) + 1, ends[n])] AS payload FROM sets) jobs
        RETURNING id, payload IS NULL AS is_large
    )
    SELECT array_agg(id), bool_or(is_large),
           ARRAY(SELECT queuety.head(queue, priority, coalesce(tenant, ''), min(run_at), 0)
                 FROM sets WHERE place = 'lane' GROUP BY queue, priority, tenant),
           ARRAY(SELECT DISTINCT order_key FROM sets WHERE place = 'order')
    INTO ids, has_large, heads, keys FROM added;
    IF has_large THEN
        INSERT INTO queuety.large_payloads
        SELECT ids[n], payloads[n] FROM generate_subscripts(ids, 1) n WHERE queuety.is_large(payloads[n]);
    END IF;
    PERFORM queuety.notify_all('due', heads);
    IF keys <> '{}' THEN
        PERFORM queuety.advance_order(keys, array_fill(ids[1], ARRAY[cardinality(keys)]));
    END IF;
END $$;

-- A debounced job is stored under a key derived from the given one, which a running job may hold.
CREATE FUNCTION queuety.debounce_key(key uuid) RETURNS uuid
LANGUAGE sql IMMUTABLE AS $$ SELECT md5(key::text)::uuid $$;

-- Gives the latest unfinished twin this payload and a later start, unless it is running. Returns its id if so.
CREATE FUNCTION queuety.debounce(s queuety.settings, new_payload text, OUT job bigint) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.live j
    SET name = s.name, payload = queuety.unless_large(new_payload), trace = s.trace, context = s.context,
        expires_at = queuety.expiry_time(s), attempts = 0, retry_until = NULL, deferred = false,
        debounce_until = twin.until, run_at = least(queuety.start_time(s), twin.until)
    FROM (SELECT id, coalesce(CASE WHEN attempts = 0 THEN debounce_until END, queuety.after(s.max_wait)) AS until
          FROM queuety.live WHERE unique_key IN (s.unique_key, queuety.debounce_key(s.unique_key))
          ORDER BY id + 0 DESC LIMIT 1) twin
    WHERE j.id BETWEEN twin.id AND twin.id AND j.status <> 'processing' AND NOT j.has_steps
    RETURNING j.id INTO job;
    IF FOUND THEN
        PERFORM queuety.replace_large_payload(job, new_payload);
    END IF;
END $$;

-- Stores one job, and returns its id, or null if its key and generation are taken.
CREATE FUNCTION queuety.insert_job(s queuety.settings, new_payload text, key uuid, of_generation int, OUT job bigint)
LANGUAGE plpgsql AS $$
DECLARE
    first_place text := queuety.first_place(s.order_key);
BEGIN
    INSERT INTO queuety.live (
        name, queue, priority, max_attempts, tenant, order_key, block_on_burial, retry_for, trace, context,
        run_at, expires_at, place, status, payload, unique_key, debounce_until, generation)
    VALUES (s.name, s.queue, s.priority, s.max_attempts, coalesce(s.tenant, ''), s.order_key, s.block_on_burial,
            s.retry_for, s.trace, s.context, queuety.start_time(s), queuety.expiry_time(s), first_place,
            queuety.status_in(first_place), queuety.unless_large(new_payload), key, queuety.after(s.max_wait),
            of_generation)
    ON CONFLICT (unique_key, generation) WHERE unique_key IS NOT NULL DO NOTHING RETURNING id INTO job;
    IF FOUND AND queuety.is_large(new_payload) THEN
        INSERT INTO queuety.large_payloads VALUES (job, new_payload);
    END IF;
END $$;

-- Stores a job unless it has an unfinished twin. A debounced job may follow a twin that is running.
CREATE FUNCTION queuety.insert_unique_job(s queuety.settings, new_payload text, OUT job bigint, OUT created boolean)
LANGUAGE plpgsql AS $$
DECLARE
    debounce_key uuid := queuety.debounce_key(s.unique_key);
BEGIN
    WHILE job IS NULL LOOP
        IF s.max_wait IS NULL THEN
            SELECT max(id + 0) INTO job FROM queuety.live WHERE unique_key IN (s.unique_key, debounce_key);
            created := job IS NULL;
            job := coalesce(job, queuety.insert_job(s, new_payload, s.unique_key, 0));
        ELSE
            job := queuety.debounce(s, new_payload);
            created := job IS NULL;
            job := coalesce(job, queuety.insert_job(s, new_payload, debounce_key, (
                SELECT coalesce(max(generation + 1), 0) FROM queuety.live
                WHERE unique_key = debounce_key AND (status = 'processing' OR has_steps))));
        END IF;
    END LOOP;
END $$;

-- Tells the workers of jobs that have just been stored or moved, wherever each is kept.
CREATE FUNCTION queuety.announce(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.notify_all('due', ARRAY(
        SELECT queuety.head(queue, priority, tenant, min(run_at), min(id)) FROM queuety.live
        WHERE id = ANY (ids) AND (place = 'lane') IS TRUE GROUP BY queue, priority, tenant));
    PERFORM queuety.advance_order(array_agg(order_key), array_agg(id))
    FROM queuety.live WHERE id = ANY (ids) AND place = 'order';
END $$;

-- The way in for every dispatch. If one set of the settings has a unique key, all must. With in_outbox, it returns
-- the transaction to follow. A unique key that another open transaction has written is waited for, up to patience.
CREATE FUNCTION queuety.enqueue(
    settings text, ends int[], payloads text[], is_unique boolean DEFAULT false, in_outbox boolean DEFAULT false,
    patience text DEFAULT NULL, OUT ids bigint[], OUT created boolean[], OUT xact text
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
DECLARE
    setting text := concat(queuety.commit_durably(), CASE WHEN in_outbox THEN queuety.use_outbox() END,
                           CASE WHEN patience IS NOT NULL THEN set_config('lock_timeout', patience, true) END);
BEGIN
    IF is_unique THEN
        -- They are stored in the order of their keys, so that two batches cannot deadlock. Jobs that have an order
        -- key are stored as they were given, since their ids are their order.
        SELECT array_agg(stored.job ORDER BY n), array_agg(stored.created ORDER BY n) INTO ids, created
        FROM (SELECT s, generate_series(coalesce(ends[number - 1], 0) + 1, ends[number]) AS n
              FROM (SELECT s, row_number() OVER ()::int AS number
                    FROM json_populate_recordset(NULL::queuety.settings, settings::json) s) sets
              ORDER BY CASE WHEN (s).order_key IS NULL OR (s).max_wait IS NOT NULL THEN (s).unique_key END, n) job,
             queuety.insert_unique_job(s, payloads[n]) stored;
        PERFORM queuety.announce(ids);
    ELSE
        ids := queuety.insert_jobs(settings::json, ends, payloads);
    END IF;
    xact := CASE WHEN in_outbox THEN pg_current_xact_id_if_assigned()::text END;
END $$;

-- Stores a lone job that has no unique key and no order key, and answers as enqueue() does. Someone is waiting for
-- it, and setting up the plans of enqueue() would be most of its cost.
CREATE FUNCTION queuety.enqueue_one(settings text, payload text, in_outbox boolean, OUT job bigint, OUT xact text)
LANGUAGE plpgsql AS $$
DECLARE
    s queuety.settings := json_populate_record(NULL::queuety.settings, settings::json);
    sent text := CASE WHEN in_outbox THEN concat(queuety.commit_durably(), queuety.use_outbox()) END;
BEGIN
    job := queuety.insert_job(s, payload, NULL, 0);
    sent := queuety.notify(
        'workers', 'due',
        '[' || queuety.head(s.queue, s.priority, coalesce(s.tenant, ''), queuety.start_time(s), job) || ']');
    xact := CASE WHEN in_outbox THEN pg_current_xact_id()::text END;
END $$;
