"""Tries what checks and recoveries will need: torch, dcgmi, shared_dir and their commands.

It only looks at the commands that reset and reboot. It never runs them.
"""

import asyncio
import contextlib
import secrets
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from gputui.actions.reboot import why_no_reboot
from gputui.actions.site import Site
from gputui.burnin.check import Command, Probe
from gputui.burnin.judging import failure_message
from gputui.burnin.lab import Commands
from gputui.burnin.preflight import (
    is_built_for_its_gpus,
    probe_command,
    read_probe,
    why_gpus_unusable,
)
from gputui.burnin.remote_steps import RemoteSteps
from gputui.core.check_results import Execution, RunPlan
from gputui.core.config import CheckSettings, Config
from gputui.core.errors import GputuiError
from gputui.core.text import clean, counted
from gputui.diagnosis.node import Node
from gputui.fleet.schedulers.protocol import Rebooter
from gputui.fleet.schedulers.runner import CommandRunner
from gputui.monitoring.doctor_step import DoctorStep, Verdict

#: Importing torch on every node of a large fleet would take long, and load its file system.
MOST_NODES = 16
_DEADLINE_S = 30
_MISSING, _REFUSED = 10, 11
_SUDO_OPTIONS_WITH_VALUE = {"-u", "-g", "-p", "-C", "-D", "-R", "-T", "-r", "-t", "--user"}
_SUDO_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NEEDS_FOLDER = "The checks storage, reshard and coldstart need a folder that every node can write."
_SET_RESET = (
    "Set reset_command or reset_commands under [recovery], or allow it in sudoers with NOPASSWD."
)

NodeSteps = list[tuple[str, DoctorStep]]


