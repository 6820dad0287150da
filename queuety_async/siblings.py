"""Adds up metrics over the processes of one web server, any of which may be the one that answers a scrape."""

from __future__ import annotations

import asyncio
import logging
import multiprocessing
import os
import sys
import tempfile
import threading
import uuid
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import msgspec
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector

log = logging.getLogger("queuety_async")

PUBLISH_EVERY = 1.0

_Labels = tuple[tuple[str, str], ...]
_Sample = tuple[str, str, _Labels, float]  # the family's name, and the sample's name, labels and value


class SiblingTotals(Collector):
    """Reports the counters and histograms of `own`. In a web server's child process, it adds those of its siblings.

    Each process keeps its figures in a file, which outlives it, so that a total never falls while the server runs.
    """

    def __init__(self, own: CollectorRegistry, name: str) -> None:
        self._own = own
        self._name = name
        self._token = uuid.uuid4().hex
        self._writing = threading.Lock()

    def describe(self) -> Iterable[Metric]:
        return self._own.collect()

    def collect(self) -> Iterable[Metric]:
        if not _is_a_web_servers_child():
            return self._own.collect()
        try:
            return self._totals(self._publish())
        except OSError as error:
            log.warning("the counts of runs are left out of this scrape: %s", error)
            return []

    async def keep_published(self, _app: object) -> AsyncIterator[None]:
        """A worker's lifespan, during which this process's file is kept up to date."""
        if not _is_a_web_servers_child():
            yield
            return
        task = asyncio.create_task(self._publish_regularly())
        try:
            yield
        finally:
            task.cancel()
            self._try_to_publish()

    async def _publish_regularly(self) -> None:
        while True:
            await asyncio.sleep(PUBLISH_EVERY)
            await asyncio.to_thread(self._try_to_publish)

    def _try_to_publish(self) -> None:
        try:
            self._publish()
        except OSError as error:
            log.debug("cannot share the counts of runs with the other processes: %s", error)

    def _publish(self) -> Path:
        """Write this process's figures, and return the folder that has everyone's."""
        folder = _private_folder(f"queuety-metrics-{self._name}-{os.getppid()}")
        draft = folder / f"{os.getpid()}-{self._token}.draft"
        with self._writing:
            samples: list[_Sample] = [
                (family.name, sample.name, tuple(sample.labels.items()), sample.value)
                for family in self._own.collect()
                for sample in family.samples
                if not sample.name.endswith("_created")  # These are times, which do not add up.
            ]
            draft.write_bytes(msgspec.json.encode(samples))
            draft.replace(draft.with_suffix(".json"))
        return folder

    def _totals(self, folder: Path) -> Iterable[Metric]:
        totals: dict[tuple[str, str, _Labels], float] = {}
        for path in sorted(folder.glob("*.json")):
            for family, name, labels, value in msgspec.json.decode(path.read_bytes(), type=list[_Sample]):
                totals[family, name, labels] = totals.get((family, name, labels), 0) + value
        families = {own.name: Metric(own.name, own.documentation, own.type) for own in self._own.collect()}
        for (family, name, labels), value in totals.items():
            if family in families:
                families[family].add_sample(name, dict(labels), value)
        return families.values()


def _is_a_web_servers_child() -> bool:
    if "gunicorn.arbiter" in sys.modules:
        return True
    is_child = multiprocessing.parent_process() is not None
    return is_child and any(server in sys.modules for server in ("uvicorn", "hypercorn", "granian"))


def _private_folder(name: str) -> Path:
    folder = Path(tempfile.gettempdir(), name)
    folder.mkdir(mode=0o700, exist_ok=True)
    if hasattr(os, "geteuid") and folder.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder
