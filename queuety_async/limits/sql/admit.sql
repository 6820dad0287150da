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

-- What newcomers of one priority ask of one gate. Asks at the same gate have the same `number`, which is the position
-- of the first, and the same `amount`, which is their total. `cost` is that of the first newcomer.
CREATE TYPE queuety.ask AS (
    id bigint, kind text, key text, capacity int, span float8, decay float8, expires float8, policy jsonb,
    amount bigint, number int, priority int, cost int, wants_advance boolean
);

-- A newcomer gets no room ahead of a line of its priority, unless that is shelved and this process cannot run it.
-- A throttle that has no row has counted nothing, and admits everyone.
CREATE FUNCTION queuety.rooms_for_newcomers(
    me queuety.process, asks queuety.ask[], OUT rooms bigint[], OUT all_fit boolean
) LANGUAGE plpgsql AS $$
DECLARE
    clock float8 := me.clock;
BEGIN
    SELECT array_agg(room), bool_and(amount <= room) INTO rooms, all_fit FROM (
        SELECT a.amount, coalesce((
            SELECT CASE WHEN g.waiting >= a.priority THEN -1
                        WHEN g.has_shelved AND (
                            SELECT true FROM queuety.lines l WHERE l.gate = a.id AND l.state = 'shelved'
                              AND l.priority >= a.priority AND queuety.can_run(me, l) LIMIT 1) THEN -1
                        ELSE queuety.room(g, a.capacity, a.cost, clock) END
            FROM queuety.gates g WHERE g.id = a.id ORDER BY version DESC LIMIT 1),
            CASE WHEN a.decay IS NULL THEN a.capacity END, 1000000000000) AS room
        FROM unnest(asks) a OFFSET 0) each;
END $$;

CREATE FUNCTION queuety.need_of(a queuety.ask, amount bigint) RETURNS queuety.need LANGUAGE sql IMMUTABLE AS $$
    SELECT (a.id, a.kind, a.key, a.capacity, a.span, a.decay, a.expires, a.policy, amount)::queuety.need
$$;

-- What a busy process is granted beyond the amount that it needs, for its next jobs; see limits/advances.py. It is a
-- small share of the room that is left, so a gate that is nearly full gives none. The amount is reported late along
-- with it, so that must be a small share too.
CREATE FUNCTION queuety.advance_on(amount bigint, room bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN amount <= (room - amount) / 32 THEN least(32 * amount, (room - amount) / 32) ELSE 0 END
$$;

-- Admits newcomers. If all fit, it returns the advance that it granted for each ask. Otherwise it returns the
-- refusals, as allot() does.
CREATE FUNCTION queuety.admit(
    me queuety.process, asks queuety.ask[], given queuety.ask_columns, OUT refusals int[], OUT advances text
) LANGUAGE plpgsql AS $$
DECLARE
    room record;
    rooms bigint[];
    needs queuety.need[];
BEGIN
    -- A gate with a policy needs its row before it can tell its room.
    PERFORM queuety.hold(me, array_agg(queuety.need_of(a, 0)))
    FROM (SELECT DISTINCT ON (id) a FROM unnest(asks) a WHERE policy IS NOT NULL) paced;

    -- What time has freed is only worked out if somebody would otherwise be refused.
    room := queuety.rooms_for_newcomers(me, asks);
    IF NOT room.all_fit AND queuety.refresh_gates(ARRAY(SELECT id FROM unnest(asks)), me.clock) THEN
        room := queuety.rooms_for_newcomers(me, asks);
    END IF;
    rooms := room.rooms;
    IF NOT room.all_fit THEN
        refusals := queuety.admit_some(
            me, asks, rooms, given.requests::int[], given.choices::int[], given.costs::int[]);
        RETURN;
    END IF;
    SELECT array_agg((id, kind, key, capacity, span, decay, expires, policy, amount + advance)::queuety.need),
           json_object_agg(id, advance) FILTER (WHERE advance > 0)
    INTO needs, advances
    FROM (SELECT *, CASE WHEN wants_advance THEN queuety.advance_on(amount, rooms[number]) ELSE 0 END AS advance
          FROM unnest(asks) WITH ORDINALITY WHERE number = ordinality) firsts;
    PERFORM queuety.hold(me, needs);
END $$;

-- Admits those who fit these rooms. Each need has an entry in `requests`, `choices` (its ask) and `costs`.
CREATE FUNCTION queuety.admit_some(
    me queuety.process, asks queuety.ask[], rooms bigint[], requests int[], choices int[], costs int[],
    OUT refusals int[]
) LANGUAGE plpgsql AS $$
DECLARE
    numbers int[] := ARRAY(SELECT number FROM unnest(asks));
BEGIN
    SELECT queuety.allot(requests, array_agg(numbers[choice]), costs, array_agg(rooms[choice]), 0)
    INTO refusals FROM unnest(choices) choice;
    PERFORM queuety.hold(me, array_agg(queuety.need_of(a, amount)))
    FROM (SELECT asks[numbers[choice]] AS a, amount FROM (
              SELECT min(choice) AS choice, sum(cost) AS amount
              FROM (SELECT unnest(requests) AS request, unnest(choices) AS choice, unnest(costs) AS cost) needs
              WHERE refusals[request] = 0 GROUP BY numbers[choice]) totals OFFSET 0) granted;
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
