"""Reads amdgpu's `gpu_metrics` table, as the kernel's kgd_pp_interface.h lays it out."""

import struct
from typing import Dict, Iterator, List, NamedTuple, Optional, Tuple

from .wire import ThrottleReason

#: Each field that has a value. A list keeps None for an element that has none.
Metrics = Dict[str, List[Optional[int]]]


class _Field(NamedTuple):
    #: For `struct`, in the versions that have fixed offsets.
    layout: str
    #: In 1.3, 1.4, 1.5, 1.6 and 1.7, which 1.8 follows. 0 if that version lacks it.
    offsets: Tuple[int, int, int, int, int]
    #: In 1.9, where each field has a tag.
    tag_id: Optional[int]


FIELDS = {
    "hotspot_c": _Field("H", (6, 4, 4, 4, 4), 0),
    "memory_c": _Field("H", (8, 6, 6, 6, 6), 1),
    "power_w": _Field("H", (22, 10, 10, 10, 10), 3),
    "util_pct": _Field("H", (16, 12, 12, 12, 12), 4),
    "memory_util_pct": _Field("H", (18, 14, 14, 14, 14), 5),
    # The bits of 1.4 and 1.5 are each chip's own, and are not read.
    "throttle_bits": _Field("Q", (112, 0, 0, 0, 0), None),
    "ticks": _Field("I", (0, 0, 0, 32, 40), 9),
    "prochot_ticks": _Field("I", (0, 0, 0, 36, 44), 10),
    "power_cap_ticks": _Field("I", (0, 0, 0, 40, 48), 11),
    "socket_heat_ticks": _Field("I", (0, 0, 0, 44, 52), 12),
    "regulator_heat_ticks": _Field("I", (0, 0, 0, 48, 56), 13),
    "memory_heat_ticks": _Field("I", (0, 0, 0, 52, 60), 14),
    "pcie_width": _Field("H", (74, 48, 112, 60, 68), 16),
    "pcie_tenths_gts": _Field("H", (76, 50, 114, 62, 70), 17),
    "pcie_replays": _Field("Q", (0, 88, 152, 104, 112), 25),
    "link_read_kib": _Field("8Q", (0, 104, 176, 128, 136), 29),
    "link_written_kib": _Field("8Q", (0, 168, 240, 192, 200), 30),
    "link_states": _Field("8H", (0, 0, 0, 0, 264), 31),
    # Of the first die, as in pp_dpm_sclk.
    "clock_mhz": _Field("H", (54, 240, 312, 264, 296), 33),
    "memory_clock_mhz": _Field("H", (58, 280, 352, 304, 336), 37),
}
#: For each content revision of format 1, its place in `offsets`.
COLUMN_OF_REVISION = {3: 0, 4: 1, 5: 2, 6: 3, 7: 4, 8: 4}
TAGGED_REVISION = 9
#: By the type in a tag. Odd types are signed.
TAG_TYPES = "BbHhIiQq"

_NAME_OF_TAG = {field.tag_id: name for name, field in FIELDS.items()}
_THROTTLE_BITS = {
    0xFF | 0xFF << 16: ThrottleReason.POWER_CAP,  # power, and current
    0xFFFF << 32: ThrottleReason.THERMAL,
}
_THROTTLE_TICKS = {
    "prochot_ticks": ThrottleReason.HARDWARE_THERMAL,
    "power_cap_ticks": ThrottleReason.POWER_CAP,
    "socket_heat_ticks": ThrottleReason.THERMAL,
    "regulator_heat_ticks": ThrottleReason.THERMAL,
    "memory_heat_ticks": ThrottleReason.THERMAL,
}
# A healthy MI300X was seen to be hot for 0.5% of its life.
_THROTTLED_SHARE = 0.1
_TICKS_WRAP = 1 << 32


def parse(table: bytes) -> Metrics:
    """Empty for an unknown version. A table that is cut short loses the fields past its end."""
    if len(table) < 4 or table[2] != 1:
        return {}
    table, revision = table[: struct.unpack_from("<H", table)[0]], table[3]
    if revision == TAGGED_REVISION:
        places = list(_tagged_places(table))
    elif revision in COLUMN_OF_REVISION:
        column = COLUMN_OF_REVISION[revision]
        places = [(name, f.layout, f.offsets[column]) for name, f in FIELDS.items()]
    else:
        return {}
    metrics = {}
    for name, layout, offset in places:
        if offset and offset + struct.calcsize("<" + layout) <= len(table):
            no_value = (1 << 8 * struct.calcsize(layout[-1])) - 1
            values = struct.unpack_from("<" + layout, table, offset)
            metrics[name] = [value if 0 <= value < no_value else None for value in values]
    return {name: values for name, values in metrics.items() if set(values) - {None}}


def _tagged_places(table: bytes) -> Iterator[Tuple[str, str, int]]:
    """A count follows the header. Then each entry is a tag and its values, with no padding."""
    offset = 8
    for _ in range(int.from_bytes(table[4:8], "little")):
        tag = int.from_bytes(table[offset : offset + 8], "little")
        count, tag_id, kind = tag & 0x3FF, tag >> 10 & 0x3FF, tag >> 20 & 0xF
        if offset + 8 > len(table) or kind >= len(TAG_TYPES):
            return
        layout = f"{count}{TAG_TYPES[kind]}"
        if tag_id in _NAME_OF_TAG:
            yield _NAME_OF_TAG[tag_id], layout, offset + 8
        offset += 8 + struct.calcsize("<" + layout)


def first(metrics: Metrics, name: str, most: int = 1 << 62) -> Optional[int]:
    value = next((each for each in metrics.get(name, ()) if each is not None), None)
    return value if value is not None and value <= most else None


def throttle_reasons(before: Metrics, now: Metrics) -> Optional[int]:
    """From 1.6 they are counted for the GPU's whole life, so only their growth says anything."""
    bits = first(now, "throttle_bits")
    if bits is not None:
        return sum(reason for mask, reason in _THROTTLE_BITS.items() if bits & mask)
    ticks = _growth(before, now, "ticks")
    if not ticks or ticks > _TICKS_WRAP // 2:  # the counters stand still, or have restarted
        return None
    reasons = None
    for name, reason in _THROTTLE_TICKS.items():
        growth = _growth(before, now, name)
        if growth is not None and growth <= 2 * ticks:
            reasons = (reasons or 0) | (int(reason) if growth >= _THROTTLED_SHARE * ticks else 0)
    return reasons


def _growth(before: Metrics, now: Metrics, name: str) -> Optional[int]:
    old, new = first(before, name), first(now, name)
    return None if old is None or new is None else (new - old) % _TICKS_WRAP
