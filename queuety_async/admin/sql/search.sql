-- Which names and queues occur in each block of 4,096 ids of history. A search reads only those blocks.
-- An index on history would cost every job a write; this costs one look-up per batch of jobs.
-- It has no unique key, since a duplicate is harmless, and a conflict would make one worker wait for another.
CREATE FUNCTION queuety.note_blocks() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    INSERT INTO queuety.blocks
    SELECT * FROM (SELECT DISTINCT id >> 12 AS block, name, queue FROM finished) f
    WHERE (SELECT true FROM queuety.blocks b
           WHERE b.block = f.block AND b.name = f.name AND b.queue = f.queue LIMIT 1) IS NULL;
    RETURN NULL;
END $$;

-- A block is forgotten once it is empty and a later one is in use, so that no job can be finishing into it.
CREATE FUNCTION queuety.forget_blocks() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM queuety.blocks WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.blocks WHERE block = ANY (ARRAY(
            SELECT block FROM (SELECT DISTINCT id >> 12 AS block FROM forgotten) f
            WHERE block < (SELECT max(block) FROM queuety.blocks)
              AND (SELECT min(id) FROM queuety.history WHERE id >= f.block << 12) >> 12 IS DISTINCT FROM block
              AND (SELECT min(id) FROM queuety.live WHERE id >= f.block << 12) >> 12 IS DISTINCT FROM block))
        FOR UPDATE SKIP LOCKED));
    RETURN NULL;
END $$;

-- In a filter, null means any.
CREATE FUNCTION queuety.passes(status text, queue text, name text, of_status text, of_queue text, of_name text)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (of_status IS NULL OR status = of_status) AND (of_queue IS NULL OR queue = of_queue)
       AND (of_name IS NULL OR name = of_name)
$$;

-- For few matches, reading the table through is faster than walking its index, and spares the workers' cache.
CREATE FUNCTION queuety.sift_live(
    of_status text, of_queue text, of_name text, cutoff timestamptz, above bigint, below bigint, wanted int
) RETURNS bigint[] LANGUAGE plpgsql STABLE SET enable_seqscan = on SET enable_sort = on AS $$
BEGIN
    RETURN ARRAY(
        SELECT id FROM queuety.live
        WHERE queuety.passes(status, queue, name, of_status, of_queue, of_name)
          AND id > above AND id < below AND created_at < cutoff
        ORDER BY -id LIMIT wanted);
END $$;

-- The newest jobs below an id that pass a filter.
CREATE FUNCTION queuety.find_jobs(
    of_status text, of_queue text, of_name text, older_than float8, below bigint, wanted int, OUT ids bigint[]
) LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET enable_seqscan = off
SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    is_live boolean := of_status IN ('pending', 'waiting', 'processing');
    cutoff timestamptz := coalesce(queuety.after(-older_than), 'infinity');
    span record;
    unfinished bigint[];
BEGIN
    ids := '{}';
    IF is_live IS NOT true THEN
        FOR span IN
            SELECT 0 AS low, below AS high WHERE of_queue IS NULL AND of_name IS NULL
            UNION ALL
            (SELECT block << 12, least((block + 1) << 12, below) FROM queuety.blocks
             WHERE block <= below >> 12 AND coalesce(of_queue, of_name) IS NOT NULL
               AND queuety.passes(NULL, queue, name, NULL, of_queue, of_name)
             GROUP BY block ORDER BY block DESC)
        LOOP
            ids := ids || ARRAY(
                SELECT id FROM queuety.history
                WHERE queuety.passes(status, queue, name, of_status, of_queue, of_name)
                  AND id >= span.low AND id < span.high AND finished_at < cutoff
                ORDER BY id DESC LIMIT wanted - cardinality(ids));
            EXIT WHEN cardinality(ids) = wanted;
        END LOOP;
    END IF;
    IF is_live IS NOT false THEN
        unfinished := ARRAY(
            SELECT id FROM (SELECT * FROM queuety.live WHERE id < below ORDER BY id DESC LIMIT 20000 + wanted) newest
            WHERE queuety.passes(status, queue, name, of_status, of_queue, of_name) AND created_at < cutoff
            ORDER BY id DESC LIMIT wanted);
        IF cardinality(unfinished) < wanted THEN
            unfinished := queuety.sift_live(
                of_status, of_queue, of_name, cutoff, coalesce(ids[wanted], 0), below, wanted);
        END IF;
    END IF;
    ids := ARRAY(SELECT unnest(ids || unfinished) ORDER BY 1 DESC LIMIT wanted);
END $$;
