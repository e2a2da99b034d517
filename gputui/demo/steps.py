"""The demo's answer to a check: simulated measurements, read by the real `HardwareWatch`."""

import asyncio
import json
import random
import re
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec

from gputui.demo import evidence, fixes, job_answers, measurements
from gputui.demo.builds import simulated_node
from gputui.demo.hardware import PORTS
from gputui.demo.nvml import simulated_agent
from gputui.demo.scenario import Job, Load, NodePlan, place
from gputui.node.hardware_watch import HardwareWatch

Message = dict[str, Any]

_LOAD = Job("", "", "", 0, 0, Load(power_w=680))
# Simulated time runs fast: whatever it would take, a step lasts about this long.
_STEP_S = {"stress": 8.0, "memory": 4.0}
_OTHER_STEP_S = 2.0
_ADAPTERS = [
    {"name": f"mlx5_{number}", "firmware": "28.00.0000", "board": "SIMULATED"}
    for number in range(PORTS)
]


class SimulatedSteps:
    def __init__(self, folder: Path, began: float) -> None:
        self._folder = folder
        self._began = began
        self._steps: dict[tuple[str, str], asyncio.Task[Message]] = {}
        self._groups: defaultdict[tuple[str, str], list[NodePlan]] = defaultdict(list)

    async def answer(self, node: NodePlan, request: Message) -> Message:
        if request["op"] == "collect":
            return await asyncio.to_thread(self._collect, node)
        if request["op"] == "boot":
            return {"id": node.boot_id, "uptime_s": None, "vendor": node.vendor}
        if request["op"] == "await-release":
            return fixes.gpu_states(node, time.monotonic() - self._began)
        if request["op"] == "reset":
            await asyncio.sleep(_OTHER_STEP_S)
            return fixes.reset(node, request, time.monotonic() - self._began)
        if request["op"] == "log":
            return job_answers.logs(request)
        if request["op"] == "stacks":
            return job_answers.stacks(node, request)
        if request["op"] != "attend":
            return {"ended": "cancelled"}
        key = request["run"], request["step"]
        if key not in self._steps:
            self._steps[key] = asyncio.create_task(self._run(node, request))
        return await asyncio.shield(self._steps[key])

    async def _run(self, node: NodePlan, request: Message) -> Message:
        if node.job is not None and request["spec"]["refuse_busy"]:
            return {"ended": "busy", "detail": f"its GPUs are in use by job {node.job.id}"}
        argv, run_token = request["spec"]["argv"], request["run"].partition("-")[0]
        command = " ".join(argv)
        workload = found[1] if (found := re.search(r"-m workloads\.(\w+)", command)) else ""
        meeting = re.search(r"--master-addr=\S+ --master-port=\d+", command)
        group = self._groups[run_token, request["step"] + meeting[0]] if meeting else []
        group.append(node)
        seconds = _STEP_S.get(workload, _OTHER_STEP_S)
        await asyncio.sleep(seconds)
        run = measurements.SimulatedStep(
            node,
            list(group),
            json.loads(argv[-1]) if argv[-1].startswith("{") else {},
            int(found[1]) if (found := re.search(r"--nproc-per-node=(\d+)", command)) else 1,
            random.Random(request["run"] + request["step"]),
        )
        measure = measurements.WORKLOADS.get(workload)
        return {
            "ended": "exited",
            "status": 0,
            "seconds": seconds,
            "output": _output(argv[0]),
            "records": measure(run) if measure else [],
            "adapters": _ADAPTERS,
            **await asyncio.to_thread(self._step_report, run),
        }

    def _collect(self, node: NodePlan) -> Message:
        with tempfile.TemporaryDirectory(dir=self._folder) as root:
            hardware = simulated_node(node, Path(root))
            hardware.advance(time.monotonic() - self._began)
            return evidence.collected(node.name, hardware)

    def _step_report(self, run: measurements.SimulatedStep) -> Message:
        loaded = msgspec.structs.replace(run.node)
        place(_LOAD, [loaded])
        hardware = simulated_node(loaded, Path(tempfile.mkdtemp(dir=self._folder)))
        hardware.advance(elapsed_s := time.monotonic() - self._began)
        agent = simulated_agent(hardware)
        try:
            watch = HardwareWatch(agent)
            hardware.advance(elapsed_s + 10, carrying=len(run.group) > 1)
            watch.sample()
            return watch.step_report()
        finally:
            agent.close()
            shutil.rmtree(hardware.root)


def _output(program: str) -> str:
    if program == "dcgmi":
        return json.dumps(measurements.dcgm_output(), indent=1)
    return "has dcgmi\n" if program == "sh" else "This node is simulated: no program ran.\n"
