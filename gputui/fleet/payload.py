"""Packs the agent's modules and pynvml's source, to be sent to a node's stdin."""

import functools
import importlib.resources
import importlib.util
import json
import shlex
from pathlib import Path

from gputui.node import bootstrap
from gputui.node.wire import WORKLOADS

DEFAULT_PYTHON = "python3"


@functools.cache
def program() -> bytes:
    return bootstrap.pack(_sources(), "agent")


@functools.cache
def steps_program() -> bytes:
    """The step runner, with every check's workload."""
    workloads = _modules_in("gputui.checks.workloads")
    files = {f"{WORKLOADS}/{name}.py": source for name, source in workloads.items()}
    return bootstrap.pack(_sources() | files, "steps")


def _sources() -> dict[str, str]:
    sources = {
        f"{bootstrap.PACKAGE}.{name}": text for name, text in _modules_in("gputui.node").items()
    }
    pynvml = importlib.util.find_spec("pynvml")
    assert pynvml is not None
    return sources | {bootstrap.PACKAGE: "", "pynvml": Path(str(pynvml.origin)).read_text("utf-8")}


def _modules_in(package: str) -> dict[str, str]:
    return {
        file.name.removesuffix(".py"): file.read_text(encoding="utf-8")
        for file in importlib.resources.files(package).iterdir()
        if file.name.endswith(".py")
    }


def settings_line(
    *,
    interval_s: float,
    lease_s: float,
    paused: bool,
    ignored_adapters: list[str],
    timings_dir: str | None = None,
    timings_every: int = 1,
    packed: bool = False,
    bundle_ticks: int = 1,
) -> bytes:
    settings = {
        "interval_s": interval_s,
        "lease_s": lease_s,
        "paused": paused,
        "ignored_adapters": ignored_adapters,
        "timings_dir": timings_dir,
        "timings_every": timings_every,
        "packed": packed,
        "bundle_ticks": bundle_ticks,
    }
    return json.dumps(settings).encode() + b"\n"


def remote_command(python: str | None, role: str = "agent") -> str:
    # The config admits only a plain word as `python`; unquoted, its `~` expands on the node.
    return f"{python or DEFAULT_PYTHON} {shlex.join(bootstrap.python_arguments(role))}"
