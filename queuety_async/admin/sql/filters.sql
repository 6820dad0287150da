-- What it means for a job to match a filter. filters.py and patterns.py write these types as JSON.
--
-- The functions in SQL are inlined into statements that are planned anew for each filter, so a condition that a filter
-- does not have costs nothing.

CREATE TYPE queuety.text_pattern AS (glob text, regex text);
CREATE TYPE queuety.field_pattern AS (globs text[], predicate jsonpath);

-- Null means any, except that the statuses are always listed.
CREATE TYPE queuety.job_filter AS (
    live_statuses text[], final_statuses text[], queue text, name text, name_part queuety.text_pattern,
    tenant text, order_key text, flow bigint, id bigint, limit_keys text[], limit_kind text, worker bigint,
    since timestamptz, until timestamptz, older_than float8, as_of timestamptz, only_retryable boolean,
    only_failed boolean, error queuety.text_pattern, error_type text, error_place text,
    words queuety.text_pattern, words_as_field queuety.field_pattern, fields queuety.field_pattern,
    ids int8multirange, lines bigint[]      -- read_filter() looks these two up.
);

CREATE FUNCTION queuety.read_filter(filter text, OUT f queuety.job_filter) LANGUAGE plpgsql STABLE AS $$
BEGIN
    f := jsonb_populate_record(f, filter::jsonb);
    IF f.older_than IS NOT NULL THEN
        f.as_of := coalesce(f.as_of, statement_timestamp()) - f.older_than * interval '1 second';
    END IF;
    f.ids := int8multirange(int8range(coalesce(f.id, 0), f.id + 1));
    IF f.flow IS NOT NULL THEN
        f.ids := f.ids * coalesce((SELECT range_agg(int8range(first_job, last_job + 1)) FROM queuety.flow_spans
                                   WHERE flow = f.flow AND callback IS NULL), '{}');
    END IF;
    IF f.limit_keys IS NOT NULL THEN
        f.lines := ARRAY(SELECT id FROM queuety.lines WHERE gate = ANY (ARRAY(
            SELECT id FROM queuety.gates WHERE key = ANY (f.limit_keys) AND kind = coalesce(f.limit_kind, kind))));
    END IF;
END $$;

CREATE FUNCTION queuety.reads_payloads(f queuety.job_filter) RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT (f.words).glob IS NOT NULL OR (f.fields).globs IS NOT NULL
$$;

-- The database's locale plays no part: only ASCII is folded here, and the regex spells out the other letters.
CREATE FUNCTION queuety.has_text(whole text, p queuety.text_pattern) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT lower(whole COLLATE "C") LIKE p.glob AND (p.regex IS NULL OR lower(whole COLLATE "C") ~ p.regex)
$$;

-- The globs spare most payloads from being parsed. jsonb refuses a NUL, so \u0001 stands in for it on both sides, once
-- escaped backslashes are out of the way. The notes that the codec may have added are not fields.
CREATE FUNCTION queuety.has_fields(payload text, p queuety.field_pattern) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT CASE WHEN payload COLLATE "C" LIKE ALL (p.globs)
                THEN (replace(replace(payload, E'\\\\', E'\\u005c'), E'\\u0000', E'\\u0001')::jsonb
                      - '$queuety') @@ p.predicate
                ELSE false END
$$;

CREATE FUNCTION queuety.error_line(error jsonb) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT (error ->> 'type') || coalesce(': ' || nullif(error ->> 'message', ''), '')
$$;

-- A job may be buried with no exception, as when it keeps losing its worker.
CREATE FUNCTION queuety.error_type(error jsonb) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT coalesce(error ->> 'type', 'no exception')
$$;

-- A traceback without its message, so that it is the same for most errors that come from one place.
CREATE FUNCTION queuety.error_stack(error jsonb) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT replace(error ->> 'traceback', ': ' || (error ->> 'message'), '')
$$;

