"""The built-in middleware. Each uses only what a user's own could use."""

from ..core.errors import JobTimeout, LockExpired
from .bury_on import BuryOn
from .circuit_breaker import CircuitBreaker
from .concurrency_limited import ConcurrencyLimited
from .honours_retry_after import HonoursRetryAfter
from .rate_limited import RateLimited, RateLimitExceeded
from .throttles_exceptions import Throttled, ThrottlesExceptions
from .timeout import Timeout
from .unique_job import UniqueJob
from .without_overlapping import WithoutOverlapping

__all__ = [
    "BuryOn",
    "CircuitBreaker",
    "ConcurrencyLimited",
    "HonoursRetryAfter",
    "JobTimeout",
    "LockExpired",
    "RateLimitExceeded",
    "RateLimited",
    "Throttled",
    "ThrottlesExceptions",
    "Timeout",
    "UniqueJob",
    "WithoutOverlapping",
]
