-- In every SQL file, the prefix "queuety" stands for the app's schema. See statements.py.

CREATE FUNCTION queuety.seconds(moment timestamptz) RETURNS float8
LANGUAGE sql STABLE AS $$ SELECT date_part('epoch', moment) $$;

-- Times travel as whole microseconds, since the text of a float depends on the session's settings.
CREATE FUNCTION queuety.to_micros(moment timestamptz) RETURNS bigint
LANGUAGE sql STABLE AS $$ SELECT (date_part('epoch', moment) * 1000000)::bigint $$;

CREATE FUNCTION queuety.from_micros(micros bigint) RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT timestamptz 'epoch' + micros * interval '1 microsecond' $$;

CREATE FUNCTION queuety.after(seconds float8) RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT statement_timestamp() + seconds * interval '1 second' $$;

-- The first half of a two-part advisory lock key. A table's id is unique to its schema, and the
-- two-part keys never meet the 64-bit keys that jobs lock.
CREATE FUNCTION queuety.lock_space(owner regclass) RETURNS int
LANGUAGE sql IMMUTABLE AS $$ SELECT owner::oid::int $$;

-- Sets up a transaction of our own. A queue's tables go from empty to huge between two ANALYZEs, so the plans that
-- only look good while they are small are switched off. A function that may run in a caller's transaction has the
-- same settings as SET clauses, which end with it.
--
-- For the same reason, batches are joined to tables with BETWEEN. Given "=", a planner that saw the table empty would
-- read all of its index for each batch. With BETWEEN, the only plan left is one probe for each item.
CREATE FUNCTION queuety.prefer_indexes() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    settings text := set_config('plan_cache_mode', 'force_generic_plan', true) || set_config('jit', 'off', true)
        || set_config('enable_seqscan', 'off', true) || set_config('enable_bitmapscan', 'off', true)
        || set_config('enable_hashjoin', 'off', true) || set_config('enable_mergejoin', 'off', true)
        || set_config('extra_float_digits', '1', true) || set_config('array_nulls', 'on', true);
BEGIN
END $$;

-- What we were told is stored must be durable, also on a server that is set to be lax.
CREATE FUNCTION queuety.commit_durably() RETURNS text LANGUAGE sql AS $$
    SELECT CASE WHEN current_setting('synchronous_commit') = 'off'
                THEN set_config('synchronous_commit', 'on', true) END
$$;
