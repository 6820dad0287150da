-- A worker's one statement for its jobs: it records outcomes, runs the limits and claims, in one transaction.
-- So a finished job's lock is free, no wake-up falls between the two, and a worker that cannot record cannot claim.

-- Puts running jobs back. Each kind is 'failed', 'deferred', 'waiting', 'suspended', 'returned' or 'lost', and only
-- a failure spends its attempt. A job goes to its line if it is given one. Otherwise a suspended one waits for its
-- steps, and any other goes back to its lane, after its delay if it has one. 'excused' is a deferral with a count of
-- its own.
CREATE FUNCTION queuety.requeue(
    ids bigint[], claim_numbers int[], kinds text[], delays float8[], reasons text[], new_errors text[],
    lines bigint[], stacks bigint[], new_costs text[], OUT moved bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    heads text[];
    unwanted bigint[];
    suspended bigint[];
BEGIN
    WITH back AS (
        UPDATE queuety.live j
        SET losses = CASE WHEN kind = 'lost' THEN j.losses + 1 WHEN kind IN ('failed', 'deferred', 'suspended') THEN 0
                          ELSE j.losses END,
            place = CASE WHEN o.line IS NOT NULL THEN 'line' WHEN kind = 'suspended' THEN 'steps'
                         WHEN kind IN ('failed', 'deferred') THEN 'lane'
                         ELSE queuety.pending_place(j.losses + (kind = 'lost')::int) END,
            status = CASE WHEN o.line IS NULL AND kind <> 'suspended' THEN 'pending' ELSE 'waiting' END, worker = NULL,
            line = o.line, stack = o.stack, costs = o.costs::int[],
            run_at = coalesce(queuety.after(o.delay), j.run_at),
            reason = CASE WHEN j.cancelling IS NULL THEN o.reason ELSE j.reason END,
            attempts = j.attempts - (kind <> 'failed')::int, errors = queuety.add_error(j.errors, o.error),
            deferrals = j.deferrals + (kind = 'deferred')::int,
            excused = CASE WHEN given_kind = 'excused' THEN coalesce(j.excused, 0) + 1 ELSE j.excused END,
            deferred = kind = 'deferred' OR (j.deferred AND kind NOT IN ('failed', 'suspended')),
            retry_until = coalesce(j.retry_until, j.run_at + j.retry_for * interval '1 second')
        FROM (SELECT unnest(ids), unnest(claim_numbers), unnest(kinds), unnest(delays), unnest(reasons),
                     unnest(new_errors), unnest(lines), unnest(stacks), unnest(new_costs)
             ) o(id, claim, given_kind, delay, reason, error, line, stack, costs),
             LATERAL (SELECT CASE WHEN given_kind = 'excused' THEN 'deferred' ELSE given_kind END) k(kind)
        WHERE j.id BETWEEN o.id AND o.id AND j.claims = o.claim AND j.status = 'processing'
        RETURNING j.id, j.queue, j.priority, j.tenant, j.run_at, j.place, j.cancelling, kind
    ), counted AS (
        INSERT INTO queuety.job_counts (queue, status, n)
        SELECT queue, kind, count(*) FROM back WHERE kind = 'failed' GROUP BY 1, 2
    )
    SELECT coalesce(array_agg(id), '{}'), array_agg(id) FILTER (WHERE cancelling IS NOT NULL),
           array_agg(id) FILTER (WHERE cancelling IS NULL AND place = 'steps'),
           ARRAY(SELECT queuety.head(queue, priority, tenant, min(run_at), min(id))
                 FROM back WHERE place = 'lane' GROUP BY queue, priority, tenant)
    INTO moved, unwanted, suspended, heads FROM back;
    PERFORM queuety.notify_all('due', heads), queuety.suspend(suspended);
    IF unwanted IS NOT NULL THEN
        PERFORM queuety.finish_all(array_agg(id), 'cancelled', coalesce(reason, 'cancelled'))
        FROM queuety.live WHERE id = ANY (unwanted) GROUP BY reason;
    END IF;
END $$;

-- Skips a row that is locked, as it is while its handler completes the job in a transaction of its own.
CREATE FUNCTION queuety.set_progress(reports text) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    UPDATE queuety.live SET progress = mine.progress
    FROM (SELECT j.id, r.progress
          FROM jsonb_to_recordset(reports::jsonb) r(id bigint, claim int, progress jsonb),
               LATERAL (SELECT id FROM queuety.live WHERE id = r.id AND claims = r.claim FOR UPDATE SKIP LOCKED) j) mine
    WHERE live.id BETWEEN mine.id AND mine.id;
END $$;

-- The outcomes of runs, as the arguments of finish() and of requeue(). Each field is an array, or the text of one.
CREATE TYPE queuety.finished_runs AS (
    ids text, claims text, statuses text[], results text[], reasons text[], errors text[]
);
CREATE TYPE queuety.requeued_runs AS (
    ids text, claims text, kinds text[], delays float8[], reasons text[], errors text[],
    lines text, stacks text, costs text[]
);

-- Returns the jobs whose outcomes were refused, because those runs no longer own them.
CREATE FUNCTION queuety.record_outcomes(f queuety.finished_runs, r queuety.requeued_runs, OUT refused bigint[])
LANGUAGE plpgsql AS $$
DECLARE
    finished bigint[] := f.ids::bigint[];
    requeued bigint[] := r.ids::bigint[];
    recorded bigint[] := '{}';
BEGIN
    IF finished IS NOT NULL THEN
        recorded := queuety.finish(finished, f.claims::int[], f.statuses, f.results, f.reasons, f.errors);
    END IF;
    IF requeued IS NOT NULL THEN
        recorded := recorded || queuety.requeue(
            requeued, r.claims::int[], r.kinds, r.delays, r.reasons, r.errors,
            r.lines::bigint[], r.stacks::bigint[], r.costs);
    END IF;
    IF cardinality(recorded) < cardinality(finished || requeued) THEN
        refused := ARRAY(SELECT unnest(finished || requeued) EXCEPT SELECT unnest(recorded));
        DELETE FROM queuety.lingering_locks WHERE job = ANY (refused);
    END IF;
END $$;

-- Starts a worker's statement, and returns whether the worker is still known. A worker raises its generation when it
-- gives up on a statement, which may yet arrive and must then do nothing. The lock lets others wait for it, or end it.
CREATE FUNCTION queuety.begin_work(worker int, of_generation int) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    latest int;
BEGIN
    PERFORM queuety.prefer_indexes(), queuety.commit_durably(),
            pg_advisory_xact_lock_shared(queuety.lock_space('queuety.live'), worker);
    SELECT generation INTO latest FROM queuety.workers WHERE id = worker AND NOT lost;
    IF latest > of_generation THEN
        RAISE 'a later statement of this worker has overtaken this one';
    END IF;
    RETURN latest IS NOT NULL;
END $$;

CREATE FUNCTION queuety.worker_process(worker int, names text[], served text[], slots int, suspects int, lead float8)
RETURNS queuety.process LANGUAGE plpgsql AS $$
BEGIN
    RETURN (worker::bigint, names, served, ARRAY(SELECT queue COLLATE "default" FROM queuety.paused), slots, suspects,
            lead, queuety.seconds(clock_timestamp()));
END $$;

-- Claims the jobs that lines were granted, then a suspect if one is wanted, and then jobs from the lanes.
-- They are to start in that order, in which `start_order` has their ids.
CREATE FUNCTION queuety.claim_all(
    me queuety.process, granted bigint[], look_for_suspect boolean, lanes text, wanted int,
    OUT runs queuety.runs, OUT start_order bigint[], OUT heads text
) LANGUAGE plpgsql AS $$
DECLARE
    picked tid[] := '{}';
    from_lanes record;
BEGIN
    start_order := coalesce(granted, '{}');
    IF look_for_suspect AND me.suspects > 0 AND cardinality(start_order) < wanted THEN
        start_order := start_order || ARRAY(
            SELECT j.id FROM queuety.due_suspects(me) suspect JOIN queuety.live j ON j.id BETWEEN suspect AND suspect
            WHERE j.status = 'pending' LIMIT 1 FOR UPDATE OF j SKIP LOCKED);
    END IF;
    IF start_order <> '{}' THEN
        picked := ARRAY(SELECT ctid FROM queuety.live WHERE id = ANY (start_order));
    END IF;
    IF lanes IS NOT NULL THEN
        from_lanes := queuety.pick_jobs(me, lanes, wanted - cardinality(picked));
        picked := picked || from_lanes.picked;
        start_order := start_order || from_lanes.ids;
        heads := from_lanes.heads;
    END IF;
    IF picked <> '{}' THEN
        runs := queuety.claim(me.id::int, queuety.mark_stopped_members(picked));
    END IF;
END $$;

-- The arguments and the answer are described in worker/wire.py, which passes them by name. It is a procedure so that
-- it can commit before it answers: a worker that is frozen, or slow to read, then holds no lock.
CREATE PROCEDURE queuety.work(
    worker int, generation int, classes text[], served text[], progress text, checkpoints queuety.checkpoints,
    finished queuety.finished_runs, requeued queuety.requeued_runs,
    reports queuety.report_columns, asks queuety.ask_columns, errands text,
    lanes text, wanted int, wanted_from_lines int, may_run_suspect boolean, look_for_suspect boolean, lead float8,
    INOUT known boolean DEFAULT NULL, INOUT refused bigint[] DEFAULT NULL, INOUT checkpoint_answer text DEFAULT NULL,
    INOUT clock float8 DEFAULT NULL, INOUT refusals int[] DEFAULT NULL, INOUT advances text DEFAULT NULL,
    INOUT gates text DEFAULT NULL, INOUT grants text DEFAULT NULL, INOUT wake_in float8 DEFAULT NULL,
    INOUT offer text DEFAULT NULL, INOUT heads text DEFAULT NULL, INOUT heads_at bigint DEFAULT NULL,
    INOUT runs queuety.runs DEFAULT NULL, INOUT start_order bigint[] DEFAULT NULL
) LANGUAGE plpgsql AS $$
DECLARE
    me queuety.process;
    granted bigint[];
    claimed record;
    setting text;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    known := queuety.begin_work(worker, generation);
    IF NOT known THEN RETURN; END IF;

    -- A row that someone keeps locked must not hold up the other outcomes. The worker will find which it is.
    setting := set_config('lock_timeout', '250ms', true) || queuety.set_progress(progress);
    IF checkpoints.jobs IS NOT NULL THEN
        checkpoint_answer := queuety.store_steps(checkpoints);
    END IF;
    refused := queuety.record_outcomes(finished, requeued);
    setting := set_config('lock_timeout', '0', true);

    me := queuety.worker_process(worker, classes, served, wanted_from_lines, may_run_suspect::int, lead);
    IF num_nonnulls(reports.ids, asks.ids, errands) > 0 THEN
        SELECT a.clock, a.refusals, a.advances, a.gates, a.grants, a.jobs, a.suspects
        INTO clock, refusals, advances, gates, grants, granted, me.suspects
        FROM queuety.run_limits(me, reports, asks, errands) a;
        IF errands IS NOT NULL OR grants IS NOT NULL THEN
            wake_in := queuety.next_wake(worker);
            offer := queuety.first_offer(me);
        END IF;
    END IF;
    claimed := queuety.claim_all(me, granted, look_for_suspect, lanes, wanted);
    heads := claimed.heads;
    runs := claimed.runs;
    start_order := claimed.start_order;
    heads_at := queuety.to_micros(clock_timestamp());
    COMMIT;
END $$;

-- The queue and the priority of the first line that has room and that this worker could run.
CREATE FUNCTION queuety.first_offer(me queuety.process) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    me.slots := 1;
    RETURN (SELECT json_build_array(queue, priority) FROM queuety.offers_for(me) LIMIT 1);
END $$;

-- Backs the notifications up: finds one page of lanes and other work.
CREATE FUNCTION queuety.poll(
    worker int, names text[], served text[], depth int, INOUT last_lane text,
    OUT heads text, OUT heads_at bigint, OUT has_suspects boolean, OUT offer text, OUT wake_in float8
) LANGUAGE plpgsql AS $$
DECLARE
    me queuety.process := queuety.worker_process(worker, names, served, 1, 1, 0);
BEGIN
    PERFORM queuety.prefer_indexes();
    SELECT l.last_lane, l.heads INTO last_lane, heads FROM queuety.find_lanes(me, depth, last_lane) l;
    heads_at := queuety.to_micros(clock_timestamp());
    has_suspects := EXISTS (SELECT FROM queuety.due_suspects(me));
    offer := queuety.first_offer(me);
    wake_in := queuety.next_wake(worker);
END $$;
