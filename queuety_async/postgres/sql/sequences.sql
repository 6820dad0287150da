-- Logical replication and some restores copy rows but not sequences, which then hand out ids that are in use.

CREATE FUNCTION queuety.is_sequence_behind(owner regclass, highest bigint) RETURNS boolean LANGUAGE sql AS $$
    SELECT coalesce(pg_sequence_last_value(pg_get_serial_sequence(owner::text, 'id')::regclass), 0) < highest
$$;

-- Moves every sequence past the ids in use, and returns null. If unfinished jobs already have the ids of finished
-- ones, it changes nothing, and returns some of those. It runs as its owner, since roles need no rights on sequences.
CREATE FUNCTION queuety.repair_sequences(OUT reused bigint[])
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    owner regclass;
    highest bigint;
BEGIN
    FOR owner, highest IN
        SELECT 'queuety.live'::regclass, greatest((SELECT max(id) FROM queuety.live),
                                                  (SELECT max(id) FROM queuety.history),
                                                  (SELECT max(last_job) FROM queuety.flow_spans))
        UNION ALL SELECT 'queuety.flows'::regclass, max(id) FROM queuety.flows
        UNION ALL SELECT 'queuety.job_counts'::regclass, max(id) FROM queuety.job_counts
        UNION ALL SELECT 'queuety.workers'::regclass, max(id) FROM queuety.workers
    LOOP
        CONTINUE WHEN queuety.is_sequence_behind(owner, highest) IS NOT true
            OR current_setting('transaction_read_only')::boolean;
        PERFORM pg_advisory_xact_lock(queuety.lock_space('queuety.migrations'), 0);
        reused := nullif(ARRAY(SELECT id FROM queuety.live JOIN queuety.history USING (id) ORDER BY id LIMIT 5), '{}');
        EXIT WHEN reused IS NOT NULL;
        PERFORM setval(name, greatest(highest, nextval(name)))
        FROM pg_get_serial_sequence(owner::text, 'id') name WHERE queuety.is_sequence_behind(owner, highest);
    END LOOP;
END $$;
