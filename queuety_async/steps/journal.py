"""`Journal`: what one run does with its steps, wherever they are kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ..core.checks import name_of
from ..core.job import Middleware

MAX_STEPS = 100_000
MAX_CHILDREN = 100_000


class Journal(ABC):
    """Its methods are described in api.py."""

    def __init__(self) -> None:
        self.used_names: set[str] = set()

    def use(self, name: str) -> None:
        """Note a step's name. Raises `TypeError` or `ValueError` for a bad one, or one that has been used."""
        if name_of("a step's name", name) in self.used_names:
            raise ValueError(
                f"the step {name!r} is used twice in one run: give each its own name, as in f'{name} {{number}}'"
            )
        self.used_names.add(name)

    @abstractmethod
    def run(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], layers: Sequence[Middleware]
    ) -> Awaitable[Any]: ...

    @abstractmethod
    async def sleep(self, name: str, seconds: float) -> None: ...

    @abstractmethod
    async def wait_for(self, name: str, timeout: float | None) -> Any: ...

    @abstractmethod
    async def gather(self, name: str, jobs: list[Any]) -> list[Any]: ...


def timed_out(name: str) -> TimeoutError:
    return TimeoutError(f"the signal {name!r} did not come before its timeout")
