"""`Guard`: the base of every limit and lock, and the passage through several of them at once."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, cast

from ..core.checks import cost_of
from ..core.context import current_job
from ..core.errors import ConfigurationError
from ..core.gates import Gate, Holder, Slot, Wait
from ..core.job import Job, Next
from .lines import merge
from .owner import Owner
from .requests import Need, Refusal, in_order_of

Scope = AbstractAsyncContextManager[object] | None


class Guard:
    """A middleware that takes a slot at one gate. Adjacent guards are passed all at once, or not at all.

    A subclass gives its `gate`, and may add to what happens as it refuses, admits and lets go.
    One instance may serve many jobs at once, so it keeps no state of any one run.
    """

    key: str | None = None
    cost: float = 1
    waits = True
    """Whether a job that it refuses waits. If so, the job is only woken when this gate has room too."""
    joins_others = True
    """Whether it is passed together with its neighbours. A subclass that overrides `handle` is not."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.handle is not Guard.handle:
            cls.joins_others = False

    @abstractmethod
    def gate(self, job: Job | None) -> Gate:
        """The gate for this job, or with None for a caller of `acquire`."""
        raise NotImplementedError(f"{type(self).__name__} is a Guard, so it must define gate(self, job)")

    def key_for(self, job: Job | None) -> str:
        """Its key, or else the job's name. Raises `ConfigurationError` if there is neither."""
        if self.key is not None:
            return self.key
        if job is None:
            raise ConfigurationError(
                f"{type(self).__name__} needs a key= here: only as a job's middleware does it default to the job's name"
            )
        return job.__job__.name

    def refusal(self, slot: Slot, holder: Holder) -> Exception:
        """What to raise for a job that this guard is the outermost to refuse."""
        return Wait(slot.gate)

    def admitted(self, slot: Slot, holder: Holder) -> Scope:
        """Called once every gate has granted its slot. It may return a context manager to put around what follows."""
        return None

    def ended(self, slot: Slot, holder: Holder, error: BaseException | None) -> None:
        """Called with what was raised inside, before the slot is released. It may raise something else instead."""
        return None

    async def handle(self, job: Job, next: Next) -> Any:
        """Pass this guard alone, as any middleware is passed."""
        async with Passage([self], cast(Owner, current_job()), job):
            return await next(job)


class Passage:
    """Holds the slots of some guards for the length of its block. Entering raises what the first to refuse raises."""

    __slots__ = ("_entered", "_guards", "_is_outermost", "_job", "_owner", "refused_by")

    def __init__(self, guards: Sequence[Guard], owner: Owner, job: Job | None, is_outermost: bool = False) -> None:
        self._guards = guards
        self._is_outermost = is_outermost
        self._owner = owner
        self._job = job
        self._entered: list[tuple[Guard, Slot, Scope]] = []
        self.refused_by = 0
        """The position of the guard that it did not get past."""

    async def __aenter__(self) -> None:
        guards, owner, job = self._guards, self._owner, self._job
        needs, ids, all_wait = [], set(), True
        for guard in guards:
            gate = guard.gate(job)
            needs.append((gate, 1 if guard.cost == 1 else cost_of(guard.cost, gate.limit)))
            ids.add(gate.id)
            if not guard.waits:
                all_wait = False
        distinct = needs if len(ids) == len(needs) else merge(needs)
        # Within another layer, a wait for a hand-over would use up that one's time, or keep its locks.
        handover_class = owner.handover_class if all_wait and self._is_outermost else None
        waits_at = distinct if all_wait else self._waits_at(needs, distinct)
        answer = await owner.take_all(distinct, waits_at, handover_class)
        if isinstance(answer, Refusal):
            raise self._refusal(needs, answer)
        if distinct is not needs:
            answer = in_order_of(needs, answer)
        try:
            for self.refused_by, slot in enumerate(answer):
                guard = guards[self.refused_by]
                scope = guard.admitted(slot, owner)
                if scope is not None:
                    await scope.__aenter__()
                self._entered.append((guard, slot, scope))
        except BaseException as error:
            for slot in answer[self.refused_by :]:
                slot.release()
            await self.__aexit__(type(error), error, error.__traceback__)
            raise

    async def __aexit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Each guard sees what the ones inside it made of the error, as in an onion."""
        error = raised
        for guard, slot, scope in reversed(self._entered):
            if scope is not None:
                try:
                    await scope.__aexit__(None if error is None else type(error), error, traceback)
                except BaseException as replacement:
                    error = replacement
            try:
                guard.ended(slot, self._owner, error)
            except Exception as replacement:
                error = replacement
            slot.release()
        if error is not raised and error is not None:
            raise error

    def _waits_at(self, needs: list[Need], distinct: list[Need]) -> list[Need]:
        if self._owner.waits_in_place:
            return distinct
        impatient = [need[0].id for guard, need in zip(self._guards, needs, strict=True) if not guard.waits]
        return [need for need in distinct if need[0].id not in impatient]

    def _refusal(self, needs: list[Need], refusal: Refusal) -> Exception:
        self.refused_by = [gate.id for gate, _ in needs].index(refusal.gate.id)
        guard, owner = self._guards[self.refused_by], self._owner
        if not guard.waits:
            owner.last_needs = merge([*owner.last_needs, needs[self.refused_by]])
        slot = Slot(refusal.gate, taken=refusal.state.taken)
        return Wait(slot.gate) if owner.waits_in_place else guard.refusal(slot, owner)
