"""The real lab: runs each command once on its node, and stores the execution."""

import asyncio
import contextlib
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gputui.burnin.check import Command, Probe
from gputui.burnin.remote_steps import RemoteSteps
from gputui.burnin.rendezvous import own_address
from gputui.core.check_results import Execution, Pair
from gputui.core.config import Config
from gputui.node.wire import WORKLOADS
from gputui.store.runs import ExecutionKey, RunStore

# Long enough for the other commands to end by themselves and report their own errors.
_GRACE_S = 10.0
# Below the kernel's range of ephemeral ports.
_FIRST_PORT, _PORTS = 20_000, 10_000


@dataclass(kw_only=True)
class Commands:
    """Builds a lab's commands, for which only the node's Python need be known."""

    python: str

    def workload(
        self,
        name: str,
        settings: Mapping[str, Any],
        deadline_s: float,
        *,
        with_hardware: bool = False,
    ) -> Command:
        argv = [self.python, "-m", f"{WORKLOADS}.{name}", json.dumps(dict(settings))]
        return Command(argv, deadline_s, with_hardware=with_hardware)

    def torchrun(
        self, name: str, settings: Mapping[str, Any], deadline_s: float, options: Sequence[str]
    ) -> Command:
        python, *module = self.workload(name, settings, deadline_s).argv
        return Command([python, "-m", "torch.distributed.run", *options, *module], deadline_s)


@dataclass(kw_only=True)
class NodeLab(Commands):
    nodes: Sequence[str]
    spares: Sequence[str]
    run_size: int
    probes: Mapping[str, Probe]
    config: Config
    token: str
    stations: RemoteSteps
    store: RunStore
    run_id: int
    attempt: int
    step: str
    loads: bool
    #: The progress of each of the step's labs, by its first node. They share it.
    fractions: dict[str, float] = field(default_factory=dict)

    async def endpoint(self, key: str, node: str) -> tuple[str, int]:
        port = _FIRST_PORT + zlib.crc32(f"{self.token} {key} {node}".encode()) % _PORTS
        if template := self.config.checks.rendezvous_address:
            return template.replace("{node}", node), port
        address = own_address(self.probes[node].network) if self.run_size > 1 else None
        return address or await self.stations.address(node), port

    async def distributed(
        self,
        key: str,
        ranks: Mapping[str, int],
        name: str,
        settings: Mapping[str, Any],
        deadline_s: float,
    ) -> dict[str, Execution]:
        address, port = await self.endpoint(key, next(iter(ranks)))
        if len(ranks) == 1:
            address = "127.0.0.1"
        rendezvous = [f"--nnodes={len(ranks)}", f"--master-addr={address}", f"--master-port={port}"]
        commands = {
            node: self.torchrun(
                name,
                settings,
                deadline_s,
                [*rendezvous, f"--node-rank={place}", f"--nproc-per-node={count}"],
            )
            for place, (node, count) in enumerate(ranks.items())
        }
        return await self.execute(key, commands, together=True)

    async def execute(
        self, key: str, commands: Mapping[str, Command], *, together: bool = False
    ) -> dict[str, Execution]:
        async with asyncio.TaskGroup() as group:
            tasks = {n: group.create_task(self._execute(key, n, c)) for n, c in commands.items()}
            if together:
                await self._end_all_on_failure(key, tasks)
        return {node: task.result() for node, task in tasks.items()}

    def record_pairs(self, pairs: Sequence[Pair]) -> None:
        self.store.add_pairs(self.run_id, self.step, pairs)

    def progress(self, fraction: float) -> None:
        self.fractions[self.nodes[0]] = fraction
        self.store.update_step(self.run_id, self.step, fraction=min(self.fractions.values()))

    async def _execute(self, key: str, node: str, command: Command) -> Execution:
        stored_as = ExecutionKey(self.run_id, self.step, node, self.attempt, key)
        execution = await asyncio.to_thread(self.store.execution, stored_as)
        if execution is None:
            if (probe := self.probes.get(node)) and probe.device_gpus:
                gpus = {"GPUTUI_DEVICE_GPUS": ",".join(map(str, probe.device_gpus))}
                command = replace(command, env={**gpus, **command.env})
            execution = await self.stations.run(node, self._name(key), command, loads=self.loads)
            await asyncio.to_thread(self.store.add_execution, stored_as, execution)
        return execution

    async def _end_all_on_failure(
        self, key: str, tasks: Mapping[str, asyncio.Task[Execution]]
    ) -> None:
        pending = set(tasks.values())
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            if not all(task.result().ok for task in done):
                break
        while pending:
            _, pending = await asyncio.wait(pending, timeout=_GRACE_S)
            waiting = [node for node, task in tasks.items() if task in pending]
            with contextlib.suppress(TimeoutError):  # one that is unreachable must not hold this up
                async with asyncio.timeout(_GRACE_S):
                    await asyncio.gather(
                        *(self.stations.cancel(n, self._name(key)) for n in waiting)
                    )

    def _name(self, key: str) -> str:
        return f"{self.attempt}-{self.step}-{key}"
