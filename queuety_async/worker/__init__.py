"""The worker: claim, execute, record, stay alive, rescue, maintain."""

from .executor import Observer
from .outcome import Outcome
from .service import Worker, WorkerOptions

__all__ = ["Observer", "Outcome", "Worker", "WorkerOptions"]
