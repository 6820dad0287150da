"""The part of `Admin` that reads limits, overrides them and reopens them."""

from __future__ import annotations

import msgspec

from ..core.checks import MAX_COUNT, Duration, key_of, printable, seconds_of, whole_number
from ..core.gates import Gate
from ..limits.wire import Definition
from .base import AdminBase, NotFound
from .records import Limit, LimitPage

WITHOUT_MAX = frozenset(("CircuitBreaker", "HonoursRetryAfter", "UniqueJob", "WithoutOverlapping"))


class LimitsAdmin(AdminBase):
    """A limit is named by its `key`, which is its own or as shown. `kind` is the name of its middleware."""

    async def limits(self, *, search: str = "", limit: int = 100, offset: int = 0) -> LimitPage:
        """The limits, throttles, breakers and locks in use, or those whose kind or key contains `search`."""
        page = whole_number("limit", limit, 1, MAX_COUNT), whole_number("offset", offset, 0)
        return await self._limits(None, printable(search), *page)

    async def override_limit(
        self, key: str, max: int, *, kind: str | None = None, window: Duration | None = None
    ) -> Limit:
        """Use `max` in place of the code's, from now until the override is removed. Returns the limit.

        Give `kind`, or a rate limit's `window`, if several limits have the key, or if none is in use yet.
        Without them those cases raise `ValueError` and `NotFound`. A lock has no `max`, and raises `ValueError`.
        """
        max = whole_number("max", max)
        gate = await self._find_limit(key, kind, window)
        await self._act("admin_override", gate.id, gate.kind, gate.key, gate.span, max)
        return (await self._limits(gate.id, "", 1, 0)).limits[0]

    async def remove_override(self, key: str, *, kind: str | None = None, window: Duration | None = None) -> bool:
        """Go back to the code's `max`. Returns false if there was no override. It raises as `override_limit` does."""
        gate = await self._find_limit(key, kind, window)
        ((before,),) = await self._act("admin_override", gate.id, gate.kind, gate.key, gate.span, None)
        return before is not None

    async def reopen(self, key: str, *, kind: str | None = None) -> None:
        """End the pauses of every guard with this key, and forget its failures and any learned rate.

        Starts that are still in a window go on counting. Raises `NotFound`.
        """
        await self._reopen(await self._find(key, kind, None), kind or "limit", key)

    async def reset_throttle(self, key: str) -> None:
        """Forget a throttle's exceptions and wake its waiters. Raises `NotFound`."""
        await self._reopen([gate for gate in await self._find(key, None, None) if gate.decay], "throttle", key)

    async def _reopen(self, gates: list[Definition], what: str, key: str) -> None:
        if not gates:
            raise NotFound(f"no {printable(what)} in use has the key '{printable(key, 300)}'")
        await self._act("admin_reopen", [gate.id for gate in gates])

    async def _limits(self, gate: int | None, search: str, limit: int, offset: int) -> LimitPage:
        rows = await self._scans.fetch("admin_limits", gate, search, limit, offset)
        limits = [msgspec.convert({**row, "holders": msgspec.json.decode(row["holders"])}, Limit) for row in rows]
        return LimitPage(limits, rows[0]["total"] if rows else 0)

    async def _find(self, key: str, kind: str | None, window: Duration | None) -> list[Definition]:
        """Long keys are stored with their middles cut out, so a whole one is also checked against each gate's id."""
        shown = printable(key_of("key", key), MAX_COUNT)
        kind = None if kind is None else printable(key_of("kind", kind), 100)
        span = None if window is None else seconds_of("window", window)
        rows = await self._search("admin_gates", [shown, printable(key, 300)], kind, span)
        gates = [Definition(**row) for row in rows]
        return [gate for gate in gates if gate.key == shown or gate.id == _define(gate.kind, key, gate.span).id]

    async def _find_limit(self, key: str, kind: str | None, window: Duration | None) -> Definition:
        if kind in WITHOUT_MAX:
            raise ValueError(f"{kind} has no max to override")
        found = [gate for gate in await self._find(key, kind, window) if gate.capacity and gate.kind not in WITHOUT_MAX]
        if len(found) == 1:
            return found[0]
        if found:
            choices = ", ".join(gate.kind + (f" per {gate.span:g} s" if gate.span else "") for gate in found)
            raise ValueError(f"several limits have this key, so give the kind or the window of one: {choices}")
        if window is None and kind in (None, "RateLimited"):
            raise NotFound(
                f"no limit with a max is in use with the key '{printable(key, 300)}': to name one that is not in use, "
                "give a rate limit's window, or another's kind"
            )
        if window is not None and kind in ("ConcurrencyLimited", "ThrottlesExceptions"):
            raise ValueError(f"{kind} has no window")
        return _define(kind or "RateLimited", key, window)


def _define(kind: str, key: str, window: Duration | None) -> Definition:
    return Definition.of(Gate(kind, key, limit=1, window=window))
