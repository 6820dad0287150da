-- What waits at limits and in queues, and what is ahead of a job there. admin/estimates.py turns these into times.
-- Jobs are counted in the indexes alone, so that the workers' rows stay in the cache.

CREATE FUNCTION queuety.count_lines() RETURNS TABLE (line bigint, jobs bigint)
LANGUAGE sql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashagg = off SET jit = off AS $$
    SELECT line, count(*) FROM queuety.live WHERE place = 'line' GROUP BY line
$$;

-- How many jobs a line has up to this id, and what its first few cost on average at the gate where it waits.
CREATE FUNCTION queuety.measure_line(
    l queuety.lines, last_job bigint, sample int, OUT jobs bigint, OUT each_costs float8
) LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_bitmapscan = off AS $$
BEGIN
    SELECT count(*) INTO jobs FROM queuety.live WHERE place = 'line' AND line = l.id AND id + 0 <= last_job;
    SELECT coalesce(avg(coalesce(costs[array_position(l.gates, l.gate)], 1)), queuety.cost_of(l))
    INTO each_costs FROM (
        SELECT costs FROM queuety.live WHERE place = 'line' AND (line, id) >= (l.id, 0) AND line <= l.id
        ORDER BY line, id LIMIT least(jobs, sample)) first;
END $$;

-- The least time in which a line's other rate limits could let this many of its jobs through.
CREATE FUNCTION queuety.time_at_other_limits(l queuety.lines, jobs bigint) RETURNS float8 LANGUAGE sql STABLE AS $$
    SELECT greatest(max(floor((jobs * coalesce(n.cost, 1) - 1) / coalesce((g).rate, (g).override, n.capacity))
                        * (queuety.need_at(l, n.gate, 0)).span), 0)
    FROM unnest(l.gates, l.capacities, l.costs) n(gate, capacity, cost)
    LEFT JOIN LATERAL queuety.find_gate(n.gate) ON true WHERE n.gate <> l.gate
$$;

-- A line, with the number of its waiters, their total cost, and their time_at_other_limits().
CREATE TYPE queuety.measured_line AS (
    id bigint, gate bigint, priority smallint, tenant text COLLATE "C", queue text COLLATE "C", name text COLLATE "C",
    first_job bigint, is_shelved boolean, waiters bigint, cost float8, elsewhere float8
);

-- The lines at these gates, all counted in one pass. A line's first job stands for the rest.
CREATE FUNCTION queuety.measure_many_lines(at_gates bigint[]) RETURNS SETOF queuety.measured_line
LANGUAGE sql STABLE SET enable_nestloop = off AS $$
    SELECT id, gate, priority, tenant, queue, name, first_job, state = 'shelved', coalesce(jobs, 1),
           coalesce(jobs, 1) * queuety.cost_of(l)::float8, 0::float8
    FROM queuety.lines l LEFT JOIN queuety.count_lines() c ON c.line = l.id
    WHERE gate IN (SELECT unnest(at_gates)) AND coalesce(jobs, caller) IS NOT NULL
$$;

-- The lines at these gates. Each is looked into, unless there are too many for that.
CREATE FUNCTION queuety.measure_lines(at_gates bigint[]) RETURNS SETOF queuety.measured_line
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    few queuety.lines[] := ARRAY(SELECT l FROM queuety.lines l WHERE gate = ANY (at_gates) LIMIT 1000);
BEGIN
    IF cardinality(few) = 1000 THEN
        RETURN QUERY SELECT * FROM queuety.measure_many_lines(at_gates);
        RETURN;
    END IF;
    RETURN QUERY
    SELECT id, gate, priority, tenant, queue, name, first_job, state = 'shelved', n, n * each_costs,
           CASE WHEN cardinality(gates) > 1 THEN queuety.time_at_other_limits(l, n) ELSE 0 END
    FROM unnest(few) l, queuety.measure_line(l, 9223372036854775807, 1 + 5000 / (cardinality(few) + 10)),
         LATERAL (SELECT jobs + (caller IS NOT NULL)::int) waiters(n)
    WHERE n > 0;
