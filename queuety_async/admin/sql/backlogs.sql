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

-- Up to `most` of the lines at a gate.
CREATE FUNCTION queuety.some_lines(at_gate bigint, most int) RETURNS queuety.lines[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
AS $$
BEGIN
    RETURN ARRAY(SELECT l FROM queuety.lines l WHERE gate = at_gate LIMIT most);
END $$;

-- Those of these lines that have waiters, with their number and their total cost.
CREATE FUNCTION queuety.measure_each(few queuety.lines[]) RETURNS TABLE (l queuety.lines, waiters float8, cost float8)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    measured record;
BEGIN
    FOREACH l IN ARRAY few LOOP
        measured := queuety.measure_line(l, 9223372036854775807, 1 + 1000 / (cardinality(few) + 10));
        waiters := measured.jobs + (l.caller IS NOT NULL)::int;
        cost := waiters * measured.each_costs;
        IF waiters > 0 THEN RETURN NEXT; END IF;
    END LOOP;
END $$;

-- All the lines at a gate. If there are too many to look into each, they are counted in one pass, and a line's first
-- job stands for the rest. It is inlined, and its callers switch nested loops off, since the statistics may be old.
CREATE FUNCTION queuety.measure_lines(at_gate bigint) RETURNS TABLE (
    id bigint, priority smallint, tenant text, state text, first_job bigint, waiters float8, cost float8
) LANGUAGE sql STABLE AS $$
    WITH first AS MATERIALIZED (
        SELECT lines, cardinality(lines) < 500 AS are_all FROM queuety.some_lines(at_gate, 500) lines
    )
    SELECT (l).id, (l).priority, (l).tenant, (l).state, (l).first_job, waiters, cost
    FROM queuety.measure_each((SELECT CASE WHEN are_all THEN lines ELSE '{}' END FROM first))
    UNION ALL
    SELECT id, priority, tenant, state, first_job, coalesce(jobs, 1), coalesce(jobs, 1) * queuety.cost_of(l)
    FROM queuety.lines l LEFT JOIN queuety.count_lines() c ON c.line = l.id
    WHERE NOT (SELECT are_all FROM first) AND gate = at_gate AND coalesce(jobs, caller) IS NOT NULL
$$;

-- When the starts in a gate's window will leave it, as up to 100 pairs of the seconds from now and an amount.
CREATE FUNCTION queuety.coming_room(at_gate bigint, clock float8) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(json_build_array(at - clock, amount) ORDER BY at), '[]') FROM (
        SELECT max(expires_at) AS at, sum(amount) AS amount FROM queuety.find_gate(at_gate), queuety.charges
        WHERE gate = at_gate AND expires_at > clock GROUP BY ceil(100 * (expires_at - clock) / (g).span)) steps
$$;

-- The Backlog at a gate, as admin/estimates.py has it, from up to `most` of its lines.
CREATE FUNCTION queuety.describe_backlog(at_gate bigint, most int) RETURNS text
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN json_build_object(
        'coming_room', queuety.coming_room(at_gate, queuety.seconds(now())),
        'classes', ARRAY(SELECT c FROM (
            SELECT (l).queue, (l).name, sum(waiters)::bigint AS waiters, sum(cost) AS cost,
                   bool_or((l).state = 'shelved') AS is_shelved,
                   max(CASE WHEN cardinality((l).gates) = 1 THEN 0
                            ELSE queuety.time_at_other_limits(l, waiters::bigint) END) AS elsewhere
            FROM queuety.measure_each(queuety.some_lines(at_gate, most)) GROUP BY 1, 2) c));
END $$;

-- The tenants that have the most waiters at a gate, with the totals of all. Callers outside any job take their turns
-- under a name that starts with a control character.
CREATE FUNCTION queuety.waiters_by_tenant(at_gate bigint, most int) RETURNS TABLE (
    tenant text, waiters bigint, callers bigint, first_job bigint, tenant_count bigint, total bigint
) LANGUAGE sql STABLE SET enable_nestloop = off SET work_mem = '64MB' SET jit = off AS $$
    WITH tenants AS MATERIALIZED (
        SELECT tenant COLLATE "C", sum(waiters) AS waiters, count(*) - count(first_job) AS callers,
               min(first_job) AS first_job
        FROM queuety.measure_lines(at_gate) GROUP BY 1
    )
    SELECT CASE WHEN tenant >= ' ' THEN tenant END, waiters::bigint, callers, first_job,
           (SELECT count(*) FROM tenants), (SELECT sum(waiters) FROM tenants)::bigint
    FROM (SELECT * FROM tenants ORDER BY waiters DESC, tenant LIMIT most) first
$$;

-- The cost that will be served at a line's gate until its first `jobs`, which cost `their_cost`, have been; about how
-- many waiters that is; and how many wait there in all. Higher priorities go first. Within one, tenants take turns by
-- cost, and so do a tenant's lines. A shelved line is out of the way.
CREATE FUNCTION queuety.served_with(
    mine queuety.lines, jobs bigint, their_cost float8, OUT waiters float8, OUT cost float8, OUT total bigint
) LANGUAGE sql STABLE SET enable_seqscan = on SET enable_nestloop = off SET work_mem = '64MB' SET jit = off AS $$
    WITH tenants AS MATERIALIZED (
        SELECT CASE WHEN id <> mine.id AND state <> 'shelved' THEN priority - mine.priority::int END AS lead,
               tenant COLLATE "C", sum(waiters) AS waiters, sum(cost) AS cost, sum(least(cost, their_cost)) AS beside
        FROM queuety.measure_lines(mine.gate) GROUP BY 1, 2
    ), served AS (
        SELECT waiters, waiters / nullif(cost, 0) AS per_cost, CASE
            WHEN lead > 0 THEN cost WHEN lead = 0 AND tenant = mine.tenant THEN beside
            WHEN lead = 0 THEN least(cost, their_cost + coalesce((
                SELECT beside FROM tenants WHERE lead = 0 AND tenant = mine.tenant), 0)) END AS cost
        FROM tenants
    )
    SELECT jobs + coalesce(sum(cost * per_cost), 0), their_cost + coalesce(sum(cost), 0), sum(waiters)::bigint
    FROM served
$$;

-- If a job waits at a limit: its gate, all who wait there, and the Demand of admin/estimates.py that ends with the job.
CREATE FUNCTION queuety.place_in_line(job bigint)
RETURNS TABLE (gate bigint, total bigint, waiters float8, cost float8, elsewhere float8, is_shelved boolean)
LANGUAGE sql STABLE SET enable_seqscan = off SET jit = off AS $$
    SELECT (l).gate, s.total, s.waiters, s.cost, queuety.time_at_other_limits(l, jobs), (l).state = 'shelved'
    FROM queuety.live j, queuety.find_line(j.line), queuety.measure_line(l, j.id, 1000),
         queuety.served_with(l, jobs, jobs * each_costs) s
    WHERE j.id = job AND (j.place = 'line') IS true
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
