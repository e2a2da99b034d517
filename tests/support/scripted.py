"""The real Monitor, fed by hand and on a clock of its own, for tests of rules and screens."""

import array
import asyncio
import math
import time

from msgspec.structs import replace

from gputui.core.model import LinkProblem
from gputui.core.telemetry import (
    GpuHealth,
    GpuIdentity,
    Health,
    Inventory,
    KernelLine,
    KernelLines,
    Port,
    Xids,
)
from gputui.fleet.messages import Batch, LinkDown, LinkUp, Reported, Samples
from gputui.monitoring.monitor import Monitor
from gputui.node.wire import GpuMetric, HostMetric

BUSY = {
    "util_pct": 97,
    "temperature_c": 64,
    "memory_temperature_c": 72,
    "thermal_margin_c": 23,
    "power_w": 640,
    "clock_mhz": 1980,
    "holdback": 0,
    "pcie_gen": 5,
}
_HOST_NAMES = [metric.name.lower() for metric in HostMetric]
_GPU_NAMES = [metric.name.lower() for metric in GpuMetric]
IDLE = BUSY | {"util_pct": 0, "temperature_c": 33, "power_w": 70, "clock_mhz": 345, "pcie_gen": 1}
HEALTHY = GpuHealth(
    "ok",
    ecc_corrected=0,
    ecc_uncorrected=0,
    pcie_width=16,
    pcie_replays=0,
    gpu_links=18,
    gpu_links_up=18,
    gpu_link_errors=0,
    gpu_link_recoveries=0,
)
PORT_ERRORS = ("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors")


class ScriptedNode:
    def __init__(self, name):
        self.name = name
        self.reachable = True
        self.sampling = True
        self.host = {}
        self.reports = []
        self.health = Health(
            "ok",
            ports=tuple(
                Port(f"mlx5_{n}/1", "active", "LinkUp", 400, dict.fromkeys(PORT_ERRORS, 0))
                for n in range(4)
            ),
            ram_corrected=0,
            ram_uncorrected=0,
        )
        self.inventory = Inventory("first-boot", kernel_log="kmsg")
        self._sequence = 0
        self.fit(8)

    def fit(self, count, model="H100"):
        self.values = [dict(BUSY) for _ in range(count)]
        self.health = replace(self.health, gpus=(HEALTHY,) * count)
        identities = tuple(
            GpuIdentity(
                f"GPU-{self.name}-{n}",
                f"{self.name}-{n}",
                model,
                pci=f"0000:{n + 1:x}0:00.0",
                max_pcie_gen=5,
                max_pcie_width=16,
            )
            for n in range(count)
        )
        self.inventory = replace(self.inventory, gpus=identities)

    def fit_amd(self, count=8, model="AMD Instinct MI300X"):
        self.fit(count, model)
        gpus = tuple(replace(gpu, vendor="amd") for gpu in self.inventory.gpus)
        self.inventory = replace(self.inventory, vendor="amd", gpus=gpus)
        healthy = replace(HEALTHY, gpu_links=None, gpu_links_up=7, gpu_link_recoveries=None)
        self.health = replace(self.health, gpus=(healthy,) * count)
        self.read(temperature_c=84, memory_temperature_c=62, power_w=748, clock_mhz=1350)

    def read(self, gpu=None, **values):
        for row in self.values if gpu is None else [self.values[gpu]]:
            row.update(values)

    def set_health(self, gpu=None, **changes):
        if gpu is None:
            self.health = replace(self.health, **changes)
        else:
            self.health = replace(self.health, gpus=_changed(self.health.gpus, gpu, changes))
            if changes.get("state", "ok") != "ok":
                self.values[gpu] = {}

    def set_identity(self, gpu=None, **changes):
        if gpu is None:
            self.inventory = replace(self.inventory, **changes)
        else:
            self.inventory = replace(
                self.inventory, gpus=_changed(self.inventory.gpus, gpu, changes)
            )

    def set_port(self, port, **changes):
        self.health = replace(self.health, ports=_changed(self.health.ports, port, changes))

    def lose_driver(self, state):
        self.values = []
        self.health = replace(self.health, driver=state, gpus=())
        self.inventory = replace(self.inventory, gpus=())

    def log(self, *texts, age_s=0):
        lines = [KernelLine(self._sequence + n, age_s, text) for n, text in enumerate(texts)]
        self._sequence += len(lines)
        self.reports.append(KernelLines("kmsg", tuple(lines)))

    def nvml_xid(self, gpu, code):
        self.reports.append(Xids(((gpu, code),)))

    def row(self):
        values = list(map(self.host.get, _HOST_NAMES))
        values += [gpu.get(name) for gpu in self.values for name in _GPU_NAMES]
        return array.array("f", [math.nan if v is None else v for v in values]).tobytes()


def _changed(items, index, changes):
    return tuple(replace(item, **changes) if n == index else item for n, item in enumerate(items))


class ScriptedFleet(Monitor):
    def __init__(self, site, names, unattended=False):
        super().__init__(site, {name: name for name in names}, unattended)
        self.script = {name: ScriptedNode(name) for name in names}
        self.now = time.time()
        self._told = {}
        self._feed.run = self._keep_ticking

    async def _keep_ticking(self):
        await asyncio.Event().wait()

    def __getitem__(self, name):
        return self.script[name]

    async def run_for(self, seconds, each_second=None):
        for _ in range(seconds):
            self.now += 1
            if each_second:
                each_second()
            self.receive(self._batch())
            await self.tick(self.now)

    async def change_to(self, names):
        self.script = {
            name: self.script.get(name) or ScriptedNode(name) for name in names
        } | self.script
        await self.set_fleet({name: name for name in names})
        await self.run_for(1)

    async def store_now(self):
        await self.open_store()
        await self._exchange(self.now)

    def rules(self, name):
        return [finding.rule for finding in self.by_name[name].findings]

    def all_findings(self):
        found = {node.name: [f.summary for f in node.findings] for node in self.nodes}
        return {name: summaries for name, summaries in found.items() if summaries}

    def _batch(self):
        events, samples = [], []
        refused = LinkProblem("network", "connection refused", "Check the node.")
        for name in self.hosts:
            index, node = self.by_name[name].index, self.script[name]
            for kind, event in (
                ("link", LinkUp(index, "") if node.reachable else LinkDown(index, refused)),
                ("inventory", node.reachable and Reported(index, node.inventory)),
                ("health", node.reachable and Reported(index, node.health)),
            ):
                if event and self._told.get((name, kind)) != (told := replace(event, node=0)):
                    self._told[name, kind] = told
                    events.append(event)
            events += [Reported(index, report) for report in node.reports]
            node.reports = []
            if node.reachable and node.sampling:
                samples.append(Samples(len(node.values), [index], node.row()))
        return Batch(self.now, events, samples)
