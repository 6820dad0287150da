"""Runs a seeded mix of jobs through a storm of faults, and judges what the handlers saw: `python -m tests.chaos`."""
