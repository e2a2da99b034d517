"""The pre-flight: asks the nodes what they have, and says which steps cannot complete there.

It runs before a run exists, so it drains nothing, stores nothing, and leaves nothing on a node.
"""

import asyncio
import contextlib
import dataclasses
import secrets
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gputui.burnin.check import Command, Obstacle, Probe, Setup
from gputui.burnin.devices import model_of
from gputui.burnin.judging import NoVerdictError
from gputui.burnin.lab import Commands
from gputui.burnin.preflight import (
    is_built_for_its_gpus,
    nothing_applies,
    obstacle,
    probe_command,
    read_probe,
    why_skipped,
)
from gputui.burnin.remote_steps import RemoteSteps
from gputui.burnin.suites import Step, Suite
from gputui.burnin.vendor_groups import VendorGroup, vendor_groups
from gputui.core import hostlist
from gputui.core.check_results import Execution, RunPlan
from gputui.core.config import Config
from gputui.core.text import counted
from gputui.core.vendors import VENDORS
from gputui.fleet.collector import raise_open_files_limit
from gputui.fleet.messages import SshSettings

_DEADLINE_S = 60
_ANSWER_WITHIN_S = 90
_ARRIVES_WITHIN_S = 2
_CLEAN_WITHIN_S = 15
_NO_SHARED_DIR = "lacks shared_dir"
_PROBLEMS_SHOWN = 12


@dataclass
class Answers:
    """What the nodes have. One set of answers serves any suite."""

    probes: dict[str, Probe] = field(default_factory=dict)
    without_shared_dir: list[str] = field(default_factory=list)
    #: Why the run could not use these nodes at all.
    failed: dict[str, str] = field(default_factory=dict)
    #: The nodes that took too long. The run waits longer, so they may do well.
    slow: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Problem:
    steps: tuple[str, ...]
    nodes: tuple[str, ...]
    cause: str
    #: If false, the steps can still pass.
    stops: bool


async def ask_nodes(
    hosts: Mapping[str, str],
    with_jobs: Collection[str],
    config: Config,
    ssh: SshSettings,
    *,
    torch: bool,
) -> Answers:
    """Probes every node. Where a job or a GPU process is running, torch is shown no GPU."""
    raise_open_files_limit()
    plan = RunPlan(
        token=secrets.token_hex(6), hosts=dict(hosts), config={}, hold=False, on_busy=False
    )
    remote, answers = RemoteSteps(plan, config, ssh), Answers()
    torch_probe = Commands(python=remote.python).workload("probe", {}, 0) if torch else None
    command = _command(torch_probe, config.checks.shared_dir)
    hidden = {name: value for v in VENDORS.values() for name, value in v.hide_gpus_env.items()}
    without_gpus = dataclasses.replace(command, env=hidden)

    async def probe(node: str) -> tuple[Execution, bool]:
        if node not in with_jobs:
            execution = await remote.run(node, "idle", command, loads=True)
            if execution.ended not in ("busy", "overheated"):
                return execution, False
        return await remote.run(node, "in-use", without_gpus, loads=False), True

    async def ask(node: str) -> None:
        probing = asyncio.create_task(probe(node))
        try:
            _note(answers, node, *await asyncio.wait_for(asyncio.shield(probing), _ANSWER_WITHIN_S))
        except TimeoutError:
            answers.slow.append(node)
        finally:
            # A request that is on its way must arrive first, or it would undo the clean-up.
            await asyncio.wait([probing], timeout=_ARRIVES_WITHIN_S)
            probing.cancel()
            if node not in remote.dead:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(remote.clean(node), _CLEAN_WITHIN_S)

    with contextlib.closing(remote):
        async with asyncio.TaskGroup() as group:
            for node in hosts:
                group.create_task(ask(node))
    return answers


def _command(torch_probe: Command | None, shared_dir: str | None) -> Command:
    command = probe_command(torch_probe)
    *shell, script = command.argv
    if shared_dir:
        folder = shlex.quote(shared_dir)
        script = f"test -d {folder} && test -w {folder} || echo {_NO_SHARED_DIR}; {script}"
    return dataclasses.replace(command, argv=[*shell, script], deadline_s=_DEADLINE_S)


