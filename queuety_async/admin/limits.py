"""The part of `Admin` that reads limits and blocked order keys, overrides limits and reopens them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import msgspec

from ..core.checks import MAX_COUNT, Duration, key_of, printable, seconds_of, whole_number
from ..core.gates import Gate
from ..limits.wire import Definition
from .base import NotFound
from .estimates import Backlog, Forecast
from .limit_records import WITHOUT_MAX, BlockedKey, BlockedPage, Holder, Limit, LimitDetail, LimitPage, TenantWaiters
from .queues import QueuesAdmin

TENANTS_SHOWN = 50
# The mix of classes and costs in a page's backlogs is taken from about this many lines.
LINES_SAMPLED = 500

_NamedHolders = dict[tuple[str, str], list[Holder]]
"""The jobs that hold a limit, by its kind and key."""


class LimitsAdmin(QueuesAdmin):
    """A limit is named by its `key`, which is its own or as shown. `kind` is the name of its middleware."""

    async def limits(self, *, search: str = "", limit: int = 100, offset: int = 0) -> LimitPage:
        """The limits, throttles, breakers and locks in use, or those whose kind or key contains `search`."""
        ranked = await self._scans.fetch("admin_rank_limits", printable(search), *_page(limit, offset))
        forecasts = await self._forecasts({gate: waiters for gate, _, _, waiters, _ in ranked if gate is not None})
        locks = await self._named_holders([key for gate, _, key, *_ in ranked if gate is None])
        limits = [
            forecasts[gate].limit if gate in forecasts else _advisory_lock(kind, key, locks[kind, key])
            for gate, kind, key, *_ in ranked
            if gate in forecasts or (kind, key) in locks
        ]
        # A lock may have come free since it was ranked.
        return LimitPage(limits, ranked[0]["total"] - (len(ranked) - len(limits)) if ranked else 0)

    async def limit(self, key: str, *, kind: str | None = None, window: Duration | None = None) -> LimitDetail:
        """One limit, with its waiters by tenant.

        Raises `NotFound` if it is not in use, and `ValueError` if it takes `kind` or `window` to tell which is meant.
        """
        for gate in _at_most_one(await self._find(key, kind, window)):
            if detail := await self._detail(gate.id):
                return detail
        for (its_kind, its_key), holders in (await self._named_holders(_as_stored(key))).items():
            if kind in (None, its_kind) and window is None:
                return LimitDetail(_advisory_lock(its_kind, its_key, holders), [], 0)
        raise _not_in_use(kind or "limit", key)

    async def blocked_keys(self, *, limit: int = 100, offset: int = 0) -> BlockedPage:
        """The `in_order` keys that a buried job blocks. Either `retry` that job, or `unblock` its key."""
        return await self._blocked_keys(None, *_page(limit, offset))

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
        if detail := await self._detail(gate.id):
            return detail.limit
        raise _not_in_use("limit", key)  # Someone else has just removed the override.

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
            raise _not_in_use(what, key)
        await self._act("admin_reopen", [gate.id for gate in gates])

    async def _blocked_keys(self, key: str | None, limit: int, offset: int) -> BlockedPage:
        rows = await self._scans.fetch("admin_blocked_keys", key, limit, offset)
        return BlockedPage([msgspec.convert(dict(row), BlockedKey) for row in rows], rows[0]["total"] if rows else 0)

    async def _detail(self, gate: int) -> LimitDetail | None:
        rows = await self._scans.fetch("admin_waiters_by_tenant", gate, TENANTS_SHOWN)
        tenants = [msgspec.convert(dict(row), TenantWaiters) for row in rows]
        waiters, tenant_count = (rows[0]["total"], rows[0]["tenant_count"]) if rows else (0, 0)
        forecast = (await self._forecasts({gate: waiters})).get(gate)
        return LimitDetail(forecast.limit, tenants, tenant_count) if forecast else None

    async def _forecasts(self, waiters: dict[int, int]) -> dict[int, Forecast]:
        """Takes the number of waiters at each gate, since that is costly to count. Gates not in use are left out."""
        if not waiters:
            return {}
        backlogs: dict[int, Backlog] = defaultdict(Backlog)
        if gates := tuple(id for id in waiters if waiters[id]):
            for gate, text in await self._scans.fetch("admin_backlogs", gates, max(LINES_SAMPLED // len(gates), 10)):
                backlogs[gate] = msgspec.json.decode(text, type=Backlog)
        limits = await self._read_gates(waiters)
        fleet, run_times = await self._fleet(), await self._run_times(limits, backlogs)
        forecasts = {id: Forecast(limit, backlogs[id], fleet, run_times) for id, limit in limits.items()}
        return {id: replace(it, limit=replace(it.limit, clears=it.clears())) for id, it in forecasts.items()}

    async def _read_gates(self, waiters: dict[int, int]) -> dict[int, Limit]:
        rows = await self._search("admin_limits", list(waiters))
        named = await self._named_holders([row["key"] for row in rows if row["window"] is None])
        limits = {}
        for row in rows:
            fields = {"holders": msgspec.json.decode(row["holders"]), "waiters": waiters[row["id"]]}
            limit = msgspec.convert({**row, **fields}, Limit)
            limits[row["id"]] = _with_jobs(limit, named.get((limit.kind, limit.key), [])) if limit.is_lock else limit
        return limits

    async def _named_holders(self, keys: list[str]) -> _NamedHolders:
        named: _NamedHolders = {}
        for row in await self._search("admin_lock_holders", keys) if keys else []:
            named.setdefault((row["kind"], row["key"]), []).append(msgspec.convert(dict(row), Holder))
        return named

    async def _run_times(self, limits: dict[int, Limit], backlogs: dict[int, Backlog]) -> dict[str, float]:
        """The usual seconds of the classes that hold, or wait for, a limit whose room depends on that."""
        names: set[str | None] = set()
        for id, limit in limits.items():
            if limit.is_lock and limit.waiters:
                names.update([each.name for each in backlogs[id].classes], [each.name for each in limit.holders])
        rows = await self._scans.fetch("admin_run_times", tuple(sorted(filter(None, names)))) if names else []
        return {name: seconds for name, seconds in rows if seconds is not None}

    async def _find(self, key: str, kind: str | None, window: Duration | None) -> list[Definition]:
        """Long keys are stored with their middles cut out, so a whole one is also checked against each gate's id."""
        shown, cut = _as_stored(key)
        kind = None if kind is None else printable(key_of("kind", kind), 100)
        span = None if window is None else seconds_of("window", window)
        rows = await self._search("admin_gates", [shown, cut], kind, span)
        gates = [Definition(**row) for row in rows]
        return [gate for gate in gates if gate.key == shown or gate.id == _define(gate.kind, key, gate.span).id]

    async def _find_limit(self, key: str, kind: str | None, window: Duration | None) -> Definition:
        if kind in WITHOUT_MAX:
            raise ValueError(f"{kind} has no max to override")
        found = [gate for gate in await self._find(key, kind, window) if gate.capacity and gate.kind not in WITHOUT_MAX]
        if _at_most_one(found):
            return found[0]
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


