"""A lab with no processes, for judgements that only real GPUs could otherwise reach."""

import json
from dataclasses import dataclass
from typing import Any

from gputui.burnin.check import Probe
from gputui.burnin.judging import against_peers
from gputui.burnin.lab import Commands
from gputui.core.config import Config


@dataclass
class Call:
    key: str
    argv: list[str]
    nodes: list[str]
    env: dict[str, str]
    workload: str | None
    settings: dict[str, Any]


class ScriptedLab(Commands):
    def __init__(self, nodes, answer, probe=None, config=None, spares=()):
        super().__init__(python="python3")
        self.nodes, self.spares = list(nodes), list(spares)
        self.run_size = len(self.nodes) + len(self.spares)
        self.probes = dict.fromkeys([*nodes, *spares], probe or Probe(torch="2.13.0"))
        self.config = config or Config()
        self.token = "scripted"
        self.pairs, self.calls, self.fraction = [], [], None
        self._answer = answer
        self._keys = set()

    async def judge(self, check, **settings):
        results = against_peers(
            await check.run(self, check.settings(**settings)), [], check.peer_rules
        )
        for result in results:  # a report must never show a missed threshold beside a pass
            assert result.verdict != "pass" or all(each.met for each in result.thresholds or ())
        return results

    async def endpoint(self, key, node):
        return node, 29500

    async def distributed(self, key, ranks, name, settings, deadline_s):
        commands = {
            node: self.torchrun(name, settings, deadline_s, [f"--nproc-per-node={count}"])
            for node, count in ranks.items()
        }
        return await self.execute(key, commands, together=True)

    async def execute(self, key, commands, *, together=False):
        executions, nodes = {}, list(commands)
        for node, command in commands.items():
            assert (key, node) not in self._keys, "a key must name one execution on a node"
            self._keys.add((key, node))
            *_, module, last = ["", *command.argv]
            workload = (
                module.removeprefix("workloads.") if module.startswith("workloads.") else None
            )
            settings = json.loads(last) if workload else {}
            self.calls.append(
                Call(key, list(command.argv), nodes, dict(command.env), workload, settings)
            )
            executions[node] = self._answer(node, self.calls[-1])
        return executions

    def record_pairs(self, pairs):
        self.pairs += pairs

    def progress(self, fraction):
        self.fraction = fraction
