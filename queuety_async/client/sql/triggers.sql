DROP TRIGGER IF EXISTS count_finished ON queuety.history;
CREATE TRIGGER count_finished AFTER INSERT ON queuety.history REFERENCING NEW TABLE AS finished
FOR EACH STATEMENT EXECUTE FUNCTION queuety.on_finished();

DROP TRIGGER IF EXISTS count_forgotten ON queuety.history;
CREATE TRIGGER count_forgotten AFTER DELETE ON queuety.history REFERENCING OLD TABLE AS forgotten
FOR EACH STATEMENT EXECUTE FUNCTION queuety.on_forgotten();
