"""Tests each step from here to the GPUs and the scheduler, and says how to fix a broken one."""

import asyncio
import shutil
import socket
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gputui.actions.site import Site
from gputui.core import hostlist
from gputui.core.config import site_file
from gputui.core.coverage import summary
from gputui.core.errors import GputuiError
from gputui.core.model import Component, SchedulerNode
from gputui.core.text import DAY_S, counted, duration
from gputui.diagnosis.node import Node
from gputui.diagnosis.rules import gpus, notices, reachability
from gputui.fleet.schedulers.protocol import (
    MayHaveBlindSpots,
    NotConfiguredError,
    RackSource,
    SchedulerError,
    gpu_nodes,
    lists_every_job,
)
from gputui.fleet.ssh.advice import why_ssh_is_needed, why_ssh_is_used
from gputui.monitoring import storage_check, tools_check, unit_check
from gputui.monitoring.doctor_step import DoctorStep, Verdict
from gputui.monitoring.monitor import Monitor
from gputui.monitoring.sharing import access, client
from gputui.monitoring.writers.coverage import is_known_dead

__all__ = ["DoctorStep", "Step", "Verdict", "examine"]

_GAPS_WITHIN_DAYS = 7
_LINK_OF_STAGE = {"python": "python", "stream": "agent", "host-key": "host key"}
_READINGS = {
    "ecc_uncorrected": "error counts",
    "remapped_rows": "bad pages",
    "gpu_links_up": "the links between GPUs",
}
_ORDER = (
    "ssh",
    "transport",
    "host key",
    "python",
    "agent",
    "nvml",
    "kernel log",
    "infiniband",
    "checks",
    "torch",
    "dcgmi",
    "shared_dir",
    "reset",
    "scheduler",
)


async def examine(place: Site, config_files: Sequence[Path]) -> list[DoctorStep]:
    site = place  # the parameter keeps its released name
    files = ", ".join(map(str, config_files)) or "none; the defaults apply"
    database = await asyncio.to_thread(_database, site)
    steps = [DoctorStep("config", "ok", files), database]
    if database.verdict != "broken":
        steps += await asyncio.to_thread(_storage, site, time.time())
        steps += await asyncio.to_thread(_recording, site, time.time())
        steps += await _socket(site, any(s[:2] == ("recorder", "ok") for s in steps))
        steps += await asyncio.to_thread(_unit, site, time.time())
    steps += [*await _nodes(site, database), *(of_scheduler := await _scheduler(site))]
    if site.scheduler is None or of_scheduler[0].verdict == "ok":  # or that one line says it all
        steps.append(await tools_check.try_reboot(site))
    return steps


def _database(site: Site) -> DoctorStep:
    try:
        site.store.check_writable()
    except GputuiError as error:
        return DoctorStep("database", "broken", str(error))
    detail = f"{site.database_path} ({site.store.journal_mode} journal)"
    if site.config.store.path is not None:
        return DoctorStep("database", "ok", detail)
    fix = f"To share pauses and the audit log with a team, set `path` in [store] of {site_file()}."
    return DoctorStep("database", "note", f"{detail} is not shared", fix)


def _storage(site: Site, now: float) -> list[DoctorStep]:
    sizes, free = site.store.sizes, shutil.disk_usage(site.database_path).free
    size, growth = sizes.now(), sizes.growth(now)
    detail = storage_check.described(size, sizes.by_table(), growth, free)
    steps = [DoctorStep("storage", "ok", detail)]
    if warning := storage_check.warning(size, growth, free):
        fix = (
            "On a full disk nothing can be drained. Free some space, move the database, "
            "or lower the `_days` settings under [store]."
        )
        steps.append(DoctorStep("storage", "note", warning, fix))
    return steps


def _recording(site: Site, now: float) -> list[DoctorStep]:
    coverage = site.store.coverage
    steps = [
        DoctorStep(
            "recorder",
            "ok",
            f"process {process.pid} of {process.operator} on {process.host}, "
            f"up {duration(now - process.began_at)}, last seen {duration(now - seen_at)} ago",
        )
        for process, seen_at in coverage.recorders(now).items()
        if not is_known_dead(process)
    ]
    if not steps:
        fix = "Run `gputui record` as a service, or history has a gap whenever no UI is open."
        steps.append(DoctorStep("recorder", "note", "not running", fix))
    if gaps := coverage.gaps(now - _GAPS_WITHIN_DAYS * DAY_S, now):
        steps.append(
            DoctorStep("recorder", "note", f"in {_GAPS_WITHIN_DAYS} days, {summary(gaps)}")
        )
    return steps


async def _socket(site: Site, is_recorded: bool) -> list[DoctorStep]:
    if not is_recorded:
        return []
    path = access.socket_path(site.database_path)
    if reason := await client.why_not(site):
        fix = (
            "Each UI runs agents of its own. Work on the recorder's host, with its "
            "release and config, in the database's group. See its log too."
        )
        return [DoctorStep("socket", "note", f"{path}: {reason}", fix)]
    return [DoctorStep("socket", "ok", f"UIs and commands attach to the recorder at {path}")]


