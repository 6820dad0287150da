"""`Owner`: what a job's run and a caller's permit have in common, which is taking and holding slots."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from time import monotonic

from ..core.checks import Duration, cost_of, printable, seconds_of
from ..core.gates import Gate, GateState, Slot
from .limiter import Limiter, Prepaid
from .requests import Need, Refusal, in_order_of

MAX_SLOTS_KEPT = 64


class _Shared:
    """Keeps the slot of a layer that asked for a gate which an outer layer already holds."""

    def __init__(self, outer: Slot) -> None:
        self._outer = outer

    def release(self, slot: Slot, count: int, success: bool) -> None:
        if count:
            self._outer.release(count=count)


class Owner:
    """Implements `Holder`, where its public methods are described."""

    # Every limited job passes through here, and slots are the quickest attributes to read.
    __slots__ = (  # noqa: RUF023
        "limiter", "priority", "started", "is_over", "slots", "_layer_slots", "prepaid", "redeemed", "start_callbacks",
        "needs", "last_needs",
    )  # fmt: skip

    waits_in_place = False
    """Whether every refusal is a wait, as for a caller, which cannot be skipped."""

    def __init__(self, limiter: Limiter, priority: int) -> None:
        self.limiter = limiter
        self.priority = priority
        self.started = self.is_over = False
        self.slots: tuple[Slot, ...] = ()
        self._layer_slots: tuple[Slot, ...] = ()
        self.prepaid: Prepaid | None = None
        self.redeemed: tuple[Gate, ...] = ()
        """The gates at which it has used prepaid room."""
        self.start_callbacks: tuple[Callable[[], object], ...] = ()
        self.needs: tuple[Need, ...] = ()
        """What it will need again if it has to wait: the gates that it has asked for on its way to its handler, and
        those that it has waited at."""
        self.last_needs: Sequence[Need] = ()
        """What it asked for last."""

    @property
    def handover_class(self) -> str | None:
        """The name of its job, if it is a run that has time to wait for another to hand it a lock."""
        return None

    @property
    def can_retry(self) -> bool:
        return True

    @property
    def may_be_skipped(self) -> bool:
        return False

    @property
    def losses(self) -> int:
        return 0

    @property
    def excused_failures(self) -> int:
        return 0

    @property
    def timeout_error(self) -> Exception | None:
        return None

    @property
    def holds_lock(self) -> bool:
        return any(slot and slot.gate.is_lock for slot in self.slots)

    @property
    def layer_locks(self) -> set[int]:
        """The ids of the locks that its middleware holds."""
        return {slot.gate.id for slot in self._layer_slots if slot and slot.gate.is_lock}

    @abstractmethod
    def time_limit(
        self, seconds: Duration, error: Callable[[], Exception], *, extend: bool = False
    ) -> AbstractAsyncContextManager[None]: ...

    @abstractmethod
    def on_failure(self, callback: Callable[[BaseException], Awaitable[object]]) -> None: ...

    @abstractmethod
    def try_lock(self, gate: Gate) -> Awaitable[Slot]: ...

    @abstractmethod
    def cost_is_over_override(self, message: str) -> Exception:
        """What to raise for a cost that an operator's override has made impossible."""

    async def take(self, gate: Gate, cost: float = 1) -> Slot:
        answer = await self.take_all([(gate, cost_of(cost, gate.limit))], waits_at=())
        return Slot(gate, taken=answer.state.taken) if isinstance(answer, Refusal) else answer[0]

    async def take_all(
        self, needs: Sequence[Need], waits_at: Sequence[Need], handover_class: str | None = None
    ) -> list[Slot] | Refusal:
        """Take a slot for each of these distinct gates, or for none. `waits_at` are those that it would wait for."""
        self.last_needs = waits_at or needs
        if not self.started:
            self.needs += tuple(waits_at)
        at_hand = self._slots_at_hand(needs, waits_at) if self.slots or self.prepaid else {}
        missing = [need for need in needs if need[0].id not in at_hand] if at_hand else needs
        if not at_hand and len(waits_at) == len(needs) and (crowded := self.limiter.crowded_gate(needs)):
            answer: list[Slot] | Refusal = Refusal(crowded)
        else:
            answer = await self.limiter.take(missing, self.priority, handover_class)
        if isinstance(answer, Refusal):
            self._check_that_it_can_fit(answer, missing)
            return answer
        self._keep(answer)
        if self.started and self.prepaid is not None:
            await self.wait_until_allowed()
        return in_order_of(needs, [*at_hand.values(), *answer]) if at_hand else answer

    def _slots_at_hand(self, needs: Sequence[Need], waits_at: Sequence[Need]) -> dict[int, Slot]:
        slots = {}
        for gate, cost in needs:
            slot = self._share(gate, cost)
            if not slot and (slot := self._redeem(gate, cost)) and (gate, cost) not in waits_at:
                # It has waited here before. If it next waits elsewhere it needs both, or it could swap for ever.
                self.needs += ((gate, cost),)
            if slot:
                slots[gate.id] = slot
        return slots

    def _share(self, gate: Gate, cost: int) -> Slot | None:
        """Layers that ask for one gate hold one slot, by the strictest of them. So does a handler under their lock."""
        if self.started and not gate.is_lock:
            return None
        for slot in self._layer_slots if self.started else self.slots:
            if slot.gate.id == gate.id and slot:
                if self.started or ((slot.gate.limit or 0) <= (gate.limit or 0) and slot.cost >= cost):
                    return Slot(gate, _Shared(slot), cost, slot.asked_at)
                slot.release()
        return None

    def _redeem(self, gate: Gate, cost: int) -> Slot | None:
        """Turn prepaid room into a slot, if it was granted on the terms that are asked for now."""
        if self.prepaid is None or gate.id not in self.prepaid.room:
            return None
        granted, paid = self.prepaid.room.pop(gate.id)
        if paid < cost or (granted.capacity or 0) > (gate.limit or 0):
            self.limiter.accounts.subtract(gate.id, paid)
            return None
        if paid > cost:
            self.limiter.accounts.subtract(gate.id, paid - cost)
        slot = Slot(gate, self.limiter.accounts, cost, self.prepaid.asked_at)
        self._keep([slot])
        self.redeemed += (gate,)
        return slot

    def _keep(self, slots: list[Slot]) -> None:
        if len(self.slots) > MAX_SLOTS_KEPT:
            # A handler may take any number in turn. The latest of each gate is kept, since it may yet be settled.
            latest = {slot.gate.id: slot for slot in self.slots[-MAX_SLOTS_KEPT // 2 :]}
            self.slots = tuple(s for s in self.slots if s or s in self._layer_slots or latest.get(s.gate.id) is s)
        self.slots += tuple(slots)
        if self.is_over:
            self.release_all()

    def _check_that_it_can_fit(self, refusal: Refusal, needs: Sequence[Need]) -> None:
        gate, override = refusal.gate, refusal.state.override
        if gate.limit is None or gate.decay is not None or (override is None and not self.slots):
            return
        cost = next(cost for needed, cost in needs if needed is gate)
        if override is not None and cost > override:
            raise self.cost_is_over_override(f"its cost of {cost:,} is over the override of {override:,} on {gate}")
        held = sum(slot.cost for slot in self.slots if slot and slot.gate.id == gate.id)
        if held and held + cost > (override or gate.limit):
            raise ValueError(
                f"this run already holds {held:,} of {gate}, so it would wait for itself: release each slot "
                "before taking more, with `count=True` if the gate has a window"
            )

    def on_start(self, callback: Callable[[], object]) -> None:
        self.start_callbacks += (callback,)

    async def wait_until_allowed(self) -> None:
        """Wait out the moment by which prepaid room was granted early."""
        while self.prepaid and self.prepaid.not_before and (early := self.prepaid.not_before - monotonic()) > 0:
            await asyncio.sleep(early)

    def start(self) -> None:
        """Note that the handler, or the block, begins now."""
        self.started = True
        self._layer_slots = self.slots
        callbacks, self.start_callbacks = self.start_callbacks, ()
        for callback in callbacks:
            callback()

    def settle(self, key: str, cost: float) -> None:
        cost = cost_of(cost)
        limits = {slot.gate.id: slot for slot in self.slots if slot.gate.limit and slot.gate.decay is None}
        slots = [slot for slot in limits.values() if slot.gate.key == key]
        if not slots:
            known = ", ".join(sorted({repr(slot.gate.key) for slot in limits.values()})) or "none"
            raise LookupError(printable(f"no limit with the key {key!r} was taken here: the keys are {known}"))
        for slot in slots:
            # A lock for one may share its key with a rate limit, and is held whatever the work has cost.
            if slot.gate.window is not None or (slot and slot.gate.limit != 1):
                self.limiter.accounts.settle(slot, cost)

    def close(self, gate: Gate, seconds: Duration) -> None:
        seconds = seconds_of("seconds", seconds, allow_zero=True)
        self.limiter.ask_afresh(gate.id)
        report = self.limiter.accounts.report_on(gate)
        report.close_for = max(seconds, report.close_for or 0)

    def back_off(self, gate: Gate, first: Duration, longest: Duration) -> None:
        pauses = seconds_of("first", first), seconds_of("longest", longest)
        self.limiter.ask_afresh(gate.id)
        report = self.limiter.accounts.report_on(gate)
        report.back_off, report.longest_pause = pauses

    def report(self, gate: Gate, *, success: bool, cost: int = 1) -> None:
        report = self.limiter.accounts.report_on(gate)
        if success:
            report.successes += max(cost, 1)
        else:
            report.failures += max(cost, 1)

    def look(self, gate: Gate) -> Awaitable[GateState]:
        return self.limiter.look(gate)

    def release_all(self) -> None:
        """A window's slot that was never released is counted if the work began, since it may have been used."""
        for slot in self.slots:
            if slot:
                slot.release(count=self.started and slot.gate.window is not None and slot.gate.limit is not None)
        if self.prepaid is not None:
            self.limiter.give_back(self.prepaid)
