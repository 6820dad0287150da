"""Helpers for a project's own tests: a recording fake, a throwaway schema, and a drain that does not wait."""

from .database import drain, fresh_schema
from .fake import Dispatched, FakeQueue

__all__ = ["Dispatched", "FakeQueue", "drain", "fresh_schema"]
