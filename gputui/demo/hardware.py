"""A simulated node: eight GPUs that heat and throttle, and the files that its kernel would keep."""

import math
import os
import random
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from gputui.core.text import DAY_S
from gputui.demo.scenario import GPUS, FaultKind, Loop, NodePlan, ScriptedFault
from gputui.demo.training import FIRST_PID, PACE, SimulatedRanks
from gputui.node.files import Files

MODEL = "Simulated H100 80GB"
PORTS = 8
TIMINGS_DIR = "/dev/shm/gputui"
HBM_LIMIT_C = 95
FULL_CLOCK_MHZ = 1980
_UPTIME_AT_START_S = DAY_S
_IDLE_POWER_W = 72
_WAITING_POWER_W = 120
BUSES = (0x18, 0x2A, 0x3A, 0x5D, 0x9A, 0xAB, 0xBA, 0xDB)


@dataclass
class SimulatedGpu:
    serial: str
    bus: int
    #: Cards further down the airflow run warmer.
    warmth_c: float
    pid: int | None
    util_pct: float = 0
    memory_util_pct: float = 0
    pcie_rx_mbs: float = 0
    power_w: float = _IDLE_POWER_W
    core_c: float = 0
    hbm_c: float = 0
    clock_mhz: float = 345
    memory_mib: int = 0
    link_kib: int = 0
    throttled: bool = False
    lost: bool = False
    pcie_width: int = 16
    ecc_corrected: int = 0
    ecc_uncorrected: int = 0
    ecc_uncorrected_since_reset: int = 0
    xids: list[int] = field(default_factory=list)


