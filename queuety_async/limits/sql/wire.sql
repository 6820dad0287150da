-- What a process sends to run_limits(). A statement may concern a thousand gates, and reading JSON for each would cost
-- as much as changing its row. So they come as columns, each the text of an array. limits/wire.py has the other side.

-- What has happened at some gates. `lessons` is JSON, for the few that have more to learn than a level and a count.
CREATE TYPE queuety.report_columns AS (ids text, levels text, counts text, times text, lessons text);

CREATE FUNCTION queuety.read_reports(c queuety.report_columns) RETURNS queuety.report[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT (unnest(c.ids::bigint[]), unnest(c.levels::bigint[]), unnest(c.counts::bigint[]),
                         unnest(c.times::float8[]))::queuety.report);
END $$;

-- What newcomers ask for. Asks that differ only in their keys share one of the `terms`, which are JSON. The last three
-- columns have an entry for each gate that each request needs: the request's number, its ask's position, and its cost.
CREATE TYPE queuety.ask_columns AS (
    terms text, ids text, keys text[], term_numbers text, numbers text, amounts text,
    requests text, choices text, costs text
);

CREATE FUNCTION queuety.read_asks(c queuety.ask_columns) RETURNS queuety.ask[] LANGUAGE plpgsql AS $$
DECLARE
    terms queuety.ask[] := ARRAY(SELECT json_populate_recordset(NULL::queuety.ask, c.terms::json));
BEGIN
    RETURN ARRAY(
        SELECT (id, (t).kind, key, (t).capacity, (t).span, (t).decay, (t).expires, (t).policy, amount,
                number, (t).priority, (t).cost, (t).wants_advance)::queuety.ask
        FROM (SELECT unnest(c.ids::bigint[]) AS id, unnest(c.keys) AS key, terms[unnest(c.term_numbers::int[])] AS t,
                     unnest(c.numbers::int[]) AS number, unnest(c.amounts::bigint[]) AS amount OFFSET 0) given);
END $$;
