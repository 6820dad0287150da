"""Benchmarks. `python -m benchmarks --help` describes the side-by-side comparison."""