class SimulatedNode:
    def __init__(self, plan: NodePlan, root: Path) -> None:
        self.root = root
        self.files = Files(str(root))
        self.vendor = plan.vendor
        self._plan = plan
        self._random = random.Random(plan.name)
        self._elapsed_s = 0.0
        self._begun: list[ScriptedFault] = []
        self._kernel_records = 0
        self._fault_at_s = 0.0
        self.gpus = [
            SimulatedGpu(
                serial=serial_of(plan.name, index),
                bus=BUSES[index],
                warmth_c=index % 2 * 2 + self._random.uniform(-1.5, 1.5),
                pid=FIRST_PID + index if plan.job else None,
            )
            for index in range(GPUS)
        ]
        self._write_fixed_files()
        self._ranks: SimulatedRanks | None = None
        if plan.place and (loop := plan.place.job.loop):
            folder = root / TIMINGS_DIR.lstrip("/")
            self._ranks = SimulatedRanks(plan.name, plan.place, loop, plan.faults, folder)

    def advance(self, elapsed_s: float, *, carrying: bool = False) -> None:
        """Moves the hardware on to `elapsed_s` after the demo's start.

        `carrying` is whether a check has loaded its network meanwhile.
        """
        step_s, self._elapsed_s = elapsed_s - self._elapsed_s, elapsed_s
        for fault in self._plan.faults:
            if fault.at_s <= elapsed_s and fault not in self._begun:
                self._begun.append(fault)
                self._inject(fault)
        if self._ranks:
            self._ranks.advance(elapsed_s)
        for index, gpu in enumerate(self.gpus):
            self._run(index, gpu, step_s)
        self._write_counters(carrying)

    def _active_fault(self, kind: FaultKind, gpu: int | None = None) -> ScriptedFault | None:
        return next((f for f in self._begun if f.kind == kind and gpu in (None, f.gpu)), None)

    def _run(self, index: int, gpu: SimulatedGpu, step_s: float) -> None:
        job, noise = self._plan.job, self._random.gauss
        gpu.throttled = gpu.hbm_c >= HBM_LIMIT_C
        if job is not None:
            slow = "slow-clock" if self._active_fault("slow-clock", index) else ""
            load, pace = job.load, PACE.get("hot-hbm" if gpu.throttled else slow, 1.0)
            busy = not (self._ranks and self._ranks.idles(index))
            swell = math.sin(self._elapsed_s / 7 + zlib.crc32(job.id.encode()))
            wobble = 0 if load.is_stalled else 2 * swell + noise(0, 1.5)
            gpu.util_pct = busy * min(100, load.util_pct + wobble)
            working = 0 if load.is_stalled else gpu.util_pct / load.util_pct
            gpu.memory_util_pct = load.memory_util_pct * working
            gpu.pcie_rx_mbs = _pcie_rx_mbs(job.loop) * working
            gpu.clock_mhz = FULL_CLOCK_MHZ * pace - 15 * self._random.randrange(3)
            power_w = load.power_w * (0.4 + 0.6 * pace) if busy else _WAITING_POWER_W
            gpu.power_w = power_w * (1 + 0.03 * swell) + noise(0, 8)
            gpu.memory_mib = 25_000 + 60 * load.power_w + 2 * self._random.randrange(256)
            gpu.link_kib += int(step_s * 90e6 * pace * bool(working))
        core_c = 29 + 0.055 * gpu.power_w + gpu.warmth_c + 13 * bool(self._active_fault("hot-rack"))
        hbm_c = 101 if self._active_fault("hot-hbm", index) else core_c + 4 + gpu.util_pct / 25
        settling = 1 - math.exp(-step_s / 3) if gpu.core_c else 1
        gpu.core_c += (core_c - gpu.core_c) * settling + noise(0, 0.25)
        gpu.hbm_c += (hbm_c - gpu.hbm_c) * settling + noise(0, 0.25)

    def _inject(self, fault: ScriptedFault) -> None:
        gpu, self._fault_at_s = self.gpus[fault.gpu], fault.at_s
        match fault.kind:
            case "old-ecc-counts":
                gpu.ecc_corrected, gpu.ecc_uncorrected = 48_211, 2
            case "narrow-link":
                gpu.pcie_width = 8
            case "job-xid":
                self._xid(gpu, 31, f"pid={gpu.pid}, name=python3, MMU Fault: ENGINE GRAPHICS")
            case "double-bit-error":
                gpu.ecc_uncorrected += 1
                gpu.ecc_uncorrected_since_reset += 1
                self._xid(gpu, 48, "An uncorrectable double bit error (DBE) has been detected")
            case "off-the-bus":
                gpu.lost = True
                self._xid(gpu, 79, "GPU has fallen off the bus.")
                self._log(f"NVRM: GPU 0000:{gpu.bus:02x}:00.0: GPU has fallen off the bus.")
                self._log("nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 30 down")

    def _xid(self, gpu: SimulatedGpu, code: int, text: str) -> None:
        gpu.xids.append(code)
        self._log(f"NVRM: Xid (PCI:0000:{gpu.bus:02x}:00): {code}, {text}")

    def _log(self, text: str) -> None:
        self._kernel_records += 1
        micros = int((_UPTIME_AT_START_S + self._fault_at_s) * 1e6)
        with (self.root / "dev/kmsg").open("a") as log:
            log.write(f"4,{self._kernel_records},{micros},-;{text}\n")

    def _write_fixed_files(self) -> None:
        files = {
            "dev/kmsg": "",
            "proc/sys/kernel/random/boot_id": self._plan.boot_id,
            "proc/meminfo": "MemTotal: 2113929216 kB\nMemAvailable: "
            + ("1493172224 kB" if self._plan.job else "2080374784 kB"),
            **{f"proc/pressure/{name}": "some avg10=0.00" for name in ("cpu", "memory", "io")},
        }
        for port in map(_port_folder, range(PORTS)):
            files[f"{port}/state"] = "4: ACTIVE"
            files[f"{port}/phys_state"] = "5: LinkUp"
            files[f"{port}/rate"] = "400 Gb/sec (4X NDR)"
            files[f"{port}/counters/symbol_error"] = files[f"{port}/counters/link_downed"] = "0"
        if job := self._plan.job:
            for gpu in self.gpus:
                files[f"proc/{gpu.pid}/comm"] = "python3"
                files[f"proc/{gpu.pid}/cgroup"] = f"0::/slurmstepd.scope/job_{job.id}/step_0"
        for path, text in files.items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).write_text(text)

    def _write_counters(self, carrying: bool) -> None:
        uptime_s, load = _UPTIME_AT_START_S + self._elapsed_s, 1.0 if self._plan.job else 0.01
        cpu_pct = self._plan.job.load.cpu_pct if self._plan.job else 0.4
        busy, idle = int(uptime_s * 100 * cpu_pct), int(uptime_s * 100 * (100 - cpu_pct))
        words, sectors_read = str(int(uptime_s * 9e9 * load)), int(uptime_s * 6e5 * load)
        files = {
            "proc/uptime": f"{uptime_s:.2f} 0",
            "proc/stat": f"cpu {busy} 0 0 {idle} 0 0 0 0 0 0",
            "proc/diskstats": f"259 0 nvme0n1 0 0 {sectors_read} 0 0 0 {int(uptime_s * 900)} 0",
            f"{_port_folder(0)}/counters/port_rcv_data": words,
            f"{_port_folder(0)}/counters/port_xmit_data": words,
        }
        if carrying and self._active_fault("weak-cable"):
            files[f"{_port_folder(5)}/counters/symbol_error"] = "412"
        if fault := self._active_fault("bad-cable"):
            errors = min(65_535, int(23 * (self._elapsed_s - fault.at_s)))
            files[f"{_port_folder(3)}/counters/symbol_error"] = str(errors)
        for path, text in files.items():
            _overwrite(self.root / path, text)


def _overwrite(path: Path, text: str) -> None:
    """In place: ext4 sends a file that was emptied and rewritten to the disk at once."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.ftruncate(file, os.write(file, text.encode()))
    finally:
        os.close(file)


def serial_of(node: str, gpu: int) -> str:
    return f"SIM-{node}-{gpu}"


def _pcie_rx_mbs(loop: Loop | None) -> float:
    return loop.copied_mb / (loop.compute_s + loop.dataloader_s + loop.copy_s) if loop else 1300


def _port_folder(adapter: int) -> str:
    return f"sys/class/infiniband/mlx5_{adapter}/ports/1"
