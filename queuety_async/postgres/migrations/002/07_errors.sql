-- Operators group and search the jobs that are being retried. A job that has never failed has no entry here.
CREATE INDEX live_failed ON queuety.live (id) WHERE errors IS NOT NULL;
