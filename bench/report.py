"""Times `gputui report` on 9 and on 90 simulated days of 1,024 nodes."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from gputui.core.job_records import JobRecord, JobStatus
from gputui.core.text import DAY_S
from gputui.core.usage_records import ENTRIES, Entry, Label, Observed, Slice, Use
from gputui.store.records import JobInterval
from gputui.store.store import Store

NODES = [f"gpu{number:04}" for number in range(1024)]
USERS, JOBS_A_DAY, TIMED_JOBS = 200, 1000, 32
BAR_S, BAR_RATIO = 3, 10


def store_days(path: Path, days: int, now: float) -> None:
    store, began_at = Store(path), now - days * DAY_S
    labels = [Label(f"user{n}", f"account{n % 20}") for n in range(USERS)]
    named = [Entry(node, labels[n % USERS], Use.BUSY, 8) for n, node in enumerate(NODES)]
    gpus = dict.fromkeys(NODES, 8)
    store.usage.add([Observed(at, at + 1, gpus, named) for at in (began_at - 1, now)], began_at)
    # As the recorder leaves them: hours, and minutes for the last day.
    hours = [(at, 3600) for at in np.arange(began_at, now - DAY_S, 3600).tolist()]
    minutes = [(at, 60) for at in np.arange(now - DAY_S, now, 60).tolist()]
    chance = np.random.default_rng(0)
    with store.audited([]):
        for at, length_s in hours + minutes:
            store.usage.insert(Slice(at, at + length_s, _entries(chance, length_s)), length_s)
        store.job_records.insert(_jobs(days * JOBS_A_DAY, began_at, now), now)
        store.jobs.insert(
            JobInterval(str(n), f"job{n}", "user0", began_at, now, 64, "compute", 1, 0.1, 0, 0.02)
            for n in range(TIMED_JOBS)
        )
    store.close()


def _entries(chance: np.random.Generator, length_s: float) -> np.ndarray:
    """Each node is partly busy, partly idle and partly free."""
    entries = np.zeros(3 * len(NODES), ENTRIES)
    entries["node"] = np.arange(len(entries)) // 3 + 1
    entries["label"] = np.repeat(chance.integers(1, USERS + 1, len(NODES)), 3)
    entries["use"] = np.arange(len(entries)) % 3
    entries["gpu_s"] = 8 * length_s * chance.dirichlet([8, 1, 1], len(NODES)).ravel()
    return entries


def _jobs(count: int, began_at: float, now: float) -> list[JobRecord]:
    chance, jobs = random.Random(0), []
    for number in range(count):
        first, ended_at = chance.randrange(len(NODES) - 16), chance.uniform(began_at, now)
        nodes = tuple(NODES[first : first + chance.choice([1, 1, 2, 4, 16])])
        status = JobStatus.FAILED if chance.random() < 0.1 else JobStatus.COMPLETED
        user = f"user{chance.randrange(USERS)}"
        jobs.append(JobRecord(str(number), user, "a", nodes, status, ended_at - 9000, ended_at))
    return jobs


def seconds_of(database: Path, days: int) -> float:
    arguments = ["--db", str(database), "report", "--since", f"{days}d", "--format", "html"]
    began = time.perf_counter()
    page = subprocess.check_output([sys.executable, "-m", "gputui", *arguments], text=True)
    if f"{len(NODES) * 8 * days * 24:,} GPU-hours" not in page:
        sys.exit("The report's total is wrong.")
    return time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = {days: Path(folder, f"{days}.db") for days in (9, 90)}
        for days, path in paths.items():
            store_days(path, days, time.time())
        turns = [[seconds_of(path, days) for days, path in paths.items()] for _ in range(5)]
    short_s, long_s = map(statistics.median, zip(*turns, strict=True))
    print(f"SIMULATED use of {len(NODES):,} nodes. The whole command, median of 5:")
    print(f"  9 days: {short_s:.2f} s")
    print(f"  90 days: {long_s:.2f} s (bar {BAR_S} s)")
    print(f"  ratio: {long_s / short_s:.1f} (bar {BAR_RATIO})")
    sys.exit(long_s > BAR_S or long_s > BAR_RATIO * short_s)


if __name__ == "__main__":
    main()
