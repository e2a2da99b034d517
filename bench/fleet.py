"""Measures `gputui demo` from outside, as a terminal sees it: CPU, memory and key to paint.

The simulated nodes live in a process of their own, which is left out of the figures.
"""

import argparse
import contextlib
import fcntl
import json
import os
import pty
import random
import re
import select
import signal
import statistics
import struct
import subprocess
import sys
import termios
import time
from collections.abc import Iterator

import psutil

from gputui.demo.launch import SERVER_MODULE
from gputui.demo.scenario import GPUS

BARS = {"cpu_fraction": 0.5, "rss_mb": 500, "key_to_paint_p99_ms": 50}
COLUMNS, ROWS = 160, 48
KEYS_PER_S = 5
DOWN, UP = b"j", b"k"

_STYLE = re.compile(rb"\x1b\[[0-9;]*m")
_CURSOR_ROW = re.compile("❯.{1,8}?(gpu\\d+) ".encode())
_GPUS_ANSWERING = re.compile(rb"([\d,]+)/[\d,]+ GPUs")


class Terminal:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._tail = b""
        self.cursor_on = b""
        self.gpus_answering = 0

    def press(self, key: bytes) -> float:
        """Seconds from the key until the cursor is painted on another node."""
        before, began = self.cursor_on, time.perf_counter()
        os.write(self._descriptor, key)
        while self.cursor_on == before:
            if not self._read(5):
                sys.exit("The UI did not answer a key.")
        return time.perf_counter() - began

    def watch(self, seconds: float) -> None:
        end = time.perf_counter() + seconds
        while (left := end - time.perf_counter()) > 0:
            self._read(left)

    def _read(self, timeout_s: float) -> bool:
        if not select.select([self._descriptor], [], [], timeout_s)[0]:
            return False
        raw = self._tail + os.read(self._descriptor, 1 << 16)
        self._tail, text = raw[-400:], _STYLE.sub(b"", raw)
        if names := _CURSOR_ROW.findall(text):
            self.cursor_on = names[-1]
        if counts := _GPUS_ANSWERING.findall(text):
            self.gpus_answering = int(counts[-1].replace(b",", b""))
        return True


@contextlib.contextmanager
def demo(nodes: int) -> Iterator[tuple[Terminal, psutil.Process]]:
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
    environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
    with subprocess.Popen(
        [sys.executable, "-m", "gputui", "demo", "--size", str(nodes)],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=environment | {"TERM": "xterm-256color", "COLORTERM": "truecolor", "LC_ALL": "C.UTF-8"},
    ) as process:
        os.close(theirs)
        try:
            yield Terminal(ours), psutil.Process(process.pid)
        finally:
            process.send_signal(signal.SIGHUP)
            os.close(ours)


def own_processes(ui: psutil.Process) -> list[psutil.Process]:
    return [ui, *(child for child in ui.children() if SERVER_MODULE not in child.cmdline())]


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """With the children that each has reaped: ssh -G, and the scheduler's commands."""
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def measure(nodes: int, seconds: float) -> dict[str, float]:
    began, pace = time.perf_counter(), random.Random(0)
    with demo(nodes) as (terminal, ui):
        # The demo's story keeps one node down, and takes one GPU off the bus.
        while terminal.gpus_answering < (nodes - 1) * GPUS - 1:
            terminal.watch(0.25)
            if time.perf_counter() - began > 60 + nodes / 10:
                sys.exit(f"Only {terminal.gpus_answering} GPUs answered.")
        connected_s = time.perf_counter() - began
        terminal.watch(3)
        processes = own_processes(ui)
        terminal.press(DOWN)
        latencies_ms: list[float] = []
        rss_mb, fewest_gpus = 0.0, terminal.gpus_answering
        cpu_before, began = cpu_seconds(processes), time.perf_counter()
        while time.perf_counter() - began < seconds:
            # Down half of the list and back: on a large fleet, most keys scroll the whole table.
            key = UP if len(latencies_ms) // (nodes // 2) % 2 else DOWN
            latencies_ms.append(1000 * terminal.press(key))
            terminal.watch(pace.uniform(0, 2 / KEYS_PER_S))
            rss_mb = max(rss_mb, sum(process.memory_info().rss for process in processes) / 1e6)
            fewest_gpus = min(fewest_gpus, terminal.gpus_answering)
        cpu_fraction = (cpu_seconds(processes) - cpu_before) / (time.perf_counter() - began)
    return {
        "nodes": nodes,
        "connected_s": round(connected_s, 1),
        "fewest_gpus_answering": fewest_gpus,
        "keys": len(latencies_ms),
        "key_to_paint_p50_ms": round(statistics.median(latencies_ms), 1),
        "key_to_paint_p99_ms": round(statistics.quantiles(latencies_ms, n=100)[-1], 1),
        "cpu_fraction": round(cpu_fraction, 3),
        "rss_mb": round(rss_mb),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1024, help="from 48 to 4096")
    parser.add_argument("--quick", action="store_true", help="measure for 20 s, not 120")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    figures = measure(options.nodes, 20 if options.quick else 120)
    missed = [name for name, bar in BARS.items() if figures[name] > bar]
    if options.json:
        print(json.dumps(figures))
    else:
        print(f"Simulated fleet, {GPUS} GPUs a node, one sample a second, {COLUMNS}x{ROWS}:")
        for name, figure in figures.items():
            bar = f"  {figure / BARS[name]:.0%} of the bar of {BARS[name]}" if name in BARS else ""
            print(f"  {name:<22}{figure:>8}{bar}")
    sys.exit(f"Over the bar: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
