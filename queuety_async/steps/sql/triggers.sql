DROP TRIGGER IF EXISTS note_endings ON queuety.history;
CREATE TRIGGER note_endings AFTER INSERT ON queuety.history REFERENCING NEW TABLE AS finished
FOR EACH STATEMENT EXECUTE FUNCTION queuety.note_endings();

DROP TRIGGER IF EXISTS prune_steps ON queuety.history;
CREATE TRIGGER prune_steps AFTER DELETE ON queuety.history REFERENCING OLD TABLE AS forgotten
FOR EACH STATEMENT EXECUTE FUNCTION queuety.prune_steps();
