"""What is compared, the target for each comparison, and the loop that runs them."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from . import measure
from .contenders import US, load
from .harness import fresh_database

Measure = Callable[[str, str, str, int], Awaitable[float]]


@dataclass(frozen=True)
class Scenario:
    title: str
    measure: Measure
    #: Our figure divided by the best peer's: a floor for a rate, and a ceiling for a time.
    target: float
    our_mode: str = "plain"
    peer_mode: str = "plain"
    is_time: bool = False

    def mode(self, name: str) -> str:
        return self.our_mode if name == US else self.peer_mode

    def show(self, figure: float) -> str:
        return f"{figure:,.2f} ms" if self.is_time else f"{float(f'{figure:.3g}'):,.0f}/s"


SCENARIOS = {
    "drain": Scenario("Drain no-op jobs, concurrency 1,000", measure.drain, 2.5),
    "defaults": Scenario("Drain at our default settings", measure.drain, 1.5, "defaults"),
    "guarded": Scenario("Drain with UniqueJob and RateLimited", measure.drain, 2, "guarded", "guarded"),
    "all-guards": Scenario("Drain with all five built-ins", measure.drain, 1, "all-guards", "guarded"),
    "steps": Scenario("Steps, in jobs of ten", measure.steps, 25, "steps", "steps"),
    "dispatch-64": Scenario("Dispatch from 64 tasks", partial(measure.dispatch, tasks=64), 10),
    "dispatch-many": Scenario("Dispatch 1,000 a call", partial(measure.dispatch, many=True), 2),
    "dispatch-1": Scenario("Dispatch from one task", measure.dispatch, 1.1),
    "latency": Scenario("Dispatch to handler start", measure.latency, 0.7, "defaults", is_time=True),
}

Results = dict[Scenario, dict[str, float]]


async def run(server_dsn: str, scenarios: list[Scenario], names: list[str], jobs: int, runs: int) -> Results:
    """Each contender's median in each scenario that it has a mode for."""
    # Scenarios that differ only in our settings share one measurement of each peer.
    trials = {
        (scenario, name): (scenario.measure, name, scenario.mode(name))
        for scenario in scenarios
        for name in names
        if scenario.mode(name) in load(name).modes
    }
    samples = defaultdict(list)
    # Runs are outermost, so that a noisy minute costs each contender one sample at most.
    for number in range(1, runs + 1):
        for (scenario, name), trial in trials.items():
            if len(samples[trial]) < number:
                async with fresh_database(server_dsn) as dsn:
                    figure = await scenario.measure(dsn, name, scenario.mode(name), jobs)
                samples[trial].append(figure)
                print(f"[{number}/{runs}] {scenario.title}: {name} {scenario.show(figure)}", file=sys.stderr)
    results: Results = defaultdict(dict)
    for (scenario, name), trial in trials.items():
        results[scenario][name] = statistics.median(samples[trial])
    return results
