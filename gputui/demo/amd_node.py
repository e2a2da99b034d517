"""A simulated MI300X node, whose sysfs tree the real amdgpu back end reads."""

import errno
import zlib
from pathlib import Path

from gputui.demo.amdgpu_files import AmdGpuState, Contents, changing_files, fixed_files
from gputui.demo.hardware import FULL_CLOCK_MHZ, SimulatedGpu, SimulatedNode
from gputui.demo.scenario import NodePlan, ScriptedFault
from gputui.node.amdgpu_kfd import PROCESSES
from gputui.node.backend import PCI_DEVICES
from gputui.node.files import Files

MODEL = "Simulated Instinct MI300X"
HOTSPOT_LIMIT_C, HBM_LIMIT_C = 100, 105
#: HIP's order is not that of the bus.
KFD_NODES = (5, 3, 2, 4, 9, 7, 6, 8)

# The reader takes the name from a GPU's files only if it does not know the GPU's id.
_NO_REAL_ID = 0xFFFF
_RESET_S = 5
_IDLE_POWER_W, _IDLE_MIB, _HELD_MIB = 140, 285, 171_000
_BUSY_CLOCK_MHZ, _CAPPED_FROM_W = 1500, 700
_TREE = (PCI_DEVICES.rstrip("/"), "/sys/class/kfd", "/sys/module")
_FROM_FIRMWARE = ("_input", "_percent", "gpu_metrics", "clk")
#: What a real MI300X node logged, by the seconds since the error.
_FATAL_LINES = (
    (0, "{gpu}: {{1}}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!"),
    (0, "{gpu}: amdgpu: GPU reset begin!"),
    (0, "{gpu}: amdgpu: MODE1 reset"),
    (_RESET_S, "{gpu}: amdgpu: GPU reset succeeded, trying to resume"),
    (_RESET_S, "[drm] VRAM is lost due to GPU reset!"),
)


class _Tree(Files):
    """The driver's files are in memory, where a read can fail as it does during a reset."""

    may_block = False

    def __init__(self, root: Path) -> None:
        super().__init__(str(root))
        self.contents: Contents = {}
        self.is_resetting = False

    def read(self, path: str) -> bytes:
        if not path.startswith(_TREE):
            return super().read(path)
        if (content := self.contents.get(path)) is None:
            raise FileNotFoundError(errno.ENOENT, path)
        if self.is_resetting and path.endswith(_FROM_FIRMWARE):
            raise OSError(errno.EPERM, path)
        return content.encode() if isinstance(content, str) else content

    def names(self, path: str) -> list[str]:
        if not path.startswith(_TREE):
            return super().names(path)
        folder = path.rstrip("/") + "/"
        inside = (each[len(folder) :] for each in self.contents if each.startswith(folder))
        return sorted({each.partition("/")[0] for each in inside})

    def exists(self, path: str) -> bool:
        if not path.startswith(_TREE):
            return super().exists(path)
        return path == PROCESSES or any(each.startswith(path) for each in self.contents)


class SimulatedAmdNode(SimulatedNode):
    def __init__(self, plan: NodePlan, root: Path) -> None:
        super().__init__(plan, root)
        self.files = self._tree = _Tree(root)
        self._unlogged: list[tuple[float, str]] = []
        self._states = [
            AmdGpuState(
                f"0000:{gpu.bus:02x}:00.0",
                zlib.crc32(gpu.serial.encode()),
                gpu.serial,
                kfd_node,
                _NO_REAL_ID,
                MODEL,
            )
            for gpu, kfd_node in zip(self.gpus, KFD_NODES, strict=True)
        ]
        self._fixed: Contents = {"/sys/module/amdgpu/version": "simulated"}
        for state in self._states:
            self._fixed |= fixed_files(state)
        self._publish()

    def advance(self, elapsed_s: float, *, carrying: bool = False) -> None:
        step_s = elapsed_s - self._elapsed_s
        super().advance(elapsed_s, carrying=carrying)
        while self._unlogged and self._unlogged[0][0] <= elapsed_s:
            self._fault_at_s, text = self._unlogged.pop(0)
            self._log(text)
        fatal = self._active_fault("fatal-error")
        self._tree.is_resetting = fatal is not None and elapsed_s < fatal.at_s + _RESET_S
        for gpu, state in zip(self.gpus, self._states, strict=True):
            _follow(state, gpu, step_s)
            if fatal:  # as on that real node, the reset frees no memory
                state.memory_mib = _HELD_MIB
        self._publish()

    def _publish(self) -> None:
        contents = dict(self._fixed)
        for state in self._states:
            contents |= changing_files(state)
        self._tree.contents = contents

    def _run(self, index: int, gpu: SimulatedGpu, step_s: float) -> None:
        link_kib = gpu.link_kib
        super()._run(index, gpu, step_s)
        if self._active_fault("fatal-error"):
            gpu.pid, gpu.link_kib = None, link_kib

    def _inject(self, fault: ScriptedFault) -> None:
        gpu = f"amdgpu {self._states[fault.gpu].pci}"
        self._unlogged += [(fault.at_s + s, text.format(gpu=gpu)) for s, text in _FATAL_LINES]


def _follow(state: AmdGpuState, gpu: SimulatedGpu, step_s: float) -> None:
    """Gives it the simulated load, at an MI300X's own figures."""
    state.pid, is_busy = gpu.pid, gpu.pid is not None
    state.util_pct = round(gpu.util_pct) * is_busy
    state.memory_util_pct = round(gpu.memory_util_pct) * is_busy
    state.memory_mib = 2 * gpu.memory_mib if is_busy else _IDLE_MIB
    state.power_w = round(min(750, gpu.power_w)) if is_busy else _IDLE_POWER_W
    state.hotspot_c = round(gpu.core_c + 11 if is_busy else 42 + gpu.warmth_c)
    state.memory_c = round(gpu.hbm_c - 14 if is_busy else 36 + gpu.warmth_c)
    state.clock_mhz = round(gpu.clock_mhz * _BUSY_CLOCK_MHZ / FULL_CLOCK_MHZ) if is_busy else 132
    state.memory_clock_mhz = 1300 if is_busy else 900
    state.link_kib = gpu.link_kib
    for name in ("ticks", *["power_cap_ticks"] * (state.power_w >= _CAPPED_FROM_W)):
        state.ticks[name] = (state.ticks.get(name, 0) + round(1000 * step_s)) % (1 << 31)