def _page(limit: int, offset: int) -> tuple[int, int]:
    return whole_number("limit", limit), whole_number("offset", offset, 0)


def _as_stored(key: str) -> list[str]:
    """A key as it is shown, and as it is stored if it is long."""
    return [printable(key_of("key", key), MAX_COUNT), printable(key, 300)]


def _at_most_one(gates: list[Definition]) -> list[Definition]:
    if len(gates) > 1:
        choices = ", ".join(gate.kind + (f" per {gate.span:g} s" if gate.span else "") for gate in gates)
        raise ValueError(f"several limits have this key, so give the kind or the window of one: {choices}")
    return gates


def _not_in_use(what: str, key: str) -> NotFound:
    return NotFound(f"no {printable(what)} in use has the key '{printable(key, 300)}'")


def _advisory_lock(kind: str, key: str, holders: list[Holder]) -> Limit:
    """A lock that nobody waits for has no gate, and is known only from its holder."""
    return Limit(kind, key, 1, None, None, 1, holders, 0, None, is_full=True, state="full", declared=1)


def _with_jobs(limit: Limit, jobs: list[Holder]) -> Limit:
    """A gate knows exactly how much each process holds. As much of that as can be is put down to these jobs."""
    if jobs and not limit.holders and limit.kind == "UniqueJob":
        return replace(limit, holders=jobs, used=1, is_full=True, state=limit.state if limit.is_closed else "full")
    unnamed = {holder.worker: holder.slots for holder in limit.holders if holder.worker and holder.job is None}
    named = []
    for job in jobs:
        if job.worker and job.slots <= unnamed.get(job.worker, -1):
            unnamed[job.worker] -= job.slots
            named.append(job)
    others = [holder for holder in limit.holders if holder.job is not None or holder.worker is None]
    return replace(limit, holders=named + others + [Holder(id, slots, None) for id, slots in unnamed.items() if slots])
