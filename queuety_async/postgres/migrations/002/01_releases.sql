-- Breaking: jobs and gates are stored differently, and functions now belong to releases.

ALTER TABLE queuety.migrations ADD is_breaking boolean NOT NULL DEFAULT false;

-- There is a row for each release whose functions are installed. Their names end in its digest.
CREATE TABLE queuety.releases (
    digest text PRIMARY KEY,
    version int NOT NULL,               -- It needs this version of the schema.
    package_version int[] NOT NULL,
    installed_at timestamptz NOT NULL DEFAULT now()
);

-- A process is waiting to apply the breaking migration of this version, and asks older workers to stop.
CREATE TABLE queuety.pending_upgrades (version int PRIMARY KEY, expires_at timestamptz NOT NULL);

-- Every release reads this to learn whether it may run, so no migration may remove or change a column of it.
CREATE VIEW queuety.compatibility AS
SELECT max(version) AS version, max(version) FILTER (WHERE is_breaking) AS oldest_version,
       (SELECT max(version) FROM queuety.pending_upgrades WHERE expires_at > statement_timestamp()) AS pending_version
FROM queuety.migrations;

-- The first release installed its functions under bare names. They are dropped by signature and without CASCADE,
-- since the schema may also hold the user's own. A fresh install has none of them.
DO $$ BEGIN
    IF to_regprocedure('queuety.probe_gates()') IS NULL THEN RETURN; END IF;
    DROP INDEX queuety.live_waiting;
    DROP TRIGGER count_finished ON queuety.history;
    DROP TRIGGER count_forgotten ON queuety.history;
    DROP TRIGGER note_ended ON queuety.history;
    DROP TRIGGER note_removed ON queuety.history;
    DROP TRIGGER note_blocks ON queuety.history;
    DROP TRIGGER forget_blocks ON queuety.history;
    DROP TRIGGER settle_flows ON queuety.flow_news;
    DROP FUNCTION
        queuety.add_error(jsonb,text), queuety.after(float8), queuety.announce(text,int,timestamptz,bigint),
        queuety.audit(bigint[],int[]), queuety.call_back(bigint,text), queuety.call_back_if_due(queuety.flows),
        queuety.cancel(bigint[],text), queuety.cancel_flow(bigint), queuety.cancel_if(bigint[],text,text),
        queuety.cancel_members(bigint,text,boolean), queuety.chain_reason(bigint), queuety.channel(text),
        queuety.check_holders(jsonb,float8),
        queuety.claim(int,int,text[],text[],boolean,text[],int[],float8[],bigint[]), queuety.commit_durably(),
        queuety.endings(bigint[]), queuety.enqueue(text[],text[],int[],int[],float8[],float8[],text[],text[]),
        queuety.enqueue_flow(text,text,boolean,text[],text[],text[],int[],int[],float8[],float8[],text[],text[]),
        queuety.enqueue_unique(text[],text[],int[],int[],float8[],float8[],text[],text[],text[],float8[]),
        queuety.epoch(timestamptz), queuety.evict(int,boolean), queuety.find_jobs(text,text,text,float8,bigint,int),
        queuety.finish(bigint[],int[],text[],text[],text[],text[]), queuety.flow_of(bigint),
        queuety.flow_status(queuety.flows), queuety.fold_tallies(), queuety.forget_blocks(),
        queuety.heads(text[],text[],int[],float8[],bigint[]), queuety.is_connected(int),
        queuety.join_workers(int,text,int,text[],text[],int), queuety.keep_room(queuety.gates,queuety.visit),
        queuety.leave_workers(int), queuety.lock_gates(bigint[]), queuety.lock_space(regclass), queuety.next_wake(),
        queuety.note_blocks(), queuety.note_flow_news(), queuety.on_finished(), queuety.on_forgotten(),
        queuety.passes(text,text,text,text,text,text), queuety.place(int,bigint), queuety.probe_gates(),
        queuety.prune_gates(), queuety.prune_history(float8), queuety.purge(bigint[],text),
        queuety.requeue(bigint[],int[],float8[],bigint[],text[],text[],boolean), queuety.rescue(int,timestamptz),
        queuety.reset_throttle(bigint,text), queuety.retry(bigint[],text[]), queuety.return_strays(int,bigint[]),
        queuety.schedule_clock(), queuety.set_progress(text), queuety.settle_flows(),
        queuety.sift_live(text,text,text,timestamptz,bigint,bigint,int), queuety.spans_of(bigint[]),
        queuety.start_time(float8,float8), queuety.steer_chain(queuety.flow_event), queuety.survey(text[],text[]),
        queuety.suspects(text[],text[]), queuety.swap_locks(bigint[],bigint[]),
        queuety.sync(int,int,text,text,boolean,bigint[],int[],text[],text[],text[],text[],
                     bigint[],int[],float8[],bigint[],text[],text[]),
        queuety.tick(text,text,timestamptz,timestamptz,text,text,int,int,text,text),
        queuety.visit_gate(text,queuety.visit), queuety.visit_lone_locks(text,queuety.visit[]),
        queuety.wake(bigint,bigint,int);
    DROP TYPE queuety.visit, queuety.flow_event;
END $$;
