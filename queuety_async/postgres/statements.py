"""The named statements of every package, for one schema.

A package keeps its SQL in a folder named `sql`. There `queries.sql` has named statements, `triggers.sql` has triggers,
and every other file has functions and types. See release.py for how those are named.
"""

from __future__ import annotations

import re
from functools import cache

from ..core.errors import ConfigurationError
from .release import PACKAGE, read_files, this_release
from .script import migration_script


@cache
def _queries() -> dict[str, str]:
    text = read_files(PACKAGE.glob("*/sql/queries.sql"))
    _, *parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
    bodies = [re.sub(r"^--.*\n", "", body, flags=re.MULTILINE).strip() for body in parts[1::2]]
    return dict(zip(parts[::2], bodies, strict=True))


class Sql(dict[str, str]):
    """The named statements, and the script that installs the schema."""

    def __init__(self, schema: str) -> None:
        if not isinstance(schema, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,62}", schema):
            raise ConfigurationError(
                f"schema must be up to 63 ASCII letters, digits, _ or -, with no digit first, not {schema!r}"
            )
        self.schema = schema

    def __missing__(self, name: str) -> str:
        self[name] = self.expand(_queries()[name])
        return self[name]

    def call(self, procedure: str, parameters: tuple[str, ...]) -> str:
        """The statement that calls a procedure with these parameters, by name."""
        if procedure not in self:
            arguments = ", ".join(f"{name} => ${n}" for n, name in enumerate(parameters, 1))
            self[procedure] = self.expand(f"CALL queuety.{procedure}({arguments})")
        return self[procedure]

    def expand(self, text: str) -> str:
        """Put this schema in place of the prefix `queuety.`, and give functions and types their full names."""
        return this_release().expand(text, self.schema)

    def migration(self, after: int = 0) -> str:
        """One statement that brings the schema up to date from version `after`, or from any later one."""
        return migration_script(self.schema, after, self["running_workers"])
