DROP TRIGGER IF EXISTS note_blocks ON queuety.history;
CREATE TRIGGER note_blocks AFTER INSERT ON queuety.history REFERENCING NEW TABLE AS finished
FOR EACH STATEMENT EXECUTE FUNCTION queuety.note_blocks();

DROP TRIGGER IF EXISTS forget_blocks ON queuety.history;
CREATE TRIGGER forget_blocks AFTER DELETE ON queuety.history REFERENCING OLD TABLE AS forgotten
FOR EACH STATEMENT EXECUTE FUNCTION queuety.forget_blocks();
