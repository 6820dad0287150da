import asyncio
import json
import os
from dataclasses import dataclass

import pytest

from tests.support import EXECUTABLE, ROOT


@dataclass
class Result:
    code: int
    out: str
    err: str

    def row(self, *words):
        """The cells of the one line of a table that has all these words."""
        (line,) = [line for line in self.out.splitlines() if all(word in line for word in words)]
        return [cell.strip() for cell in line.split("  ") if cell.strip()]


class Cli:
    """Runs the installed executable on the test's schema."""

    def __init__(self, dsn, schema):
        self._schema = schema
        self._env = {"QUEUETY_DSN": dsn, "QUEUETY_APP": "tests.cli.jobs"}

    async def run(self, *arguments, input=b"", env=None, cwd=ROOT, schema=True):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            EXECUTABLE,
            *map(str, arguments),
            *(["--schema", self._schema] if schema else []),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=cwd,
            env=os.environ | self._env | (env or {}),
        )
        out, err = await process.communicate(input.encode() if isinstance(input, str) else input)
        return Result(process.returncode, out.decode(), err.decode())

    async def __call__(self, *arguments, **options):
        result = await self.run(*arguments, **options)
        assert result.code == 0, result
        return result

    async def json(self, *arguments, **options):
        return json.loads((await self(*arguments, "--json", **options)).out)

    async def refuses(self, *arguments, **options):
        """Returns the error, having checked that it is one line and a non-zero exit."""
        result = await self.run(*arguments, **options)
        assert result.code > 0 and result.err.startswith("Error: ") and result.err.count("\n") == 1, result
        return result.err


@pytest.fixture
def cli(dsn, schema):
    return Cli(dsn, schema)
