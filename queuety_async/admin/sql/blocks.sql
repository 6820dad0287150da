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
