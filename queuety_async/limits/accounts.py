"""Keeps account of what this process holds at each gate, and of what it has yet to report."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from time import monotonic

from ..core.gates import Gate, Slot
from .wire import Definition, Report, Settlement


class Accounts:
    """All that happens at one gate between two statements is merged into one report."""

    def __init__(self, send_soon: Callable[[], None]) -> None:
        self._send_soon = send_soon
        self._reports: dict[int, Report] = {}
        self._put_off: dict[int, Report] = {}
        self._corrections: list[tuple[Gate, Report, int]] = []
        self.levels: dict[int, int] = {}
        """The sum of the costs that this process holds, for each gate where it holds any."""

    @property
    def has_news(self) -> bool:
        return bool(self._reports or self._corrections)

    def add(self, gate_id: int, amount: int) -> None:
        """Note room that the database has granted."""
        if amount:
            self.levels[gate_id] = self.levels.get(gate_id, 0) + amount
            if gate_id in self._put_off:
                self._begin_report(gate_id)  # This may be much of the limit, whose window must not begin late.

    def subtract(self, gate_id: int, amount: int) -> Report:
        """Give room back."""
        self._lower(gate_id, amount)
        return self._reports.get(gate_id) or self._begin_report(gate_id)

    def put_off_report(self, gate_id: int) -> None:
        """Keep what is counted at this gate to be reported with whatever else next happens there."""
        if gate_id not in self._reports:
            self._put_off[gate_id] = Report(gate_id)

    def release(self, slot: Slot, count: int, success: bool) -> None:
        """The work of `Slot.release`."""
        gate_id = slot.gate.id
        self._lower(gate_id, slot.cost)
        report = self._put_off.get(gate_id) if count == slot.cost and not success else None
        report = report or self._reports.get(gate_id) or self._begin_report(gate_id)
        if count:
            report.counted += count
            report.counted_at = monotonic()
            if slot.gate.window is None or not slot.cost:
                report.need = report.need or Definition.of(slot.gate)
            slot.cost, slot.charge = count, report
        if success:
            report.successes += 1

    def report_on(self, gate: Gate) -> Report:
        """The report for a caller to add to."""
        report = self.subtract(gate.id, 0)
        report.need = report.need or Definition.of(gate)
        return report

    def settle(self, slot: Slot, cost: int) -> None:
        """Replace a slot's cost, whether it is still held or has been counted."""
        id, was_never_counted = slot.gate.id, not slot and slot.charge is None
        change, slot.cost = cost if was_never_counted else cost - slot.cost, cost
        if slot:
            self.subtract(id, -change)
        elif slot.charge is None or slot.charge is (self._reports.get(id) or self._put_off.get(id)):
            slot.charge = self.report_on(slot.gate)
            slot.charge.counted += change
        elif change:
            self._corrections.append((slot.gate, slot.charge, change))
            self._send_soon()

    def collect(self) -> tuple[list[Report], list[Settlement]]:
        """Take all that is to be sent."""
        settlements: dict[tuple[int, float], int] = {}
        for gate, charge, change in self._corrections:
            if charge.charged_at is not None:
                settlements[gate.id, charge.charged_at] = settlements.get((gate.id, charge.charged_at), 0) + change
            elif change > 0:
                # Nobody knows when the estimate was charged. Forgoing a refund only makes the limit stricter.
                self.report_on(gate).counted += change
        reports, self._reports, self._corrections = list(self._reports.values()), {}, []
        for report in reports:
            report.held = self.levels.get(report.id, 0)
        return reports, [Settlement(*key, change) for key, change in settlements.items()]

    def restore(self, reports: Iterable[Report], settlements: Iterable[Settlement]) -> None:
        """Keep what a failed statement carried, for the next.

        If it did commit, its charges count twice, which only makes a limit stricter. So its refunds are dropped.
        """
        for old in reports:
            new = self.subtract(old.id, 0)
            new.counted += old.counted
            new.successes += old.successes
            new.failures += old.failures
            new.close_for = max(new.close_for or 0, old.close_for or 0) or None
            new.back_off, new.longest_pause = new.back_off or old.back_off, new.longest_pause or old.longest_pause
            new.need = new.need or old.need
        for settlement in settlements:
            self.subtract(settlement.gate, 0).counted += max(settlement.change, 0)

    def report_levels(self, gate_ids: Iterable[int]) -> None:
        """Say again what is held at these gates, and wherever anything is."""
        for gate_id in {*gate_ids, *self.levels}:
            self.subtract(gate_id, 0)

    def _lower(self, gate_id: int, amount: int) -> None:
        if level := self.levels.pop(gate_id, 0) - amount:
            self.levels[gate_id] = level

    def _begin_report(self, gate_id: int) -> Report:
        put_off = self._put_off.pop(gate_id, None)
        report = self._reports[gate_id] = put_off or Report(gate_id)
        self._send_soon()
        return report
