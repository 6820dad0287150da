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

-- The default compression, pglz, costs more time than it saves. lz4 saves time, but not every server has it.
DO $$
BEGIN
    ALTER TABLE queuety.large_payloads ALTER payload SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    ALTER TABLE queuety.large_payloads ALTER payload SET STORAGE EXTERNAL;
END $$;
