"""Results as Markdown."""

import os
import platform
import re
import sysconfig
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from . import environment, measure
from .contenders import GRAPHILE, NAMES, PYTHON_PEERS, US, load
from .harness import connect
from .scenarios import SCENARIOS, Results, Scenario

NONE = "n/a"
CAPTION = "Peers run at their best. Beside our guards, Graphile has 1,000 named queues and pgqueuer one limit."

#: Something that we are compared with: its name and its figure.
Rival = tuple[str, float]


def summary(results: Results) -> str:
    """Our figure in each row, beside Graphile Worker's or the row's yardstick, and beside the best Python peer's."""
    rows = []
    for scenario, figures in results.items():
        row = [scenario.title, _figure(scenario, figures, US)]
        for rival in _yardstick(scenario, results), _best(scenario, figures, PYTHON_PEERS):
            row.append(f"{rival[0]}: {scenario.show(rival[1])}" if rival else NONE)
            row.append(f"{figures[US] / rival[1]:.2f}x" if rival and US in figures else NONE)
        rows.append(row)
    return _table(["Work", load(US).package, "Against", "Ratio", "Best Python peer", "Ratio"], rows)


def python_peers(results: Results) -> str:
    """Every Python peer's figure, in the rows that have several."""
    names = [name for name in _measured(results) if name in PYTHON_PEERS]
    rows = [
        [scenario.title, *(_figure(scenario, figures, name) for name in names)]
        for scenario, figures in results.items()
        if len(figures.keys() & names) > 1
    ]
    return _table(["Work", *(load(name).package for name in names)], rows) if rows else ""


def _measured(results: Results) -> list[str]:
    return [name for name in NAMES if any(name in figures for figures in results.values())]


def _figure(scenario: Scenario, figures: dict[str, float], name: str) -> str:
    return scenario.show(figures[name]) if name in figures else NONE


def _best(scenario: Scenario, figures: dict[str, float], names: tuple[str, ...]) -> Rival | None:
    rivals = [(load(name).package, figures[name]) for name in names if name in figures]
    return (min if scenario.is_time else max)(rivals, key=lambda rival: rival[1], default=None)


def _yardstick(scenario: Scenario, results: Results) -> Rival | None:
    if scenario.yardstick is None:
        return _best(scenario, results[scenario], (GRAPHILE,))
    name, source = scenario.yardstick
    return name, results[SCENARIOS[source]][US] if isinstance(source, str) else source


def _table(heads: list[str], rows: list[list[str]], align: str = "---:") -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---", *[align] * (len(heads) - 1)], *rows])


def method(results: Results, jobs: int, runs: int) -> str:
    text = (
        f"Our concurrency is 1,000, except at our default settings and for latency. {CAPTION} "
        "Graphile Worker deletes a finished job, and so keeps no history. "
        f"Each figure is the median of {runs} run{'s' * (runs > 1)}, each on a fresh database. "
        f"A plain drain has {jobs:,} jobs, one with guards or at a distance half as many, and one with steps a fifth. "
        "Slower peers drain a share of those. ANALYZE precedes a drain unless the settings say otherwise. "
        f"Dispatching stops at {jobs:,} jobs or {measure.DISPATCH_SECONDS} s. "
        f"A latency run is the median of {measure.SAMPLES} jobs sent to an idle worker, so a lower ratio is better. "
        f"The hot lock is timed over {measure.SAMPLES} hand-overs."
    )
    rows = []
    for name in _measured(results):
        adapter = load(name)
        settings = ". ".join(
            words if mode == "plain" else f"In `{mode}`: {words}" for mode, words in adapter.modes.items()
        )
        rows.append([f"{adapter.package} {adapter.version()}", f"{adapter.share * 100:g}%", settings])
    return f"{text}\n\n{_table(['Contender', 'Share of the jobs', 'Settings'], rows, '---')}"


async def machine(server_dsn: str, contenders: Sequence[str] = ()) -> str:
    async with connect(server_dsn) as db:
        postgres = (await db.fetchval("SHOW server_version")).split()[0]
        names = ("fsync", "synchronous_commit", "shared_buffers")
        settings = ", ".join([f"{name}={await db.fetchval(f'SHOW {name}')}" for name in names])
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    node = f"Node {environment.dotted(environment.node_version())}, " if GRAPHILE in contenders else ""
    is_optimised = "--enable-optimizations" in (sysconfig.get_config_var("CONFIG_ARGS") or "")
    python = f"Python {platform.python_version()} ({'an' if is_optimised else 'not an'} optimised build)"
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB, "
        f"{platform.system()}. {python}, uvloop {version('uvloop')}, "
        f"{node}PostgreSQL {postgres} ({settings})."
    )
