-- A search goes down the ids, one short statement for each stretch, so it can stop at any point and never holds an old
-- snapshot. A stretch is read from `live` and `history` together, so a job that moves between them is seen once.

-- No job that finished before a moment has an id as high as this, since ids rise with the time of dispatch.
CREATE FUNCTION queuety.first_id_after(moment timestamptz, INOUT high bigint) LANGUAGE plpgsql STABLE AS $$
DECLARE
    low bigint := 0;
    middle bigint;
    job record;
BEGIN
    WHILE high - low > 1000 LOOP
        middle := low + (high - low) / 2;
        SELECT id, created_at INTO job FROM queuety.history WHERE id >= middle ORDER BY id LIMIT 1;
        IF NOT FOUND OR job.created_at > moment + interval '10 seconds' THEN high := middle; ELSE low := middle; END IF;
    END LOOP;
END $$;

-- The ids below `below` that may have finished within a filter's times. If few jobs did, it names their blocks.
CREATE FUNCTION queuety.ids_in_period(f queuety.job_filter, below bigint, OUT ids int8multirange)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    since timestamptz := coalesce(f.since, '-infinity');
    until timestamptz := coalesce(f.until, 'infinity');
    few CONSTANT int := 20000;
    seen bigint;
BEGIN
    IF (SELECT true FROM queuety.history WHERE status = 'buried' OFFSET few LIMIT 1) IS NULL THEN
        SELECT coalesce(range_agg(int8range(low, high + 1)), '{}'), coalesce(sum(n), 0) INTO ids, seen FROM (
            SELECT min(id) AS low, max(id) AS high, count(*) AS n FROM (
                (SELECT id FROM queuety.history
                 WHERE status <> 'buried' AND finished_at >= since AND finished_at < until
                 ORDER BY finished_at LIMIT few)
                UNION ALL
                SELECT id FROM queuety.history WHERE status = 'buried' AND finished_at >= since AND finished_at < until
            ) j GROUP BY id >> 12) blocks;
    END IF;
    IF seen IS NULL OR seen >= few THEN
        ids := int8multirange(int8range(0, queuety.first_id_after(until, below)));
    END IF;
END $$;

-- The next `size` finished jobs or so that are worth reading: the lowest id that they reach, and where they are.
CREATE FUNCTION queuety.next_in_history(
    f queuety.job_filter, below bigint, size int, OUT low bigint, OUT ids int8multirange
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    most_blocks int := size / 2048 + 1;
    blocks bigint[];
    n bigint;
BEGIN
    ids := f.ids * int8multirange(int8range(0, below));
    IF NOT 'completed' = ANY (f.final_statuses) THEN
        SELECT max(id) INTO low FROM unnest(f.final_statuses) wanted, LATERAL (
            SELECT id FROM queuety.history WHERE status = wanted AND status <> 'completed' AND id < below
            ORDER BY id DESC OFFSET size LIMIT 1) j;
        RETURN;
    END IF;
    IF f.since IS NOT NULL OR f.until IS NOT NULL THEN
        ids := ids * queuety.ids_in_period(f, below);
    END IF;
    IF coalesce(f.queue, f.name, (f.name_part).glob) IS NOT NULL THEN
        blocks := ARRAY(
            SELECT DISTINCT block FROM queuety.blocks
            WHERE block <= (upper(ids) - 1) >> 12 AND (f.queue IS NULL OR queue = f.queue)
              AND (f.name IS NULL OR name = f.name)
              AND ((f.name_part).glob IS NULL OR queuety.has_text(name, f.name_part))
            ORDER BY block DESC LIMIT most_blocks);
        low := blocks[most_blocks] << 12;
        ids := ids * (SELECT coalesce(range_agg(int8range(b << 12, (b + 1) << 12)), '{}') FROM unnest(blocks) b);
    ELSE
        SELECT j.id INTO low FROM (SELECT part FROM unnest(ids) part ORDER BY part DESC) parts, LATERAL (
            SELECT id FROM queuety.history WHERE id >= lower(part) AND id < upper(part) ORDER BY id DESC OFFSET 0) j
        OFFSET size LIMIT 1;
    END IF;
END $$;

-- The next stretch below an id. It has about `size` jobs of each table, and fewer if errors or large payloads have to
-- be read. With `sweep` it has any number of unfinished jobs, since one pass over those is the fastest.
CREATE FUNCTION queuety.next_stretch(f queuety.job_filter, below bigint, size int, sweep boolean, OUT s queuety.stretch)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    size := CASE WHEN f.only_failed THEN least(size, 1500) ELSE size END;
    s.high := CASE WHEN isempty(f.ids) THEN 0 ELSE least(below, upper(f.ids)) END;
    SELECT least(greatest(low, lower(f.ids), 0), s.high), ids INTO s.low, s.finished
    FROM queuety.next_in_history(f, s.high, size);
    IF f.live_statuses <> '{}' AND NOT sweep THEN
        s.low := greatest(s.low, (
            SELECT id FROM queuety.live WHERE id >= s.low AND id < s.high AND (NOT f.only_failed OR errors IS NOT NULL)
            ORDER BY id DESC OFFSET size LIMIT 1));
    END IF;
    s.finished := CASE WHEN f.final_statuses = '{}' THEN '{}'
                       ELSE s.finished * int8multirange(int8range(s.low, s.high)) END;
    IF f.only_failed OR queuety.reads_payloads(f)
                        AND (SELECT min(job) FROM queuety.large_payloads WHERE job >= s.low) < s.high THEN
        s.low := greatest(s.low, queuety.end_of_heavy_jobs(f, s));
        s.finished := s.finished * int8multirange(int8range(s.low, s.high));
    END IF;
END $$;

-- The id at which the large payloads and the errors of a stretch come to 16 MB, if they do. It reads only their sizes.
-- Errors are stored compressed, and take longer to search.
CREATE FUNCTION queuety.end_of_heavy_jobs(f queuety.job_filter, s queuety.stretch) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT id FROM (
            SELECT id, sum(2000 + coalesce(5 * pg_column_size(errors), 0) + CASE
                WHEN queuety.reads_payloads(f) THEN octet_length(queuety.payload_of(id, payload)) ELSE 0 END
            ) OVER (ORDER BY id DESC) AS bytes
            FROM queuety.candidates(f, s)
            WHERE errors IS NOT NULL OR queuety.reads_payloads(f) AND payload IS NULL
        ) heavy WHERE bytes > 16000000 ORDER BY id DESC LIMIT 1);
