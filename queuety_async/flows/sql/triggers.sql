DROP TRIGGER IF EXISTS note_ended ON queuety.history;
CREATE TRIGGER note_ended AFTER INSERT ON queuety.history REFERENCING NEW TABLE AS changed
FOR EACH STATEMENT EXECUTE FUNCTION queuety.note_flow_changes();

DROP TRIGGER IF EXISTS note_removed ON queuety.history;
CREATE TRIGGER note_removed AFTER DELETE ON queuety.history REFERENCING OLD TABLE AS changed
FOR EACH STATEMENT EXECUTE FUNCTION queuety.note_flow_changes();

DROP TRIGGER IF EXISTS settle_flows ON queuety.flow_changes;
CREATE CONSTRAINT TRIGGER settle_flows AFTER INSERT ON queuety.flow_changes DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION queuety.settle_flows();
