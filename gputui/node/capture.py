"""Runs the agent's readers briefly, and records each raw value that they read."""

import contextlib
import ctypes
import json
import os
import time
from typing import Any, Callable, Dict, List, Optional, Sequence

from .agent import Agent
from .backends import backend_of
from .driver import STARTS_WITHIN_S, GpuPoller, Report
from .files import Files
from .nvml_backend import NvmlBackend
from .nvml_device import Device
from .recorded_files import RecordedFiles
from .scrubbing import scrubbed

#: A capture's first key, whose value is the version of its format.
FORMAT_KEY, FORMAT = "gputui_capture", 1

# Long enough for GPM to give a mean, and for a stuck call to show as slow.
_TICKS, _TICK_S = 6, 0.5


def query_of(name: str, *arguments: Any) -> str:
    """The key of an answer, such as `ClockInfo 1` or `field 161 4`."""
    parts = [part for each in arguments for part in (each if type(each) is tuple else [each])]
    return " ".join([name, *(str(part) for part in parts if isinstance(part, int))])


class _RecordingDevice(Device):
    def __init__(self, nvml: Any, index: int) -> None:
        super().__init__(nvml, index)
        self.answers: Dict[str, Any] = {}

    def attach(self) -> bool:
        return bool(self._record("attach", super().attach))

    def hears_xids(self) -> bool:
        return bool(self._record("hears_xids", super().hears_xids))

    def get(self, name: str, *arguments: Any) -> Any:
        if not all(isinstance(argument, int) for argument in arguments):
            return super().get(name, *arguments)  # `filled` or `fields` records its result
        return self._record(query_of(name, *arguments), super().get, name, *arguments)

    def filled(self, name: str, structure: str) -> Any:
        return self._record(name, super().filled, name, structure)

    def fields(self, ids: Sequence[Any]) -> List[Optional[float]]:
        values = super().fields(ids)
        self._record_each("field", ids, values)
        return values

    def gpm_metrics(self, ids: Sequence[int]) -> Optional[List[Optional[float]]]:
        values = super().gpm_metrics(ids)
        self._record_each("gpm", ids, values or ())
        return values

    def _record_each(
        self, name: str, ids: Sequence[Any], values: Sequence[Optional[float]]
    ) -> None:
        known = ((each, value) for each, value in zip(ids, values) if value is not None)
        self.answers.update({query_of(name, each): value for each, value in known})

    def _record(self, query: str, call: Callable[..., Any], *arguments: Any) -> Any:
        errors_so_far, self.errors = self.errors, set()
        answer = call(*arguments)
        failed = bool(self.errors) and not answer
        self.answers[query] = {"error": min(self.errors)} if failed else _plain(answer)
        self.errors |= errors_so_far
        return answer


class _RecordingFiles(Files):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.texts: Dict[str, str] = {}
        self.folders: Dict[str, List[str]] = {}

    def text(self, path: str) -> str:
        text = super().text(path)
        if text:
            self.texts[path] = text
        return text

    def names(self, path: str) -> List[str]:
        self.folders[path] = super().names(path)
        return self.folders[path]

    def exists(self, path: str) -> bool:
        exists = super().exists(path)
        if exists:
            self.texts.setdefault(path, "")
        return exists


class _RecordingDriver(GpuPoller):
    last: Report

    def poll(self) -> Report:
        self.last = super().poll()
        return self.last

    def release(self) -> bool:
        return True  # its handles close when this process ends


def capture(ignored_adapters: Sequence[str]) -> Dict[str, Any]:
    files = _RecordingFiles(Files.of_this_host().root)
    devices: Dict[int, _RecordingDevice] = {}

    def device(nvml: Any, index: int) -> Device:
        devices[index] = _RecordingDevice(nvml, index)
        return devices[index]

    # A library's answers are recorded call by call, and any other back end's file by file.
    backend, own_files = backend_of(files), RecordedFiles(files.root)
    uses_nvml = backend is NvmlBackend
    driver = _RecordingDriver(NvmlBackend(files, None, device) if uses_nvml else backend(own_files))
    with contextlib.closing(Agent(files, driver, ignored_adapters)) as agent:
        reports = _watch(agent)
    health, gpus = reports["health"], driver.last["gpus"]
    raw: Dict[str, Any] = {
        FORMAT_KEY: FORMAT,
        "driver": {key: driver.last[key] for key in ("state", "detail", "version")},
        # A call that never returned left no answer, so its state is all there is to keep.
        "gpus": [{"state": gpu["health"]["state"]} for gpu in gpus],
        "files": dict(files.texts),
        "folders": dict(files.folders),
        "ignored_adapters": list(ignored_adapters),
        "mounts": health["mounts"],
        "kernel_log": reports["inventory"]["kernel_log"],
        "kernel_lines": reports["kernel"]["lines"],
    }
    if uses_nvml:
        for index, gpu in enumerate(raw["gpus"]):
            gpu["answers"] = dict(devices[index].answers)
    else:
        raw.update(vendor=backend.vendor, sysfs=own_files.record())
    return scrubbed(raw, os.uname().nodename)


def _watch(agent: Agent) -> Dict[str, Report]:
    """The newest report of each type, with every kernel line."""
    reports: Dict[str, Report] = {}
    lines: List[Any] = []
    give_up_at, ticks = time.monotonic() + STARTS_WITHIN_S + 2, 0
    while ticks < _TICKS:
        for message in map(json.loads, agent.tick(paused=False).decode().splitlines()):
            if isinstance(message, dict):
                reports[message["type"]] = message
                lines += message.get("lines", ())
        health = reports["health"]
        states = [health["driver"], *(each["state"] for each in health["gpus"] + health["mounts"])]
        waiting = not {"starting", "slow"}.isdisjoint(states) and time.monotonic() < give_up_at
        ticks += not waiting
        time.sleep(_TICK_S)
    return dict(reports, kernel={"lines": lines})


def _plain(answer: Any) -> Any:
    """Converts a ctypes result to values that JSON can hold."""
    if isinstance(answer, ctypes.Structure):
        return {field[0]: _plain(getattr(answer, field[0])) for field in answer._fields_}
    if isinstance(answer, (list, tuple, ctypes.Array)):
        return [_plain(each) for each in answer]
    if isinstance(answer, bytes):
        return answer.decode("utf-8", "replace")
    if hasattr(answer, "__dict__"):
        return {name: _plain(value) for name, value in vars(answer).items()}
    return answer
