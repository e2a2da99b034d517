"""One step on a node, detached from its SSH session: its guards, its deadline and its result."""

import json
import os
import time
from typing import Any, Dict, List

from .agent import Agent
from .files import Files
from .hardware_watch import HardwareWatch
from .infiniband import read_adapters
from .sampler import Sampler
from .subreaper import Subreaper

RESULT, CANCEL = "result.json", "cancel"
_OUTPUT, _RECORDS = "output", "records"
_POLL_S = 0.1
_OUTPUT_KEPT_BYTES = 256 << 10
_MAX_RECORDS_BYTES = 8 << 20


def supervise(spec: Dict[str, Any], sources: Dict[str, str]) -> None:
    """Runs the step and writes its result. The working directory must be the step's folder."""
    settings = dict(spec["env"], GPUTUI_RECORDS=os.path.abspath(_RECORDS))
    program, *arguments = spec["argv"]
    # `env` comes after the prefix, so that the settings reach the inside of a container.
    argv = [*spec["prefix"], "env", *map("=".join, settings.items())]
    subreaper = Subreaper([*argv, os.path.expanduser(program), *arguments], _OUTPUT)
    agent = Agent(Files.of_this_host(), Sampler(sources), spec["ignored_adapters"])
    try:
        watch = HardwareWatch(agent)
        began = time.monotonic()
        result = _run_guarded(spec, subreaper, watch)
        result.update(status=subreaper.stop(), seconds=round(time.monotonic() - began, 2))
        result.update(watch.step_report(), output=_output(), records=_records())
        watch.await_release()
        if spec.get("with_hardware"):
            result.update(adapters=read_adapters(Files.of_this_host()))
    finally:
        agent.close()
    with open(RESULT + ".new", "w") as file:
        json.dump(result, file)
    os.replace(RESULT + ".new", RESULT)


def _run_guarded(
    spec: Dict[str, Any], subreaper: Subreaper, watch: HardwareWatch
) -> Dict[str, Any]:
    if spec["refuse_busy"] and watch.busy_with:
        return {"ended": "busy", "detail": f"{watch.busy_with}; --on-busy runs it anyway"}
    if spec["guard_heat"] and watch.unreadable:
        detail = f"its GPUs cannot be read ({watch.unreadable}), so no load may run unguarded"
        return {"ended": "busy", "detail": detail}
    if spec["refuse_busy"] and watch.unguarded:
        return {"ended": "busy", "detail": f"{watch.unguarded}; --on-busy runs it anyway"}
    deadline = time.monotonic() + spec["deadline_s"]
    subreaper.go()
    while subreaper.poll() is None:
        watch.sample()
        hot_gpu = watch.overheating_gpu if spec["guard_heat"] else None
        if hot_gpu is not None:
            detail = f"GPU {hot_gpu} neared its shutdown temperature, so the load was stopped"
            return {"ended": "overheated", "detail": detail, "hot_gpu": hot_gpu}
        if os.path.exists(CANCEL) or os.path.exists(os.path.join("..", CANCEL)):
            return {"ended": "cancelled", "detail": "it was stopped early"}
        if time.monotonic() > deadline:
            return {
                "ended": "deadline",
                "detail": "timed out after {:.0f} s".format(spec["deadline_s"]),
            }
        time.sleep(_POLL_S)
    return {"ended": "exited"}


def _output() -> str:
    try:
        with open(_OUTPUT, "rb") as file:
            kept = file.read(_OUTPUT_KEPT_BYTES)
            size = file.seek(0, os.SEEK_END)
            tail_at = max(len(kept), size - _OUTPUT_KEPT_BYTES)
            if tail_at > len(kept):
                kept += b"\n[%d bytes left out]\n" % (tail_at - len(kept))
            file.seek(tail_at)
            return (kept + file.read()).decode("utf-8", "replace")
    except OSError:
        return ""


def _records() -> List[Dict[str, Any]]:
    """The workload's records. A truncated line is dropped, so the check finds one too few."""
    records = []
    try:
        with open(_RECORDS, "rb") as file:
            lines = file.read(_MAX_RECORDS_BYTES).decode("utf-8", "replace").splitlines()
    except OSError:
        return []
    for line in lines:
        try:
            record = json.loads(line, parse_constant=lambda _: None)
        except ValueError:
            continue
        if isinstance(record, dict):
            records.append(record)
    return records
