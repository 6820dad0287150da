-- Suspending jobs, and letting them go when a sleep ends, a signal comes or their children have ended.
--
-- A wait is ended either by its job's own run or while the job is suspended, so a run always knows how its waits stand.
-- Whoever suspends a job, or does what it may be waiting for, then calls resume(). That locks the job's waiting steps
-- until it commits, so of two that race, the second sees what the first did. Nobody waits for those locks: one that
-- cannot have them leaves word in the outbox, and the job is looked at again once that has been committed.

-- The status that a waiting step should now have, or null if it goes on waiting.
CREATE FUNCTION queuety.end_of_wait(s queuety.steps) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN s.kind = 'children' THEN CASE WHEN (
            SELECT true FROM queuety.children WHERE parent = s.job AND step = s.name AND status IS NULL LIMIT 1
        ) IS NULL THEN 'done' END
        WHEN s.kind = 'signal' AND (
            SELECT (sent_at > s.due_at) IS NOT TRUE FROM queuety.signals WHERE job = s.job AND name = s.name
        ) THEN 'done'
        WHEN s.due_at <= statement_timestamp() THEN CASE s.kind WHEN 'signal' THEN 'timed out' ELSE 'done' END END
$$;

-- Ends those of these waits that are over, and returns their jobs.
CREATE FUNCTION queuety.end_waits(jobs bigint[], names text[], OUT ended bigint[]) LANGUAGE plpgsql STRICT AS $$
BEGIN
    WITH judged AS MATERIALIZED (
        SELECT s.* FROM unnest(jobs, names) w(job, name), LATERAL (
            SELECT ctid AS address, queuety.end_of_wait(steps) AS status FROM queuety.steps
            WHERE job = w.job AND name = w.name AND status = 'waiting' LIMIT 1) s
    ), changed AS (
        UPDATE queuety.steps s
        SET status = judged.status, finished_at = statement_timestamp(),
            result = (SELECT value FROM queuety.signals
                      WHERE s.kind = 'signal' AND judged.status = 'done' AND job = s.job AND name = s.name)
        FROM judged WHERE s.ctid = address AND judged.status IS NOT NULL RETURNING s.job
    )
    SELECT array_agg(DISTINCT job) INTO ended FROM changed;
    PERFORM queuety.refresh_attempts(ended);
END $$;

