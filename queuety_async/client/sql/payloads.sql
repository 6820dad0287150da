-- Payloads. A small one is in its job's row. For a large one that column is null, and it is in large_payloads.

-- From about this size, PostgreSQL would move it out of the row anyway.
CREATE FUNCTION queuety.is_large(payload text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT octet_length(payload) > 1800 $$;

-- What goes in the job's row.
CREATE FUNCTION queuety.unless_large(payload text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT CASE WHEN NOT queuety.is_large(payload) THEN payload END $$;

-- A job's large payload, unless it is over max_bytes. This is a function, and no subquery, so that a statement that
-- meets no large payload does not open the table.
CREATE FUNCTION queuety.large_payload(of_job bigint, max_bytes int DEFAULT NULL) RETURNS text
LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$
BEGIN
    RETURN (SELECT payload FROM queuety.large_payloads
            WHERE job = of_job AND (octet_length(payload) > max_bytes) IS NOT TRUE);
END $$;

-- A job's payload, given the id and the payload in its row.
CREATE FUNCTION queuety.payload_of(job bigint, payload text) RETURNS text
LANGUAGE sql STABLE AS $$ SELECT coalesce(payload, queuety.large_payload(job)) $$;

-- Follows a change of the payload in a job's row. The old payload and the new may each be large or small.
CREATE FUNCTION queuety.replace_large_payload(of_job bigint, new_payload text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM queuety.large_payloads WHERE job = of_job;
    INSERT INTO queuety.large_payloads SELECT of_job, new_payload WHERE queuety.is_large(new_payload);
END $$;

-- Of these jobs, which have left history, those that have not gone back to live lose their large payloads.
CREATE FUNCTION queuety.forget_payloads(jobs bigint[]) RETURNS void
LANGUAGE plpgsql STRICT SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM queuety.large_payloads
    WHERE job = ANY (jobs) AND (SELECT payload IS NULL FROM queuety.live WHERE id = job) IS NOT TRUE;
END $$;
