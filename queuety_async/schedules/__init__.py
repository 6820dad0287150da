"""Jobs that recur, declared in code or stored. Workers tick them, and the database lets one dispatch each tick."""

from .api import ScheduleNotFound, Schedules
from .definition import ScheduleOptions, TickOptions
from .info import ScheduleInfo, list_schedules

__all__ = ["ScheduleInfo", "ScheduleNotFound", "ScheduleOptions", "Schedules", "TickOptions", "list_schedules"]
