"""What a requeue, a reset and a reboot do to a simulated node, and what it answers to them."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from gputui.demo.hardware import serial_of
from gputui.demo.scenario import GPUS, FaultKind, NodePlan, ScriptedFault
from gputui.demo.training import FIRST_PID

Message = dict[str, Any]

_OF_THE_JOB: set[FaultKind] = {"job-xid", "stuck-loader"}
_FIXED_BY_RESET: set[FaultKind] = {"double-bit-error", "slow-clock"}
_FIXED_BY_REBOOT: set[FaultKind] = _FIXED_BY_RESET | {"off-the-bus", "fatal-error"}
_FELL_OFF_THE_BUS = 15  # nvidia-smi's exit status


def end_job(node: NodePlan) -> None:
    node.place = None
    node.faults = [fault for fault in node.faults if fault.kind not in _OF_THE_JOB]


def rebooted(node: NodePlan, elapsed_s: float) -> NodePlan:
    fixed = _begun(node, _FIXED_BY_REBOOT, elapsed_s)
    faults = [fault for fault in node.faults if fault not in fixed]
    return replace(node, faults=faults, reboots=node.reboots + 1)


def reset(node: NodePlan, request: Message, elapsed_s: float) -> Message:
    """Of the command, only the list of GPUs is read. Nothing runs."""
    named = request["argv"][-1].split(",")
    gpus = {gpu for gpu in range(GPUS) if _uuid(node, gpu) in named}
    if any(fault.gpu in gpus for fault in _begun(node, {"off-the-bus"}, elapsed_s)):
        return gpu_states(node, elapsed_s) | {"status": _FELL_OFF_THE_BUS, "output": "SIMULATED"}
    fixed = [fault for fault in _begun(node, _FIXED_BY_RESET, elapsed_s) if fault.gpu in gpus]
    node.faults = [fault for fault in node.faults if fault not in fixed]
    return gpu_states(node, elapsed_s) | {"status": 0, "output": "SIMULATED"}


def gpu_states(node: NodePlan, elapsed_s: float) -> Message:
    lost = {fault.gpu for fault in _begun(node, {"off-the-bus"}, elapsed_s)}
    holders = [{"pid": FIRST_PID, "name": "python3", "job": node.job.id}] if node.job else []
    is_held = bool(_begun(node, {"fatal-error"}, elapsed_s))
    gpus = [
        {"name": _uuid(node, n), "state": "lost" if n in lost else "ok", "memory_held": is_held}
        for n in range(GPUS)
    ]
    return {"simulated": True, "gpus": gpus, "holders": holders}


def _begun(node: NodePlan, kinds: Collection[FaultKind], elapsed_s: float) -> list[ScriptedFault]:
    return [fault for fault in node.faults if fault.kind in kinds and fault.at_s <= elapsed_s]


def _uuid(node: NodePlan, gpu: int) -> str:
    return f"GPU-{serial_of(node.name, gpu)}"
