-- Messages to the workers, and to those who await results.
--
-- NOTIFY holds a server-wide lock until its transaction's commit is flushed, so it must never be sent in a caller's
-- transaction. Such a transaction writes its messages to the outbox, from which they are sent after it commits.

-- Channel names have a fixed length, whatever the schema is called.
CREATE FUNCTION queuety.channel(audience text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT audience || '_' || md5('queuety.') $$;

-- From here to the end of the transaction, messages go to the outbox.
CREATE FUNCTION queuety.use_outbox() RETURNS text
LANGUAGE sql AS $$ SELECT set_config('queuety_async.outbox', 'on', true) $$;

CREATE FUNCTION queuety.is_using_outbox() RETURNS boolean
LANGUAGE sql STABLE AS $$ SELECT current_setting('queuety_async.outbox', true) IS NOT DISTINCT FROM 'on' $$;

-- The audience is 'workers' or 'results', and the data is JSON of up to 7,000 bytes.
CREATE FUNCTION queuety.notify(audience text, topic text, data text DEFAULT 'null') RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF queuety.is_using_outbox() THEN
        INSERT INTO queuety.outbox (audience, topic, data) VALUES (audience, topic, data);
    ELSE
        PERFORM pg_notify(queuety.channel(audience), concat(
            '{"topic": "', topic, '", "clock": ', queuety.to_micros(clock_timestamp()), ', "data": ', data, '}'));
    END IF;
END $$;

-- Sends a list of JSON values to the workers, in as few messages as will hold it.
CREATE FUNCTION queuety.notify_all(topic text, items text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    list text;
BEGIN
    FOR n IN 1..cardinality(items) LOOP
        list := concat_ws(',', list, items[n]);
        IF octet_length(list) > 4000 OR n = cardinality(items) THEN
            PERFORM queuety.notify('workers', topic, '[' || list || ']');
            list := NULL;
        END IF;
    END LOOP;
END $$;

-- A lane is one tenant's jobs of one priority in one queue, and its head is the first of them. Whatever makes jobs
-- pending sends their heads under the topic 'due', so that workers wake and move their cursors back.
CREATE FUNCTION queuety.head(queue text, priority int, tenant text, run_at timestamptz, id bigint) RETURNS text
LANGUAGE sql STABLE AS $$ SELECT json_build_array(queue, priority, tenant, queuety.to_micros(run_at), id)::text $$;

-- Delivers what these transactions left in the outbox. Without a list, it delivers the oldest of all that is there.
CREATE FUNCTION queuety.deliver_outbox(xacts xid8[] DEFAULT NULL) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    messages queuety.outbox[];
BEGIN
    xacts := coalesce(xacts, ARRAY(SELECT xact FROM queuety.outbox ORDER BY xact LIMIT 5000));
    IF xacts = '{}' THEN RETURN; END IF;
    WITH taken AS (
        DELETE FROM queuety.outbox WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM queuety.outbox WHERE xact = ANY (xacts) FOR UPDATE SKIP LOCKED))
        RETURNING outbox
    )
    SELECT array_agg(outbox) INTO messages FROM taken;
    -- A huge dispatch names each lane once for each of its chunks, and later news would wait behind all that.
    IF (SELECT sum(octet_length(data)) FROM unnest(messages) WHERE topic = 'due') > 500000 THEN
        messages := ARRAY(SELECT m FROM unnest(messages) m WHERE topic <> 'due');
        PERFORM queuety.notify('workers', 'poll');
    END IF;
    PERFORM queuety.notify(audience, topic, data) FROM unnest(messages) WHERE topic NOT IN ('order', 'steps');
    PERFORM queuety.advance_order(array_agg(order_key), array_agg(data::bigint))
    FROM unnest(messages) WHERE topic = 'order';
    PERFORM queuety.follow_up(array_agg(DISTINCT job::bigint))
    FROM (SELECT data FROM unnest(messages) WHERE topic = 'steps') m, json_array_elements_text(data::json) job;
END $$;

-- Delivers the messages of those of these transactions that have ended, and returns the others.
CREATE FUNCTION queuety.follow_transactions(xacts text[], OUT still_open text[]) LANGUAGE plpgsql AS $$
DECLARE
    ended xid8[];
BEGIN
    PERFORM queuety.prefer_indexes();
    -- If a crash loses this commit, the messages are still in the outbox.
    PERFORM set_config('synchronous_commit', 'off', true);
    SELECT array_agg(xact::xid8) FILTER (WHERE has_ended), coalesce(array_agg(xact) FILTER (WHERE NOT has_ended), '{}')
    INTO ended, still_open
    FROM unnest(xacts) xact, pg_visible_in_snapshot(xact::xid8, pg_current_snapshot()) has_ended;
    IF ended IS NOT NULL THEN
        PERFORM queuety.deliver_outbox(ended);
    END IF;
END $$;
