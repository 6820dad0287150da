"""Gates: the limits and locks that hold across workers, from which the built-in middleware is made."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from typing import Any, Protocol

from .checks import Duration, cost_of, key_of, printable, seconds_of, whole_number
from .errors import Defer

_HASHER = blake2b(digest_size=8)


def hash64(text: str) -> int:
    hasher = _HASHER.copy()
    hasher.update(text.encode("utf-8", "surrogatepass"))
    return int.from_bytes(hasher.digest(), signed=True)


class Gate:
    """Describes a shared limit. Gates with the same `kind`, `key` and `window` are the same gate.

    - With no `limit`, it admits everyone unless it is closed.
    - With `limit` alone, the costs of the slots that are held add up to at most that. With `expires`, a slot may be
      taken over after that many seconds if its holder has gone silent.
    - With `window`, a slot that is released with `count=True` stays in use for that many seconds more. If it is also
      `adaptive`, it spreads its starts, at a rate that falls with reported failures and climbs with successes.
    - With `decay`, it admits everyone until `limit` releases have been counted, and then nobody until
      `decay` seconds pass without one. After that it admits `limit` at a time, until one reports success.
    - With `failure_rate` and a `window`, it closes when that share of at least `min_calls` reports are failures.

    A bad argument raises `TypeError` or `ValueError`.
    """

    __slots__ = ("decay", "expires", "id", "key", "kind", "limit", "policy", "window")

    def __init__(
        self,
        kind: str,
        key: str,
        *,
        limit: int | None = None,
        window: Duration | None = None,
        decay: Duration | None = None,
        expires: Duration | None = None,
        adaptive: bool = False,
        failure_rate: float | None = None,
        min_calls: int = 10,
    ) -> None:
        self.kind = key_of("kind", kind)
        self.key = key_of("key", key)
        self.limit = None if limit is None else whole_number("limit", limit)
        self.window = None if window is None else seconds_of("window", window)
        self.decay = None if decay is None else seconds_of("decay", decay)
        self.expires = None if expires is None else seconds_of("expires", expires)
        self.policy: dict[str, Any] | None = None
        if failure_rate is not None:
            if not window or limit or decay or expires or adaptive:
                raise ValueError("failure_rate needs a window, and excludes limit, decay, expires and adaptive")
            self.policy = _breaker_policy(failure_rate, min_calls)
        elif (window or decay or expires) and (not limit or (window and decay) or (expires and (window or decay))):
            raise ValueError("window, decay and expires each need a limit, and exclude one another")
        elif adaptive:
            if not window:
                raise ValueError("adaptive needs a limit and a window")
            self.policy = {"name": "adaptive"}
        self.id = hash64(f"{kind}\0{self.window}\0{key}")

    @staticmethod
    @lru_cache(16_384)  # There is often a key for each tenant.
    def cached(kind: str, key: str, **options: Any) -> Gate:
        """The same as `Gate(…)`, and faster for a key that many jobs share."""
        return Gate(kind, key, **options)

    @property
    def is_lock(self) -> bool:
        """Whether its slots stand for something running, so that losing one must stop the job."""
        return self.limit is not None and self.window is None and self.decay is None

    def __str__(self) -> str:
        rule = f": {rule_in_words(self.limit, self.window, self.decay)}" if self.limit else ""
        return printable(f"{self.kind} '{self.key}'{rule}", 300)


def _breaker_policy(failure_rate: float, min_calls: int) -> dict[str, Any]:
    if isinstance(failure_rate, bool) or not isinstance(failure_rate, int | float) or not 0 < failure_rate <= 1:
        raise ValueError(f"failure_rate must be more than 0 and at most 1, not {failure_rate!r}")
    return {
        "name": "breaker",
        "failure_rate": failure_rate,
        "min_calls": whole_number("min_calls", min_calls, 1, 10**6),
    }


def rule_in_words(limit: int | None, window: float | None, decay: float | None) -> str:
    if not limit:
        return "no limit"
    if window:
        return f"{limit:,} per {window:g} s"
    return f"{limit:,} exceptions, then {decay:g} s of rest" if decay else f"{limit:,} at a time"


class Keeper(Protocol):
    """Whoever keeps account of a granted slot."""

    def release(self, slot: Slot, count: int, success: bool) -> None: ...


class _Free:
    def release(self, slot: Slot, count: int, success: bool) -> None:
        pass


FREE: Keeper = _Free()
"""Keeps a slot that there is nothing to give back for."""


class Slot:
    """The answer at a gate: true if a slot was granted. Whatever a run still holds at its end is released.

    `taken` is true of a refusal when live jobs are using all the room. It is false when the room is
    only promised to a waiter, or held by a worker that may be dead.
    `asked_at` is a `time.monotonic()` reading from before the database granted the slot.
    """

    __slots__ = ("_keeper", "asked_at", "charge", "cost", "gate", "taken")

    def __init__(
        self, gate: Gate, keeper: Keeper | None = None, cost: int = 1, asked_at: float = 0, taken: bool = False
    ) -> None:
        self.gate = gate
        self.cost = cost
        self.taken = taken
        self.asked_at = asked_at
        self.charge: Any = None  # Its keeper notes here how the slot was counted, so that it can be settled.
        self._keeper = keeper

    def __bool__(self) -> bool:
        return self._keeper is not None

    def release(self, *, count: bool | float = False, success: bool = False) -> None:
        """Give the slot back; see `Gate`. `count=True` counts its cost, and a number counts that much.

        Only the first call has any effect. A negative count raises `ValueError`.
        """
        keeper = self._keeper
        if keeper is not None:
            amount = self.cost if count is True else cost_of(count) if count else 0
            self._keeper = None
            keeper.release(self, amount, success)

    def count(self) -> None:
        """`release(count=True)`, as a callback."""
        self.release(count=True)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()


@dataclass(frozen=True)
class GateState:
    """A gate as `look` found it. `override` is the limit that an operator has set in place of the code's."""

    taken: bool = False
    override: int | None = None
    closed_for: float = 0
    failures_in_a_row: int = 0


