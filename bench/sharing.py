"""Measures a UI that attaches to a recorder: how soon it shows the fleet, and what it costs.

Run as `sharing.py NODES [SECONDS]` for these figures alone. It prints JSON.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
import terminal
from live import cpu_seconds, is_collector

from gputui.core.config import Config
from gputui.demo.launch import simulated_site
from gputui.demo.scenario import GPUS

_SETTLE_S = 3
_LAUNCHES = 5


def _toml(config: Config) -> str:
    racks = "".join(f'"{rack}" = "{",".join(nodes)}"\n' for rack, nodes in config.racks.items())
    return (
        f'[fleet]\nssh_config = "{config.fleet.ssh_config}"\n'
        f'[scheduler]\nkind = "slurm"\nbin_dir = "{config.scheduler.bin_dir}"\n'
        f'[store]\npath = "{config.store.path}"\n[racks]\n{racks}'
    )


def measure(nodes: int, seconds: float) -> dict[str, float]:
    with simulated_site(nodes) as site:
        folder = site.database_path.parent
        (folder / "site.toml").write_text(_toml(site.config))
        command, env = [sys.executable, "-m", "gputui"], terminal.environment(folder)
        with subprocess.Popen([*command, "record"], stdout=subprocess.DEVNULL, env=env) as recorder:
            try:
                while not Path(f"{site.database_path}.sock").exists():
                    if recorder.poll() is not None:
                        sys.exit("The recorder ended.")
                    time.sleep(0.1)
                return _beside(psutil.Process(recorder.pid), command, env, nodes, seconds)
            finally:
                recorder.terminate()


def _beside(
    recorder: psutil.Process, command: list[str], env: dict[str, str], nodes: int, seconds: float
) -> dict[str, float]:
    # The demo's story keeps one node down, and takes one GPU off the bus.
    expected = (nodes - 1) * GPUS - 1
    with terminal.opened(command, env) as ui:
        ui.until(lambda: ui.gpus_answering >= expected, 60 + nodes / 10, "hear every GPU")
    time.sleep(_SETTLE_S)
    before_s = cpu_seconds([recorder])
    time.sleep(seconds)
    alone_s = cpu_seconds([recorder]) - before_s
    attached_s = []
    for _ in range(_LAUNCHES):
        began = time.perf_counter()
        with terminal.opened(command, env) as ui:
            ui.until(lambda: ui.gpus_answering >= expected, 60, "attach")
            attached_s.append(time.perf_counter() - began)
    with terminal.opened(command, env) as ui:
        ui.until(lambda: ui.gpus_answering >= expected, 60, "attach")
        ui.watch(_SETTLE_S)
        before_s = cpu_seconds([recorder, ui.process])
        ui.watch(seconds)
        both_s = cpu_seconds([recorder, ui.process]) - before_s
        if any(map(is_collector, ui.process.children())):
            sys.exit("The UI did not stay attached.")
    return {
        "attached_s": round(statistics.median(attached_s), 2),
        "slowest_attached_s": round(max(attached_s), 2),
        "further_ui_cpu_fraction": round((both_s - alone_s) / seconds, 3),
    }


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 30)))
