"""What a GPU's driver logs in words, as its vendor's table reads it. Xids have their own table."""

from gputui.core.model import Component, Remedy, Severity
from gputui.diagnosis.rule import Rule
from gputui.diagnosis.rules import error_counters, gpus, heat

_INFO, _WARNING, _CRITICAL = Severity.INFO, Severity.WARNING, Severity.CRITICAL

#: The kernel logs a fatal hardware error. Every linked GPU is then reset, and the one that reports
#: it need not be the one at fault, so this is one finding of the node.
FATAL = Rule("gpu-fatal-error", _CRITICAL, Component.GPU, remedy=Remedy.REBOOT)
#: The kernel logs that the driver began a reset, for no cause that it logged, and not for gputui.
RESET = Rule(
    "gpu-reset",
    _CRITICAL,
    Component.GPU,
    "Drain it, then `gputui reboot`: a GPU can stay unfit after a reset that succeeded.",
    remedy=Remedy.REBOOT,
)
#: The kernel logs that a reset failed.
RESET_FAILED = Rule("gpu-reset-failed", _CRITICAL, Component.GPU, remedy=Remedy.REBOOT)
#: The kernel logs that a GPU has retired as many memory pages as it may.
BAD_PAGE_LIMIT = Rule(
    "bad-page-limit", _CRITICAL, Component.HBM, gpus.REPLACE_IT, remedy=Remedy.REPAIR
)
#: The kernel logs that a GPU's ring or queue timed out. A job can cause this, and so can the GPU.
RING_TIMEOUT = Rule("ring-timeout", _WARNING, Component.GPU, remedy=Remedy.CHECK)
#: The kernel logs that a GPU's power management firmware did not answer.
FIRMWARE_SILENT = Rule("gpu-firmware-silent", _WARNING, Component.GPU, remedy=Remedy.WATCH)
#: The kernel logs that a GPU corrected some errors.
CORRECTED = Rule("gpu-corrected", _INFO, Component.GPU, remedy=Remedy.NONE)
#: The kernel logs that a program on a GPU used a bad address.
PAGE_FAULT = Rule("job-page-fault", _INFO, Component.SOFTWARE, remedy=Remedy.TELL_OWNER)
#: The kernel logs that jobs have more processes or queues than a GPU can run at once.
OVERSUBSCRIBED = Rule("job-oversubscribed", _INFO, Component.SOFTWARE, remedy=Remedy.TELL_OWNER)

_STILL_HOT = "Do not drain yet. If it stays throttled, have its cooling checked."

MEANINGS: dict[tuple[str, object], tuple[Rule, str]] = {
    ("gpu", code): meaning
    for code, meaning in {
        "fatal-error": (FATAL, "{gpu} reports a fatal hardware error"),
        "memory-uncorrected": (error_counters.ECC_UNCORRECTED, "{gpu}: uncorrectable ECC error"),
        "memory-deferred": (error_counters.ECC_DEFERRED, "{gpu}: deferred ECC error"),
        "xgmi-uncorrected": (error_counters.XGMI_UNCORRECTED, "{gpu}: uncorrectable XGMI error"),
        "xgmi-corrected": (error_counters.XGMI_ERRORS, "{gpu}: many corrected XGMI errors"),
        "corrected": (CORRECTED, "{gpu} corrected some errors"),
        "reset": (RESET, "the driver reset {gpu}"),
        "reset-failed": (RESET_FAILED, "a reset of {gpu} failed"),
        "lost": (gpus.LOST, "{gpu} fell off the bus"),
        "bad-page-limit": (BAD_PAGE_LIMIT, "{gpu} has reached its limit of bad memory pages"),
        "overheated": (heat.HARDWARE_THERMAL, "{gpu} reached its shutdown temperature"),
        "throttled": (
            heat.THERMAL.advising(Remedy.WATCH, _STILL_HOT),
            "{gpu} was throttled for heat",
        ),
        "ring-timeout": (RING_TIMEOUT, "work on {gpu} timed out"),
        "firmware-silent": (FIRMWARE_SILENT, "the firmware of {gpu} did not answer"),
        "page-fault": (PAGE_FAULT, "a job caused a page fault on {gpu}"),
        "oversubscribed": (OVERSUBSCRIBED, "jobs have more queues than a GPU can run at once"),
    }.items()
}

#: Every linked GPU may log these for one fault. The first line stands for the node.
OF_THE_NODE = (FATAL, RESET, RESET_FAILED)
_HARDWARE_ERRORS = (FATAL, error_counters.ECC_UNCORRECTED, error_counters.XGMI_UNCORRECTED)
#: For each rule, those whose events explain it.
CAUSES = {
    RESET: (*_HARDWARE_ERRORS, RESET_FAILED, gpus.LOST),
    RING_TIMEOUT: (*_HARDWARE_ERRORS, gpus.LOST),
    FIRMWARE_SILENT: (*_HARDWARE_ERRORS, RESET, RESET_FAILED, gpus.LOST),
}
