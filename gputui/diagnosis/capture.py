"""A capture from `doctor --capture`, played back through the agent's own readers."""

import errno
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gputui.core.telemetry import (
    DriverState,
    GpuState,
    Health,
    Inventory,
    KernelLine,
    KernelLines,
    Mount,
)
from gputui.core.text import cleaned
from gputui.diagnosis.captured_files import CapturedFiles, readings
from gputui.diagnosis.node import Node
from gputui.diagnosis.single_reading import NOW, GpuValues, judge_together, node_of
from gputui.node.agent import Agent
from gputui.node.backend import GpuReading
from gputui.node.backends import BACKENDS
from gputui.node.capture import query_of
from gputui.node.driver import Report, bare_report, gpu_report
from gputui.node.files import Files
from gputui.node.gpu import Gpu
from gputui.node.nvml_backend import NvmlBackend
from gputui.node.nvml_device import Device
from gputui.node.wire import MAX_GPUS, GpuMetric

_FUNCTION_NOT_FOUND = 13


class CapturedDriver(Struct, frozen=True):
    state: DriverState
    detail: str | None = None
    version: str | None = None


class CapturedGpu(Struct, frozen=True, omit_defaults=True):
    state: GpuState
    #: NVML's, by query. One that failed is `{"error": NVML's code}`.
    answers: dict[str, Any] | None = None


class Capture(Struct, frozen=True, omit_defaults=True):
    gputui_capture: Literal[1]
    driver: CapturedDriver
    gpus: Annotated[tuple[CapturedGpu, ...], Meta(max_length=MAX_GPUS)]
    files: dict[str, str]
    folders: dict[str, list[str]]
    ignored_adapters: tuple[str, ...]
    mounts: tuple[Mount, ...]
    kernel_log: Literal["kmsg", "journal"] | None
    kernel_lines: tuple[KernelLine, ...]
    #: Only for a back end that reads files: its vendor, and those files.
    vendor: str | None = None
    sysfs: CapturedFiles | None = None


class Replayed(NamedTuple):
    """The node as the monitor would hold it, with its findings."""

    node: Node
    values: list[GpuValues]


def replay(capture: Capture) -> Replayed:
    """Raises ValueError if an answer is of a type that its driver never gives."""
    try:
        driver = _driver_report(capture)
        inventory, health = _reports(capture, driver)
        values: list[GpuValues] = [
            dict(zip(GpuMetric, msgspec.convert(gpu["values"], list[float | None]), strict=True))
            for gpu in driver["gpus"]
        ]
    except (TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise ValueError(f"an answer in it is not one that a driver gives: {error}") from None
    node = node_of("", 0, inventory, replace(health, mounts=capture.mounts))
    lines = tuple(replace(line, text=cleaned(line.text)) for line in capture.kernel_lines)
    node.take_kernel_lines(KernelLines(capture.kernel_log or "kmsg", lines), NOW)
    judge_together([node], [values])
    return Replayed(node, values)


def _driver_report(capture: Capture) -> Report:
    def reading(gpu: CapturedGpu, read: GpuReading) -> GpuReading:
        return read._replace(state=gpu.state, values={}) if gpu.state in ("slow", "hung") else read

    pairs = zip(capture.gpus, _readings(capture), strict=False)
    return bare_report(capture.driver.state, capture.driver.detail) | {
        "version": capture.driver.version,
        "gpus": [gpu_report(reading(*each), {}) for each in pairs],
    }


def _readings(capture: Capture) -> list[GpuReading]:
    if capture.sysfs is None:
        devices = (_ReplayedDevice(gpu.answers or {}) for gpu in capture.gpus)
        return [Gpu(None, index, device).read() for index, device in enumerate(devices)]
    backends = {each.vendor: each for each in BACKENDS if each is not NvmlBackend}
    if capture.vendor not in backends:
        raise ValueError("its GPUs' vendor is not one that this gputui reads")
    return readings(backends[capture.vendor], capture.sysfs)


def _reports(capture: Capture, driver: Report) -> tuple[Inventory, Health]:
    gpus = SimpleNamespace(poll=lambda: driver)
    log = SimpleNamespace(poll=lambda: None, source=capture.kernel_log)
    agent = Agent(_ReplayedFiles(capture), gpus, capture.ignored_adapters, kernel_log=log)
    agent.read_ports()
    inventory, health, *_ = map(msgspec.json.decode, agent.tick(paused=False).splitlines())
    return msgspec.convert(cleaned(inventory), Inventory), msgspec.convert(cleaned(health), Health)


class _ReplayedDevice(Device):
    def __init__(self, answers: dict[str, Any]) -> None:
        super().__init__(None, 0)
        self._answers = answers

    def attach(self) -> bool:
        return bool(self.get("attach"))

    def hears_xids(self) -> bool:
        return bool(self.get("hears_xids"))

    def get(self, name: str, *arguments: Any) -> Any:
        answer = self._answers.get(query_of(name, *arguments), {"error": _FUNCTION_NOT_FOUND})
        if isinstance(answer, dict) and "error" in answer:
            self.errors.add(answer["error"])
            return None
        return _with_attributes(answer)

    def filled(self, name: str, structure: str) -> Any:
        return self.get(name)

    def memory(self) -> Any:
        versioned = (query for query in self._answers if query.startswith("MemoryInfo "))
        return self.get(next(versioned, "MemoryInfo")) or self.get("MemoryInfo")

    def fields(self, ids: Sequence[Any]) -> list[float | None]:
        return [self._answers.get(query_of("field", each)) for each in ids]

    def gpm_metrics(self, ids: Sequence[int]) -> list[float | None]:
        return [self._answers.get(query_of("gpm", each)) for each in ids]


def _with_attributes(answer: Any) -> Any:
    if isinstance(answer, list):
        return [_with_attributes(each) for each in answer]
    return SimpleNamespace(**answer) if isinstance(answer, dict) else answer


class _ReplayedFiles(Files):
    """The capture's files. It never reads this machine's."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture

    def text(self, path: str) -> str:
        return self._capture.files.get(path, "")

    def names(self, path: str) -> list[str]:
        return self._capture.folders.get(path, [])

    def link_name(self, path: str) -> str:
        return self._capture.sysfs.links.get(path, "") if self._capture.sysfs else ""

    def exists(self, path: str) -> bool:
        return path in self._capture.files

    def disk(self, path: str) -> os.statvfs_result:
        raise OSError(errno.ENOENT, "a capture holds no file system")
