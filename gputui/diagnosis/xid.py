"""What each Xid means and what it calls for, after NVIDIA's catalogue for Ampere and later."""

import enum
import re
from typing import NamedTuple

from gputui.model import Component, Severity


class Remedy(enum.Enum):
    JOB = Severity.INFO, "Do not drain: the job did this. Tell its owner."
    NOTE = Severity.INFO, "Nothing to do for this line itself."
    WATCH = Severity.WARNING, "Do not drain yet. Watch whether it comes again."
    RESET_WHEN_IDLE = (
        Severity.WARNING,
        "Reset the GPU when it is next idle; this alone needs no drain.",
    )
    RESET = Severity.CRITICAL, "Drain it, pause it, and reset the GPU with `nvidia-smi -r`."
    REBOOT = Severity.CRITICAL, "Drain it and reboot it. If it recurs, have the hardware inspected."
    INSPECT = Severity.CRITICAL, "Drain it, and have the hardware inspected."
    REPLACE = Severity.CRITICAL, "Drain it, run NVIDIA's field diagnostic, and ask for an RMA."

    def __init__(self, severity: Severity, action: str) -> None:
        self.severity = severity
        self.action = action


class Xid(NamedTuple):
    meaning: str
    component: Component
    remedy: Remedy


OFF_THE_BUS = 79
RECOVERY_CHANGED = 154
_NVLINK5 = (144, 145, 146, 149, 150)

_JOB, _GPU, _HBM = Component.SOFTWARE, Component.GPU, Component.HBM
_DRIVER, _NVLINK = Component.DRIVER, Component.NVLINK

CATALOGUE = {
    8: Xid("a job's work timed out", _JOB, Remedy.JOB),
    11: Xid("a job sent invalid commands", _JOB, Remedy.JOB),
    13: Xid("a job's kernel faulted", _JOB, Remedy.JOB),
    25: Xid("a job sent illegal commands", _JOB, Remedy.JOB),
    31: Xid("a job touched a bad address", _JOB, Remedy.JOB),
    32: Xid("a job's commands were corrupt", _JOB, Remedy.JOB),
    38: Xid("driver firmware error", _DRIVER, Remedy.WATCH),
    43: Xid("a faulting job was stopped", _JOB, Remedy.JOB),
    44: Xid("context switch error", _DRIVER, Remedy.WATCH),
    45: Xid("clean-up after a killed job", _JOB, Remedy.NOTE),
    46: Xid("stopped processing", _GPU, Remedy.RESET),
    48: Xid("double-bit ECC error", _HBM, Remedy.RESET),
    54: Xid("power cable not connected", Component.POWER, Remedy.INSPECT),
    62: Xid("microcontroller halt", _GPU, Remedy.RESET),
    63: Xid("a memory row awaits remapping", _HBM, Remedy.RESET_WHEN_IDLE),
    64: Xid("remapping a memory row failed", _HBM, Remedy.REPLACE),
    68: Xid("a job upset the video decoder", _JOB, Remedy.JOB),
    69: Xid("a job sent a bad graphics command", _JOB, Remedy.JOB),
    74: Xid("NVLink error", _NVLINK, Remedy.INSPECT),
    79: Xid("fell off the bus", Component.PCIE, Remedy.REBOOT),
    92: Xid("frequent single-bit ECC errors", _HBM, Remedy.WATCH),
    93: Xid("InfoROM wear", _GPU, Remedy.WATCH),
    94: Xid("contained memory error", _HBM, Remedy.RESET_WHEN_IDLE),
    95: Xid("uncontained memory error", _HBM, Remedy.RESET),
    109: Xid("context switch timeout", _GPU, Remedy.RESET),
    110: Xid("security fault", _GPU, Remedy.RESET),
    119: Xid("GSP firmware timeout", _DRIVER, Remedy.RESET),
    120: Xid("GSP firmware error", _DRIVER, Remedy.RESET),
    121: Xid("chip-to-chip link error", _NVLINK, Remedy.WATCH),
    136: Xid("link training failed", _NVLINK, Remedy.RESET),
    137: Xid("a job misused a peer's memory", _JOB, Remedy.JOB),
    140: Xid("unrecovered ECC error", _HBM, Remedy.RESET),
    143: Xid("initialisation failed", _GPU, Remedy.RESET),
    144: Xid("NVLink SAW error", _NVLINK, Remedy.WATCH),
    145: Xid("NVLink RLW error", _NVLINK, Remedy.WATCH),
    146: Xid("NVLink TLW error", _NVLINK, Remedy.WATCH),
    149: Xid("NVLink link event", _NVLINK, Remedy.RESET),
    150: Xid("NVLink MSE error", _NVLINK, Remedy.RESET),
    154: Xid("the driver's recovery advice changed", _DRIVER, Remedy.NOTE),
    155: Xid("software-raised NVLink error", _NVLINK, Remedy.RESET),
    156: Xid("part of the chip was retired", _GPU, Remedy.RESET),
    157: Xid("retiring part of the chip failed", _GPU, Remedy.WATCH),
    158: Xid("fatal internal timeout", _GPU, Remedy.RESET),
    160: Xid("memory channel retirement", _HBM, Remedy.WATCH),
    161: Xid("retiring a memory channel failed", _HBM, Remedy.WATCH),
    171: Xid("the ECC error was in DRAM", _HBM, Remedy.NOTE),
    172: Xid("the ECC error was in SRAM", _GPU, Remedy.NOTE),
}
_UNLISTED = Xid("an error that gputui does not know", _GPU, Remedy.WATCH)


def look_up(code: int, text: str) -> Xid:
    """The catalogue's entry, overridden by what the line itself says."""
    xid = CATALOGUE.get(code, _UNLISTED)
    if code in _NVLINK5 and (found := re.search(r"\b(Nonfatal|Fatal)\b", text)):
        return xid._replace(remedy=Remedy.RESET if found[1] == "Fatal" else Remedy.WATCH)
    if code == RECOVERY_CHANGED and (asked := recovery_asked_for(text)) not in (None, "None"):
        remedy = Remedy.REBOOT if "reboot" in str(asked).lower() else Remedy.RESET
        return Xid(f"the driver asks for: {asked}", _DRIVER, remedy)
    return xid


def recovery_asked_for(text: str) -> str | None:
    found = re.search(r"action changed from .* to \w+ \(([^)]{1,40})\)", text)
    return found[1] if found else None
