"""Loads the SQL of every package, for one schema.

A package keeps its SQL in a folder named `sql`. There `queries.sql` has named statements, `triggers.sql` has triggers,
and every other file has functions and types, each in its one current definition. Those are installed under names that
end in a digest of them all, so that workers of two releases can run side by side, each with its own.
"""

from __future__ import annotations

import re
from functools import cache
from hashlib import blake2b
from pathlib import Path

from ..core.errors import ConfigurationError

_PACKAGE = Path(__file__).parent.parent
_MIGRATIONS = Path(__file__).parent / "migrations"


def _read(paths: list[Path]) -> str:
    return "\n".join(path.read_text("utf-8") for path in paths)


@cache
def _queries() -> dict[str, str]:
    text = _read(sorted(_PACKAGE.glob("*/sql/queries.sql")))
    _, *parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
    bodies = [re.sub(r"^--.*\n", "", body, flags=re.MULTILINE).strip() for body in parts[1::2]]
    return dict(zip(parts[::2], bodies, strict=True))


class _Code:
    """The functions, types and triggers of this release."""

    def __init__(self) -> None:
        paths = sorted(_PACKAGE.glob("*/sql/*.sql"))
        text = _read([path for path in paths if path.stem not in ("queries", "triggers")])
        # Types come first, since a function's signature may name one from any file.
        pattern = re.compile(r"^CREATE TYPE .*?\);\n", re.MULTILINE | re.DOTALL)
        self.functions = "".join(sorted(pattern.findall(text), key=lambda t: "queuety." in t[20:])) + pattern.sub(
            "", text
        )
        self.triggers = _read([path for path in paths if path.stem == "triggers"])
        self.names = frozenset(re.findall(r"^CREATE (?:FUNCTION|PROCEDURE|TYPE) queuety\.(\w+)", text, re.MULTILINE))
        self.digest = blake2b((self.functions + self.triggers).encode(), digest_size=4).hexdigest()


_code = cache(_Code)


class Sql(dict[str, str]):
    """The named statements, and the scripts that install the schema."""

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
        code = _code()

        def full_name(match: re.Match[str]) -> str:
            return f'"{self.schema}".{match[1]}' + (f"_{code.digest}" if match[1] in code.names else "")

        return re.sub(r"\bqueuety\.(\w*)", full_name, text)

    def latest_version(self) -> int:
        return max(int(folder.name) for folder in _MIGRATIONS.glob("[0-9]*"))

    def migration(self, after: int = 0, *, create_schema: bool = True) -> str:
        """The script that takes the schema from version `after` to the latest, and installs this release's code."""
        steps = []
        if after == 0:
            steps += [f'CREATE SCHEMA IF NOT EXISTS "{self.schema}";'] * create_schema
            steps.append(_queries()["create_migrations"])
        for version in range(after + 1, self.latest_version() + 1):
            steps.append(_read(sorted(_MIGRATIONS.glob(f"{version:03}/*.sql"))))
            steps.append(f"INSERT INTO queuety.migrations (version) VALUES ({version});")
        steps += ["SET LOCAL check_function_bodies = off;", _code().functions, _code().triggers]
        return self.expand("\n".join(steps))
