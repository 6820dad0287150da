-- Brings the queuety-async schema "{schema}" to version {version}, from version {after} or any later one.
-- It is one statement, which does all of its work or none, and does nothing where that work is done.
DO $migration$
DECLARE
    callers_settings jsonb := (
        SELECT jsonb_object_agg(name, current_setting(name))
        FROM unnest(ARRAY['lock_timeout', 'check_function_bodies', 'client_min_messages', 'search_path', 'role']) name);
    give_up_at timestamptz;
    found_version int := 0;
    namespace oid;
    table_owner oid;
    old_relations oid[];
    is_newest boolean := true;
    is_breaking_upgrade boolean;
    retired_digests text[] := ARRAY[]::text[];
    obstacles text;
    command text;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('queuety.migrations', 0));
    PERFORM set_config('search_path', 'pg_catalog, pg_temp', true), set_config('check_function_bodies', 'off', true),
            set_config('client_min_messages', 'warning', true);

    <<work>>
    BEGIN
        -- Find out what there is to do.
        SELECT oid INTO namespace FROM pg_namespace WHERE nspname = '{schema}';
        SELECT relowner INTO table_owner FROM pg_class WHERE relnamespace = namespace AND relname = 'migrations';
        IF FOUND THEN
            SELECT max(version) INTO found_version FROM queuety.migrations;
        END IF;
        IF found_version < {after} THEN
            RAISE USING
                MESSAGE = 'this script upgrades the schema "{schema}" from version {after}, but it is at version '
                || found_version || ': print another with `queuety-async migrate --sql --from ' || found_version || '`';
        END IF;
        IF found_version > 1 THEN
            EXIT work WHEN EXISTS (SELECT FROM queuety.releases WHERE digest = '{digest}')
                        OR (SELECT oldest_version > {version} FROM queuety.compatibility);
            is_newest := NOT EXISTS (
                SELECT FROM queuety.releases WHERE (version, package_version) > ({version}, ARRAY{package_version}));
            retired_digests := ARRAY(SELECT digest FROM queuety.releases WHERE version < {oldest});
        END IF;
        is_breaking_upgrade := found_version > 0 AND found_version < {oldest};
        old_relations := ARRAY(SELECT oid FROM pg_class WHERE relnamespace = namespace);

        IF found_version > 0 THEN
            IF NOT pg_has_role(table_owner, 'USAGE') THEN
                RAISE insufficient_privilege USING MESSAGE = 'its tables belong to ' || table_owner::regrole;
            END IF;
            -- An older snapshot would hide the jobs and the workers that arrive before the locks are taken.
            IF found_version < {version} AND current_setting('transaction_isolation') <> 'read committed' THEN
                RAISE 'an upgrade needs its transaction to begin with SET TRANSACTION ISOLATION LEVEL READ COMMITTED';
            END IF;
            -- What is new belongs to the owner of the rest, whoever runs this.
            IF has_schema_privilege(table_owner, namespace, 'CREATE')
               AND pg_get_userbyid(table_owner) <> current_user THEN
                PERFORM set_config('role', pg_get_userbyid(table_owner), true);
            END IF;
        END IF;

        -- Whatever waits for a lock holds up all who come after it. So each try waits briefly, and then lets go of
        -- everything that it has locked.
        give_up_at := clock_timestamp() + interval '15 seconds';
        LOOP
            BEGIN
                IF found_version > 0 AND is_newest THEN
                    -- This wait blocks no reads or writes, and is long enough for autovacuum to give way.
                    PERFORM set_config('lock_timeout', '3s', true);
                    LOCK queuety.live, queuety.history IN SHARE UPDATE EXCLUSIVE MODE;
                END IF;
                PERFORM set_config('lock_timeout', '200ms', true);

                IF is_breaking_upgrade THEN
                    -- Look for workers, shut the door, and look again. One that is trying to join by then finds
                    -- its functions gone afterwards.
                    FOR look IN 1..2 LOOP
                        obstacles := (
                            {running_workers});
                        IF obstacles IS NOT NULL THEN
                            RAISE object_in_use USING MESSAGE = 'version {version} of the schema "{schema}" cannot be '
                                || 'installed while older workers run. Stop these first: ' || obstacles;
                        END IF;
                        EXIT WHEN look = 2;
                        -- A silent worker may still hold the locks of its jobs, or have left a statement open.
                        BEGIN
                            PERFORM pg_terminate_backend(pid) FROM pg_locks
                            WHERE locktype = 'advisory' AND objsubid = 2 AND objid IN (SELECT id FROM queuety.workers)
                              AND (classid = 'queuety.live'::regclass
                                   OR classid = 'queuety.workers'::regclass AND mode = 'ExclusiveLock')
                              AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
                        EXCEPTION WHEN insufficient_privilege THEN
                            RAISE WARNING 'may not end the session of a silent worker, which runs as another role';
                        END;
                        LOCK queuety.workers;
                    END LOOP;
                    LOCK queuety.live, queuety.history;
                END IF;

                -- A table has one set of triggers, which is the newest release's.
                IF found_version > 1 AND is_newest THEN
                    FOR command IN
                        SELECT 'DROP TRIGGER ' || quote_ident(tgname) || ' ON ' || tgrelid::regclass
                        FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
                        WHERE pronamespace = namespace
                          AND right(proname, 9) IN (SELECT '_' || digest FROM queuety.releases)
                        ORDER BY tgrelid
                    LOOP
                        EXECUTE command;
                    END LOOP;
                END IF;

                -- Drop the functions and types of the releases that can never run again.
                FOR command IN
                    WITH suffixes AS (SELECT '_' || unnest(retired_digests))
                    SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ', ') FROM pg_proc
                    WHERE pronamespace = namespace AND right(proname, 9) IN (TABLE suffixes) HAVING count(*) > 0
                    UNION ALL
                    SELECT 'DROP TYPE ' || string_agg(oid::regtype::text, ', ') FROM pg_type
                    WHERE typnamespace = namespace AND typtype = 'c' AND right(typname, 9) IN (TABLE suffixes)
                    HAVING count(*) > 0
                    ORDER BY 1
                LOOP
                    EXECUTE command;
                END LOOP;

                IF namespace IS NULL THEN
                    CREATE SCHEMA "{schema}";
                END IF;
                IF found_version = 0 THEN
                    CREATE TABLE queuety.migrations (
                        version int PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());
                END IF;

