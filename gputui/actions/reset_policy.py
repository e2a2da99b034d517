"""What a node answers about a GPU reset, and what that means. Pure decisions."""

import re
from collections.abc import Sequence

import msgspec

from gputui.core.model import Outcome, Result
from gputui.core.text import clean
from gputui.core.vendors import NVIDIA, Vendor

_HOLDERS_NAMED = 3
_REBOOT = "Reboot the node."
_CHECK_COMMAND = "Check reset_command or reset_commands under [recovery]."


class Holder(msgspec.Struct):
    pid: int
    name: str | None = None
    user: str | None = None
    job: str | None = None
    is_monitor: bool = False

    @property
    def label(self) -> str:
        name = "a gputui monitor" if self.is_monitor else self.name or "a process"
        facts = (f"pid {self.pid}", self.user, self.job and f"job {self.job}")
        return clean(f"{name} ({', '.join(filter(None, facts))})", 200)


class Gpu(msgspec.Struct):
    #: Its UUID, or else its bus id.
    name: str | None
    state: str
    recovery: str | None = None
    #: A row, a page or a part is waiting for a reset to replace it.
    awaits_reset: bool = False
    memory_held: bool = False


class Answer(msgspec.Struct):
    gpus: list[Gpu]
    holders: list[Holder]
    #: None if the command did not run to its end.
    status: int | None = None
    hung: bool = False
    output: str = ""


def gpus_named(gpus: Sequence[int] | None) -> str:
    if gpus is None:
        return "every GPU"
    return f"GPU{'s' * (len(gpus) > 1)} {', '.join(map(str, gpus))}"


def why_held(holders: Sequence[Holder]) -> str:
    """Empty if nothing holds a GPU."""
    others = [holder for holder in holders if not holder.is_monitor]
    if not (blamed := others or holders):
        return ""
    names = ", ".join(holder.label for holder in blamed[:_HOLDERS_NAMED])
    names += f" and {len(blamed) - _HOLDERS_NAMED} more" * (len(blamed) > _HOLDERS_NAMED)
    if others:
        return f"its GPUs are held by {names}. Stop that first, or reboot the node."
    return (
        f"its GPUs are still held by {names}, despite the pause. Quit any gputui that uses "
        "another database, and let checks end. If it is stuck in the driver, reboot the node."
    )


def taken_by_reset(wanted: Sequence[int] | None, vendor: Vendor) -> list[int] | None:
    """None is every GPU."""
    return None if wanted is None or vendor.reset.every_gpu else list(wanted)


def why_not_listed(
    listed: Sequence[Gpu], wanted: Sequence[int] | None, vendor: Vendor = NVIDIA
) -> str:
    if not listed:
        return f"{vendor.interface} lists no GPU there, so there is none to reset. Reboot the node."
    if wanted and max(wanted) >= len(listed):
        return f"it has no GPU {max(wanted)}: {vendor.interface} lists 0 to {len(listed) - 1}."
    return ""


def argument_for(listed: Sequence[Gpu], indexes: Sequence[int], vendor: Vendor = NVIDIA) -> str:
    """One list for one command, since GPUs that share NVLinks may have to be reset together."""
    return vendor.reset.every_gpu or ",".join(listed[index].name or str(index) for index in indexes)


def judge(
    node: str, answer: Answer, indexes: Sequence[int], program: str, vendor: Vendor = NVIDIA
) -> Result:
    if answer.holders:
        return Result(node, Outcome.REFUSED, why_held(answer.holders))
    if answer.hung:
        why = "reset_command did not end within command_timeout_s, and was stopped. " + _REBOOT
        return Result(node, Outcome.UNKNOWN, why)
    said = clean(" ".join(answer.output.split()), 300)
    if answer.status is None:
        return Result(node, Outcome.FAILED, f"cannot run {program} there: {said}. {_CHECK_COMMAND}")
    if answer.status:
        cause, fix = vendor.reset.statuses.get(
            answer.status, ("reset_command failed", "Run it by hand.")
        )
        detail = f"{cause} (status {answer.status}{f': {said}' * bool(said)}). {fix}"
        return Result(node, Outcome.FAILED, detail)
    if vendor.reset.failure and (found := re.search(vendor.reset.failure, answer.output)):
        start = answer.output.rfind("\n", 0, found.start()) + 1
        line = clean(answer.output[start:].partition("\n")[0].strip(), 300)
        return Result(node, Outcome.FAILED, f"{vendor.smi} failed ({line}). {_REBOOT}")
    for index in indexes:
        if problem := _problem(answer.gpus[index] if index < len(answer.gpus) else None):
            why = f"the command succeeded, but GPU {index} {problem}. {_REBOOT}"
            return Result(node, Outcome.FAILED, why)
    return Result(node, Outcome.RESET, gpus_named(indexes))


def _problem(gpu: Gpu | None) -> str:
    if gpu is None:
        return "is no longer listed"
    if gpu.recovery == "reboot":
        return "asks for a reboot"
    if gpu.recovery == "reset" or gpu.state == "reset-required" or gpu.awaits_reset:
        return "still needs a reset"
    if gpu.state == "ok" and gpu.memory_held:
        return "still has memory held, with no process on it"
    return "" if gpu.state == "ok" else f"is {clean(gpu.state, 20)}"
