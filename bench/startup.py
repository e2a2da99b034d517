"""How long gputui takes to show something."""

import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import terminal

_GPUTUI = str(Path(sys.executable).with_name("gputui"))


def measure(nodes: int, tries: int) -> dict[str, float]:
    """Medians. The first frame is the fleet's table, before any node has answered."""
    with tempfile.TemporaryDirectory(prefix="gputui-bench-") as name, socket.socket() as refuser:
        home = Path(name)
        refuser.bind(("127.0.0.1", 0))  # bound but not listening
        (home / "ssh_config").write_text(f"HostName 127.0.0.1\nPort {refuser.getsockname()[1]}\n")
        (home / "site.toml").write_text('[scheduler]\nkind = "none"\n')
        env = terminal.environment(home)
        fleet = ["-w", f"gpu[1-{nodes}]", "-F", str(home / "ssh_config")]

        def median(timed: Callable[[], float]) -> float:
            return round(statistics.median(timed() for _ in range(tries)), 2)

        return {
            "help_s": median(lambda: _help_s(env)),
            "first_frame_s": median(lambda: _first_frame_s(fleet, env)),
            "demo_first_frame_s": median(lambda: _first_frame_s(["demo"], env)),
        }


def _help_s(env: Mapping[str, str]) -> float:
    began = time.perf_counter()
    subprocess.run([_GPUTUI, "--help"], env=env, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def _first_frame_s(arguments: list[str], env: Mapping[str, str]) -> float:
    began = time.perf_counter()
    with terminal.opened([_GPUTUI, *arguments], env) as ui:
        ui.until(lambda: ui.cursor_on, 60, "paint its table")
        return time.perf_counter() - began
