"""What a node that floods its kernel log adds to the database in a day, through the real writer."""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

from gputui.core.config import Config
from gputui.core.model import Component, KernelEvent, Severity
from gputui.core.telemetry import Health
from gputui.core.text import DAY_S
from gputui.diagnosis.kernel_lines import parse_message
from gputui.diagnosis.node import Node
from gputui.diagnosis.rule import Rule
from gputui.diagnosis.window import Window
from gputui.monitoring.writers.faults import FaultWriter
from gputui.node.thinning import LINES_PER_KIND
from gputui.store.store import Store

LINE = (
    "NVRM: Xid (PCI:0000:{:02x}:00): 119, pid=48213, name=python3, Timeout after 6s of waiting for "
    "RPC response from GPU0 GSP! Expected function 76 (GSP_RM_CONTROL) (0x20803032 0x58c)."
)
BOOT_ID = "6f1c2a9e-41d7-4b0a-9c55-0e8d7f3b2a61"
BEGINS_AT = 20_000 * DAY_S
WRITE_EVERY_S = 30


async def measure(path: Path, gpus: int, hours: float) -> None:
    store, node = Store(path), Node("gpu001", 0)
    node.health = Health("ok")
    assert not node.awaits_gpus
    writer = FaultWriter(store, Config(), [node], Window(1))
    messages = [message for gpu in range(gpus) if (message := parse_message(LINE.format(gpu)))]
    rule = Rule("xid-119", Severity.CRITICAL, Component.GPU)
    node.findings = (rule.finding("GSP timeout", BEGINS_AT, gpu=0),)
    writer.saw_findings(node, (), BEGINS_AT)
    sequence, sizes, cpu_s = 0, [_used(store)], time.process_time()
    half_s = int(hours * 1800)
    for second in range(1, 2 * half_s + 1):
        now = BEGINS_AT + second
        events = [
            KernelEvent(BOOT_ID, "kmsg", sequence + place, now, message)
            for place, message in enumerate(messages * LINES_PER_KIND)
        ]
        sequence += len(events)
        writer.saw_events(node, events, now)
        if second % WRITE_EVERY_S == 0 or second % half_s == 0:
            await writer.exchange([node], now)
            assert writer.error is None, writer.error
        if second % half_s == 0:
            sizes.append(_used(store))
    [(rows,)] = store._sql.query("SELECT count(*) FROM kernel_events")
    first, then = sizes[1] - sizes[0], sizes[2] - sizes[1]
    print(f"{sequence:,} lines in {hours:g} h; {rows:,} stored")
    print(f"first half: {first / 1e6:.3f} MB; second half: {then / 1e6:.3f} MB")
    print(f"a day, at the second half's rate: {(first + then * (DAY_S / half_s - 1)) / 1e6:.2f} MB")
    print(f"CPU: {(time.process_time() - cpu_s) / sequence * 1e6:.0f} µs a line")
    store.close()


def _used(store: Store) -> int:
    pages, free, size = (
        store._sql.query(f"PRAGMA {name}")[0][0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=4, help="how many of the node's GPUs flood")
    parser.add_argument("--hours", type=float, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(Path(folder, "flood.db"), arguments.gpus, arguments.hours))
