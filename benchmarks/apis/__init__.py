"""Limits against mock APIs, which judge from their own logs: `python -m benchmarks.apis`."""
