"""Starts a run's steps on its nodes, waits for them, and cleans up afterwards."""

import asyncio
import hashlib
import re
import sys
import time
from collections.abc import Collection
from typing import Any

from gputui.burnin.check import Command
from gputui.burnin.step_report import StepReport, execution_of, read_step_report
from gputui.core.check_results import Execution, RunPlan
from gputui.core.config import Config
from gputui.core.errors import GputuiError
from gputui.core.hostlist import THIS_HOST
from gputui.core.vendors import VENDORS
from gputui.fleet.link import backoff_s
from gputui.fleet.messages import SshSettings
from gputui.fleet.payload import DEFAULT_PYTHON
from gputui.fleet.problems import LinkError
from gputui.fleet.rpc import StepClient

#: A step keeps running when its connection drops, so the node gets this long to come back.
RECONNECT_WITHIN_S = 120.0
_FIRST_CONTACT_S = 3.0
_WAIT_S = 30
_SLACK_S = 60
_OVERDUE_S = 300
_ENVIRONMENT = {
    **{name: value for vendor in VENDORS.values() for name, value in vendor.check_env.items()},
    "PYTHONUNBUFFERED": "1",
}


class RemoteSteps:
    def __init__(self, plan: RunPlan, config: Config, ssh: SshSettings) -> None:
        self._plan = plan
        self._config = config
        self._client = StepClient(ssh, config.fleet.python)
        self._answered: set[str] = set()
        #: The unreachable nodes, and why. Requests to them fail at once, until `retry_node`.
        self.dead: dict[str, str] = {}

    @property
    def python(self) -> str:
        only_here = set(self._plan.hosts.values()) == {THIS_HOST}
        return self._config.fleet.check_python or (sys.executable if only_here else DEFAULT_PYTHON)

    async def address(self, node: str) -> str:
        """The node's address, as ssh resolves it."""
        host = self._plan.hosts[node]
        try:
            return (
                "127.0.0.1"
                if host == THIS_HOST
                else (await self._client.transport.routes.to(host)).hostname
            )
        except LinkError:
            return host

    async def run(self, node: str, step: str, command: Command, *, loads: bool) -> Execution:
        """Starts the step unless it was started before, and waits for its end."""
        checks = self._config.checks
        spec = {
            "argv": list(command.argv),
            "prefix": checks.prefix,
            "env": _ENVIRONMENT | checks.env | dict(command.env) | {"GPUTUI_NODE": node},
            "deadline_s": command.deadline_s,
            "refuse_busy": loads and not self._plan.on_busy,
            "guard_heat": loads,
            "with_hardware": command.with_hardware,
            "ignored_adapters": self._config.fleet.ignore_adapters,
        }
        report = StepReport(None)
        overdue_at = time.monotonic() + command.deadline_s + _OVERDUE_S
        while report.ended is None:
            if time.monotonic() > overdue_at:
                return Execution(ended="lost", detail="the node is stuck: it missed its deadline")
            report = await self._request(
                node, op="attend", step=_folder(step), spec=spec, wait_s=_WAIT_S
            )
        return execution_of(report, with_hardware=command.with_hardware)

    async def cancel(self, node: str, step: str) -> None:
        await self._request(node, op="cancel", step=_folder(step))

    async def reconnect_all(self, nodes: Collection[str]) -> None:
        """Contacts the nodes before a resume.

        If none answers, the problem is on this host, so it raises and keeps their work.
        """
        await asyncio.gather(*(self.cancel(node, "none") for node in nodes))
        if nodes and self.dead.keys() >= set(nodes):
            cause = next(iter(self.dead.values()))
            raise GputuiError(f"Every node is {cause}. Fix that, and resume it again.")
        self._answered.update(self.dead)
        self.dead.clear()

    async def retry_node(self, node: str) -> None:
        """Tries once more to reach a node that was marked unreachable."""
        if self.dead.pop(node, None):
            await self.cancel(node, "none")

    async def clean(self, node: str, owner: str = "") -> str | None:
        """Ends the run's processes on the node and removes its files, or says why it could not.

        `owner` is given if the run is another user's. Then it succeeds once their steps are over.
        """
        self.dead.pop(node, None)
        self._answered.discard(node)
        needs_idle_gpus = self._plan.hold and not self._plan.on_busy
        report = await self._request(node, op="clean", owner=owner, needs_idle_gpus=needs_idle_gpus)
        return None if report.ended == "cancelled" else report.detail

    def close(self) -> None:
        self._client.close()

    async def _request(self, node: str, **request: Any) -> StepReport:
        request |= {"work_dir": self._config.checks.work_dir, "run": f"{self._plan.token}-{node}"}
        failures, give_up_at = 0, 0.0
        while node not in self.dead:
            try:
                answer = await self._client.call(
                    self._plan.hosts[node], request, _WAIT_S + _SLACK_S
                )
            except LinkError as error:
                timeout_s = RECONNECT_WITHIN_S if node in self._answered else _FIRST_CONTACT_S
                give_up_at, failures = give_up_at or time.monotonic() + timeout_s, failures + 1
                if time.monotonic() > give_up_at or error.problem.stage not in (
                    "network",
                    "stream",
                ):
                    self._answered.discard(node)
                    self.dead[node] = f"unreachable: {error.problem.cause}"
                else:
                    await asyncio.sleep(backoff_s(min(failures, 5)))
            else:
                self._answered.add(node)
                return read_step_report(answer)
        return StepReport("unreachable", detail=self.dead[node])

    regain = reconnect_all  # its released name

    revive = retry_node  # its released name


def _folder(step: str) -> str:
    digest = hashlib.sha256(step.encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', step)[:60]}-{digest}"


# Released names.
Stations = RemoteSteps
PATIENCE_S = RECONNECT_WITHIN_S
