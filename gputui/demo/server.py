"""The demo's SSH server. It runs no command: it answers gputui's own two from in here.

Run as `server.py FOLDER SIZE LISTENING_FD AMD_NODES`. It ends with its stdin, and removes the
folder.
"""

import asyncio
import contextlib
import gc
import json
import os
import shutil
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

from gputui.fleet import payload  # ahead of asyncssh, whose warnings that package silences

# isort: split
import asyncssh
import msgspec
import uvloop

from gputui.core.telemetry import Timings
from gputui.demo import fixes
from gputui.demo.builds import simulated_node
from gputui.demo.hardware import TIMINGS_DIR
from gputui.demo.nvml import simulated_agent
from gputui.demo.scenario import GPUS, NodePlan, plan_amd_nodes, plan_fleet
from gputui.demo.slurm import BOOT_S
from gputui.demo.steps import SimulatedSteps
from gputui.fleet.collector import raise_open_files_limit
from gputui.fleet.ssh.packets import log_no_packets, send_no_empty_packets
from gputui.node.bundling import Bundler
from gputui.node.wire import MARKER, PAUSE, RUN, interval_in, until_next_tick_s

Process = asyncssh.SSHServerProcess[bytes]
Request = dict[str, Any]

# One process can run only so many agents. Past this, a job's healthy nodes copy one another.
_UNIQUE_UP_TO = 64
_TWINS_PER_JOB = 4
_TIMINGS = msgspec.json.Decoder(Timings)
_ROLES = {payload.remote_command(None, role): role for role in ("agent", "steps")}


class _Source:
    """One real agent on one simulated node, shared by each session that shows this node."""

    def __init__(self, plan: NodePlan, root: Path, paused: bool, request: Request) -> None:
        self._plan, timings_every = plan, request["timings_every"]
        self._bundler = Bundler(request["bundle_ticks"])
        self._paused, self._timings_every = paused, timings_every
        self._hardware = simulated_node(plan, root)
        self._agent = simulated_agent(self._hardware, TIMINGS_DIR, timings_every)
        self._reports: dict[bytes | str, bytes] = {}
        self.listeners: dict[Process, NodePlan] = {}

    def join(self, process: Process, node: NodePlan) -> None:
        self.listeners[process] = node
        self._send(process, b"".join(self._reports.values()), self._reports.get("timings"))

    def restart(self, elapsed_s: float) -> None:
        """Makes the hardware anew, after its plan has changed."""
        self._agent.close()
        shutil.rmtree(self._hardware.root)
        self._hardware = simulated_node(self._plan, self._hardware.root)
        self._hardware.advance(elapsed_s)
        for gpu in self._hardware.gpus:
            gpu.xids.clear()  # they have been reported
        self._agent = simulated_agent(self._hardware, TIMINGS_DIR, self._timings_every)
        self._reports = {}

    def sample(self, elapsed_s: float, interval_s: float) -> bytes:
        self._hardware.advance(elapsed_s)
        return self._bundler.to_send(self._agent.tick(self._paused, packed=True), interval_s)

    def broadcast(self, lines: bytes) -> None:
        reports = {
            line if kind == "kernel" else kind: line + b"\n"
            for line in lines.split(b"\n")
            if line.startswith(b"{") and (kind := json.loads(line)["type"]) != "xids"
        }
        self._reports |= reports
        for process in self.listeners:
            self._send(process, lines, reports.get("timings"))

    def _send(self, process: Process, lines: bytes, timings: bytes | None) -> None:
        """Sends the lines as the listener's own: under its node's name, and with its own ranks."""
        node = self.listeners[process]
        if timings and (place := node.place) and (own := self._plan.place):
            shift = place.first_rank - own.first_rank
            lines = lines.replace(timings, _rewrite_ranks(timings, shift, place.job.user))
        with contextlib.suppress(BrokenPipeError):
            process.stdout.write(lines.replace(self._plan.name.encode(), node.name.encode()))


def _rewrite_ranks(line: bytes, shift: int, user: str) -> bytes:
    """Sets the ranks and the user: simulated users have no accounts here to own their files."""
    ranks = (
        msgspec.structs.replace(timings, rank=timings.rank + shift, user=user)
        for timings in _TIMINGS.decode(line).ranks
    )
    return msgspec.json.encode(Timings(tuple(ranks))) + b"\n"


def _twin_key(plan: NodePlan, index: int) -> object:
    """Nodes with the same key share an agent. Rank 0 saves the checkpoints, so its node differs."""
    place = plan.place
    work = place and tuple(map(place.work_of, range(GPUS)))
    return place and (place.job.id, place.first_rank == 0, work), index % _TWINS_PER_JOB