async def try_nodes(site: Site, hosts: Mapping[str, str], nodes: Sequence[Node]) -> NodeSteps:
    """Each step with its node. A paused node is left alone: a step would open its NVML."""
    able = [node for node in nodes if node.live and not node.pause]
    count = min(len(able), MOST_NODES)
    tried = [able[place * len(able) // count] for place in range(count)]
    config = site.config
    plan = RunPlan(
        token=f"doctor-{secrets.token_hex(6)}",
        hosts=dict(hosts),
        config={},
        hold=False,
        on_busy=True,
    )
    # A reset runs outside the checks' container.
    bare = CheckSettings.model_construct(work_dir=config.checks.work_dir)
    with (
        contextlib.closing(RemoteSteps(plan, config, site.ssh)) as in_checks,
        contextlib.closing(
            RemoteSteps(plan, config.model_copy(update={"checks": bare}), site.ssh)
        ) as outside,
    ):
        try:
            found = await asyncio.gather(*(_try(site, in_checks, outside, n) for n in tried))
            steps = [(n.name, step) for n, its in zip(tried, found, strict=True) for step in its]
            if not site.read_only:
                steps = await _with_sharing_tried(steps, config, in_checks, plan.token)
        finally:
            await asyncio.gather(*(in_checks.clean(node.name) for node in tried))
    if len(tried) < len(able):
        detail = f"torch, dcgmi, shared_dir and reset were tried on {count} of {len(able):,} nodes"
        steps.append(("", DoctorStep("checks", "note", detail, "Name others with -w.")))
    return steps


async def try_reboot(site: Site) -> DoctorStep:
    command, scheduler = site.config.recovery.reboot_command, site.scheduler
    verdict = _verdict(bool(command) or site.config.auto.mode == "recover")
    if why_not := await why_no_reboot(site):
        return DoctorStep("reboot", verdict, "no node can be rebooted", why_not)
    try:
        if not command:
            assert isinstance(scheduler, Rebooter)
            program = (await scheduler.reboot_settings()).program
            return DoctorStep("reboot", "ok", f"Slurm's RebootProgram is {program}")
        nodes = site.config.fleet.nodes or list(await site.hosts())
        runner = CommandRunner("sudo", "Check PATH.", "Try `sudo -n -l`.", None, _DEADLINE_S)
        status, output, _ = await runner.run("sh", "-c", _lookup_script([*command, nodes[0]]))
    except GputuiError as error:
        return DoctorStep("reboot", verdict, str(error))
    fix = "Check reboot_command under [recovery], and sudoers if it uses sudo."
    return _command_step("reboot", command, status, output.decode(errors="replace"), verdict, fix)


def _verdict(is_asked_for: bool) -> Verdict:
    """What the config asks for must work. What it does not ask for may be missing."""
    return "broken" if is_asked_for else "note"


async def _try(
    site: Site, in_checks: RemoteSteps, outside: RemoteSteps, node: Node
) -> list[DoctorStep]:
    config = site.config
    torch = Commands(python=in_checks.python).workload("probe", {}, 0)
    execution, shared_dir, reset = await asyncio.gather(
        in_checks.run(node.name, "probe", probe_command(torch), loads=False),
        _shared_dir(in_checks, node.name, config),
        _reset(outside, node, config),
    )
    if isinstance(probe := read_probe(execution), Probe):
        return [*_software(probe, config), shared_dir, reset]
    fix = "Check prefix and work_dir under [checks]."
    return [DoctorStep("checks", _verdict(bool(config.checks.prefix)), str(probe), fix), reset]


async def _reset(steps: RemoteSteps, node: Node, config: Config) -> DoctorStep:
    settings, vendor = config.recovery, node.vendor
    command = settings.reset_command_for(vendor)
    gpu = vendor.reset.every_gpu or next((gpu.uuid for gpu in node.gpus if gpu.uuid), "0")
    looked = await _shell(steps, node.name, "reset-lookup", _lookup_script([*command, gpu]))
    is_set = vendor.name in settings.reset_commands or (
        "reset_command" in settings.model_fields_set and command == settings.reset_command
    )
    verdict, said = (
        _verdict(is_set or config.auto.mode == "recover"),
        looked.detail or looked.output,
    )
    return _command_step("reset", command, looked.status, said, verdict, _SET_RESET)


def _software(probe: Probe, config: Config) -> Iterator[DoctorStep]:
    verdict = _verdict(bool(config.fleet.check_python or config.checks.prefix))
    fix = "Most checks need it. Set check_python under [fleet], or prefix under [checks]."
    shown, usable, vendor = len(probe.hardware.gpus), probe.usable_gpus, probe.vendor
    if probe.torch is None:
        yield DoctorStep("torch", verdict, f"it does not import: {clean(probe.torch_error)}", fix)
    elif None in probe.device_gpus:
        yield DoctorStep("torch", verdict, clean(why_gpus_unusable(probe) or ""))
    elif usable < shown:
        detail = f"torch {clean(probe.torch)} can use {usable} of {counted(shown, 'GPU')}"
        if is_built_for_its_gpus(probe):
            fix = f"Check that it suits the driver, and that {vendor.gpu_access}."
        else:
            fix = f"A build for {vendor.torch_runtime} is needed. {fix}"
        yield DoctorStep("torch", verdict, detail, fix)
    else:
        yield DoctorStep("torch", "ok", f"{clean(probe.torch)}, with {counted(usable, 'GPU')}")
    if "dcgm" in vendor.skipped_checks:
        yield DoctorStep("dcgmi", "ok", f"not needed: the check dcgm skips {vendor.title} GPUs")
    elif "dcgmi" in probe.programs:
        yield DoctorStep("dcgmi", "ok", "on the checks' PATH")
    else:
        fix = "The check dcgm needs it. Install DCGM, or use a suite without that check."
        yield DoctorStep("dcgmi", "note", "not on the checks' PATH", fix)


async def _shared_dir(steps: RemoteSteps, node: str, config: Config) -> DoctorStep:
    if (folder := config.checks.shared_dir) is None:
        return DoctorStep("shared_dir", "note", "not set under [checks]", _NEEDS_FOLDER)
    path = shlex.quote(folder)
    script = f"test -d {path} || exit {_MISSING}; test -w {path} || exit {_REFUSED}"
    looked = await _shell(steps, node, "shared-dir", script)
    if looked.ok:
        return DoctorStep("shared_dir", "ok", f"{folder} can be written")
    reasons: dict[int | None, str] = {_MISSING: "is not a folder", _REFUSED: "cannot be written"}
    why = reasons.get(looked.status) or f"gave no answer: {looked.detail}"
    return DoctorStep("shared_dir", "broken", f"{folder} {why}", _NEEDS_FOLDER)


async def _with_sharing_tried(
    found: NodeSteps, config: Config, steps: RemoteSteps, token: str
) -> NodeSteps:
    """One node writes an empty file, and the others look for it."""
    writable = [name for name, step in found if step[:2] == ("shared_dir", "ok")]
    if len(writable) < 2:
        return found
    (first, *others), folder = writable, config.checks.shared_dir
    file = shlex.quote(f"{folder}/.gputui-{token}")
    changes = {}
    try:
        if (written := await _shell(steps, first, "write", f"touch -- {file}")).ok:
            # Listing the folder makes NFS look past its cache.
            script = f"ls -- {shlex.quote(str(folder))} >/dev/null; test -e {file}"
            seen = await asyncio.gather(*(_shell(steps, name, "read", script) for name in others))
            unseen = [name for name, each in zip(others, seen, strict=True) if not each.ok]
            changes = dict.fromkeys(unseen, f"is not shared: a file from {first} is not there")
        else:
            changes = {first: f"cannot be written: {failure_message(written)}"}
    finally:
        await _shell(steps, first, "remove", f"rm -f -- {file}")
    return [
        (name, DoctorStep("shared_dir", "broken", f"{folder} {changes[name]}", _NEEDS_FOLDER))
        if step.link == "shared_dir" and name in changes
        else (name, step)
        for name, step in found
    ]


async def _shell(steps: RemoteSteps, node: str, name: str, script: str) -> Execution:
    return await steps.run(node, name, Command(["sh", "-c", script], _DEADLINE_S), loads=False)


def _lookup_script(command: Sequence[str]) -> str:
    """Finds the program. With sudo, it asks `sudo -l`, which only says what would be allowed."""

    def find(program: str, path: str = "$PATH") -> str:
        name = shlex.quote(program)
        # For a program that the shell also has built in, `command -v` gives the bare name.
        runs = '{ test -x "$p" || test "${p##*/}" = "$p"; }'
        found = f'p=$(PATH="{path}"; command -v -- {name}) && {runs}'
        return f"{found} || {{ echo {name}; exit {_MISSING}; }}"

    first, *rest = command
    if not _is_sudo(command):
        return find(first)
    ask = f"{shlex.join([first, '-n', '-l', *rest])} 2>&1 || exit {_REFUSED}"
    program = _program_after_options(rest)
    # A whole path is left to sudo: this user may not be able to see it.
    named = [find(program, f"$PATH:{_SUDO_PATH}")] * ("/" not in program)
    return "; ".join([find(first), *named, ask])


def _is_sudo(command: Sequence[str]) -> bool:
    return PurePosixPath(command[0]).name == "sudo"


def _program_after_options(arguments: Sequence[str]) -> str:
    for before, word in zip(["", *arguments], arguments, strict=False):
        if not (word.startswith("-") or "=" in word or before in _SUDO_OPTIONS_WITH_VALUE):
            return word
    return ""


def _command_step(
    link: str, command: Sequence[str], status: int | None, output: str, verdict: Verdict, fix: str
) -> DoctorStep:
    shown, said = shlex.join(command), clean(output.strip().rpartition("\n")[2], 200)
    if status == 0:
        how = "sudo allows" if _is_sudo(command) else "found"
        return DoctorStep(link, "ok", f"{how} `{shown}`, which was not run")
    reasons: dict[int | None, str] = {
        _MISSING: f"{said} is missing, or not executable",
        _REFUSED: "sudo does not allow it" + f" ({said})" * bool(said),
    }
    why = reasons.get(status, f"it could not be looked up ({said})")
    return DoctorStep(link, verdict, f"`{shown}`: {why}", fix)
