-- name: backend_pid
SELECT pg_backend_pid()

-- name: session_settings
SELECT set_config('default_transaction_isolation', 'read committed', false), set_config('jit', 'off', false),
       set_config('idle_in_transaction_session_timeout', '30s', false),
       set_config('tcp_keepalives_idle', '60', false), set_config('idle_session_timeout', '0', false),
       -- Ends a statement whose client has given up on it. Other systems may refuse the setting.
       CASE WHEN version() ~ 'linux' THEN set_config('client_connection_check_interval', '1s', false) END,
       CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', false) END

-- name: is_installed
-- Reads the catalog as a table: to_regclass could answer from a cache that predates another process's install.
SELECT count(c.oid) > 0, count(n.oid) > 0
FROM pg_namespace n LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = 'migrations' WHERE n.nspname = $1

-- name: version
SELECT max(version) FROM queuety.migrations

-- name: lock_migrations
SELECT pg_advisory_xact_lock(hashtextextended('queuety.migrations', 0))

-- name: create_migrations
CREATE TABLE queuety.migrations (version int PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());
