"""Decides how many jobs each statement claims, and from where: the lanes, or lines that have room."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from ..core.service import Alarm
from ..limits.limiter import Limiter
from ..limits.wire import to_json
from .lanes import Key, Lanes
from .wire import Answer, Head, WorkArguments, read_heads, read_offer, served_lanes

MAX_CLAIM = 500
# The payloads of a lane's jobs are capped in bytes. Those from lines are not, and must fit in one answer.
MAX_FROM_LINES = 400


class Claimer:
    def __init__(self, queues: list[str] | None, limiter: Limiter, send_soon: Callable[[], None]) -> None:
        self._queues = queues
        self._limiter = limiter
        self._send_soon = send_soon
        self._alarm = Alarm(send_soon)
        self._lanes = Lanes()
        self._offers: dict[str, int] = {}  # For each queue that has lines with room, their highest priority.
        self._lines_get_odd_slot = True
        self._had_lines = False
        self._limit = MAX_CLAIM
        self._clock = 0  # This is the server's time at the latest answer, in microseconds.
        self.has_suspects = False
        self.is_stopped = False
        self.has_polled = False
        """Until then, a job that is announced could be claimed ahead of older ones that were not."""

    @property
    def expects_lines(self) -> bool:
        return bool(self._offers or self._had_lines)

    @property
    def claiming_from(self) -> frozenset[Head]:
        return frozenset(self._lanes.claiming_from())

    def note_heads(self, heads: Iterable[Head], clock: int, *, are_news: bool = True) -> None:
        served = heads if self._queues is None else [head for head in heads if head.queue in self._queues]
        self._lanes.note(served, clock, are_news=are_news)
        self._send_soon()

    def rewind(self, heads: Collection[Head]) -> None:
        """Have the next claim begin where earlier ones did, without waiting for a notification."""
        self._lanes.note(heads, self._clock)

    def note_offer(self, queue: str, priority: int, *, needs_reply: bool = False) -> None:
        """A line has room. If that is set aside for it, even a full worker replies, so that others may have it."""
        if self._queues is None or queue in self._queues:
            self._offers[queue] = max(priority, self._offers.get(queue, priority))
            if needs_reply:
                self._limiter.errands.collect = True
            self._send_soon()

    def plan(
        self, arguments: WorkArguments, room: int, slots: int, may_run_suspect: bool, successor_lanes: Collection[Key]
    ) -> None:
        """Fill in the claim, for a worker that can take `room` more jobs, and has `slots` to run them in.

        The same statement may release `in_order` jobs into `successor_lanes`. If nothing else is known to be due, the
        claim looks there with the slots that lines leave, which spares each of those jobs a round trip.
        """
        wanted = min(room, self._limit)
        if wanted <= 0 or self.is_stopped or not self.has_polled:
            return
        due = self._lanes.top_priorities()
        if successor_lanes and not (due or self.expects_lines):
            self._lanes.expect(successor_lanes, self._clock)
        arguments.lanes = to_json(self._lanes.take(wanted))
        if (delay := self._lanes.next_due_in()) is not None:
            self._alarm.set(delay)
        arguments.wanted = wanted
        arguments.wanted_from_lines = min(self._share_of_lines(wanted, due), slots, MAX_FROM_LINES)
        arguments.may_run_suspect = may_run_suspect
        arguments.look_for_suspect = may_run_suspect and self.has_suspects
        if self._offers and arguments.wanted_from_lines:
            self._limiter.errands.collect = True

    def _share_of_lines(self, wanted: int, due: dict[str, int]) -> int:
        """Lines and lanes share the slots evenly, unless one has only higher priorities in the same queues."""
        offers = self._offers
        if all(queue in offers and offers[queue] > priority for queue, priority in due.items()):
            return wanted
        if offers and all(queue in due and due[queue] > priority for queue, priority in offers.items()):
            return 0
        # While the lanes' jobs are being parked, an even share would refill the lines as fast as it empties them.
        return wanted if self._limiter.is_crowded else (wanted + self._lines_get_odd_slot) // 2

    def succeeded(self, arguments: WorkArguments, answer: Answer, claimed: int, from_lines: int) -> None:
        self._limit = min(self._limit * 2, MAX_CLAIM)
        self._had_lines, self._clock = from_lines > 0, answer["heads_at"]
        if claimed and arguments.wanted % 2:
            self._lines_get_odd_slot = from_lines <= arguments.wanted // 2
        if answer["grants"] is not None or arguments.errands is not None:
            # The answer names the first line that still has room, so what was known before is out of date.
            self._offers = dict([read_offer(answer["offer"])]) if answer["offer"] else {}
        if arguments.lanes is not None:
            heads, was_full = read_heads(answer["heads"] or "[]"), claimed == arguments.wanted
            self._lanes.put_back(heads, answer["heads_at"], served_lanes(answer), was_full=was_full)
        if arguments.wanted:
            self._send_soon()

    def failed(self) -> None:
        """The claim may have been too large to arrive in time, so the next is smaller."""
        self._limit = max(self._limit // 4, 1)
        self._lanes.restore()

    def stop(self) -> None:
        self.is_stopped = True
        self._alarm.clear()
