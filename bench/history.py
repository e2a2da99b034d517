"""Times `history import` and `history` on simulated failure logs of two sizes."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gputui.core.text import timestamp

SIZES = (100_000, 1_000_000)
NODES, GPUS = 1024, 8
COMPONENTS = ("gpu", "hbm", "nvlink", "pcie", "nic", "cable", "power", "cooling", "software")
START, SPAN_S = 1_600_000_000, 4 * 365 * 86_400
ANSWER_BAR_S, IMPORT_BAR_MB, GROWTH_BAR = 2, 300, 12


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: bytes


def serial(node: int, gpu: int) -> str:
    return f"{node * GPUS + gpu:013}"


def inventory() -> Iterator[str]:
    yield "serial,node,slot,batch,rack,start\n"
    for node in range(NODES):
        for gpu in range(GPUS):
            place = f"gpu{node:04},{gpu},b{node % 8},r{node // 16}"
            yield f"{serial(node, gpu)},{place},{timestamp(START)}\n"


def failures(size: int) -> Iterator[str]:
    """Each row is an incident of its own: in each round, every node fails once, early in it."""
    chance, round_s = random.Random(0), SPAN_S / (size // NODES + 1)
    yield "time,node,component,end,serial,detail\n"
    for row in range(size):
        turn, node = divmod(row, NODES)
        at = START + (turn + chance.random() * 0.7) * round_s
        yield (
            f"{timestamp(at)},gpu{node:04},{chance.choice(COMPONENTS)},"
            f"{timestamp(at + chance.random() * 7200)},{serial(node, chance.randrange(GPUS))},"
            f"Simulated fault {row}\n"
        )


def cost_of(database: Path, *arguments: str | Path) -> Cost:
    began = time.perf_counter()
    command = [sys.executable, "-m", "gputui", "--db", database, "history", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"history {arguments} failed.")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - began, cpu_seconds, usage.ru_maxrss * 1024 / 1e6, output)


def measure(folder: Path, size: int) -> dict[str, Cost]:
    database, file = folder / f"{size}.db", folder / "rows.csv"
    for lines in (inventory(), failures(size)):
        with file.open("w") as out:
            out.writelines(lines)
        first = cost_of(database, "import", file)
    answers = [cost_of(database) for _ in range(5)]
    if json.loads(cost_of(database, "--json").output)["total"] != size:
        sys.exit(f"history did not count {size:,} incidents.")
    return {"import": first, "history": sorted(answers)[2]}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = (measure(Path(folder), size) for size in SIZES)
    for name in small:
        for size, cost in zip(SIZES, (small[name], large[name]), strict=True):
            figures = f"{cost.seconds:.2f} s, {cost.cpu_seconds:.2f} s of CPU"
            print(f"{name}, {size:,} incidents: {figures}, {cost.megabytes:.0f} MB")
    growth = {name: large[name].cpu_seconds / small[name].cpu_seconds for name in small}
    print("Ten times the rows:", ", ".join(f"{name} ×{by:.1f}" for name, by in growth.items()))
    sys.exit(
        large["history"].seconds >= ANSWER_BAR_S
        or large["import"].megabytes >= IMPORT_BAR_MB
        or max(growth.values()) > GROWTH_BAR
    )


if __name__ == "__main__":
    main()
