-- Jobs that wait for other jobs: releasing them, and the order of the jobs that share an in_order key.

-- A job that has lost its worker twice in a row is a suspect, and a worker runs only one of those at a time.
CREATE FUNCTION queuety.is_suspect(losses int) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$ SELECT losses >= 2 $$;

CREATE FUNCTION queuety.pending_place(losses int) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT CASE WHEN queuety.is_suspect(losses) THEN 'suspects' ELSE 'lane' END $$;

-- Where a waiting job goes when it is let go. One that its chain lets go of may have to wait for its order key next.
CREATE FUNCTION queuety.place_after(place text, order_key text, losses int) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN place = 'chain' AND order_key IS NOT NULL THEN 'order' ELSE queuety.pending_place(losses) END
$$;

-- Lets go of those of these jobs that wait in this place. Those that become pending are due from now on, unless they
-- had been due before they waited.
CREATE FUNCTION queuety.release(ids bigint[], from_place text, OUT released bigint[]) LANGUAGE plpgsql AS $$
DECLARE
    heads text[];
    ordered bigint[];
BEGIN
    WITH moved AS (
        UPDATE queuety.live j
        SET place = queuety.place_after(place, order_key, losses),
            status = queuety.status_in(queuety.place_after(place, order_key, losses)),
            run_at = CASE WHEN from_place = 'line' THEN run_at ELSE greatest(run_at, statement_timestamp()) END,
            reason = NULL
        WHERE j.id = ANY (ids) AND (j.place = from_place) IS TRUE
        RETURNING j.id, j.queue, j.priority, j.tenant, j.run_at, j.place
    )
    SELECT ARRAY(SELECT id FROM moved), ARRAY(SELECT id FROM moved WHERE place = 'order'),
           ARRAY(SELECT queuety.head(queue, priority, tenant, min(run_at), min(id))
                 FROM moved WHERE place = 'lane' GROUP BY queue, priority, tenant)
    INTO released, ordered, heads;
    PERFORM queuety.notify_all('due', heads);
    IF ordered <> '{}' THEN
        PERFORM queuety.announce(ordered);
    END IF;
END $$;

-- Leaves word in the outbox, for advance_order() to be called after this transaction commits.
CREATE FUNCTION queuety.advance_order_later(keys text[], ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO queuety.outbox (audience, topic, order_key, data)
    SELECT 'workers', 'order', key, min(id) FROM unnest(keys, ids) j(key, id) GROUP BY key;
END $$;

-- The oldest unfinished job of a key. The search starts past the key's dead rows, unless the outbox has word of an
-- earlier job.
CREATE FUNCTION queuety.first_in_order(of_key text, first_job bigint) RETURNS TABLE (id bigint, place text)
LANGUAGE sql STABLE AS $$
    SELECT id, place FROM queuety.live
    WHERE order_key <= of_key AND (order_key, id) >= (
        of_key, least(first_job, (SELECT min(data::bigint) FROM queuety.outbox o WHERE o.order_key = of_key)))
    ORDER BY order_key, id LIMIT 1
$$;

-- Call this whenever jobs with these keys and ids have been stored or have ended. Each key whose turn is free gives
-- it to its first job. A caller's transaction only leaves word, since it must not keep a key's row locked.
-- The jobs in `done` are known to have ended without a burial, which spares looking them up.
CREATE FUNCTION queuety.advance_order(keys text[], ids bigint[], done bigint[] DEFAULT '{}') RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    IF queuety.is_using_outbox() THEN
        PERFORM queuety.advance_order_later(keys, ids);
        RETURN;
    END IF;
    -- This locks each key's row, so that the next statement sees what those who held it have committed.
    INSERT INTO queuety.order_keys AS k (key, first_job)
    SELECT key, min(id) FROM unnest(keys, ids) j(key, id) GROUP BY key ORDER BY key COLLATE "C"
    ON CONFLICT (key) DO UPDATE SET first_job = excluded.first_job WHERE excluded.first_job < k.first_job;
    PERFORM queuety.pass_turns(keys, done);
END $$;

-- A key's turn is free unless the job that has it is still under way, or is buried and blocks the key.
-- A key with no job left loses its row. The caller has locked the keys' rows.
CREATE FUNCTION queuety.pass_turns(keys text[], done bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    heads bigint[];
    busy_keys text[];
    busy_jobs bigint[];
BEGIN
    WITH free AS MATERIALIZED (
        SELECT k.ctid AS address, k.key, first.id, first.place = 'order' AS is_ready,
               (SELECT id FROM queuety.live WHERE id = first.id AND place = 'order' FOR UPDATE SKIP LOCKED) AS head
        FROM queuety.order_keys k LEFT JOIN LATERAL queuety.first_in_order(k.key, k.first_job) first ON true
        WHERE k.key = ANY (keys) AND coalesce(
            nullif(k.head IN (SELECT unnest(done)), false),
            (SELECT place = 'order' FROM queuety.live WHERE id = k.head),
            (SELECT NOT (status = 'buried' AND block_on_burial) FROM queuety.history WHERE id = k.head), true)
    ), idle AS (
        DELETE FROM queuety.order_keys k USING free WHERE k.ctid = address AND free.id IS NULL
    ), turned AS (
        UPDATE queuety.order_keys k SET head = free.head, first_job = free.id
        FROM free WHERE k.ctid = address AND free.id IS NOT NULL
    )
    SELECT array_agg(head) FILTER (WHERE head IS NOT NULL), array_agg(key) FILTER (WHERE is_ready AND head IS NULL),
           array_agg(id) FILTER (WHERE is_ready AND head IS NULL)
    INTO heads, busy_keys, busy_jobs FROM free;

    IF heads IS NOT NULL THEN
        PERFORM queuety.release(heads, 'order');
    END IF;
    -- Another transaction has locked these first jobs, and may yet leave them as they are.
    IF busy_keys IS NOT NULL THEN
        PERFORM queuety.advance_order_later(busy_keys, busy_jobs);
    END IF;
END $$;
