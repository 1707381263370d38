"""When a cron schedule next falls due."""

from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from runyard.ext import Problems
from runyard.ext.text import suggest
from runyard.v1.agent_pb2 import Schedule

MAX_CRON = 256


def next_time(schedule: Schedule, after: float) -> float | None:
    """A time of day that the clocks skip falls due as they jump; one that they repeat, only the first time."""
    start = datetime.fromtimestamp(after, ZoneInfo(schedule.timezone or "UTC"))
    # Within a repeated hour, the library's first answers may lie in that hour's first pass.
    return next((due.timestamp() for due in CronSim(schedule.cron, start) if due.timestamp() > after), None)


def schedule_problems(schedule: Schedule, now: float) -> Problems:
    try:
        ZoneInfo(zone := schedule.timezone or "UTC")
    except (ZoneInfoNotFoundError, ValueError, OSError):
        yield "timezone", f"no IANA time zone {zone[:100]!r}{suggest(zone, available_timezones())}"
        return
    try:
        if len(schedule.cron) > MAX_CRON:
            yield "cron", f"may have at most {MAX_CRON} characters"
        elif next_time(schedule, now) is None:
            yield "cron", f"{schedule.cron!r} never falls due"
    except (CronSimError, ValueError) as error:
        yield "cron", f"{schedule.cron!r} is not cron (minute hour day month weekday): {str(error).lower()}"