def _unit(site: Site, now: float) -> list[DoctorStep]:
    auto = site.config.auto
    if auto.mode == "off" and auto.idle_check_days is None:
        return []
    acts = auto.mode != "dry-run" or auto.idle_check_days is not None
    verdict: Verdict = "broken" if acts else "note"
    fix = (
        f"Copy fixtures/gputui-record-auto.conf into /etc/systemd/system/{unit_check.UNIT}.d/, "
        "and run `systemctl daemon-reload` and `systemctl restart gputui-record`."
    )
    if (unit := unit_check.properties()) is None:
        fix_there = "Run `gputui doctor` on the recorder's host."
        steps = [DoctorStep("unit", "note", f"systemd has no {unit_check.UNIT} here", fix_there)]
    elif problems := unit_check.problems(unit):
        steps = [DoctorStep("unit", verdict, f"{unit_check.UNIT} {'; '.join(problems)}", fix)]
    else:
        steps = [DoctorStep("unit", "ok", f"{unit_check.UNIT} allows sudo, and runs outlive it")]
    return steps + [
        DoctorStep("unit", verdict, f"the recorder, process {each.pid}, cannot use sudo", fix)
        for each in site.store.coverage.recorders(now)
        if each.host == socket.gethostname() and unit_check.cannot_use_sudo(each.pid)
    ]


async def _nodes(site: Site, database: DoctorStep) -> list[DoctorStep]:
    if database.verdict == "broken":  # it holds the pauses, and no agent may start without them
        return [DoctorStep("nodes", "note", "not tried", "Fix the database first.")]
    try:
        hosts = await site.hosts()
    except GputuiError as error:
        return [DoctorStep("nodes", "broken", str(error))]
    if set(hosts.values()) != {hostlist.THIS_HOST} and not shutil.which("ssh"):
        return [
            DoctorStep("ssh", "broken", "ssh is not installed here", "Install the OpenSSH client.")
        ]
    async with Monitor(site, hosts).running() as monitor:
        await monitor.watch(0)
    scheduler_answers = any(node.scheduled for node in monitor.nodes)
    alike = defaultdict(list)
    for node in monitor.nodes:
        for step in _chain(node, hosts[node.name]):
            alike[step].append(node.name)
        if scheduler_answers and node.scheduled is None:
            fix = "It cannot be drained. Name it as the scheduler does."
            alike[DoctorStep("scheduler", "note", "the scheduler lists no such node", fix)].append(
                node.name
            )
    for name, step in await tools_check.try_nodes(site, hosts, monitor.nodes):
        alike[step] += [name] * bool(name)
    transports = await _transports(site, hosts, monitor.nodes)
    for name, host in hosts.items():
        if host in transports:
            alike[transports[host]].append(name)
    steps = [step._replace(nodes=hostlist.compress(names)) for step, names in alike.items()]
    return sorted(steps, key=lambda step: (_ORDER.index(step.link), step.verdict != "ok"))


async def _transports(
    site: Site, hosts: Mapping[str, str], nodes: Sequence[Node]
) -> dict[str, DoctorStep]:
    """For each host that uses the system's ssh, or would do better with it."""
    if site.ssh.transport == "ssh":
        return {}
    failed = {hosts[node.name]: node.problem for node in nodes if node.problem}
    remote = [host for host in hosts.values() if host != hostlist.THIS_HOST]
    used = await why_ssh_is_used(remote, failed, site.ssh) if site.ssh.transport == "auto" else {}
    untried = {host: problem for host, problem in failed.items() if host not in used}
    advice = await why_ssh_is_needed(untried, site.ssh)
    return {host: DoctorStep("transport", "note", *each) for host, each in advice.items()} | {
        host: DoctorStep("transport", "ok", f"the system's ssh: {reason}")
        for host, reason in used.items()
    }


def _chain(node: Node, host: str) -> Iterator[DoctorStep]:
    """Each link in turn, as far as the first that is broken."""
    problem = node.problem
    if problem is None or problem.stage in ("python", "stream"):
        yield DoctorStep("ssh", "ok", "not needed" if host == hostlist.THIS_HOST else "logged in")
    if problem is not None:
        yield DoctorStep(
            _LINK_OF_STAGE.get(problem.stage, "ssh"), "broken", problem.cause, problem.fix
        )
        return
    if not node.live or node.inventory is None or node.health is None:
        yield DoctorStep("agent", "broken", "no sample came", "Try `ssh NODE true`, and time it.")
        return
    yield DoctorStep("python", "ok", f"Python {node.inventory.python}")
    if node.login_noise:
        yield DoctorStep(
            "agent", "note", f"the login prints text, which is skipped: {node.login_noise}"
        )
    title = node.vendor.interface.lower()
    yield from (step._replace(title=title) for step in _driver(node))
    if source := node.inventory.kernel_log:
        yield DoctorStep("kernel log", "ok", f"read through {source}")
    else:
        rule = notices.NO_KERNEL_LOG
        fix = node.vendor.applied([rule.finding("unreadable", 0)])[0].action
        yield DoctorStep("kernel log", "note", "unreadable", fix)
    active = sum(port.state == "active" for port in node.health.ports or ())
    if node.health.ports:
        yield DoctorStep("infiniband", "ok" if active else "note", counted(active, "active port"))
    else:
        yield DoctorStep("infiniband", "note", "no adapter found")


