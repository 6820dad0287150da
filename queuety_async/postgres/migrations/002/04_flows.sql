-- A batch is stopped, and resumed after a retry, a bounded number of jobs at a time.

ALTER TABLE queuety.flow_news RENAME TO flow_changes;
ALTER INDEX queuety.flow_news_of_xact RENAME TO flow_changes_of_xact;

ALTER TABLE queuety.flows RENAME called_off TO cancel_requested;
-- While it is set, the flow's unfinished jobs are being cancelled, and none of them may start.
ALTER TABLE queuety.flows RENAME stopping TO stop_reason;
ALTER TABLE queuety.flows
    ADD resumed boolean NOT NULL DEFAULT false,     -- Every buried job of the batch has been retried.
    ADD restore_from bigint;                        -- From this id on, jobs that a burial cancelled are
                                                    -- yet to come back.
UPDATE queuety.flows SET stop_reason = NULL WHERE finished_at IS NOT NULL AND stop_reason IS NOT NULL;

CREATE INDEX flows_stopping ON queuety.flows (id) WHERE stop_reason IS NOT NULL;
CREATE INDEX flows_restoring ON queuety.flows (id) WHERE restore_from IS NOT NULL;
