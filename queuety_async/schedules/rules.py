"""When a schedule ticks: at an interval, or by a cron expression in a time zone."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from ..core.checks import Duration, key_of, seconds_of
from ..core.errors import ConfigurationError

SHORTEST_INTERVAL = 0.01

_EPOCH = datetime.fromtimestamp(0, UTC)
_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class Every:
    """Ticks at the multiples of an interval since 1970, so a restart moves no tick."""

    def __init__(self, every: Duration) -> None:
        seconds = seconds_of("every", every)
        if seconds < SHORTEST_INTERVAL:
            raise ValueError(f"every must be at least {SHORTEST_INTERVAL} seconds, not {every!r}")
        self._step = timedelta(seconds=seconds)
        self.text = f"every {seconds:.15g} s"

    def after(self, moment: datetime) -> datetime:
        return moment + self._step - (moment - _EPOCH) % self._step


class Cron:
    """Ticks as Debian's cron does, which runs a job with a fixed time once on the day of a clock change."""

    def __init__(self, expression: str, timezone: str | ZoneInfo) -> None:
        try:
            from cronsim import CronSim, CronSimError
        except ImportError:
            raise ConfigurationError('cron= needs the cron extra: pip install ".[cron]" in the clone') from None
        fields = _ALIASES.get(key_of("cron", expression).strip(), expression).split()
        if len(fields) != 5:
            raise ValueError(
                f"cron must have five fields (minute, hour, day, month, weekday) or be one of {', '.join(_ALIASES)}, "
                f"not {expression!r}; for seconds, use every="
            )
        self._ticks = CronSim
        self._expression = " ".join(fields)
        self._zone = zone_of(timezone)
        self.text = f"{self._expression} {self._zone}"
        self._last_answer = _EPOCH, _EPOCH
        try:
            self.after(datetime.now(UTC))
        except (CronSimError, ValueError) as error:
            raise ValueError(f"cron {expression!r} is not valid: {str(error).lower()}") from None
        except StopIteration:
            raise ValueError(f"cron {expression!r} is not valid: no date matches it") from None

    def after(self, moment: datetime) -> datetime:
        # Many stored schedules may share a rule, and fall due together.
        asked, answer = self._last_answer
        if not asked <= moment < answer:
            ticks = (tick.astimezone(UTC) for tick in self._ticks(self._expression, moment.astimezone(self._zone)))
            # Asked in a repeated hour, cronsim may answer with a time in the first pass of that hour.
            answer = next(tick for tick in ticks if tick > moment)
            self._last_answer = moment, answer
        return answer


Rule = Every | Cron


def rule_of(cron: str | None, every: Duration | None, timezone: str | ZoneInfo | None) -> Rule:
    """The rule that a user's options give. Raises `ValueError`, `TypeError` or `ConfigurationError`."""
    if cron is not None and every is None:
        return Cron(cron, "UTC" if timezone is None else timezone)
    if every is None or cron is not None:
        raise ValueError('a schedule needs one of cron="0 3 * * *" and every=seconds, and not both')
    if timezone is not None:
        raise ValueError("timezone has no meaning with every=; use cron= for times of day")
    return Every(every)


@lru_cache(maxsize=10_000)
def read_rule(text: str) -> Rule:
    """The rule that has this `text`. Raises `ValueError` or `ConfigurationError` if this process cannot follow it."""
    if text.startswith("every "):
        return Every(float(text.split()[1]))
    return Cron(*text.rsplit(maxsplit=1))


def timezone_in(text: str) -> str | None:
    """The time zone in a rule's `text`. An interval has none."""
    return None if text.startswith("every ") else text.split(maxsplit=5)[-1]


def zone_of(timezone: str | ZoneInfo) -> ZoneInfo:
    try:
        return timezone if isinstance(timezone, ZoneInfo) else ZoneInfo(key_of("timezone", timezone))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(
            f"timezone {timezone!r} is not known: use an IANA name such as 'Europe/Helsinki', "
            "and install tzdata if this system has no time zones"
        ) from None
