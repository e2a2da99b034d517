"""The wire format between the agent and the bastion.

After the marker, each line from the agent is JSON. An array is a sample: the host's metrics, then
each GPU's, in the order of the enums below. An object is a report, identified by its `type`. A
monitor asks for packed samples instead, since it reads thousands a second.

Stored telemetry knows a metric by its number. Append a new one, and never renumber or remove one.
"""

import enum
import re
import struct
import time
from typing import Optional, Sequence

MARKER = b"GPUTUI-AGENT-1\n"
MAX_GPUS = 64
MAX_RANKS = 128
MAX_INVALID_FILES = 8
MAX_RAS_PORTS = 4
MAX_RAS_BYTES = 2 << 20
#: The running totals in a line of a rank's timings.
TOTALS = (
    "wall_s",
    "steps",
    "dataloader_s",
    "pcie_s",
    "checkpoint_s",
    "collective_s",
    "pcie_bytes",
    "pageable_bytes",
    "checkpoints",
    "evaluation_s",
    "pause_s",
)
#: The name of the checks' workloads package in a step's folder.
WORKLOADS = "workloads"

# The bastion's two commands. Either renews the lease.
RUN = b"run\n"
PAUSE = b"pause\n"
_EVERY = re.compile(rb"^every (\d+(?:\.\d+)?)\n", re.M)


#: Starts a packed sample: little-endian float32 values, with NaN for unknown. Ahead of them is a
#: byte that they do not hold, which stands for each newline among them. No text, such as a login
#: script's, starts with this one.
PACKED = b"\x02"
_UNKNOWN, _LARGEST = float("nan"), 1e30
_STAND_INS = bytes(range(256)).replace(b"\n", b"")


def packed_sample(sample: Sequence[Optional[float]]) -> Optional[bytes]:
    """With its newline. None in the rare case that no byte is free."""
    values = [_UNKNOWN if v is None or abs(v) > _LARGEST else v for v in sample]
    row = struct.pack(f"<{len(values)}f", *values)
    stand_in = _STAND_INS.translate(None, row)[:1]
    return PACKED + stand_in + row.replace(b"\n", stand_in) + b"\n" if stand_in else None


def unpacked_row(line: bytes) -> bytes:
    return line[2:].replace(line[1:2], b"\n")


def until_next_tick_s(interval_s: float) -> float:
    """Ticks are aligned to the wall clock, so that a fleet's samples reach the bastion together."""
    return interval_s - time.time() % interval_s


def every(interval_s: float) -> bytes:
    """A line sent before either command, which sets the sampling interval."""
    return b"every %.3f\n" % interval_s


def interval_in(words: bytes, otherwise_s: float) -> float:
    found = _EVERY.findall(words)
    return float(found[-1]) if found else otherwise_s


class HostMetric(enum.IntEnum):
    CPU_PCT = 0
    IOWAIT_PCT = 1
    RAM_USED_MIB = 2
    RAM_TOTAL_MIB = 3
    CPU_PRESSURE_PCT = 4
    MEMORY_PRESSURE_PCT = 5
    IO_PRESSURE_PCT = 6
    DISK_READ_MBS = 7
    DISK_WRITE_MBS = 8
    DISK_USED_PCT = 9
    DISK_FREE_MIB = 10
    INFINIBAND_RX_MBS = 11
    INFINIBAND_TX_MBS = 12


class GpuMetric(enum.IntEnum):
    UTIL_PCT = 0
    MEMORY_UTIL_PCT = 1
    MEMORY_USED_MIB = 2
    TEMPERATURE_C = 3
    MEMORY_TEMPERATURE_C = 4
    THERMAL_MARGIN_C = 5
    POWER_W = 6
    CLOCK_MHZ = 7
    MEMORY_CLOCK_MHZ = 8
    HOLDBACK = 9  # the `ThrottleReason` flags
    PCIE_GEN = 10
    PCIE_RX_MBS = 11
    PCIE_TX_MBS = 12
    GPU_LINK_RX_MBS = 13
    GPU_LINK_TX_MBS = 14
    #: From GPM, on Hopper and later: the share of SMs, tensor cores and DRAM bandwidth in use.
    SM_ACTIVE_PCT = 15
    TENSOR_ACTIVE_PCT = 16
    DRAM_ACTIVE_PCT = 17


class ThrottleReason(enum.IntFlag):
    """Why a GPU's clock is throttled, in vendor-neutral terms."""

    IDLE = 1
    SETTING = 2
    POWER_CAP = 4
    THERMAL = 8
    HARDWARE_SLOWDOWN = 16
    HARDWARE_THERMAL = 32
    POWER_BRAKE = 64
    OTHER = 128


# Released names.
Holdback = ThrottleReason
