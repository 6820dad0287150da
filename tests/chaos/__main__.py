import argparse
import asyncio
import shutil
import sys
import tempfile
import time
from pathlib import Path

from . import __doc__ as description
from .sabotage import SAFEGUARDS
from .trial import trial


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def passes(seed, options):
    began, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix=f"queuety-chaos-{seed}-"))
    print(f"seed {seed}" + (f", without {options.without}" if options.without else ""), flush=True)
    summary, breaches = asyncio.run(trial(seed, options.jobs, options.without, options.patience, folder))
    for name, text in summary.items():
        print(f"  {name:<11}{text}")
    for check, lines in breaches.items():
        print(f"  BREACH of {check}, {len(lines):,} times:", *lines[:3], sep="\n    ")
    verdict = f"FAILED; the record and logs are in {folder}" if breaches else "passed"
    print(f"  {time.monotonic() - began:.0f} s: {verdict}", flush=True)
    if not breaches:
        shutil.rmtree(folder)
    return not breaches


parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=description)
parser.add_argument("--seed", type=int, action="append", help="repeat for more runs (default: 1)")
parser.add_argument("--jobs", type=count, default=100_000, help="jobs in each run (default: 100000)")
parser.add_argument("--without", choices=SAFEGUARDS, help="remove a safeguard, so that the run fails")
parser.add_argument(
    "--patience", type=count, default=60, help="seconds with no job finishing until the rest are stuck (default: 60)"
)
arguments = parser.parse_args()
verdicts = [passes(seed, arguments) for seed in arguments.seed or [1]]
print(f"{sum(verdicts)} of {len(verdicts)} seeds passed")
sys.exit(not all(verdicts))