def _note(answers: Answers, node: str, execution: Execution, in_use: bool) -> None:
    probe = read_probe(execution)
    if execution.ended == "deadline":
        answers.slow.append(node)
    elif isinstance(probe, NoVerdictError):
        answers.failed[node] = str(probe)
    else:
        if in_use and probe.torch and is_built_for_its_gpus(probe):
            models = tuple(model_of(gpu) or "GPU" for gpu in probe.hardware.gpus)
            probe = replace(probe, cuda_devices=models, device_gpus=())
        answers.probes[node] = probe
        if _NO_SHARED_DIR in execution.output.splitlines():
            answers.without_shared_dir.append(node)


def problems(suite: Suite, answers: Answers, config: Config) -> list[Problem]:
    """One for each cause and set of nodes. Those that stop a step come first."""
    steps_of: dict[tuple[tuple[str, ...], str, bool], list[str]] = {}
    for step in suite.steps:
        nodes_of: dict[tuple[str, bool], list[str]] = {}
        for each in _obstacles(suite, step, answers, config):
            nodes_of.setdefault((each.cause, each.stops), []).extend(each.nodes)
        for (cause, stops), nodes in nodes_of.items():
            if ordered := tuple(sorted(nodes, key=hostlist.natural_key)):
                steps_of.setdefault((ordered, cause, stops), []).append(step.name)
    found = [Problem(tuple(steps), *rest) for rest, steps in steps_of.items()]
    return sorted(found, key=lambda problem: (not problem.stops, -len(problem.nodes)))


def _obstacles(suite: Suite, step: Step, answers: Answers, config: Config) -> Iterator[Obstacle]:
    yield from (Obstacle([node], cause) for node, cause in answers.failed.items())
    slow = f"not checked, with no answer in {_DEADLINE_S} s: is torch or shared_dir on a slow disk?"
    yield Obstacle(answers.slow, slow, stops=False)
    able = {}
    for node, probe in answers.probes.items():
        if why := why_skipped(step.check, probe):
            stops = nothing_applies((each.check for each in suite.steps), probe)
            yield Obstacle([node], why, stops)
        elif cause := obstacle(step.check, probe, config.fleet.gpus_per_node or 0):
            yield Obstacle([node], str(cause))
        else:
            able[node] = probe
    if step.check.needs_torch and step.check.needs_gpus:
        on_cpu = [node for node, probe in able.items() if not probe.cuda_devices]
        yield Obstacle(on_cpu, "there is no GPU, so only the CPU is tested", stops=False)
    if not (able and step.check.obstacles):
        return
    size = len(answers.probes) + len(answers.failed) + len(answers.slow)
    groups = [VendorGroup(list(able), size)]
    if not step.check.mixes_vendors:
        groups = vendor_groups(able, answers.probes, size)
    for nodes, run_size in groups:
        own = {node: able[node] for node in nodes}
        setup = Setup(own, config, run_size, answers.without_shared_dir)
        try:
            yield from step.check.obstacles(setup, step.settings)
        except Exception as error:  # a plug-in can raise anything
            yield Obstacle(nodes, f"its pre-flight crashed: {error!r}"[:300], stops=False)


def described(suite: Suite, found: list[Problem]) -> list[tuple[str, bool]]:
    """The lines that the command and the dialog show, and whether each is of a stopped step."""
    stopping = [problem for problem in found if problem.stops]
    if stopping:
        steps = {step for problem in stopping for step in problem.steps}
        nodes = {node for problem in stopping for node in problem.nodes}
        heading = (
            f"{len(steps)} of {counted(len(suite.steps), 'step')} cannot complete, "
            f"so {counted(len(nodes), 'node')} cannot pass."
        )
    else:
        heading = "nothing was found that stops a step."
    lines = [(f"Pre-flight: {heading}", bool(stopping))]
    for problem in found[:_PROBLEMS_SHOWN]:
        every = len(problem.steps) == len(suite.steps) > 1
        names = "every step" if every else ", ".join(problem.steps)
        where = f"{names} on {hostlist.compress(problem.nodes)}"
        lines.append(
            (f"  {'✖' if problem.stops else 'Note:'} {where}: {problem.cause}", problem.stops)
        )
    if more := len(found[_PROBLEMS_SHOWN:]):
        lines.append((f"  and {more:,} more: `burnin start --dry-run --json` lists all.", False))
    return lines
