"""Compare queuety-async with other PostgreSQL job queues on one server, and print a Markdown report."""

import argparse
import asyncio
from collections.abc import Callable, Collection
from pathlib import Path

from . import chart, environment, report, scenarios
from .contenders import GRAPHILE, NAMES
from .harness import server
from .scenarios import SCENARIOS


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = text.split(",")
        if unknown := [item for item in chosen if item not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return [item for item in choices if item in chosen]

    return parse


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", type=some_of(SCENARIOS), default=list(SCENARIOS), help=f"some of {','.join(SCENARIOS)}")
    add("--contenders", type=some_of(NAMES), default=list(NAMES), help=f"some of {','.join(NAMES)}")
    add("--jobs", type=positive, default=100_000, help="jobs in a run (default: %(default)s)")
    add("--runs", type=positive, default=3, help="runs to take the median of (default: %(default)s)")
    add("--dsn", help="a superuser's postgresql:// URL (default: a temporary embedded server)")
    add("--python", help="Python 3.12+ for the contenders (default: python3.13 or python3.12 on PATH)")
    add("--chart", type=Path, metavar="PATH", help="also write an SVG bar chart")
    return parser.parse_args()


async def compare(dsn: str, args: argparse.Namespace) -> None:
    machine = await report.machine(dsn, args.contenders)
    results = await scenarios.run(dsn, scenarios.chosen(args.only), args.contenders, args.jobs, args.runs)
    parts = report.summary(results), report.python_peers(results), report.method(results, args.jobs, args.runs), machine
    print(*filter(None, parts), sep="\n\n")
    if args.chart:
        args.chart.parent.mkdir(parents=True, exist_ok=True)
        args.chart.write_text(chart.draw(results), encoding="utf-8")


if __name__ == "__main__":
    arguments = parse_arguments()
    environment.enter(arguments.python)
    if GRAPHILE in arguments.contenders and not environment.install_graphile():
        arguments.contenders.remove(GRAPHILE)
    with server(arguments.dsn) as server_dsn:
        asyncio.run(compare(server_dsn, arguments))
