-- Admission: deciding who passes. Newcomers and the heads of lines are decided by the same rule, in allot().

-- Goes through requests in order, and grants each all of its needs or none. The arrays have an entry for each need:
-- the number of its request, the number of its gate, its cost, and the room that the gate has for it.
--
-- The first need that does not fit refuses the request. Nobody after it gets room at that gate, so that a large cost
-- is not starved by small ones. The first `reserving` requests have their room set aside even if they are refused.
-- For each request, the answer has the position of the need that refused it, or 0.
CREATE FUNCTION queuety.allot(
    requests int[], gates int[], costs int[], rooms bigint[], reserving int, OUT refusals int[]
) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    taken bigint[] := array_fill(0::bigint, ARRAY[cardinality(gates)]);
    first int := 1;
    refusal int := 0;
BEGIN
    refusals := array_fill(0, ARRAY[requests[cardinality(requests)]]);
    FOR need IN 1..cardinality(requests) LOOP
        IF refusal = 0 AND taken[gates[need]] + costs[need] > rooms[need] THEN
            refusal := need;
        END IF;
        CONTINUE WHEN requests[need + 1] = requests[need];

        IF refusal = 0 OR requests[need] <= reserving THEN
            FOR n IN first..need LOOP
                taken[gates[n]] := taken[gates[n]] + costs[n];
            END LOOP;
        END IF;
        IF refusal > 0 THEN
            refusals[requests[need]] := refusal;
            IF rooms[refusal] >= 0 THEN
                taken[gates[refusal]] := 2000000000000;
            END IF;
            refusal := 0;
        END IF;
        first := need + 1;
    END LOOP;
END $$;

-- What newcomers of one priority ask of one gate. Entries for the same gate have the same `number`.
CREATE TYPE queuety.ask AS (
    id bigint, kind text, key text, capacity int, span float8, decay float8, expires float8, policy jsonb,
    number int, priority int, cost int
);

-- A newcomer gets no room ahead of a line of its priority, unless that is shelved and this process cannot run it.
-- A throttle that has no row has counted nothing, and admits everyone.
CREATE FUNCTION queuety.rooms_for_newcomers(me queuety.process, asks queuety.ask[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN (g).waiting >= a.priority THEN -1
                    WHEN (g).has_shelved AND (
                        SELECT true FROM queuety.lines l WHERE l.gate = a.id AND l.state = 'shelved'
                          AND l.priority >= a.priority AND queuety.can_run(me, l) LIMIT 1) THEN -1
                    WHEN address IS NULL AND a.decay IS NOT NULL THEN 1000000000000
                    ELSE queuety.room(g, a.capacity, a.cost, me.clock) END
        FROM unnest(asks) a LEFT JOIN LATERAL queuety.find_gate(a.id) ON true);
END $$;

CREATE FUNCTION queuety.need_of(a queuety.ask) RETURNS queuety.need LANGUAGE sql IMMUTABLE AS $$
    SELECT (a.id, a.kind, a.key, a.capacity, a.span, a.decay, a.expires, a.policy)::queuety.need
$$;

-- Admits newcomers. Each need has an entry in `requests`, `choices` (the position of its ask) and `costs`.
-- The answer is that of allot().
CREATE FUNCTION queuety.admit(
    me queuety.process, asks queuety.ask[], requests int[], choices int[], costs int[], OUT refusals int[]
) LANGUAGE plpgsql AS $$
DECLARE
    numbers int[];
    paced queuety.need[];
    rooms bigint[];
BEGIN
    SELECT array_agg(number), array_agg(queuety.need_of(asks[number]))
           FILTER (WHERE policy IS NOT NULL AND a.number = a.ordinality)
    INTO numbers, paced FROM unnest(asks) WITH ORDINALITY a;
    -- A gate with a policy needs its row before it can tell its room.
    IF paced IS NOT NULL THEN
        PERFORM queuety.hold(me, paced, NULL);
    END IF;

    -- What time has freed is only worked out if somebody would otherwise be refused.
    FOR round IN 1..2 LOOP
        rooms := queuety.rooms_for_newcomers(me, asks);
        SELECT queuety.allot(requests, array_agg(numbers[choice]), costs, array_agg(rooms[choice]), 0)
        INTO refusals FROM unnest(choices) choice;
        EXIT WHEN round = 2 OR 0 = ALL (refusals);
        EXIT WHEN NOT queuety.refresh_gates(ARRAY(SELECT id FROM unnest(asks)), me.clock);
    END LOOP;

    PERFORM queuety.hold(me, array_agg(queuety.need_of(a)), array_agg(amount))
    FROM (SELECT asks[numbers[choice]] AS a, amount FROM (
              SELECT min(choice) AS choice, sum(cost) AS amount
              FROM (SELECT unnest(requests) AS request, unnest(choices) AS choice, unnest(costs) AS cost) needs
              WHERE refusals[request] = 0 GROUP BY numbers[choice]) totals OFFSET 0) granted
    HAVING count(*) > 0;
END $$;

-- What a process may need to know of gates that refused it, or that it asked about.
CREATE FUNCTION queuety.describe_gates(ids bigint[], clock float8) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT json_object_agg(w.id, json_build_object(
            'taken', CASE WHEN queuety.room(g, (g).capacity, 1, clock) < 1 THEN queuety.holders_are_running(g, clock)
                          ELSE false END,
            'override', (g).override, 'closed_for', greatest((g).closed_until - clock, 0),
            'failures_in_a_row', coalesce(((g).memory ->> 'streak')::int, 0)))
        FROM (SELECT DISTINCT unnest(ids) AS id) w, queuety.find_gate(w.id));
END $$;