END $$;

-- When the starts in a gate's window will leave it, as up to 100 pairs of the seconds from now and an amount.
CREATE FUNCTION queuety.coming_room(at_gate bigint, clock float8) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(json_build_array(at - clock, amount) ORDER BY at), '[]') FROM (
        SELECT max(expires_at) AS at, sum(amount) AS amount FROM queuety.find_gate(at_gate), queuety.charges
        WHERE gate = at_gate AND expires_at > clock GROUP BY ceil(100 * (expires_at - clock) / (g).span)) steps
$$;

-- A JSON object with the Backlog, of admin/estimates.py, for each of these gates that has waiters.
-- The tenants that have the most are listed, up to `most_tenants`.
CREATE FUNCTION queuety.describe_backlogs(at_gates bigint[], most_tenants int) RETURNS text
LANGUAGE sql STABLE SET work_mem = '64MB' SET jit = off AS $$
    WITH measured AS MATERIALIZED (
        SELECT * FROM queuety.measure_lines(at_gates)
    ), classes AS (
        SELECT gate, queue, name, sum(waiters) AS waiters, sum(cost) AS cost, bool_or(is_shelved) AS is_shelved,
               max(elsewhere) AS elsewhere
        FROM measured GROUP BY 1, 2, 3
    ), tenants AS MATERIALIZED (
        -- Callers outside any job take their turns under a name that starts with a control character.
        SELECT gate, CASE WHEN tenant >= ' ' THEN tenant END AS tenant, sum(waiters::float8)::bigint AS waiters,
               min(first_job) AS first_job, count(*) FILTER (WHERE name IS NULL) AS callers
        FROM measured WHERE most_tenants > 0 GROUP BY gate, measured.tenant
    )
    SELECT coalesce(json_object_agg(gate, backlog), '{}')::text FROM (
        SELECT gate, json_build_object(
            'classes', json_agg(classes), 'coming_room', queuety.coming_room(gate, queuety.seconds(now())),
            'tenant_count', (SELECT count(*) FROM tenants WHERE gate = classes.gate),
            'tenants', ARRAY(SELECT t FROM tenants t WHERE gate = classes.gate
                             ORDER BY waiters DESC, tenant, callers LIMIT most_tenants)) AS backlog
        FROM classes GROUP BY gate) backlogs
$$;

-- For a job that waits at a limit: the cost that will be served there up to and including its own, about how many
-- waiters that is, and the time that its other limits need. Higher priorities go first. Within its own, tenants take
-- turns by cost, and so do its tenant's lines. A shelved line is out of the way.
CREATE FUNCTION queuety.place_in_line(job bigint)
RETURNS TABLE (gate bigint, is_shelved boolean, waiters float8, cost float8, elsewhere float8)
LANGUAGE sql STABLE SET work_mem = '64MB' SET jit = off AS $$
    WITH mine AS MATERIALIZED (
        SELECT l, jobs, jobs * each_costs AS cost
        FROM queuety.live j, queuety.find_line(j.line), queuety.measure_line(l, j.id, 1000)
        WHERE j.id = job AND (j.place = 'line') IS true
    ), others AS MATERIALIZED (
        SELECT m.priority > (l).priority AS is_above, m.priority = (l).priority AND m.tenant = (l).tenant AS is_sibling,
               m.tenant, m.waiters, m.cost
        FROM mine, queuety.measure_lines(ARRAY[(l).gate]) m
        WHERE m.id <> (l).id AND m.priority >= (l).priority AND NOT m.is_shelved
    ), siblings AS MATERIALIZED (
        SELECT jobs + coalesce(sum(o.waiters * least(mine.cost / nullif(o.cost, 0), 1)), 0) AS waiters,
               mine.cost + coalesce(sum(least(o.cost, mine.cost)) FILTER (WHERE is_sibling), 0) AS cost
        FROM mine LEFT JOIN others o ON is_sibling GROUP BY jobs, mine.cost
    ), rest AS (
        SELECT sum(t.waiters * share) AS waiters, sum(t.cost * share) AS cost
        FROM (SELECT is_above, sum(waiters::float8) AS waiters, sum(cost) AS cost FROM others
              WHERE NOT is_sibling GROUP BY is_above, tenant) t, siblings s,
             LATERAL (SELECT CASE WHEN is_above THEN 1 ELSE least(s.cost / nullif(t.cost, 0), 1) END) served(share)
    )
    SELECT (l).gate, (l).state = 'shelved', s.waiters + coalesce(rest.waiters, 0), s.cost + coalesce(rest.cost, 0),
           queuety.time_at_other_limits(l, jobs)
    FROM mine, siblings s, rest
