"""Writes the one statement that installs or upgrades a schema. Its frame is migrations/script.sql.

An app that opens runs the same text that `migrate --sql` prints.
"""

from __future__ import annotations

import re
from textwrap import indent

from .release import MIGRATIONS, Migration, in_schema, migrations, this_release

# SQLAlchemy would take such a colon for a parameter, or drop the backslash before it.
_RISKY_COLON = re.compile(r"(?<!:):(?=[\w$])|(?<=\\):")


def migration_script(schema: str, after: int, running_workers: str) -> str:
    """`running_workers` is the query for the workers that must stop before a breaking migration."""
    release, known = this_release(), migrations()
    frame = in_schema((MIGRATIONS / "script.sql").read_text("utf-8"), schema)
    return frame.format(
        schema=schema,
        after=after,
        version=release.version,
        oldest=oldest_version(),
        digest=release.digest,
        package_version=_package_version(),
        running_workers=indent(running_workers, " " * 28).lstrip(),
        migrations="\n".join(_step(migration, schema) for migration in known if migration.version > after),
        definitions=_execute(release.expand(release.definitions, schema)),
        triggers=_execute(release.expand(release.triggers, schema)),
    )


def oldest_version() -> int:
    """The version of the oldest code that can run on this release's schema."""
    return max(migration.version for migration in migrations() if migration.is_breaking)


def _step(migration: Migration, schema: str) -> str:
    columns, values = (", is_breaking", ", true") if migration.is_breaking else ("", "")
    record = f"INSERT INTO queuety.migrations (version{columns}) VALUES ({migration.version}{values});"
    statements = in_schema(f"{migration.text}\n{record}", schema)
    return f"IF found_version < {migration.version} THEN\n{_execute(statements)}\nEND IF;"


def _execute(statements: str) -> str:
    """The PL/pgSQL that runs these statements, written without the characters that drivers take for parameters."""
    hidden = _RISKY_COLON.sub("<colon>", statements).replace("%", "<percent>")
    return f"EXECUTE replace(replace($statements$\n{hidden}\n$statements$, '<colon>', chr(58)), '<percent>', chr(37));"


def _package_version() -> list[int]:
    """Its leading numbers, which tell the newer of two releases that share a version of the schema."""
    from importlib import metadata  # It is slow to import, and an ordinary start has no need of it.

    try:
        numbers = re.search(r"\d+(\.\d+)*", metadata.version("queuety-async"))
    except metadata.PackageNotFoundError:
        numbers = None
    return [int(number) for number in numbers[0].split(".")] if numbers else [0]