class _Fleet:
    def __init__(self, folder: Path, size: int, amd_nodes: int) -> None:
        self._folder = folder
        self._began = time.monotonic()
        self._interval_s = 1.0
        self._sources: dict[tuple[str, bool], _Source] = {}
        self._slurm_changed_at = 0
        self._boots_at: dict[str, float] = {}
        self._steps = SimulatedSteps(folder, self._began)
        self._plans = {plan.name: plan for plan in plan_fleet(size)}
        twins: dict[object, NodePlan] = {}
        self._shown_as = {
            plan.name: plan
            if plan.faults or size <= _UNIQUE_UP_TO
            else twins.setdefault(_twin_key(plan, index), plan)
            for index, plan in enumerate(self._plans.values())
        }
        for plan in plan_amd_nodes(amd_nodes):
            self._plans[plan.name] = self._shown_as[plan.name] = plan

    async def serve(self, process: Process) -> None:
        name = process.get_extra_info("username")
        if process.command not in _ROLES or name not in self._plans:
            process.stderr.write(b"This node is simulated: it has no shell.\r\n")
            process.exit(1)
            return
        self._follow_slurm()
        await asyncio.sleep(max(0, self._boots_at.get(name, 0) - time.time()))
        with contextlib.suppress(asyncio.IncompleteReadError, asyncssh.Error, OSError, ValueError):
            await process.stdin.readexactly(int(await process.stdin.readline()))
            request = json.loads(await process.stdin.readline())
            process.stdout.write(MARKER)
            if _ROLES[str(process.command)] == "steps":
                answer = await self._steps.answer(self._plans[name], request)
                if request["op"] == "reset":
                    self._restart(self._plans[name])
                process.stdout.write(json.dumps(answer).encode())
            else:
                paused = request["paused"]
                while (paused := await self._stream(process, name, paused, request)) is not None:
                    pass
        process.exit(0)

    async def keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(until_next_tick_s(self._interval_s))
            self._follow_slurm()
            for source in [source for source in self._sources.values() if source.listeners]:
                if lines := source.sample(time.monotonic() - self._began, self._interval_s):
                    source.broadcast(lines)
                await asyncio.sleep(0)

    def _follow_slurm(self) -> None:
        """Ends the jobs that it has requeued, and reboots the nodes that it was asked to."""
        state = self._folder / "slurm.json"
        if (changed_at := state.stat().st_mtime_ns) == self._slurm_changed_at:
            return
        self._slurm_changed_at, cluster = changed_at, json.loads(state.read_text())
        running = {job["JobID"] for job in cluster["squeue"]}
        for plan in self._plans.values():
            if plan.job and plan.job.id not in running:
                fixes.end_job(plan)
                self._restart(plan)
        for name, times in cluster["reboots"].items():
            if len(times) > self._plans[name].reboots:
                self._reboot(name, times[-1] + BOOT_S)

    def _restart(self, plan: NodePlan) -> None:
        for paused in (False, True):
            if source := self._sources.get((plan.boot_id, paused)):
                source.restart(time.monotonic() - self._began)

    def _reboot(self, name: str, up_at: float) -> None:
        plan = fixes.rebooted(self._plans[name], time.monotonic() - self._began)
        self._plans[name] = self._shown_as[name] = plan
        self._boots_at[name] = up_at
        for source in self._sources.values():
            for process in [each for each, node in source.listeners.items() if node.name == name]:
                process.get_extra_info("connection").abort()

    async def _stream(
        self, process: Process, name: str, paused: bool, request: Request
    ) -> bool | None:
        """Streams until a pause or resume command, which it returns, or until the session ends."""
        plan = self._shown_as[name]
        if (plan.boot_id, paused) not in self._sources:
            root = self._folder / "nodes" / f"{plan.boot_id}{'-paused' * paused}"
            self._sources[plan.boot_id, paused] = _Source(plan, root, paused, request)
        source = self._sources[plan.boot_id, paused]
        source.join(process, self._plans[name])
        try:
            while command := await process.stdin.readline():
                self._interval_s = interval_in(command, self._interval_s)
                if command == (RUN if paused else PAUSE):
                    return not paused
            return None
        finally:
            del source.listeners[process]


class _LikeOpenSsh(asyncssh.SSHServer):
    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        send_no_empty_packets(conn)
        conn.reload_config = _keep_options  # type: ignore[method-assign]


async def _keep_options() -> None:
    """asyncssh would read its keys and options again at each login."""


async def _serve(folder: Path, size: int, listening_fd: int, amd_nodes: int) -> None:
    fleet = _Fleet(folder, size, amd_nodes)
    await asyncssh.listen(
        sock=socket.socket(fileno=listening_fd),
        server_factory=_LikeOpenSsh,
        backlog=1024,
        config=None,
        server_host_keys=[folder / "host_key"],
        authorized_client_keys=str(folder / "client_key.pub"),
        process_factory=fleet.serve,
        encoding=None,
        line_editor=False,
        agent_forwarding=False,
        gss_host=None,
    )
    await fleet.keep_sampling()


def _end_with_stdin(folder: Path) -> None:
    os.read(0, 1)
    for _ in range(3):  # a tick may write a file behind the first pass
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    raise_open_files_limit()
    log_no_packets()
    gc.freeze()
    gc.set_threshold(20_000)
    os.nice(10)  # real nodes would not take the bastion's cores from it
    threading.Thread(target=_end_with_stdin, args=[Path(sys.argv[1])]).start()
    uvloop.run(_serve(Path(sys.argv[1]), *map(int, sys.argv[2:])))