-- The innermost frame of the user's own code, or failing that of any, as "jobs.py:12 in handle". The folder is left
-- out, since it may differ between machines and deploys.
CREATE FUNCTION queuety.error_place(stack text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    -- The lines of an exception group start with a bar.
    frames text[] := string_to_array(replace(stack, '|   File "', E'\n  File "'), E'\n  File "');
    frame text;
    path text;
    place text;
    is_library boolean;
BEGIN
    FOR n IN REVERSE coalesce(cardinality(frames), 0)..2 LOOP
        frame := split_part(frames[n], E'\n', 1);
        path := replace(split_part(frame, '", line ', 1), E'\\', '/');
        is_library := path LIKE ANY ('{%-packages/%,%/lib/python3%,%/Lib/%,%/queuety_async/%,<frozen%}');
        CONTINUE WHEN is_library AND place IS NOT NULL;
        place := split_part(path, '/', -1) || ':' || replace(split_part(frame, '", line ', 2), ', in ', ' in ');
        EXIT WHEN NOT is_library;
    END LOOP;
    RETURN coalesce(place, 'unknown');
END $$;

-- Of a chain's jobs only a buried one may be retried, since any other could run out of its turn.
CREATE FUNCTION queuety.is_retryable(job bigint, status text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN status IN ('cancelled', 'skipped')
                THEN (SELECT kind FROM queuety.flows WHERE id = queuety.flow_of(job)) IS DISTINCT FROM 'chain'
                ELSE status = 'buried' END
$$;

-- The jobs with ids from `low` to below `high`. Of history, only the ranges in `finished` can hold a match.
CREATE TYPE queuety.stretch AS (low bigint, high bigint, finished int8multirange);

-- A job's `at` is when it finished or, if it has not, when it was dispatched.
CREATE TYPE queuety.searched_job AS (
    id bigint, status text, name text, queue text, tenant text, order_key text, at timestamptz,
    payload text, errors jsonb, reason text
);

-- The jobs of a stretch that pass the conditions which are cheap to check.
CREATE FUNCTION queuety.candidates(f queuety.job_filter, s queuety.stretch) RETURNS SETOF queuety.searched_job
LANGUAGE sql STABLE PARALLEL SAFE AS $$
    SELECT * FROM (
        SELECT id, status, name, queue, tenant, order_key, created_at AS at, payload, errors, reason FROM queuety.live
        WHERE f.live_statuses <> '{}' AND (cardinality(f.live_statuses) = 3 OR status = ANY (f.live_statuses))
          AND id >= s.low AND id < s.high AND (f.flow IS NULL OR id <@ f.ids)
          AND (f.lines IS NULL OR place = 'line' AND line = ANY (f.lines)) AND (f.worker IS NULL OR worker = f.worker)
          AND (NOT f.only_failed OR errors IS NOT NULL)
        UNION ALL
        SELECT h.* FROM unnest(s.finished) ids, LATERAL (
            SELECT id, status, name, queue, tenant, order_key, finished_at, payload, errors, reason FROM queuety.history
            WHERE id >= lower(ids) AND id < upper(ids)
              AND (cardinality(f.final_statuses) = 4 OR status = ANY (f.final_statuses))
              AND (NOT f.only_failed OR errors IS NOT NULL OR status = 'buried')
            OFFSET 0) h
    ) j
    WHERE (f.queue IS NULL OR queue = f.queue) AND (f.name IS NULL OR name = f.name)
      AND (f.tenant IS NULL OR tenant = f.tenant) AND (f.order_key IS NULL OR order_key = f.order_key)
      AND (f.since IS NULL OR at >= f.since) AND (f.until IS NULL OR at < f.until)
      AND (f.as_of IS NULL OR at < f.as_of)
      AND ((f.name_part).glob IS NULL OR queuety.has_text(name, f.name_part))
$$;

CREATE FUNCTION queuety.matches(f queuety.job_filter, s queuety.stretch) RETURNS SETOF queuety.searched_job
LANGUAGE sql STABLE PARALLEL SAFE AS $$
    SELECT * FROM (
        SELECT id, status, name, queue, tenant, order_key, at,
               CASE WHEN queuety.reads_payloads(f) THEN queuety.payload_of(id, payload) END AS payload, errors, reason
        FROM queuety.candidates(f, s) OFFSET 0) j
    WHERE (NOT f.only_retryable OR status = 'buried' OR queuety.is_retryable(id, status))
      AND (f.error_type IS NULL OR queuety.error_type(errors -> -1) = f.error_type)
      AND (f.error_place IS NULL OR queuety.error_place(queuety.error_stack(errors -> -1)) = f.error_place)
      AND ((f.error).glob IS NULL OR queuety.has_text(coalesce(queuety.error_line(errors -> -1), reason), f.error))
      AND ((f.fields).globs IS NULL OR queuety.has_fields(payload, f.fields))
      AND ((f.words).glob IS NULL OR queuety.has_text(payload, f.words) OR queuety.has_text(name, f.words)
           OR tenant <> '' AND queuety.has_text(tenant, f.words)
           OR order_key IS NOT NULL AND queuety.has_text(order_key, f.words)
           OR errors IS NOT NULL AND queuety.has_text(queuety.error_line(errors -> -1), f.words)
           OR (f.words_as_field).globs IS NOT NULL AND queuety.has_fields(payload, f.words_as_field))
$$;
