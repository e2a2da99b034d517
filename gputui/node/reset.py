"""The node's two steps of a GPU reset: wait until the GPUs are free, and reset them."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from typing import Any, Dict, List

from .backend import SAMPLES_PER_HEALTH
from .driver import STARTS_WITHIN_S
from .files import Files
from .holders import find_holders
from .sampler import Sampler
from .wire import GpuMetric

Message = Dict[str, Any]

_POLL_S = 0.2
_GRACE_S = 2.0
_OUTPUT_BYTES = 8000
_UNSETTLED = {"starting", "slow", "resetting"}
# A back end says that memory is held only once three of its health readings show it.
_POLLS_FOR_HELD_MEMORY = 3 * SAMPLES_PER_HEALTH


def await_release(request: Message, sources: Dict[str, str]) -> Message:
    """Waits for the monitors alone: nothing has asked any other holder to let go."""
    files, gpus = Files.of_this_host(), _read_gpus(sources)
    listed = {pid for gpu in gpus for pid in gpu["pids"]}
    give_up_at = time.monotonic() + request["wait_s"]
    while True:
        holders = find_holders(files, listed)
        only_monitors = holders and all(holder["is_monitor"] for holder in holders)
        if not only_monitors or time.monotonic() > give_up_at:
            return {"gpus": gpus, "holders": holders}
        time.sleep(_POLL_S)


def reset(request: Message, sources: Dict[str, str]) -> Message:
    holders = find_holders(Files.of_this_host())
    if holders:
        return {"gpus": [], "holders": holders}
    answer = _run(request["argv"], request["within_s"])
    gpus = _read_gpus(sources, _POLLS_FOR_HELD_MEMORY) if answer.get("status") == 0 else []
    return dict(answer, holders=[], gpus=gpus)


def _read_gpus(sources: Dict[str, str], polls_for_memory: int = 0) -> List[Message]:
    sampler, give_up_at = Sampler(sources), time.monotonic() + STARTS_WITHIN_S
    try:
        while True:
            report = sampler.poll()
            states = [report["state"], *(gpu["health"]["state"] for gpu in report["gpus"])]
            is_settled = _UNSETTLED.isdisjoint(states)
            if is_settled and polls_for_memory and any(map(_may_hold_memory, report["gpus"])):
                is_settled, polls_for_memory = False, polls_for_memory - 1
            if is_settled or time.monotonic() > give_up_at:
                return [_brief(gpu["identity"], gpu["health"]) for gpu in report["gpus"]]
            time.sleep(_POLL_S)
    finally:
        sampler.release()


def _may_hold_memory(gpu: Message) -> bool:
    """Its back end judges that, and has not said so yet, but over a twentieth of it is in use."""
    used = dict(zip(GpuMetric, gpu["values"]))[GpuMetric.MEMORY_USED_MIB] or 0
    total = gpu["identity"].get("memory_total_mib")
    return gpu["health"].get("memory_held") is False and bool(total and 20 * used > total)


def _brief(identity: Message, health: Message) -> Message:
    return {
        "name": identity.get("uuid") or identity.get("pci"),
        "state": health["state"],
        "recovery": health.get("recovery"),
        "awaits_reset": bool(health.get("remap_pending") or health.get("repair_pending")),
        "memory_held": bool(health.get("memory_held")),
        "pids": [process["pid"] for process in health["processes"]],
    }


def _run(argv: List[str], within_s: float) -> Message:
    """It goes on if the bastion goes away: half a reset is worse than a whole one."""
    try:
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
            try:
                status = process.wait(within_s)
            except subprocess.TimeoutExpired:
                # sudo passes the first on to its command, which we may not signal ourselves.
                for number in (signal.SIGTERM, signal.SIGKILL):
                    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                        os.killpg(process.pid, number)
                        process.wait(_GRACE_S)
                return {"hung": True}
            output.seek(0)
            text = output.read(_OUTPUT_BYTES).decode("utf-8", "replace")
            return {"status": status, "output": text}
    except OSError as error:
        return {"output": error.strerror}