$$;

-- How many due or running jobs of its queue are ahead of a pending job. Within a priority, tenants take turns.
CREATE FUNCTION queuety.place_in_queue(job bigint) RETURNS bigint
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashagg = off SET jit = off
AS $$
DECLARE
    j record;
    earlier bigint;
BEGIN
    SELECT queue, priority, tenant, run_at INTO j FROM queuety.live WHERE id = job;
    SELECT count(*) INTO earlier FROM queuety.live
    WHERE place = 'lane' AND (queue, priority, tenant) = (j.queue, j.priority, j.tenant)
      AND (run_at, id) < (j.run_at, job);
    RETURN earlier + (
        SELECT coalesce(sum(CASE WHEN priority > j.priority THEN n ELSE least(n, earlier + 1) END), 0) FROM (
            SELECT priority, count(*) AS n FROM queuety.live
            WHERE place = 'lane' AND queue = j.queue AND run_at <= now() AND priority >= j.priority
              AND (priority, tenant) <> (j.priority, j.tenant) GROUP BY priority, tenant) lanes);
END $$;

-- For how many seconds the latest jobs of a class ran, on average. It reads no more than three blocks of history.
CREATE FUNCTION queuety.run_time_of(job_name text) RETURNS float8
LANGUAGE sql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
    SELECT avg(seconds) FROM (
        SELECT seconds FROM (
            SELECT DISTINCT block FROM queuety.blocks WHERE name = job_name ORDER BY block DESC LIMIT 3) b, LATERAL (
            SELECT queuety.seconds(finished_at) - queuety.seconds(started_at) AS seconds FROM queuety.history
            WHERE id >= block << 12 AND id < (block + 1) << 12 AND name = job_name AND status = 'completed'
            ORDER BY id DESC LIMIT 50) h
        LIMIT 50) latest
$$;

-- One page of the in_order keys that a buried job blocks, the oldest such job first, or only the key that is given.
CREATE FUNCTION queuety.blocked_keys(of_key text, most int, skip int) RETURNS TABLE (
    key text, job bigint, name text, error text, since timestamptz, waiters bigint, total bigint
) LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET work_mem = '64MB' SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT page.key, h.id, h.name,
           left(coalesce((h.errors -> -1 ->> 'type') || coalesce(': ' || nullif(h.errors -> -1 ->> 'message', ''), ''),
                         h.reason), 200),
           h.finished_at, (SELECT count(*) FROM queuety.live WHERE order_key = page.key), page.total
    FROM (SELECT k.key, k.head, count(*) OVER () AS total FROM queuety.order_keys k
          WHERE (of_key IS NULL OR k.key = of_key)
            AND k.head IN (SELECT b.id FROM queuety.history b WHERE b.status = 'buried')
          ORDER BY k.head LIMIT most OFFSET skip) page,
         LATERAL (SELECT * FROM queuety.history WHERE id = page.head LIMIT 1) h
    ORDER BY h.id;
END $$;
