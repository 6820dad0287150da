"""Loads the SQL files, for one schema."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

from ..core.errors import ConfigurationError

_HERE = Path(__file__).parent


@cache
def _queries() -> dict[str, str]:
    queries: dict[str, str] = {}
    for path in sorted(_HERE.parent.glob("*/sql/*queries.sql")):
        _, *parts = re.split(r"^-- name: (\w+)\n", path.read_text("utf-8"), flags=re.MULTILINE)
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            queries[name] = re.sub(r"^--.*\n", "", text, flags=re.MULTILINE).strip()
    return queries


class Sql(dict[str, str]):
    """The statements in `queries/` by name, and the scripts in `migrations/`."""

    def __init__(self, schema: str) -> None:
        if not isinstance(schema, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,62}", schema):
            raise ConfigurationError(
                f"schema must be up to 63 ASCII letters, digits, _ or -, with no digit first, not {schema!r}"
            )
        self.schema = schema

    def __missing__(self, name: str) -> str:
        self[name] = self._for_schema(_queries()[name])
        return self[name]

    def _for_schema(self, text: str) -> str:
        return re.sub(r"\bqueuety\.", f'"{self.schema}".', text)

    def latest_version(self) -> int:
        return max(int(folder.name) for folder in _HERE.glob("migrations/[0-9]*"))

    def migration(self, after: int = 0, *, create_schema: bool = True) -> str:
        """The script that takes the schema from version `after` to the latest."""
        steps = []
        if after == 0:
            steps += [f'CREATE SCHEMA IF NOT EXISTS "{self.schema}";'] * create_schema
            steps.append(_queries()["create_migrations"])
        for version in range(after + 1, self.latest_version() + 1):
            steps += [path.read_text("utf-8") for path in sorted(_HERE.glob(f"migrations/{version:03}/*.sql"))]
            steps.append(f"INSERT INTO queuety.migrations (version) VALUES ({version});")
        return self._for_schema("\n".join(steps))
