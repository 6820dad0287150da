"""Gates: the limits and locks that hold across workers, from which the built-in middleware is made."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from hashlib import blake2b

from .checks import Duration, key_of, printable, seconds_of, whole_number
from .errors import Defer

_HASHER = blake2b(digest_size=8)


def hash64(text: str) -> int:
    hasher = _HASHER.copy()
    hasher.update(text.encode("utf-8", "surrogatepass"))
    return int.from_bytes(hasher.digest(), signed=True)


class Gate:
    """Describes a shared limit. Gates with the same `kind`, `key` and `window` are the same gate.

    - With no `limit`, it admits everyone unless it is closed.
    - With `limit` alone, at most that many slots are held at once. With `expires`, a slot may be taken over
      after that many seconds if its worker has gone silent.
    - With `window`, a slot that is released with `count=True` stays in use for that many seconds more.
    - With `decay`, it admits everyone until `limit` releases have been counted, and then nobody until
      `decay` seconds pass without one. After that it admits `limit` at a time, until one reports success.
    """

    __slots__ = ("decay", "expires", "id", "key", "kind", "limit", "window")

    def __init__(
        self,
        kind: str,
        key: str,
        *,
        limit: int | None = None,
        window: Duration | None = None,
        decay: Duration | None = None,
        expires: Duration | None = None,
    ) -> None:
        self.kind = key_of("kind", kind)
        self.key = key_of("key", key)
        self.limit = None if limit is None else whole_number("limit", limit)
        self.window = None if window is None else seconds_of("window", window)
        self.decay = None if decay is None else seconds_of("decay", decay)
        self.expires = None if expires is None else seconds_of("expires", expires)
        if (window or decay or expires) and (limit is None or (window and decay) or (expires and (window or decay))):
            raise ValueError("window, decay and expires each need a limit, and exclude one another")
        self.id = hash64(f"{kind}\0{self.window}\0{key}")

    @property
    def is_lock(self) -> bool:
        """Whether its slots stand for something running, so that losing one must stop the job."""
        return self.limit is not None and self.window is None and self.decay is None

    def __str__(self) -> str:
        rule = f": {rule_in_words(self.limit, self.window, self.decay)}" if self.limit else ""
        return printable(f"{self.kind} '{self.key}'{rule}", 300)


def rule_in_words(limit: int | None, window: float | None, decay: float | None) -> str:
    if window:
        return f"{limit:,} per {window:g} s"
    if decay:
        return f"{limit:,} exceptions, then {decay:g} s of rest"
    return f"{limit:,} at a time" if limit else "no limit"


# Most jobs of a class ask at the same few limits, so these are not checked and hashed again for each.
shared_gate = lru_cache(1024)(Gate)


class Slot:
    """The answer at a gate: true if a slot was granted. Whatever a run still holds at its end is released.

    `taken` is true of a refusal when live jobs are using all the room. It is false when the room is
    only promised to a waiter, or held by a worker that may be dead.
    `asked_at` is a `time.monotonic()` reading from before the database granted the slot.
    """

    __slots__ = ("_release", "asked_at", "gate", "taken")

    def __init__(
        self,
        gate: Gate,
        release: Callable[[Slot, bool, bool], None] | None = None,
        taken: bool = False,
        asked_at: float = 0,
    ) -> None:
        self.gate = gate
        self.taken = taken
        self.asked_at = asked_at
        self._release = release

    def __bool__(self) -> bool:
        return self._release is not None

    def release(self, *, count: bool = False, success: bool = False) -> None:
        """Give the slot back; see `Gate` for `count` and `success`. Only the first call has any effect."""
        release = self._release
        if release is not None:
            self._release = None
            release(self, count, success)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()


class Wait(Defer):
    """Park the job as `waiting` until `gate` has room. With `spend_attempt`, it is a failed attempt instead."""

    def __init__(self, gate: Gate, *, spend_attempt: bool = False) -> None:
        if not isinstance(gate, Gate):
            raise TypeError(f"Wait takes the Gate that refused the job, not {gate!r}")
        super().__init__(0, str(gate))
        self.gate = gate
        self.spend_attempt = spend_attempt
