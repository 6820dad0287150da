-- What a job's ending means for the later jobs of its chain.

CREATE FUNCTION queuety.chain_reason(chain bigint) RETURNS text
LANGUAGE sql STABLE AS $$ SELECT format('waits for the job before it in chain %s', chain) $$;

-- Locks and returns the jobs that a chain holds back behind this one.
CREATE FUNCTION queuety.lock_later_jobs(chain bigint, job bigint) RETURNS bigint[] LANGUAGE sql AS $$
    SELECT ARRAY(
        SELECT j.id FROM (SELECT * FROM queuety.flow_spans WHERE flow = chain ORDER BY last_job) s, LATERAL (
            SELECT id FROM queuety.live
            WHERE id BETWEEN greatest(s.first_job, job + 1) AND s.last_job AND place = 'chain'
            ORDER BY id FOR UPDATE) j)
$$;

CREATE FUNCTION queuety.advance_chain(e queuety.flow_event) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    cause text := format('job %s, earlier in chain %s, was %s', e.first_job, e.flow, e.status);
    later bigint[];
BEGIN
    IF e.change = 'ended' AND e.status = 'completed' THEN
        PERFORM queuety.release(ARRAY(
            SELECT greatest(first_job, e.last_job + 1) FROM queuety.flow_spans
            WHERE flow = e.flow AND last_job > e.last_job ORDER BY last_job LIMIT 1), 'chain');
    ELSIF e.change = 'ended' AND e.status <> 'buried' THEN
        PERFORM queuety.cancel(queuety.lock_later_jobs(e.flow, e.first_job), cause);
    ELSIF e.change = 'deleted' AND e.status = 'buried' THEN
        PERFORM queuety.cancel(queuety.lock_later_jobs(e.flow, e.first_job), cause || ' and deleted');
    ELSIF e.status = 'buried' THEN
        later := queuety.lock_later_jobs(e.flow, e.first_job);
        UPDATE queuety.live
        SET reason = CASE e.change WHEN 'retried' THEN queuety.chain_reason(e.flow)
                                   ELSE cause || ': retry it for the chain to go on' END
        WHERE id = ANY (later);
    END IF;
END $$;
