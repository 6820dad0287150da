-- name: backend_pid
SELECT pg_catalog.pg_backend_pid()

-- name: is_backend
SELECT WHERE pg_catalog.pg_backend_pid() = {pid:d}

-- name: notify_probe
SELECT pg_catalog.pg_notify($1, '')

-- name: session_settings
-- A null stands for PostgreSQL's built-in default. The join leaves out the settings that this server's version lacks.
-- What the DSN sets is kept, apart from the isolation level, on which limits and locks depend.
SELECT pg_catalog.set_config(name, coalesce(wanted, boot_val), false)
FROM pg_catalog.pg_settings JOIN (VALUES
    ('default_transaction_isolation', 'read committed'), ('search_path', NULL),
    ('statement_timeout', '0'), ('lock_timeout', '0'), ('transaction_timeout', '0'), ('idle_session_timeout', '0'),
    ('idle_in_transaction_session_timeout', '30s'), ('tcp_keepalives_idle', '60'),
    ('client_connection_check_interval', '1s'), ('synchronous_commit', 'on'),
    ('extra_float_digits', NULL), ('DateStyle', NULL), ('IntervalStyle', NULL), ('TimeZone', 'UTC'),
    ('bytea_output', NULL), ('standard_conforming_strings', NULL), ('array_nulls', NULL),
    ('transform_null_equals', NULL), ('quote_all_identifiers', NULL), ('exit_on_error', NULL),
    ('jit', 'off'), ('plan_cache_mode', NULL), ('enable_indexscan', NULL), ('enable_nestloop', NULL)
) AS ours (name, wanted) USING (name)
WHERE CASE WHEN name = 'default_transaction_isolation' THEN true
           WHEN source IN ('client', 'session') THEN false
           -- Every other level is durable, and may be a choice about replicas.
           WHEN name = 'synchronous_commit' THEN setting = 'off'
           -- This ends a statement whose client has given up on it. Other systems may refuse the setting.
           WHEN name = 'client_connection_check_interval' THEN pg_catalog.version() ~ 'linux'
           ELSE true END

-- name: local_settings
-- The statements with which a transaction through a pooler must begin, or null if the defaults do no harm.
SELECT pg_catalog.string_agg(cure, '; ' ORDER BY name) FROM (
    SELECT name, CASE
        WHEN name = 'default_transaction_isolation' AND setting <> 'read committed'
            THEN 'SET TRANSACTION ISOLATION LEVEL READ COMMITTED'
        WHEN source = 'client' THEN NULL
        WHEN name = 'synchronous_commit' AND setting = 'off' THEN 'SET LOCAL synchronous_commit = on'
        WHEN name = 'search_path' AND (pg_catalog.current_schemas(true))[1] <> 'pg_catalog'
            THEN 'SET LOCAL search_path = "$user", public'
        WHEN name IN ('statement_timeout', 'lock_timeout', 'transaction_timeout', 'idle_in_transaction_session_timeout')
            THEN CASE WHEN setting::int BETWEEN 1 AND 29999 THEN 'SET LOCAL ' || name || ' = ''10min''' END
        END AS cure
    FROM pg_catalog.pg_settings
) AS cures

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
