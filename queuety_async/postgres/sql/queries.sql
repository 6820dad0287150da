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
-- Whether there are tables, and the functions with this digest. It reads the catalog as a table, since to_regclass
-- could answer from a cache that predates another process's install.
SELECT EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = 'migrations'),
       EXISTS (SELECT FROM pg_proc WHERE pronamespace = n.oid AND proname = ('repair_sequences_' || $2::text)::name)
FROM (SELECT (SELECT oid FROM pg_namespace WHERE nspname = $1)) n(oid)

-- name: check_schema
SELECT version, oldest_version, queuety.repair_sequences() FROM queuety.compatibility

-- name: schema_version
-- This reads any version of the table, whichever columns it has.
SELECT max(version), coalesce(max(version) FILTER (WHERE to_jsonb(m) @> '{"is_breaking": true}'), 0)
FROM queuety.migrations m

-- name: compatibility
-- It calls none of our functions, so that it still works once they have been dropped.
SELECT version, oldest_version, pending_version FROM queuety.compatibility

-- name: is_migrating
SELECT NOT pg_try_advisory_xact_lock_shared(hashtextextended('queuety.migrations', 0))

-- name: running_workers
-- The workers that may be running jobs, in words, or null. It works on every version of the schema. A worker that has
-- lost its session has a few seconds to come back, and one that has a session may be silent for longer.
SELECT string_agg('worker ' || id || ' (pid ' || w.pid || ' on ' || host || ')', ', ' ORDER BY id)
FROM queuety.workers w
WHERE greatest(seen_at, pg_postmaster_start_time()) > clock_timestamp() - CASE WHEN EXISTS (
    SELECT FROM pg_locks
    WHERE locktype = 'advisory' AND classid = w.tableoid AND objid = w.id AND objsubid = 2 AND mode = 'ExclusiveLock'
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
) THEN interval '30 seconds' ELSE interval '5 seconds' END

-- name: announce_upgrade
-- The notice lapses unless it is renewed, so that old workers can start again if the upgrade is called off.
INSERT INTO queuety.pending_upgrades VALUES ($1, clock_timestamp() + interval '5 seconds')
ON CONFLICT (version) DO UPDATE SET expires_at = excluded.expires_at

-- name: forget_reused_ids
DELETE FROM queuety.history WHERE id IN (SELECT id FROM queuety.live);
