"""Measures a running gputui from outside: CPU, memory, key to paint, and a fault to its row."""

import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import psutil
import terminal
from real_nodes import RealNode, Server
from terminal import Terminal

from gputui.demo.scenario import GPUS

_KEYS_PER_S = 5
_DOWN, _UP, _TOP = b"j", b"k", b"g"
_SETTLE_S = 2


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """With the children that each has reaped, such as the scheduler's commands."""
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def rss_mb(processes: Iterable[psutil.Process]) -> float:
    return sum(process.memory_info().rss for process in processes) / 1e6


def measure(
    server: Server, nodes: int, real_nodes: int, watch_s: Callable[[float], float]
) -> dict[str, float]:
    """`watch_s` is given the seconds that connecting took."""
    real, ssh_config = server.add_nodes(real_nodes)
    command = [sys.executable, str(Path(__file__).with_name("mixed_fleet.py"))]
    reviews_log = server.folder / "reviews"
    command += [str(nodes - real_nodes), str(reviews_log), str(ssh_config)]
    command += [node.name for node in real]
    began = time.perf_counter()
    with terminal.opened(command, terminal.environment(server.folder)) as ui:
        # The demo's story keeps one node down, and takes one GPU off the bus.
        expected = (nodes - 1) * GPUS - 1
        ui.until(lambda: ui.gpus_answering >= expected, 60 + nodes / 10, "hear every GPU")
        connected_s = time.perf_counter() - began
        ui.watch(_SETTLE_S)
        settled_at, seconds = time.time(), watch_s(connected_s)
        return {
            "nodes": nodes,
            "connected_s": round(connected_s, 1),
            **_under_keys(ui, nodes, real, seconds),
            "idle_cpu_fraction": _idle_cpu_fraction(ui, seconds / 4),
            "verdict_age_s": _oldest_verdict_s(reviews_log, settled_at),
            **_under_faults(ui, real),
            "interval_s": ui.slowest_interval_s,
        }


def _under_keys(
    ui: Terminal, nodes: int, real: Sequence[RealNode], seconds: float
) -> dict[str, float]:
    own = _own_processes(ui)
    agents = [node.agent() for node in real]
    groups = [own, [process for agent in agents for process in agent]]
    pace, latencies_ms = random.Random(0), list[float]()
    peak_mb, fewest_gpus = 0.0, ui.gpus_answering
    ui.press(_DOWN)
    cpu_before, began = [cpu_seconds(group) for group in groups], time.perf_counter()
    while time.perf_counter() - began < seconds:
        # Down half of the list and back: on a large fleet, most keys scroll the whole table.
        key = _UP if len(latencies_ms) // (nodes // 2) % 2 else _DOWN
        latencies_ms.append(1000 * ui.press(key))
        ui.watch(pace.uniform(0, 2 / _KEYS_PER_S))
        peak_mb, fewest_gpus = max(peak_mb, rss_mb(own)), min(fewest_gpus, ui.gpus_answering)
    own_cpu, agents_cpu = (
        (cpu_seconds(group) - before) / (time.perf_counter() - began)
        for group, before in zip(groups, cpu_before, strict=True)
    )
    percentiles = statistics.quantiles(latencies_ms, n=100, method="inclusive")
    return {
        "fewest_gpus_answering": fewest_gpus,
        "cpu_fraction": round(own_cpu, 3),
        "rss_mb": round(peak_mb),
        "keys": len(latencies_ms),
        "key_to_paint_p50_ms": round(percentiles[49], 1),
        "key_to_paint_p99_ms": round(percentiles[98], 1),
        "agent_cpu_fraction": round(agents_cpu / len(agents), 4),
        "agent_rss_mb": round(max(map(rss_mb, agents))),
    }


def _idle_cpu_fraction(ui: Terminal, seconds: float) -> float:
    own = _own_processes(ui)
    before_s = cpu_seconds(own)
    ui.watch(seconds)
    return round((cpu_seconds(own) - before_s) / seconds, 3)


def _oldest_verdict_s(reviews_log: Path, since: float) -> float:
    """A verdict is as old as its review, until the next review has ended."""
    reviews = [tuple(map(float, line.split())) for line in reviews_log.read_text().splitlines()]
    pairs = itertools.pairwise([*reviews, (0.0, time.time())])
    return round(
        max(replaced - began for (began, _), (_, replaced) in pairs if replaced > since), 1
    )


def _own_processes(ui: Terminal) -> list[psutil.Process]:
    return [ui.process, *filter(is_collector, ui.process.children())]


def is_collector(child: psutil.Process) -> bool:
    try:
        return "gputui.fleet.collector" in child.cmdline()
    except psutil.Error:  # a command that has just ended
        return False


def _under_faults(ui: Terminal, real: Sequence[RealNode]) -> dict[str, float]:
    """Each fault is injected just after its node has sampled, which is the worst moment."""
    ui.type(_TOP)
    slowest = {"xid_to_top_s": 0.0, "lost_gpu_to_top_s": 0.0}
    # Only critical nodes that cost a job more are listed above these.
    for turn, node in enumerate(reversed(real)):
        figure, inject = (
            ("lost_gpu_to_top_s", node.lose_gpu) if turn % 2 else ("xid_to_top_s", node.raise_xid)
        )
        ui.watch((0.1 - time.time()) % 1)
        began = time.perf_counter()
        inject()
        ui.until(lambda: node.name in ui.critical, 60, f"put {node.name} on top")  # noqa: B023
        slowest[figure] = max(slowest[figure], round(time.perf_counter() - began, 2))
    return slowest
