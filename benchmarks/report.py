"""Results as Markdown and as an SVG chart."""

import os
import platform
import re
from html import escape
from importlib.metadata import version
from pathlib import Path

from . import measure
from .contenders import US, load
from .harness import connect
from .scenarios import Results, Scenario

NONE = "n/a"
CAPTION = "Titles give our settings. Peers run at their best, and pgqueuer's one guard is a concurrency limit."


def table(results: Results, names: list[str]) -> str:
    rows = [["Work", *(load(name).package for name in names), "Ours / best peer", "Target"]]
    rows.append(["---", *["---:"] * (len(names) + 2)])
    for scenario, figures in results.items():
        cells = [scenario.show(figures[name]) if name in figures else NONE for name in names]
        rows.append([scenario.title, *cells, *_verdict(scenario, figures)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _verdict(scenario: Scenario, figures: dict[str, float]) -> tuple[str, str]:
    target = f"{'≤' if scenario.is_time else '≥'} {scenario.target:g}x"
    peers = [figure for name, figure in figures.items() if name != US]
    if US not in figures or not peers:
        return NONE, target
    ratio = figures[US] / (min(peers) if scenario.is_time else max(peers))
    met = ratio <= scenario.target if scenario.is_time else ratio >= scenario.target
    return f"{ratio:.2f}x", f"{target}, {'met' if met else '**missed**'}"


def method(names: list[str], jobs: int, runs: int) -> str:
    lines = [
        f"{CAPTION} "
        f"Each figure is the median of {runs} run{'s' * (runs > 1)}, each on a fresh database. "
        f"Dispatching stops at {jobs:,} jobs or {measure.DISPATCH_SECONDS} s. "
        f"A latency run is the median of {measure.LATENCY_SAMPLES} jobs sent to an idle worker. "
        "Slower peers drain fewer jobs. ANALYZE precedes a drain unless the settings say otherwise.",
        "",
        "| Contender | Jobs drained | Settings |",
        "| --- | ---: | --- |",
    ]
    for name in names:
        adapter = load(name)
        settings = ". ".join(
            text if mode == "plain" else f"In `{mode}`: {text}" for mode, text in adapter.modes.items()
        )
        size = measure.drain_size(name, jobs)
        lines.append(f"| {adapter.package} {version(adapter.package)} | {size:,} | {settings} |")
    return "\n".join(lines)


async def machine(server_dsn: str) -> str:
    async with connect(server_dsn) as db:
        postgres = (await db.fetchval("SHOW server_version")).split()[0]
        names = ("fsync", "synchronous_commit", "shared_buffers")
        settings = ", ".join([f"{name}={await db.fetchval(f'SHOW {name}')}" for name in names])
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB, "
        f"{platform.system()}. Python {platform.python_version()}, uvloop {version('uvloop')}, "
        f"PostgreSQL {postgres} ({settings})."
    )


def chart(results: Results) -> str:
    """One panel of bars for each scenario, best first, each panel on its own scale."""
    # Mid-tones read on white and on black; a media query would follow the system's theme, not the page's.
    text, ours, theirs = "#768390", "#2f81f7", "#9aa4af"
    panel_width, label_width, bar_width, line = 440, 110, 230, 21
    panels = list(results.items())
    shapes, top = [], 10
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, (scenario, figures) in enumerate(pair):
            left, y = 10 + column * panel_width, top + 14
            title = scenario.title + (" (lower is better)" if scenario.is_time else "")
            shapes.append(f'<text x="{left}" y="{y}" font-size="14" font-weight="600">{escape(title)}</text>')
            x = left + label_width
            for name in sorted(figures, key=figures.get, reverse=not scenario.is_time):
                y += line
                width = max(1, round(bar_width * figures[name] / max(figures.values())))
                style = f' fill="{ours}" font-weight="600"' if name == US else ""
                shapes += [
                    f'<text x="{x - 8}" y="{y}" text-anchor="end"{style}>{load(name).package}</text>',
                    f'<rect x="{x}" y="{y - 12}" width="{width}" height="15" rx="2" '
                    f'fill="{ours if name == US else theirs}"/>',
                    f'<text x="{x + width + 6}" y="{y}"{style}>{scenario.show(figures[name])}</text>',
                ]
        top += 40 + line * max(len(figures) for _, figures in pair)
    shapes.append(f'<text x="10" y="{top + 4}" font-size="12">{CAPTION}</text>')
    width, height = 2 * panel_width, top + 16
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img" '
            f'font-family="system-ui, sans-serif" font-size="13" fill="{text}">',
            "<title>Throughput and latency of PostgreSQL job queues for Python</title>",
            *shapes,
            "</svg>\n",
        ]
    )
