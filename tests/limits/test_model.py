"""Admission keeps its four rules on random workloads, and the judge notices when one is broken."""

import pytest

from queuety_async import Queuety
from tests.chaos.sabotage import rewrite
from tests.support import sql

from .model import Model, Violation

# For each fault, the rule that it breaks, and how to put it into the SQL: a function, a text, and its replacement.
FAULTS = {
    "lines get too much room": (1, [("room_for_line", "(g, capacity", "(g, 1 + capacity")]),
    "a line reserves at once, and for hours": (2, [("pause_after", "bounces >= 3 THEN", "bounces > 0 THEN 7200 +")]),
    "a line that bounces gains nothing": (
        3,
        [("pause_after", "bounces >= 3", "false"), ("find_refusals", "(l).passed || (l).gate", "ARRAY[(l).gate]")],
    ),
    "a line that is served stays in front": (4, [("send_to_back", "turn = next.turn", "turn = 0")]),
    "the youngest job goes first": (4, [("first_jobs", "ORDER BY line, id", "ORDER BY line DESC, id DESC")]),
}


@pytest.mark.parametrize("seed", range(4))
async def test_the_four_rules_hold_and_every_job_ends_as_predicted(app, seed):
    await Model(app, seed).run()


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_rule_that_is_broken_on_purpose_is_noticed(dsn, schema, fault):
    """Whether a workload meets the fault depends on its timing, so another follows if one does not."""
    rule, edits = FAULTS[fault]

    async def run_workloads():
        for seed in range(1, 6):
            async with Queuety(dsn, schema=schema) as app:
                for edit in edits:
                    await rewrite(app, *edit)
                await Model(app, seed, patience=3 if rule == 2 else 30).run()
                await sql(app, f"DROP SCHEMA {schema} CASCADE")

    with pytest.raises(Violation, match=f"rule {rule}"):
        await run_workloads()
