"""Over seeded types from four libraries: a value arrives equal, and has the key of just those that equal it."""

import json
import os
import subprocess
import sys
from itertools import combinations

import pytest

from queuety_async.core.payload import encode_job, encode_value, fingerprint
from tests.support import ROOT

from .values import case

SEEDS = range(int(os.environ.get("VALUE_SEEDS", 300)))


@pytest.fixture(scope="module")
def cases():
    return {seed: case(seed) for seed in SEEDS}


def test_payloads_and_results_arrive_equal_in_another_process_and_have_the_same_keys_there(cases):
    stored = [
        (seed, [(encode_job(carrier(value)), encode_value(value, kind)) for value in values])
        for seed, (kind, carrier, values) in cases.items()
    ]
    other = subprocess.run(
        [sys.executable, "-m", "tests.core.values"],
        input=json.dumps(stored),
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "1234"},
    )
    assert other.returncode == 0, other.stderr
    keys = [[fingerprint(carrier(value)).hex() for value in values] for _, carrier, values in cases.values()]
    assert json.loads(other.stdout) == keys


def test_two_values_share_a_key_just_when_they_are_equal(cases):
    outcomes = []
    for seed, (_, carrier, values) in cases.items():
        for one, other in combinations(values, 2):
            assert (fingerprint(carrier(one)) == fingerprint(carrier(other))) == (one == other), (seed, one, other)
            outcomes.append(one == other)
    assert min(outcomes.count(True), outcomes.count(False)) > len(SEEDS)
