-- A large payload gets a table of its own, where it stays while its job moves between live and history.
-- PostgreSQL would otherwise copy it with the job's row, and delete the original.

-- A job whose payload is null has a row in large_payloads.
ALTER TABLE queuety.live ALTER payload DROP NOT NULL;
ALTER TABLE queuety.history ALTER payload DROP NOT NULL;

-- A payload that fits in a page stays in its row.
CREATE TABLE queuety.large_payloads (
    job bigint PRIMARY KEY,
    payload text NOT NULL
) WITH (toast_tuple_target = 8160);

-- These columns hold users' data, of any size. The default compression, pglz, costs more time than it saves.
-- lz4 costs about what it saves, and halves what is written, but not every server has it.
DO $$
DECLARE
    place record;
    has_lz4 boolean := (SELECT 'lz4' = ANY (enumvals) FROM pg_settings WHERE name = 'default_toast_compression');
BEGIN
    FOR place IN VALUES
        (CAST('queuety.large_payloads' AS regclass), 'payload'), ('queuety.history', 'result'),
        ('queuety.steps', 'result'), ('queuety.children', 'result'), ('queuety.signals', 'value')
    LOOP
        EXECUTE concat('ALTER TABLE ', place.column1, ' ALTER ', place.column2, ' SET ', CASE
            WHEN has_lz4 THEN concat('COMPRESSION lz4, ALTER ', place.column2, ' SET STORAGE EXTENDED')
            ELSE 'STORAGE EXTERNAL' END);
    END LOOP;
END $$;
