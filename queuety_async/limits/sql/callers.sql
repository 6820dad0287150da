-- The statement of a process whose callers use acquire(), and its lease. limits/callers.py has the other side.

-- Renews a lease, and returns the generation that it had, or null if it is new. The row stays locked, so that nobody
-- takes the caller for dead in the middle of a statement, and so that its statements never overlap.
CREATE FUNCTION queuety.renew_lease(caller bigint, of_generation int) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    lease queuety.callers;
BEGIN
    SELECT * INTO lease FROM queuety.callers WHERE id = caller FOR UPDATE;
    IF NOT FOUND THEN
        INSERT INTO queuety.callers (id, generation, seen_at) VALUES (caller, of_generation, clock_timestamp());
    ELSIF lease.generation > of_generation THEN
        RAISE EXCEPTION 'this statement arrived after its caller had given it up';
    ELSIF lease.generation < of_generation OR lease.seen_at < queuety.after(-0.5) THEN
        UPDATE queuety.callers SET generation = of_generation, seen_at = clock_timestamp() WHERE id = caller;
    END IF;
    RETURN lease.generation;
END $$;

-- After a statement that got no answer, a caller reports on all that it knows itself to hold. This adds reports that
-- give back the rest.
CREATE FUNCTION queuety.with_unknown_holds(caller bigint, INOUT reports queuety.report_columns) LANGUAGE plpgsql AS $$
BEGIN
    SELECT array_agg(id), array_agg(held), array_agg(counted), array_agg(counted_at)
    INTO reports.ids, reports.levels, reports.counts, reports.times
    FROM (SELECT * FROM unnest(queuety.read_reports(reports))
          UNION ALL SELECT id, 0, 0, NULL FROM (
              SELECT unnest(queuety.gates_held_by(caller)) EXCEPT SELECT unnest(reports.ids::bigint[])) unknown(id)) r;
END $$;

-- It commits before it answers, so that a process that is slow to read holds no lock.
CREATE PROCEDURE queuety.call_limits(
    caller bigint, generation int, reports queuety.report_columns, asks queuety.ask_columns, errands text,
    INOUT clock float8 DEFAULT NULL, INOUT refusals int[] DEFAULT NULL, INOUT advances text DEFAULT NULL,
    INOUT gates text DEFAULT NULL, INOUT grants text DEFAULT NULL, INOUT wake_in float8 DEFAULT NULL,
    INOUT lease_is_new boolean DEFAULT NULL
) LANGUAGE plpgsql AS $$
DECLARE
    me queuety.process;
    last_generation int;
    first_wake float8;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    PERFORM queuety.prefer_indexes(), queuety.commit_durably();
    last_generation := queuety.renew_lease(caller, generation);
    lease_is_new := last_generation IS NULL;
    IF last_generation < generation THEN
        reports := queuety.with_unknown_holds(caller, reports);
    END IF;
    me := (caller, '{}', NULL, ARRAY(SELECT queue FROM queuety.paused), 1000, 0, 0, queuety.seconds(clock_timestamp()));
    first_wake := (SELECT min(wake_at) FROM queuety.gates);
    SELECT a.clock, a.refusals, a.advances, a.gates, a.grants INTO clock, refusals, advances, gates, grants
    FROM queuety.run_limits(me, reports, asks, errands) a;
    -- Workers set their alarms by the first gate that is due, and otherwise only look once a second.
    IF grants IS NOT NULL AND (SELECT min(wake_at) FROM queuety.gates) < least(first_wake, clock + 1) THEN
        PERFORM queuety.notify('workers', 'gates');
    END IF;
    wake_in := CASE WHEN errands IS NOT NULL OR grants IS NOT NULL THEN queuety.next_wake(caller) END;
    COMMIT;
END $$;
