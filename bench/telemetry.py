"""What keeping telemetry costs a large fleet: CPU, and bytes a day.

Made-up readings go through the real window, recorder and store, on a clock that runs fast.
"""

import argparse
import sqlite3
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path

import numpy as np

from gputui.core.model import Component, Finding, Severity
from gputui.core.telemetry import GpuHealth, GpuIdentity, Health, Inventory, Port
from gputui.diagnosis.node import Node
from gputui.diagnosis.window import Window
from gputui.monitoring.writers.telemetry import TelemetryWriter
from gputui.node.wire import GpuMetric, HostMetric
from gputui.store.store import Store
from gputui.store.telemetry import Retention

GPUS = 8
FLEET = 1024
BEGINS_AT = 1_791_201_600
KEEP = Retention(365, 7, 90, 90)
# Each metric's level, and its noise from one sample to the next.
HOST: list[tuple[float, float]]
GPU: list[tuple[float, float]]
HOST = [(38, 3), (1, 1), (6e5, 300), (2e6, 0), (1, 1), (0, 0), (1, 1), (300, 80), (40, 20), (41, 0)]
HOST += [(2e6, 0), (36e3, 2e3), (36e3, 2e3)]
GPU = [(96, 2), (48, 3), (63e3, 100), (64, 1), (72, 1), (23, 1), (640, 20), (1965, 15), (2619, 0)]
GPU += [(0, 0), (5, 0), (1300, 200), (300, 50), (92e3, 4e3), (92e3, 4e3)]
GPU += [(85, 3), (55, 4), (45, 3)]
FAULT = Finding(
    rule="made-up",
    severity=Severity.CRITICAL,
    component=Component.GPU,
    summary="",
    action="",
    since=0,
)


def made_up_node(index: int) -> Node:
    gpus = tuple(
        GpuIdentity(f"GPU-{uuid.uuid4()}", str(uuid.uuid4().int)[:13], "H100", pci=f"0:{n}:0.0")
        for n in range(GPUS)
    )
    health = GpuHealth("ok", 0, 0, 0, 0, False, False, False, "none", 16, 0, 18, 18, 0, 0, "ready")
    ports = tuple(
        Port(f"mlx5_{n}/1", "active", "LinkUp", 400, {"symbol_error": 0}) for n in range(8)
    )
    node = Node(f"gpu{index:04}", index, live=True, inventory=Inventory(gpus=gpus))
    node.health = Health("ok", gpus=(health,) * GPUS, ports=ports)
    return node


def record(store: Store, size: int, seconds: int, failing: int) -> tuple[float, float]:
    """The share of a core that it took on the event loop, and in the store's thread."""
    assert (len(HOST), len(GPU)) == (len(HostMetric), len(GpuMetric))
    nodes, window = [made_up_node(index) for index in range(size)], Window(size)
    recorder = TelemetryWriter(store.telemetry, KEEP, nodes, window, 1)
    levels, noises = np.array(HOST + GPU * GPUS, dtype=np.float32).T
    chance, live = np.random.default_rng(0), np.ones(size, dtype=bool)
    groups, on_loop_s, in_thread_s = np.zeros((size, GPUS), dtype=np.intp), 0.0, 0.0
    for node in nodes:
        recorder.saw_review(node, [], BEGINS_AT)
    for now in range(BEGINS_AT, BEGINS_AT + seconds):
        rows = levels + noises * chance.standard_normal((size, len(levels)), dtype=np.float32)
        window.put(list(range(size)), GPUS, rows.tobytes(), now)
        window.advance(live, now)
        began = time.process_time()
        for node in nodes[:failing] if now == BEGINS_AT + seconds // 2 else ():
            recorder.saw_review(node, [FAULT.but(since=now)], now)
        recorder.saw_tick(now, live, groups)
        frames = recorder.take(now, last=now == BEGINS_AT + seconds - 1)
        handed_over = time.process_time()
        recorder.write(frames, now)
        on_loop_s += handed_over - began
        in_thread_s += time.process_time() - handed_over
    return on_loop_s / seconds, in_thread_s / seconds


def bytes_of(store: Store, shelf: str) -> int:
    with closing(sqlite3.connect(store.path)) as db:
        query = "SELECT sum(length(frames) + length(spans)) FROM telemetry WHERE shelf = ?"
        return int(db.execute(query, [shelf]).fetchone()[0])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"Made-up readings of {FLEET:,} nodes of {GPUS} GPUs, one sample a second:")
    with tempfile.TemporaryDirectory() as folder:
        for failing in (0, FLEET // 2):
            with closing(Store(Path(folder) / f"{failing}.db")) as store:
                on_loop, in_thread = record(store, FLEET, 240, failing)
            print(
                f"  {failing} nodes fail: {on_loop:.2%} of a core on the loop, {in_thread:.2%} off"
            )
        # A node's rows do not depend on the fleet's size, so an hour of a few nodes scales up.
        few = 8
        with closing(Store(Path(folder) / "hour.db")) as store:
            record(store, few, 3600, 1)
            print(f"  samples: {bytes_of(store, 'samples') / 1e3:,.0f} kB for each fault")
            for shelf, after_s in (("fresh", 0), ("minutes", 7200), ("hours", 8 * 86_400)):
                began = time.process_time()
                while store.telemetry.compact(KEEP, BEGINS_AT + after_s, few):
                    pass
                share = (time.process_time() - began) * FLEET / few / 3600
                a_day = bytes_of(store, shelf) * 24 * FLEET / few
                print(f"  {shelf}: {a_day / 1e6:,.0f} MB a day, {share:.2%} of a core to make")


if __name__ == "__main__":
    main()
