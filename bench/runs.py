"""Times `burnin show` and `burnin report` on stored, simulated runs with every pair tested."""

import itertools
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gputui.burnin.check import Limit, PeerRule, against_peers
from gputui.core.check_results import CheckResult, CheckVerdict, Pair, Run, RunPlan, StepProgress
from gputui.core.model import Component
from gputui.core.telemetry import GpuIdentity
from gputui.store.store import Store

SIZES = (64, 512)
STEPS = 14
COMMANDS = {"show": ["show", "1"], "report --format html": ["report", "1", "--format", "html"]}


def store_run(path: Path, size: int) -> None:
    store, chance = Store(path), random.Random(0)
    nodes = tuple(f"gpu{number:03}" for number in range(size))
    steps = tuple(StepProgress(f"step{number}", "stress", 1) for number in range(STEPS))
    run = Run(
        id=0,
        state="finished",
        target="all",
        nodes=nodes,
        suite="bench",
        suite_text="",
        fleet="SIMULATED",
        operator="bench",
        started_at=0,
        steps=steps,
    )
    run_id = store.runs.create(
        run, RunPlan(token="", hosts={}, config={}, hold=False, on_busy=False)
    )
    store.runs.set_gpus(
        run_id, {n: tuple(GpuIdentity(serial=f"SIM-{n}-{gpu}") for gpu in range(8)) for n in nodes}
    )
    for step in steps:
        results = [
            CheckResult(
                node=node,
                verdict=CheckVerdict.PASS,
                summary="simulated",
                metrics={"tflops": chance.gauss(660, 9)},
                gpu_metrics={gpu: {"tflops": chance.gauss(660, 9)} for gpu in range(8)},
                check=step.check,
                step=step.name,
            )
            for node in nodes
        ]
        least = Limit.share_of(0.4, 989, "datasheet", "H100 SXM")
        results = [
            each.judged_by(
                *(least.floor("tflops", m["tflops"], g) for g, m in each.gpu_metrics.items())
            )
            for each in against_peers(results, (), [PeerRule("tflops", "TFLOP/s", Component.GPU)])
        ]
        store.runs.add_results(run_id, step.name, results, ends_step=True)
    pairs = [Pair(*pair, chance.gauss(365, 5)) for pair in itertools.combinations(nodes, 2)]
    store.runs.add_pairs(run_id, steps[0].name, pairs)
    store.close()


def seconds_of(arguments: list[str], database: Path) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "gputui", "--db", str(database), "burnin", *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        databases = [Path(folder, f"{size}.db") for size in SIZES]
        for database, size in zip(databases, SIZES, strict=True):
            store_run(database, size)
        for name, arguments in COMMANDS.items():
            small, large = (seconds_of(arguments, database) for database in databases)
            times = f"{small:.1f} s at {SIZES[0]} nodes, {large:.1f} s at {SIZES[1]}"
            print(f"burnin {name}: {times}, a ratio of {large / small:.1f}")


if __name__ == "__main__":
    main()