-- Has follow_up() called for these jobs once this transaction has committed.
CREATE FUNCTION queuety.follow_up_later(jobs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    INSERT INTO queuety.outbox (audience, topic, data) VALUES ('workers', 'steps', to_json(jobs));
    IF NOT queuety.is_using_outbox() THEN
        PERFORM queuety.notify('workers', 'waits');
    END IF;
END $$;

-- Behind a pooler, the server's default isolation may apply. A statement then cannot see what was committed since its
-- transaction began.
CREATE FUNCTION queuety.has_fixed_snapshot() RETURNS boolean
LANGUAGE sql STABLE AS $$ SELECT current_setting('transaction_isolation') <> 'read committed' $$;

-- Lets go of those of these jobs that are suspended, and have a wait that is over.
CREATE FUNCTION queuety.resume(jobs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    busy bigint[];
    ready bigint[];
    names text[];
BEGIN
    IF queuety.is_using_outbox() OR (queuety.has_fixed_snapshot() AND pg_trigger_depth() > 0) THEN
        PERFORM queuety.follow_up_later(jobs);
        RETURN;
    END IF;
    busy := ARRAY(
        SELECT DISTINCT s.job FROM unnest(jobs) id, LATERAL (
            SELECT job, name FROM queuety.steps WHERE job = id AND status = 'waiting' OFFSET 0) s
        WHERE (SELECT true FROM queuety.steps WHERE job = s.job AND name = s.name FOR UPDATE SKIP LOCKED) IS NULL);

    WITH over AS MATERIALIZED (
        SELECT s.job, s.name,
               (SELECT true FROM queuety.live WHERE id = s.job AND (place = 'steps') IS TRUE
                FOR UPDATE SKIP LOCKED) AS is_locked
        FROM (SELECT unnest(jobs) EXCEPT SELECT unnest(busy)) w(job), LATERAL (
            SELECT job, name FROM queuety.steps
            WHERE (SELECT place = 'steps' FROM queuety.live WHERE id = w.job)
              AND job = w.job AND status = 'waiting' AND queuety.end_of_wait(steps) IS NOT NULL OFFSET 0) s
    )
    SELECT array_agg(job) FILTER (WHERE is_locked), array_agg(name) FILTER (WHERE is_locked),
           busy || array_agg(job) FILTER (WHERE is_locked IS NULL)
    INTO ready, names, busy FROM over;

    IF ready IS NOT NULL THEN
        PERFORM queuety.release(queuety.end_waits(ready, names), 'steps');
    END IF;
    PERFORM queuety.follow_up_later(nullif(busy, '{}'));
END $$;

-- Follows requeue(), for the jobs that it has put in the place 'steps'.
CREATE FUNCTION queuety.suspend(jobs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    UPDATE queuety.live j SET wake_at = w.first
    FROM (SELECT id, (SELECT min(due_at) FROM queuety.steps WHERE job = id AND status = 'waiting') AS first
          FROM unnest(jobs) id OFFSET 0) w
    WHERE j.id BETWEEN w.id AND w.id AND j.wake_at IS DISTINCT FROM w.first;
    -- The workers find the later ones by themselves, in time.
    IF (SELECT min((SELECT wake_at FROM queuety.live WHERE id = job)) FROM unnest(jobs) job) < queuety.after(2) THEN
        PERFORM queuety.notify('workers', 'waits');
    END IF;
    PERFORM queuety.resume(jobs);
END $$;

-- Resumes a batch of the jobs whose time has come. Returns the seconds until it is the next one's.
CREATE FUNCTION queuety.wake_sleepers() RETURNS float8 LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.prefer_indexes();
    PERFORM queuety.resume(array_agg(id)) FROM (
        SELECT id FROM queuety.live WHERE place = 'steps' AND wake_at <= statement_timestamp()
        ORDER BY wake_at LIMIT 2000 FOR UPDATE SKIP LOCKED) due;
    RETURN (SELECT queuety.seconds(wake_at) - queuety.seconds(clock_timestamp()) FROM queuety.live
            WHERE place = 'steps' AND wake_at IS NOT NULL ORDER BY wake_at LIMIT 1);
END $$;

-- Does for these jobs whatever an earlier transaction could not. Each part does nothing where it does not apply.
CREATE FUNCTION queuety.follow_up(jobs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM queuety.resume(jobs), queuety.cancel_children(jobs);
    -- If one of the jobs has been suspended unseen, this fails the transaction, and the word stays in the outbox.
    PERFORM FROM queuety.live WHERE queuety.has_fixed_snapshot() AND id = ANY (jobs) FOR UPDATE SKIP LOCKED;
    -- A signal may be committed after its job has been pruned.
    DELETE FROM queuety.signals s USING unnest(jobs) w(job)
    WHERE s.job BETWEEN w.job AND w.job AND (SELECT id FROM queuety.stored_jobs WHERE id = w.job LIMIT 1) IS NULL;
    PERFORM queuety.free_kept_locks(jobs);
END $$;

-- Stores a signal, unless its job has ended or has one of that name. It may run in a caller's transaction.
CREATE FUNCTION queuety.signal(
    to_job bigint, signal_name text, signal_value text, OUT job_status text, OUT is_first boolean, OUT xact text
) LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    SELECT status INTO job_status FROM queuety.stored_jobs WHERE id = to_job;
    IF job_status IN ('pending', 'waiting', 'processing') THEN
        PERFORM queuety.commit_durably(), queuety.use_outbox();
        INSERT INTO queuety.signals (job, name, value) VALUES (to_job, signal_name, signal_value)
        ON CONFLICT DO NOTHING;
        is_first := FOUND;
        PERFORM queuety.follow_up_later(ARRAY[to_job]) WHERE is_first;
        xact := pg_current_xact_id_if_assigned();
    END IF;
END $$;
