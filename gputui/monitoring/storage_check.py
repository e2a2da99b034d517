"""What `doctor` says of the database's size, and whether its disk will last. Pure."""

from collections.abc import Mapping

from gputui.core.text import duration
from gputui.store.sizes import SHORTEST_HISTORY_S, Growth, Size

_PARTS_NAMED = 3
_SOON_DAYS = 30
_LITTLE_ROOM = 100_000_000


def described(size: Size, tables: Mapping[str, int], growth: Growth | None, free: int) -> str:
    parts = ", ".join(f"{name} {_bytes(n)}" for name, n in list(tables.items())[:_PARTS_NAMED])
    if growth is None:
        trend = f"its growth is unknown until {duration(SHORTEST_HISTORY_S)} are on record"
    elif growth.bytes_a_day > 0:
        trend = f"it grew {_bytes(growth.bytes_a_day)} a day over {duration(growth.over_s)}"
    else:
        trend = f"it has not grown in {duration(growth.over_s)}"
    reusable = f", and {_bytes(size.reusable)} in the file" if size.reusable else ""
    largest = f" ({parts})" if parts else ""
    return f"{_bytes(size.used)}{largest}; {trend}; {_bytes(free)} free on its disk{reusable}"


def warning(size: Size, growth: Growth | None, free: int) -> str:
    """Empty unless the disk will be full soon."""
    room = free + size.reusable
    if room < _LITTLE_ROOM:
        return f"its disk is nearly full: {_bytes(room)} left"
    if growth is None or growth.bytes_a_day * _SOON_DAYS < room:
        return ""
    return f"at this rate its disk is full in {room / growth.bytes_a_day:.1f} days"


def _bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1e3:.0f} kB"