class Wait(Defer):
    """Park the job as `waiting` until `gate` has room. With `spend_attempt`, it is a failed attempt instead."""

    def __init__(self, gate: Gate, *, spend_attempt: bool = False) -> None:
        if not isinstance(gate, Gate):
            raise TypeError(f"Wait takes the Gate that refused the job, not {gate!r}")
        # Backlogs are parked by the million, and Defer's checks would be a good part of the cost of each.
        self.gate = gate
        self.seconds = 0.0
        self.spend_attempt = spend_attempt

    @property
    def reason(self) -> str:  # type: ignore[override]
        return str(self.gate)

    def __str__(self) -> str:
        return self.reason


class Holder(Protocol):
    """What can hold slots at gates: the run of a job, or the permit of an `acquire` block."""

    started: bool
    """Whether the handler, or the block, has begun."""

    @property
    def can_retry(self) -> bool:
        """Whether deferring would have the work run again, which is so in a job and not in a web request."""

    @property
    def may_be_skipped(self) -> bool:
        """It is false if the job may be half done: it has steps, or its worker died under it."""

    @property
    def losses(self) -> int:
        """How many runs in a row have ended with the death of their worker."""

    @property
    def excused_failures(self) -> int:
        """How many of the job's failures a circuit breaker has put down to an outage, so that they spent no attempt."""

    @property
    def timeout_error(self) -> Exception | None:
        """While a time limit is cancelling the job, the error that the attempt will fail with."""

    def time_limit(
        self, seconds: Duration, error: Callable[[], Exception], *, extend: bool = False
    ) -> AbstractAsyncContextManager[None]:
        """Cancel the block after `seconds` and raise `error()`. With `extend`, it may outlast `job_timeout`."""

    def on_start(self, callback: Callable[[], object]) -> None:
        """Call `callback` as the handler starts, which it may never do."""

    def on_failure(self, callback: Callable[[BaseException], Awaitable[object]]) -> None:
        """If the job's attempt fails, await `callback(error)` outside all layers and time limits.

        What it raises, such as a `Defer`, takes the error's place. Outside a job it is never called.
        """

    async def take(self, gate: Gate, cost: float = 1) -> Slot:
        """Ask for a slot. If the `Slot` is false it was refused: `raise Wait(gate)` to queue for one.

        Raises `ValueError` for a cost that can never fit, also together with the slots that are already held.
        """

    def try_lock(self, gate: Gate) -> Awaitable[Slot]:
        """Take the PostgreSQL advisory lock for the gate's kind and key. The `Slot` is false if it is held."""

    def settle(self, key: str, cost: float) -> None:
        """Replace the cost that was last taken at the limits with this key, as of when it was charged.

        Raises `LookupError` if none was, and `ValueError` for a negative or NaN cost.
        """

    def close(self, gate: Gate, seconds: Duration) -> None:
        """Refuse everyone at `gate` for `seconds` from now, or longer if it is already closed for longer."""

    def back_off(self, gate: Gate, first: Duration, longest: Duration) -> None:
        """Close `gate` for `first` seconds, or for twice its last pause if no success has been reported since."""

    def report(self, gate: Gate, *, success: bool, cost: int = 1) -> None:
        """Tell a gate that is adaptive, or has a `failure_rate` or a pause, how a call of this cost went."""

    def look(self, gate: Gate) -> Awaitable[GateState]:
        """How a gate stands, with all that this process has reported so far."""
