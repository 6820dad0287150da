"""Helpers for a project's own tests: fakes, a throwaway schema, and a drain that does not wait."""

from .database import drain, fresh_schema
from .fake import Dispatched, FakeQueue
from .fake_run import FakeRun

__all__ = ["Dispatched", "FakeQueue", "FakeRun", "drain", "fresh_schema"]
