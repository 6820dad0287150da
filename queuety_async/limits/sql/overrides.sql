-- An operator's override may be lower than the cost of what already waits, which would then block its gate for ever.

-- Where that is so of the front line, all that can never fit is sent to ask again, and is told why. A caller's line is
-- made to cost nothing, since one that is granted less than it needs also asks again.
CREATE FUNCTION queuety.evict_oversized(at_gates bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    blocked record;
    ids bigint[];
BEGIN
    FOR blocked IN
        SELECT (g).id, (g).override FROM unnest(at_gates) w(id), queuety.find_gate(w.id)
        WHERE CASE WHEN (g).override IS NOT NULL
                   THEN (SELECT queuety.cost_of(front) > (g).override FROM queuety.front_line(w.id)) END
    LOOP
        UPDATE queuety.lines l SET costs[array_position(gates, gate)] = 0
        WHERE gate = blocked.id AND state <> 'shelved' AND caller IS NOT NULL AND queuety.cost_of(l) > blocked.override;

        ids := ARRAY(SELECT id FROM queuety.lines WHERE gate = blocked.id AND state <> 'shelved');
        PERFORM queuety.release(ARRAY(
            SELECT j.id FROM unnest(ids) w(id), queuety.find_line(w.id), LATERAL (
                SELECT id FROM queuety.live
                WHERE place = 'line' AND (line, id) >= (w.id, (l).first_job) AND line <= w.id
                  AND costs[array_position((l).gates, (l).gate)] > blocked.override
                ORDER BY line, id LIMIT 1000 FOR UPDATE SKIP LOCKED) j
            LIMIT 1000), 'line');
        PERFORM queuety.trim_lines(ids);
    END LOOP;
END $$;
