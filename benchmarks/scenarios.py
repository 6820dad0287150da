"""What is compared, and the loop that runs the comparisons."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic

from . import measure
from .contenders import GRAPHILE, NAMES, US, load
from .harness import fresh_database

Measure = Callable[[str, str, str, int], Awaitable[float]]

NEAR, FAR = 0.002, 0.02


@dataclass(frozen=True)
class Scenario:
    title: str
    measure: Measure
    our_mode: str = "plain"
    #: A peer runs in the first of these that it has, and is left out if it has none.
    peer_modes: tuple[str, ...] = ("plain",)
    peers: tuple[str, ...] = NAMES
    #: The fraction of the jobs that it uses.
    share: float = 1
    is_time: bool = False
    #: Where no peer does the work, what we are compared with: its name, and a scenario's key or a rate.
    yardstick: tuple[str, str | float] | None = None

    def mode(self, name: str) -> str | None:
        if name == US:
            return self.our_mode
        if self.yardstick or name not in self.peers:
            return None
        return next((mode for mode in self.peer_modes if mode in load(name).modes), None)

    def show(self, figure: float) -> str:
        return f"{figure:,.2f} ms" if self.is_time else f"{float(f'{figure:.3g}'):,.0f}/s"


# Half of the default 100,000 jobs makes 50 for each of 1,000 keys.
guarded = partial(Scenario, measure=measure.drain, peer_modes=("guarded", "named-queues"), share=0.5)
serial = partial(guarded, peer_modes=("named-queues",))

SCENARIOS = {
    "drain": Scenario("Drain no-op jobs", measure.drain),
    "defaults": Scenario("Drain at our default settings", measure.drain, "defaults"),
    "distant": Scenario(
        "Drain at our defaults, 2 ms from the database",
        partial(measure.drain, round_trip=NEAR),
        "defaults",
        peers=(GRAPHILE, "pgqueuer"),
        share=0.5,
    ),
    "command": Scenario(
        "The worker command, with default logging", measure.drain, "command", yardstick=("the API", "drain")
    ),
    "tenant-limits": guarded("A tenant's limit (1,000 keys) and a global one", our_mode="tenant-limits"),
    "guarded": guarded("UniqueJob and RateLimited", our_mode="guarded"),
    "all-guards": guarded("All five built-ins", our_mode="all-guards"),
    "in-order": serial("in_order on 1,000 keys", our_mode="in-order"),
    "locks": serial("A wait=True lock on 1,000 keys, interleaved", our_mode="locks"),
    "lock-runs": serial(
        "That lock, with each key's 50 jobs in a run", our_mode="lock-runs", yardstick=("interleaved", "locks")
    ),
    "hot-lock": Scenario(
        "One hot lock, 20 ms from the database",
        partial(measure.handovers, round_trip=FAR),
        "hot-lock",
        yardstick=("one round trip a job", 1 / FAR),
    ),
    "hot-key": Scenario(
        "One in_order key, 20 ms from the database",
        partial(measure.handovers, round_trip=FAR),
        "hot-key",
        yardstick=("one round trip a job", 1 / FAR),
    ),
    "steps": Scenario("Steps, in jobs of ten", measure.steps, "steps", ("steps",), share=0.2),
    "dispatch-64": Scenario("Dispatch from 64 tasks", partial(measure.dispatch, tasks=64)),
    "dispatch-many": Scenario("Dispatch 1,000 a call", partial(measure.dispatch, many=True)),
    "dispatch-1": Scenario("Dispatch from one task", measure.dispatch),
    "latency": Scenario("Dispatch to handler start", measure.latency, "defaults", is_time=True),
}

Results = dict[Scenario, dict[str, float]]


def chosen(keys: list[str]) -> list[Scenario]:
    """These scenarios, and any that they are compared with."""
    yardsticks = [yardstick[1] for key in keys if (yardstick := SCENARIOS[key].yardstick)]
    return [scenario for key, scenario in SCENARIOS.items() if key in keys or key in yardsticks]


async def run(server_dsn: str, scenarios: list[Scenario], names: list[str], jobs: int, runs: int) -> Results:
    """Each contender's median in each scenario that it has a mode for."""
    # Scenarios that differ only in our settings share one measurement of each peer.
    trials = {
        (scenario, name): (scenario.measure, name, mode, max(1, round(jobs * scenario.share)))
        for scenario in scenarios
        for name in names
        if (mode := scenario.mode(name))
    }
    samples = defaultdict(list)
    # Runs are outermost, so that a noisy minute costs each contender one sample at most.
    for number in range(1, runs + 1):
        for (scenario, name), trial in trials.items():
            if len(samples[trial]) < number:
                began, (measurement, *arguments) = monotonic(), trial
                async with fresh_database(server_dsn) as dsn:
                    samples[trial].append(await measurement(dsn, *arguments))
                figure = f"{name} {scenario.show(samples[trial][-1])}"
                print(f"[{number}/{runs}] {scenario.title}: {figure} ({monotonic() - began:.1f} s)", file=sys.stderr)
    results: Results = defaultdict(dict)
    for (scenario, name), trial in trials.items():
        results[scenario][name] = statistics.median(samples[trial])
    return results