{migrations}

{definitions}

IF is_newest THEN
{triggers}
END IF;

                EXIT;
            EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
                IF clock_timestamp() > give_up_at THEN
                    SELECT string_agg(DISTINCT pid::text, ', ') INTO obstacles FROM pg_locks
                    WHERE relation = ANY (old_relations) AND pid <> pg_backend_pid()
                      AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
                    RAISE lock_not_available USING MESSAGE = 'other transactions keep the tables of the schema '
                        || '"{schema}" locked' || coalesce(' (PostgreSQL processes ' || obstacles || ')', '');
                END IF;
                PERFORM pg_sleep(0.4 + random() * 0.6);
            END;
        END LOOP;

        DELETE FROM queuety.releases WHERE digest = ANY (retired_digests);
        DELETE FROM queuety.pending_upgrades WHERE version <= {version};
        INSERT INTO queuety.releases (digest, version, package_version)
        VALUES ('{digest}', {version}, ARRAY{package_version});

        -- What a role may do with all of the main tables, it may do with the new ones, and it may call the functions.
        FOR command IN
            WITH rights AS (
                SELECT privilege_type, bool_and(is_grantable) AS is_grantable,
                       CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role_name
                FROM pg_class, aclexplode(relacl)
                WHERE oid = ANY (old_relations) AND relname IN ('live', 'history', 'workers', 'migrations')
                  AND pg_get_userbyid(grantee) <> current_user
                GROUP BY grantee, privilege_type HAVING count(DISTINCT oid) = 4
            )
            SELECT 'GRANT ' || privilege_type || ' ON ' || oid::regclass || ' TO ' || role_name
                   || CASE WHEN is_grantable THEN ' WITH GRANT OPTION' ELSE '' END
            FROM rights, pg_class
            WHERE relnamespace = namespace AND relkind IN ('r', 'v') AND oid <> ALL (old_relations)
              AND oid IN (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid())
            UNION ALL
            SELECT 'GRANT EXECUTE ON ROUTINE ' || oid::regprocedure || ' TO ' || role_name FROM rights, pg_proc
            WHERE pronamespace = namespace AND right(proname, 9) = '_{digest}' AND proacl IS NOT NULL
              AND privilege_type = 'SELECT'
        LOOP
            EXECUTE command;
        END LOOP;
    END work;

    PERFORM set_config(key, value, true) FROM jsonb_each_text(callers_settings);
END $migration$;
