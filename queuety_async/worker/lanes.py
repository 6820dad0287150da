"""Where the worker's next jobs are, and whose turn it is.

A lane is one tenant's jobs of one priority in one queue. Queues take turns. Within a queue the highest priority goes
first, and within a priority the tenants take turns.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from time import monotonic

from .wire import Head, LaneClaim

LANES_PER_CLAIM = 64
# A head that is due and was not claimed is locked, perhaps for long. It is tried again after a pause that
# doubles from the first of these seconds to the second.
LOCKED_PAUSE = 0.005
LONGEST_LOCKED_PAUSE = 0.1
# A poll may find a job just before its notification is read, so only an older head is taken for a backlog's.
BACKLOG_AFTER = 0.25
# The heap of lanes that are due later is rebuilt when it has this many entries more than two for each lane.
SPARE_ENTRIES = 64

Key = tuple[str, int, str]


@dataclass(slots=True, eq=False)
class Lane:
    """It is 'later' until `due_at`, then 'due', and 'claiming' while a statement is under way.

    No job before the cursor is unclaimed, so claiming from there skips the dead rows at the start of the index.
    """

    key: Key
    cursor: tuple[int, int] | None = None
    due_at: float = float("inf")
    state: str = "later"
    pause: float = LOCKED_PAUSE


class Turns:
    """The due lanes of one priority. Those that have just become due alternate with those that have a backlog.

    So a tenant's first job starts promptly among any number of backlogs, and a stream of such jobs starves none.
    """

    def __init__(self) -> None:
        self.new: deque[Lane] = deque()
        self.old: deque[Lane] = deque()
        self._new_is_next = True

    def __len__(self) -> int:
        return len(self.new) + len(self.old)

    def take(self, count: int) -> list[Lane]:
        # When thousands of lanes have become due together, the latest to follow them must not wait for them all.
        while len(self) > LANES_PER_CLAIM and len(self.new) > (count + 1) // 2:
            self.old.append(self.new.popleft())
        return [self._take_one() for _ in range(count)]

    def _take_one(self) -> Lane:
        source = self.new if self.new and (self._new_is_next or not self.old) else self.old
        self._new_is_next = source is self.old
        return source.popleft()


class Lanes:
    """Heads come from notifications, polls, claims and guesses. The earliest wins, so none can hide a job."""

    def __init__(self) -> None:
        self._lanes: dict[Key, Lane] = {}
        self._due: dict[str, dict[int, Turns]] = {}  # The queues are in the order of their turns.
        self._later: list[tuple[float, Key]] = []  # This is a heap. An entry whose lane has moved on is ignored.
        self._claiming: list[tuple[Lane, tuple[int, int]]] = []

    def note(self, heads: Iterable[Head], clock: int, *, are_news: bool = True) -> None:
        """Note where lanes begin. `clock` is the server's time now, in microseconds.

        Unless the heads are news, those that have been due for some time count as backlogs.
        """
        now = monotonic()
        for queue, priority, tenant, run_at, id in heads:
            lane = self._lanes.get(key := (queue, priority, tenant)) or self._lanes.setdefault(key, Lane(key))
            if lane.cursor is None or (run_at, id) < lane.cursor:
                lane.cursor = run_at, id
            due_at = now + (run_at - clock) / 1e6
            # A poll notes the same head again each second, with a time that differs only by the round trip.
            if due_at < lane.due_at - 0.01 or due_at <= now < lane.due_at:
                lane.due_at = due_at
                if lane.state == "later" and due_at <= now - BACKLOG_AFTER and not are_news:
                    self._turns_of(lane).old.append(lane)
                elif lane.state == "later":
                    self._put_off(lane)

    def expect(self, keys: Collection[Key], clock: int) -> None:
        """Have the next claim look in these lanes, for jobs that are to fall due after the server's time `clock`."""
        self.note([Head(*key, clock, 0) for key in keys], clock)
        for key in keys:
            self._lanes[key].pause = 0  # Finding nothing there is no sign of a locked head.
        self._gather_due()

    def top_priorities(self) -> dict[str, int]:
        """For each queue that has due lanes, the highest priority among them."""
        self._gather_due()
        return {queue: max(levels) for queue, levels in self._due.items()}

    def take(self, wanted: int) -> list[LaneClaim]:
        """The lanes to claim `wanted` jobs from, in order. `put_back` must follow."""
        claims: list[LaneClaim] = []
        for queue, levels in list(self._due.items()):
            for priority in sorted(levels, reverse=True):
                turns = levels[priority]
                is_shared = len(turns) > 1
                count = min(len(turns), wanted, LANES_PER_CLAIM - len(claims))
                claims += [self._claim_from(lane, wanted // count) for lane in turns.take(count)]
                if not turns:
                    del levels[priority]
                # Tenants have quotas, so they may have more jobs than they give, and a lower priority must wait.
                if is_shared or len(claims) == LANES_PER_CLAIM:
                    break
            if not levels:
                del self._due[queue]
            if len(claims) == LANES_PER_CLAIM:
                break
        return claims

    def put_back(self, heads: Iterable[Head], clock: int, served: Collection[Key], *, was_full: bool) -> None:
        """End a claim. Lanes that were served go to the back, and the others keep their turns."""
        self.note(heads, clock)
        claimed, self._claiming = [lane for lane, _ in self._claiming], []
        now = monotonic()
        for lane in [lane for lane in reversed(claimed) if lane.key not in served]:
            if not was_full:
                lane.due_at = max(lane.due_at, now + lane.pause)
                lane.pause = min(2 * lane.pause or LOCKED_PAUSE, LONGEST_LOCKED_PAUSE)
            if self._is_due_again(lane, now):
                self._turns_of(lane).old.appendleft(lane)
        for lane in [lane for lane in claimed if lane.key in served]:
            lane.pause = LOCKED_PAUSE
            if self._is_due_again(lane, now):
                self._turns_of(lane).old.append(lane)
                self._due[lane.key[0]] = self._due.pop(lane.key[0])

    def claiming_from(self) -> list[Head]:
        """Where the claim that is under way began, in each of its lanes."""
        return [Head(*lane.key, *cursor) for lane, cursor in self._claiming]

    def restore(self) -> None:
        """End a claim that failed, by putting its lanes back as they were."""
        heads = self.claiming_from()
        self.put_back(heads, max((head.run_at for head in heads), default=0), (), was_full=True)

    def next_due_in(self) -> float | None:
        return self._later[0][0] - monotonic() if self._later else None

    def _put_off(self, lane: Lane) -> None:
        lane.state = "later"
        heapq.heappush(self._later, (lane.due_at, lane.key))
        # Each claim that ends at a delayed job leaves an entry behind, which would stay until that job is due.
        if len(self._later) > 2 * len(self._lanes) + SPARE_ENTRIES:
            self._later = sorted({entry for entry in self._later if self._waiting_lane(*entry)})

    def _waiting_lane(self, due_at: float, key: Key) -> Lane | None:
        """The lane of an entry in the heap, unless it has moved on."""
        lane = self._lanes.get(key)
        return lane if lane is not None and lane.state == "later" and lane.due_at == due_at else None

    def _gather_due(self) -> None:
        now = monotonic()
        while self._later and self._later[0][0] <= now:
            if lane := self._waiting_lane(*heapq.heappop(self._later)):
                self._turns_of(lane).new.append(lane)

    def _claim_from(self, lane: Lane, quota: int) -> LaneClaim:
        assert lane.cursor is not None
        self._claiming.append((lane, cursor := lane.cursor))
        lane.state, lane.cursor, lane.due_at = "claiming", None, float("inf")
        return LaneClaim(*lane.key, *cursor, quota)

    def _is_due_again(self, lane: Lane, now: float) -> bool:
        """If it is not, it is forgotten or put off."""
        if lane.cursor is None:
            del self._lanes[lane.key]
        elif lane.due_at > now:
            self._put_off(lane)
        return lane.cursor is not None and lane.due_at <= now

    def _turns_of(self, lane: Lane) -> Turns:
        lane.state = "due"
        levels = self._due.setdefault(lane.key[0], {})
        if lane.key[1] not in levels:
            levels[lane.key[1]] = Turns()
        return levels[lane.key[1]]
