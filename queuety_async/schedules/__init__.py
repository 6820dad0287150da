"""Jobs that recur. Every worker ticks its app's schedules, and the database lets one dispatch each tick."""

from .ticker import ScheduleInfo, ScheduleOptions, Schedules, list_schedules

__all__ = ["ScheduleInfo", "ScheduleOptions", "Schedules", "list_schedules"]
