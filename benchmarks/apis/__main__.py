"""Runs the scenarios in four groups, in about five minutes. Those of a group run side by side, on three workers."""

import argparse
import asyncio
import os
from collections.abc import Awaitable, Iterator
from itertools import product

import uvloop

from queuety_async import Queuety
from queuety_async.middleware import ConcurrencyLimited, RateLimited

from ..fleet import fresh_app, workers
from ..harness import server
from . import jobs, scenarios
from .mock import mock_apis

GROUPS = "callers", "tokens", "adaptive", "breaker"


def scenarios_of(group: str, app: Queuety, backlog: int) -> Iterator[Awaitable[str]]:
    if group == "tokens":
        yield scenarios.tokens(app, backlog)
    elif group == "adaptive":
        for is_fixed, (retry_after, honours) in product((True, False), [(False, False), (False, True), (True, True)]):
            yield scenarios.adaptive(app, is_fixed, retry_after, honours)
    elif group == "breaker":
        yield from (scenarios.outage(app, 0), scenarios.outage(app, 500), scenarios.flaky(app))


async def run_group(group: str, dsn: str, backlog: int) -> None:
    async with fresh_app(dsn) as app, workers(app, jobs.__name__, count=3):
        if group == "callers":
            for guard, tasks in product([RateLimited(10**9, 1, "free"), ConcurrencyLimited(1000, "free")], [1, 64]):
                print(await scenarios.callers(guard, tasks, seconds=2), flush=True)
        for line in await asyncio.gather(*scenarios_of(group, app, backlog)):
            print(line, flush=True)


async def main(groups: list[str], dsn: str, backlog: int) -> None:
    async with mock_apis() as url:
        os.environ["MOCK_APIS"] = url
        async with jobs.session():
            for group in groups:
                await run_group(group, dsn, backlog)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.apis", description=__doc__)
    parser.add_argument("--only", action="append", choices=GROUPS, help="run this group; repeat it for more")
    parser.add_argument("--backlog", type=int, default=100_000, help="how many jobs wait for tokens")
    parser.add_argument("--dsn", help="a server to use in place of an embedded one")
    options = parser.parse_args()
    with server(options.dsn) as server_dsn:
        uvloop.run(main(options.only or list(GROUPS), server_dsn, options.backlog))
