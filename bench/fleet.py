"""Measures gputui on a simulated fleet, beside pdsh, and holds each figure against its bar."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import diagnosis
import live
import polling
import real_nodes
import sharing
import startup

NODES = 1024
_AT_ANY_SIZE = {
    "interval_s": 1,
    "key_to_paint_p99_ms": 50,
    "xid_to_top_s": 3,
    "lost_gpu_to_top_s": 3,
    "verdict_age_s": 10,
    "agent_cpu_fraction": 0.01,
    "agent_rss_mb": 50,
    "help_s": 0.2,
    "first_frame_s": 1,
    "attached_s": 2,
    "further_ui_cpu_fraction": 0.15,
    "hour_growth_fraction": 0.05,
}
#: By the fleet's size. A size that is not here has no bars.
AT_MOST = {
    128: _AT_ANY_SIZE | {"idle_cpu_fraction": 0.06},
    NODES: _AT_ANY_SIZE | {"cpu_fraction": 0.35, "rss_mb": 500},
    4096: _AT_ANY_SIZE | {"cpu_fraction": 0.45, "rss_mb": 750, "connected_s": 40},
}
AT_LEAST = {NODES: {"pdsh_ratio": 25}, 4096: {"pdsh_ratio": 100}}
_QUICK_WATCH_ENDS_S = 40


class Effort(NamedTuple):
    watch_s: int
    #: On a machine that is slow to connect, it watches for as little as this.
    least_watch_s: int
    real_nodes: int
    pdsh_nodes: int
    pdsh_rounds: int
    launches: int

    def watch_after_s(self, connected_s: float) -> float:
        return max(self.least_watch_s, min(self.watch_s, _QUICK_WATCH_ENDS_S - connected_s))


QUICK, FULL = Effort(12, 6, 2, 16, 1, 1), Effort(120, 120, 6, 32, 10, 5)


def measure(nodes: int, effort: Effort) -> dict[str, float]:
    with real_nodes.sshd() as server:
        # pdsh has a turn on either side, since the machine's speed may change on the way.
        pdsh_ms = polling.cpu_ms_per_sample(server, effort.pdsh_nodes, effort.pdsh_rounds) / 2
        figures = live.measure(server, nodes, effort.real_nodes, effort.watch_after_s)
        pdsh_ms += polling.cpu_ms_per_sample(server, effort.pdsh_nodes, effort.pdsh_rounds) / 2
    # If gputui slowed its sampling on the way, this counts as few samples as it may have taken.
    own_ms = 1000 * figures["cpu_fraction"] * figures["interval_s"] / nodes
    return figures | {
        "cpu_ms_per_sample": round(own_ms, 3),
        "pdsh_cpu_ms_per_sample": round(pdsh_ms, 2),
        "pdsh_ratio": round(pdsh_ms / own_ms, 1),
        **startup.measure(nodes, effort.launches),
    }


def soak(nodes: int) -> dict[str, float]:
    script = Path(__file__).with_name("soak.py")
    return dict(json.loads(subprocess.check_output([sys.executable, script, str(nodes)])))


def _bars(figures: dict[str, float]) -> tuple[dict[str, int], dict[str, float]]:
    nodes = int(figures["nodes"])
    return AT_LEAST.get(nodes, {}), AT_MOST.get(nodes, {})


def misses(figures: dict[str, float]) -> list[str]:
    at_least, at_most = _bars(figures)
    return [
        name
        for name, figure in figures.items()
        if not at_least.get(name, figure) <= figure <= at_most.get(name, figure)
    ]


def describe(figures: dict[str, float], missed: list[str]) -> Iterator[str]:
    at_least, at_most = _bars(figures)
    yield "A SIMULATED fleet, with diagnosis, store and UI on."
    for name, figure in figures.items():
        bar = f"at most {at_most[name]}" if name in at_most else ""
        bar = f"at least {at_least[name]}" if name in at_least else bar
        yield f"  {name:<26}{figure:>8}  {bar}{': MISSED' * (name in missed)}".rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--nodes", type=int, default=NODES, help="from 64; 128, 1024 and 4096 have bars"
    )
    parser.add_argument("--quick", action="store_true", help="within a minute, and with no soak")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    figures = measure(options.nodes, QUICK if options.quick else FULL)
    figures |= {} if options.quick else sharing.measure(options.nodes, FULL.watch_s / 4)
    # Neither is a timing, so they may share the machine.
    with ThreadPoolExecutor() as beside:
        soaked = None if options.quick else beside.submit(soak, options.nodes)
        score = diagnosis.score(options.quick)
    figures |= soaked.result() if soaked else {}
    missed = misses(figures)
    if options.json:
        print(json.dumps(figures | {"missed": missed, "diagnosis": score}))
    else:
        print(*describe(figures, missed), "", *diagnosis.describe(score), sep="\n")
    sys.exit(f"Missed: {', '.join(missed)}" if missed and not options.json else 0)


if __name__ == "__main__":
    main()
