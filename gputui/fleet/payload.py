"""The agent as it travels: its modules and pynvml's source, packed for a node's stdin."""

import functools
import importlib.resources
import importlib.util
import json
import shlex
from pathlib import Path

from gputui.node import bootstrap

DEFAULT_PYTHON = "python3"


@functools.cache
def program() -> bytes:
    sources = {bootstrap.PACKAGE: ""}
    for file in importlib.resources.files("gputui.node").iterdir():
        name = file.name.removesuffix(".py")
        if file.name.endswith(".py") and name != "__init__":
            sources[f"{bootstrap.PACKAGE}.{name}"] = file.read_text(encoding="utf-8")
    pynvml = importlib.util.find_spec("pynvml")
    assert pynvml is not None
    sources["pynvml"] = Path(str(pynvml.origin)).read_text(encoding="utf-8")
    return bootstrap.pack(sources, "agent")


def settings_line(
    *, interval_s: float, lease_s: float, paused: bool, ignored_adapters: list[str]
) -> bytes:
    settings = {
        "interval_s": interval_s,
        "lease_s": lease_s,
        "paused": paused,
        "ignored_adapters": ignored_adapters,
    }
    return json.dumps(settings).encode() + b"\n"


def remote_command(python: str | None) -> str:
    # The config admits only a plain word as `python`; unquoted, its `~` expands on the node.
    return f"{python or DEFAULT_PYTHON} {shlex.join(bootstrap.python_arguments('agent'))}"
