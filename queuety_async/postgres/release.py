"""The SQL that this release ships: its migrations, and its functions, types and triggers.

Tables change by append-only migrations, each a numbered folder of files that run in name order. A function or a type
has one current definition, in the `sql` folder of its package. Those are installed under names that end in a digest of
them all, so that workers of two releases can run side by side, each with its own.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from graphlib import TopologicalSorter
from hashlib import blake2b
from pathlib import Path

PACKAGE = Path(__file__).parent.parent
MIGRATIONS = Path(__file__).parent / "migrations"

_PREFIXED_NAME = re.compile(r"\bqueuety\.(\w*)")
_DEFINED_NAME = re.compile(r"^CREATE (?:FUNCTION|PROCEDURE|TYPE) queuety\.(\w+)", re.MULTILINE)
_TYPE = re.compile(r"^CREATE TYPE queuety\.(\w+) .*?\);\n", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Migration:
    version: int
    text: str

    @property
    def is_breaking(self) -> bool:
        """Whether code of an earlier version can no longer run after it. A comment in one of its files says so."""
        return re.search(r"^-- Breaking: ", self.text, re.MULTILINE) is not None


@dataclass(frozen=True)
class Release:
    version: int
    """The version of the schema that it needs."""
    definitions: str
    """Its types and functions, in an order in which they can be created."""
    triggers: str
    names: frozenset[str]
    digest: str

    def expand(self, text: str, schema: str) -> str:
        """Put the schema in place of the prefix `queuety.`, and give functions and types their full names."""
        digested = _PREFIXED_NAME.sub(lambda m: f"{m[0]}_{self.digest}" if m[1] in self.names else m[0], text)
        return in_schema(digested, schema)


def in_schema(text: str, schema: str) -> str:
    """Put the schema in place of the prefix `queuety.`, and leave the names as they are."""
    return _PREFIXED_NAME.sub(rf'"{schema}".\1', text)


def read_files(paths: Iterable[Path]) -> str:
    return "\n".join(path.read_text("utf-8") for path in sorted(paths))


def migrations() -> list[Migration]:
    return [Migration(int(folder.name), read_files(folder.glob("*.sql"))) for folder in _migration_folders()]


@cache
def this_release() -> Release:
    version = int(_migration_folders()[-1].name)
    paths = list(PACKAGE.glob("*/sql/*.sql"))
    definitions = _types_first(read_files(path for path in paths if path.stem not in ("queries", "triggers")))
    triggers = read_files(path for path in paths if path.stem == "triggers")
    # The version is part of the digest, so that each set of functions belongs to exactly one.
    digest = blake2b(f"{version}\n{definitions}{triggers}".encode(), digest_size=4).hexdigest()
    return Release(version, definitions, triggers, frozenset(_DEFINED_NAME.findall(definitions)), digest)


def _migration_folders() -> list[Path]:
    return sorted(MIGRATIONS.glob("[0-9][0-9][0-9]"))


def _types_first(text: str) -> str:
    """Move the types ahead of the functions, whose signatures may name any of them, and each after those it holds."""
    types = {match[1]: match[0] for match in _TYPE.finditer(text)}
    holds = {
        name: [other for other in _PREFIXED_NAME.findall(definition) if other in types and other != name]
        for name, definition in types.items()
    }
    return "".join(types[name] for name in TopologicalSorter(holds).static_order()) + _TYPE.sub("", text)