def _driver(node: Node) -> Iterator[DoctorStep]:
    """Its steps have the released name `nvml`, whatever the vendor."""
    yield (step := _gpus(node))
    if step.verdict != "ok" or node.vendor.is_proven:
        return
    healths = [health for _, _, health in node.answering_gpus]
    if unread := [
        name for field, name in _READINGS.items() if any(getattr(h, field) is None for h in healths)
    ]:
        fix = "A virtual machine or an older driver may not give them. Watch the kernel log."
        yield DoctorStep("nvml", "note", f"not read, so not judged: {', '.join(unread)}", fix)
    detail = (
        f"gputui has not met a real {node.vendor.title} GPU, so none of their faults is certain"
    )
    fix = "If it judges one wrongly, report that with `gputui doctor -w NODE --capture FILE`."
    yield DoctorStep("nvml", "note", detail, fix)


def _gpus(node: Node) -> DoctorStep:
    for finding in node.findings:
        if finding.rule in (reachability.PAUSED.id, gpus.CONFINED.id):
            return DoctorStep("nvml", "note", finding.summary, finding.action)
        if finding.component is Component.DRIVER and not finding.rule.startswith(("xid", "client")):
            return DoctorStep("nvml", "broken", finding.summary, finding.action)
    version = node.inventory and node.inventory.driver_version
    modes = sorted({g.partition_mode for g in node.gpus if g.partitioned and g.partition_mode})
    fitted = f"{len(node.gpus)} × {node.model or 'GPU'}" + f" in {', '.join(modes)}" * bool(modes)
    return DoctorStep("nvml", "ok", f"{fitted}, driver {version}")


async def _scheduler(site: Site) -> list[DoctorStep]:
    scheduler = site.scheduler
    if scheduler is None:
        fix = 'To drain, set kind under [scheduler] to "slurm", "kubernetes" or "command".'
        return [DoctorStep("scheduler", "note", "none", fix), await _racks(site, {})]
    try:
        nodes, jobs = await scheduler.nodes(), await scheduler.jobs()
    except SchedulerError as error:
        verdict: Verdict = "note" if site.scheduler_is_unconfigured(error) else "broken"
        return [DoctorStep("scheduler", verdict, error.cause, error.fix)]
    listing = (
        f"{scheduler.name} lists {counted(len(nodes), 'node')} and {counted(len(jobs), 'job')}"
    )
    steps = [DoctorStep("scheduler", "ok", listing)]
    if isinstance(scheduler, MayHaveBlindSpots):
        steps += [DoctorStep("scheduler", "note", e.cause, e.fix) for e in scheduler.blind_spots()]
    if not await lists_every_job(scheduler):
        fix = (
            "Under Slurm's PrivateData=jobs, ask for AdminLevel=Operator. "
            "For a site's own scripts, set jobs_command under [scheduler]."
        )
        steps.append(DoctorStep("jobs", "note", "some jobs may be hidden from you", fix))
    steps.append(await _racks(site, nodes))
    if site.read_only:
        return steps
    try:
        await scheduler.check_rights()
    except SchedulerError as error:
        verdict = "note" if isinstance(error, NotConfiguredError) else "broken"
        return [*steps, DoctorStep("drain", verdict, error.cause, error.fix)]
    return [*steps, DoctorStep("drain", "ok", "you may drain nodes")]


async def _racks(site: Site, listed: Mapping[str, SchedulerNode]) -> DoctorStep:
    rack_of, source = site.config.rack_by_node(), "the config"
    fix = "Without racks, a hot rack reads as hot nodes. List them under [racks]."
    if not rack_of:
        if not isinstance(site.scheduler, RackSource):
            return DoctorStep("racks", "note", "none in the config", fix)
        try:
            rack_of, source = await site.scheduler.racks(listed)
        except SchedulerError as error:
            return DoctorStep("racks", "note", f"unknown: {error.cause}", fix)
        if not rack_of:
            return DoctorStep("racks", "note", f"none: {source}", fix)
    fleet = site.config.fleet.nodes or gpu_nodes(listed) or list(rack_of)
    racks = {rack_of[name] for name in fleet if name in rack_of}
    detail = f"{counted(len(racks), 'rack')}, from {source}"
    if loose := [name for name in fleet if name not in rack_of]:
        detail += f"; in no rack: {hostlist.abridged(loose, 100)}"
        return DoctorStep("racks", "note", detail, f"Add them to {source}.")
    return DoctorStep("racks", "ok", detail)


# Released names.
Step = DoctorStep
