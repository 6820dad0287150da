-- The first release installed its functions under bare names, and a view on columns that change below.
-- Its triggers, and one index, go with the functions that they call.
DROP VIEW IF EXISTS queuety.jobs;

DO $$
DECLARE
    routine regprocedure;
BEGIN
    FOR routine IN
        SELECT oid FROM pg_proc
        WHERE pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = CAST('queuety.live' AS regclass))
          AND proname IN (
            'add_error', 'after', 'announce', 'audit', 'call_back', 'call_back_if_due', 'cancel', 'cancel_flow',
            'cancel_if', 'cancel_members', 'chain_reason', 'channel', 'check_holders', 'claim', 'commit_durably',
            'endings', 'enqueue', 'enqueue_flow', 'enqueue_unique', 'epoch', 'evict', 'find_jobs', 'finish',
            'flow_of', 'flow_status', 'fold_tallies', 'forget_blocks', 'heads', 'is_connected', 'join_workers',
            'keep_room', 'leave_workers', 'lock_gates', 'lock_space', 'next_wake', 'note_blocks', 'note_flow_news',
            'on_finished', 'on_forgotten', 'passes', 'place', 'probe_gates', 'prune_gates', 'prune_history',
            'purge', 'requeue', 'rescue', 'reset_throttle', 'retry', 'return_strays', 'schedule_clock',
            'set_progress', 'settle_flows', 'sift_live', 'spans_of', 'start_time', 'steer_chain', 'survey',
            'suspects', 'swap_locks', 'sync', 'tick', 'visit_gate', 'visit_lone_locks', 'wake')
    LOOP
        EXECUTE 'DROP FUNCTION ' || CAST(routine AS text) || ' CASCADE';
    END LOOP;
END $$;

DROP TYPE IF EXISTS queuety.visit, queuety.flow_event;