END $$;

-- Groups the jobs of a stretch by their last errors. The fields are those of ErrorGroup.
CREATE FUNCTION queuety.group_errors(f queuety.job_filter, s queuety.stretch) RETURNS json
LANGUAGE plpgsql STABLE SET enable_sort = off AS $$
BEGIN
    RETURN (
        WITH failed AS (
            SELECT id, status, name, at, reason, errors -> -1 AS error, errors
            FROM (SELECT id, status, name, at, reason, errors #> '{}' AS errors FROM queuety.matches(f, s) OFFSET 0) j
            OFFSET 0
        ), by_stack AS (
            SELECT name, queuety.error_type(error) AS type, queuety.error_stack(error) COLLATE "C" AS stack,
                   count(*) AS count, count(*) FILTER (WHERE status = 'buried') AS buried,
                   count(*) FILTER (WHERE status = ANY (f.live_statuses)) AS retrying,
                   min(coalesce((jsonb_path_query_first(errors, '$[*] ? (@.type == $type).at', coalesce(error, '{}'))
                                 #>> '{}')::timestamptz, at)) AS first_seen,
                   max(coalesce((error ->> 'at')::timestamptz, at)) AS last_seen, max(id) AS job
            FROM failed GROUP BY 1, 2, 3
        ), by_place AS (
            SELECT name, type, queuety.error_place(stack) AS place, sum(count) AS count, sum(buried) AS buried,
                   sum(retrying) AS retrying, min(first_seen) AS first_seen, max(last_seen) AS last_seen,
                   max(job) AS job
            FROM by_stack GROUP BY 1, 2, 3
        )
        SELECT coalesce(json_agg(g), '[]') FROM (
            SELECT *, (SELECT left(coalesce(errors -> -1 ->> 'message', reason, ''), 200) FROM (
                           SELECT errors, reason FROM queuety.live WHERE id = job
                           UNION ALL SELECT errors, reason FROM queuety.history WHERE id = job) j LIMIT 1) AS message
            FROM by_place) g);
END $$;

-- Reads the next stretch for an `aim`, which is the 'ids' of its `wanted` newest matches, their 'counts' by status, or
-- their 'errors'. The search goes on below the id `reached`, whose job was dispatched at about `reached_at`.
-- Both are null at its end. Only a RETURN QUERY may use parallel workers, which a sweep needs.
CREATE FUNCTION queuety.search(filter text, below bigint, size int, sweep boolean, aim text, wanted bigint)
RETURNS TABLE (answer json, reached bigint, reached_at timestamptz)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET jit = off AS $$
DECLARE
    f queuety.job_filter := queuety.read_filter(filter);
    s queuety.stretch := queuety.next_stretch(f, below, size, sweep);
BEGIN
    IF s.low > lower(f.ids) THEN
        reached := s.low;
        reached_at := least(
            (SELECT created_at FROM queuety.live WHERE id >= s.low ORDER BY id LIMIT 1),
            (SELECT created_at FROM queuety.history WHERE id >= s.low ORDER BY id LIMIT 1), now());
    END IF;
    IF aim = 'ids' THEN
        RETURN QUERY SELECT coalesce(json_agg(id ORDER BY id DESC), '[]'), reached, reached_at
        FROM (SELECT id FROM queuety.matches(f, s) ORDER BY -id LIMIT wanted) newest;
    ELSIF aim = 'counts' THEN
        RETURN QUERY SELECT coalesce(json_object_agg(status, n), '{}'), reached, reached_at
        FROM (SELECT status, count(*) AS n FROM queuety.matches(f, s) GROUP BY status) counts;
    ELSE
        RETURN QUERY SELECT queuety.group_errors(f, s), reached, reached_at;
    END IF;
END $$;
