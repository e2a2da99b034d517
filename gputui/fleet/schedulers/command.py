"""Any other scheduler, through a site's own scripts. docs/schedulers.md gives their formats."""

import re
from collections.abc import Collection, Iterator, Sequence

from gputui.core import hostlist
from gputui.core.config import SchedulerSettings
from gputui.core.errors import InputError
from gputui.core.model import Job, SchedulerNode
from gputui.core.text import clean, last_line
from gputui.fleet.schedulers.protocol import NotConfiguredError, SchedulerError, SchedulerKind
from gputui.fleet.schedulers.runner import CommandRunner, write_each

_NODE = re.compile(r"(\S+)\s+(idle|busy|down)(\+drain)?\s+([0-9]{1,4})(?:\s+(.*))?")
_NODE_FORMAT = "NAME STATE GPUS REASON, where STATE is idle, busy or down, with +drain if drained"
_JOB = re.compile(r"([A-Za-z0-9][A-Za-z0-9_.+@:/\[\]-]{0,99})\s+(\S+)\s+(\S+)(?:\s+(.*))?")
_JOB_FORMAT = "ID USER NODES NAME, where ID has only letters, digits and _.+@:/[]-"
_WITHOUT = {
    "nodes_command": "a drain could be neither guarded nor read back",
    "drain_command": "nothing can be drained",
    "undrain_command": "nothing can be undrained",
    "rights_command": "your right to drain is untested",
}


class SiteCommands:
    name = "nodes_command"

    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self.runner = CommandRunner(
            subject="The site's scheduler command",
            if_absent="Check its path under [scheduler].",
            if_silent="Run it by hand, or raise timeout_s under [scheduler].",
            bin_dir=settings.bin_dir,
            timeout_s=settings.timeout_s,
        )

    async def nodes(self) -> dict[str, SchedulerNode]:
        return parse_nodes(await self._run("nodes_command"))

    async def jobs(self) -> list[Job]:
        return parse_jobs(await self._run("jobs_command")) if self._settings.jobs_command else []

    async def lists_every_job(self) -> bool:
        return bool(self._settings.jobs_command)

    async def drain(self, nodes: Collection[str], reason: str) -> None:
        await write_each(nodes, lambda node: self._write("drain_command", node, reason))

    async def undrain(self, nodes: Collection[str]) -> None:
        await write_each(nodes, lambda node: self._write("undrain_command", node))

    async def check_rights(self) -> None:
        self._command("drain_command")
        await self._write("rights_command")

    def requeue_command(self, jobs: Sequence[Job]) -> None:
        return None

    def _command(self, setting: str) -> list[str]:
        command: list[str] = getattr(self._settings, setting)
        if not command:
            cause = f"There is no {setting}, so {_WITHOUT[setting]}"
            raise NotConfiguredError(cause, "Set it under [scheduler].")
        return command

    async def _write(self, setting: str, *arguments: str) -> None:
        await self._run(setting, *arguments, prefix=self._settings.write_prefix)

    async def _run(self, setting: str, *arguments: str, prefix: Sequence[str] = ()) -> str:
        answer = await self.runner.run(*self._command(setting), *arguments, prefix=prefix)
        if answer.status != 0:
            message = last_line(answer.errors or answer.output) or f"exit status {answer.status}"
            raise SchedulerError(f"{setting} failed ({message})", "Run it by hand to see more.")
        return answer.output.decode("utf-8-sig", errors="replace")


def parse_nodes(output: str) -> dict[str, SchedulerNode]:
    nodes = {}
    for line in _lines(output):
        found = _NODE.fullmatch(line)
        if found is None or not hostlist.is_name(found[1]):
            raise _bad_line("nodes_command", line, _NODE_FORMAT)
        name, state, drained, gpus, reason = found.groups()
        if name in nodes:
            raise SchedulerError(f"nodes_command lists {name} twice", "Print each node once.")
        nodes[name] = SchedulerNode(
            name=name,
            state="allocated" if state == "busy" else state,
            flags=frozenset(["drain"] if drained else []),
            gpus=int(gpus),
            reason=reason,
        )
    return nodes


def parse_jobs(output: str) -> list[Job]:
    jobs = []
    for line in _lines(output):
        if (found := _JOB.fullmatch(line)) is None:
            raise _bad_line("jobs_command", line, _JOB_FORMAT)
        job_id, user, nodes, name = found.groups("")
        try:
            jobs.append(Job(job_id, user, name, "running", tuple(hostlist.expand(nodes))))
        except InputError:
            raise _bad_line("jobs_command", line, _JOB_FORMAT) from None
    return jobs


def _lines(output: str) -> Iterator[str]:
    # A job's name may hold a newline, but never a NUL, so a script may end its records with that.
    records = output.split("\0" if "\0" in output else "\n")
    lines = (clean(record, len(record)).strip() for record in records)
    return (line for line in lines if line and not line.startswith("#"))


def _bad_line(setting: str, line: str, wanted: str) -> SchedulerError:
    """Fails the whole listing: if a line were skipped, a drained node could pass the guards."""
    return SchedulerError(f"{setting} printed “{line[:80]}”", f"Each line must be {wanted}.")


SCHEDULER = SchedulerKind(
    create=SiteCommands,
    detect=lambda settings: bool(settings.nodes_command or settings.drain_command),
    priority=20,
)
