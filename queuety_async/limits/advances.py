"""Room at rate limits that a busy process has been granted ahead of need, so that its next jobs need not ask.

The database counts an advance as held by this process, so the limit stays exact. It only grants one where there is
plenty of room and nobody waits. The starts that it pays for are reported together when it ends.
"""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic

import msgspec

from ..core.gates import Gate, Slot
from ..core.service import Alarm
from .accounts import Accounts
from .requests import Need

# What is left of an advance goes back after this many seconds.
TERM = 0.5


class Advance(msgspec.Struct, gc=False):
    """It serves requests that give the same limit, at this priority or a higher one."""

    room: int
    limit: int | None
    priority: int
    asked_at: float


class Advances:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self._alarm = Alarm(self._end_old)
        self._is_closed = False
        self.by_gate: dict[int, Advance] = {}
        """The oldest is first."""

    def is_wanted(self, gate: Gate) -> bool:
        """Other kinds of gate may close at any moment, or have to know just who is running."""
        is_rate_limit = gate.window is not None and gate.policy is None
        return is_rate_limit and gate.id not in self.by_gate and not self._is_closed

    def add(self, gate: Gate, priority: int, room: int, asked_at: float) -> None:
        self._accounts.add(gate.id, room)
        self._accounts.put_off_report(gate.id)
        self.by_gate[gate.id] = Advance(room, gate.limit, priority, asked_at)
        if self._is_closed:
            self.end(gate.id)
        elif len(self.by_gate) == 1:
            self._alarm.set(asked_at + TERM - monotonic())

    def take(self, needs: Sequence[Need], priority: int) -> tuple[list[Slot], list[Need]]:
        """Returns the slots that advances can give, and the needs that are left."""
        oldest, slots, missing = monotonic() - TERM, [], []
        for gate, cost in needs:
            advance = self.by_gate.get(gate.id)
            if advance is not None and advance.limit == gate.limit and advance.priority <= priority:
                if advance.room >= cost and advance.asked_at > oldest and gate.policy is None:
                    advance.room -= cost
                    slots.append(Slot(gate, self._accounts, cost, advance.asked_at))
                    continue
                self.end(gate.id)
            missing.append((gate, cost))
        return slots, missing

    def end(self, gate_id: int) -> None:
        if (advance := self.by_gate.pop(gate_id, None)) is not None:
            self._accounts.subtract(gate_id, advance.room)

    def end_all(self) -> None:
        for gate_id in list(self.by_gate):
            self.end(gate_id)

    def close(self) -> None:
        """A process gives its advances back before it leaves, since what it leaves behind is counted as used."""
        self._is_closed = True
        self._alarm.clear()
        self.end_all()

    def _end_old(self) -> None:
        now = monotonic()
        for gate_id, advance in list(self.by_gate.items()):
            if advance.asked_at + TERM > now:
                self._alarm.set(advance.asked_at + TERM - now)
                break
            self.end(gate_id)
