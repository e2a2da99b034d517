"""Slurm, through its own commands."""

import os
import pwd
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from gputui.core import hostlist
from gputui.core.job_records import JobRecord
from gputui.core.model import Job, SchedulerNode
from gputui.core.text import last_line
from gputui.fleet.schedulers import slurm_output, slurm_records
from gputui.fleet.schedulers.protocol import (
    NoAnswerError,
    NotConfiguredError,
    RebootSettings,
    SchedulerError,
    SchedulerKind,
)
from gputui.fleet.schedulers.runner import CommandRunner
from gputui.fleet.schedulers.slurm_output import JOB_FIELDS, NODE_FIELDS, format_option

_IDS_AT_ONCE = 2000
# Running, completing, suspended, configuring, stopped, signalling, resizing and staging out.
_ON_A_NODE = "R,CG,S,CF,ST,SI,RS,SO"
_CHECK_CONTROLLER = "Check slurmctld with `scontrol ping`."
_NEEDS_RIGHTS = (
    "Changing a node takes root, SlurmUser or AdminLevel=Administrator. "
    'If sudo grants you that without a password, set write_prefix = ["sudo", "-n"] in [scheduler].'
)
_FAILURES = (
    (r"Invalid user id|Access/permission denied|^sudo:", "Slurm refused you", _NEEDS_RIGHTS),
    (r"Unable to contact slurm controller", "Slurm's controller is down", _CHECK_CONTROLLER),
    (r"timed out", "Slurm's controller did not answer", _CHECK_CONTROLLER),
)


class Slurm:
    name = "slurm"
    #: The controller sends every job, pending ones included, and squeue filters them.
    job_list_is_costly = True

    def __init__(
        self, bin_dir: Path | None = None, write_prefix: Sequence[str] = (), timeout_s: float = 30
    ) -> None:
        self.runner = CommandRunner(
            subject="Slurm's controller",
            if_absent="Put Slurm's commands on PATH, or set bin_dir under [scheduler].",
            if_silent=_CHECK_CONTROLLER,
            bin_dir=bin_dir,
            timeout_s=timeout_s,
        )
        self._write_prefix = write_prefix
        self._node_fields: Sequence[str] = NODE_FIELDS

    async def nodes(self) -> dict[str, SchedulerNode]:
        end = slurm_records.new_separator()  # or a reason could pass for another node's record
        form = format_option(self._node_fields, end)
        output, errors = await self._run("sinfo", "--local", "-ahN", "-O", form)
        if "StateComplete" in errors and "StateComplete" in self._node_fields:
            # Slurm before 21.08. An unknown field only gives a warning on stderr.
            self._node_fields = [f.replace("StateComplete", "StateLong") for f in NODE_FIELDS]
            return await self.nodes()
        return slurm_output.parse_nodes(output, end)

    async def jobs(self) -> list[Job]:
        end = slurm_records.new_separator()  # or a job's name could pass for another job's record
        output, _ = await self._run(
            "squeue", "--local", "-ah", "-t", _ON_A_NODE, "-O", format_option(JOB_FIELDS, end)
        )
        return slurm_output.parse_jobs(output, end)

    async def lists_every_job(self) -> bool:
        """Under PrivateData=jobs, only root, SlurmUser and Slurm's operators see others' jobs."""
        config, uid = await self._config(), os.getuid()
        if "jobs" not in config.get("PrivateData", "").lower():
            return True
        if uid == 0 or config.get("SlurmUser", "").endswith(f"({uid})"):
            return True
        try:
            user = pwd.getpwuid(uid).pw_name
            level, _ = await self._run("sacctmgr", "-nP", "show", "user", user, "format=AdminLevel")
        except (KeyError, SchedulerError):  # without accounting, Slurm has no operators
            return False
        return level.strip() in ("Operator", "Administrator")

    async def has_waiting_jobs(self) -> bool:
        end = slurm_records.new_separator()
        output, _ = await self._run(
            "squeue", "--local", "-ah", "-t", "PD", "-O", format_option(["Reason"], end)
        )
        if slurm_output.waits_for_nodes(output, end):
            return True
        if not await self.lists_every_job():
            raise SchedulerError(
                "Slurm hides other users' jobs from you (PrivateData=jobs)",
                "Ask for AdminLevel=Operator.",
            )
        return False

    async def job_records(self, ids: Sequence[str]) -> list[JobRecord]:
        """From the controller while it remembers them, and else from accounting.

        `scontrol show job` has the same facts as squeue, but a job's name can forge its fields.
        """
        ids = [each for each in ids if slurm_records.JOB_ID.fullmatch(each)][:_IDS_AT_ONCE]
        try:
            records = await self._remembered(ids) if ids else []
        except SchedulerError:
            if records := await self._accounted(ids):
                return records
            raise
        known = {name for record in records for name in (record.id, record.alias)}
        forgotten = [each for each in ids if each not in known]
        return records + (await self._accounted(forgotten) if forgotten else [])

    async def drain(self, nodes: Collection[str], reason: str) -> None:
        await self._update(nodes, "State=DRAIN", f"Reason={reason}")

    async def undrain(self, nodes: Collection[str]) -> None:
        """UNDRAIN leaves a node down, so one that is down under our own reason gets RESUME."""
        seen: Mapping[str, SchedulerNode] = nodes if isinstance(nodes, Mapping) else {}
        down = [name for name, n in seen.items() if n.state == "down" and n.has_our_reason]
        if down:
            await self._update(down, "State=RESUME")
        if others := [name for name in nodes if name not in down]:
            await self._update(others, "State=UNDRAIN")

    async def requeue(self, job: Job) -> None:
        if not slurm_output.is_queue_id(job.queue_id):
            raise SchedulerError("That job has no id to requeue it by", "List the jobs again.")
        await self._run("scontrol", "requeue", job.queue_id, prefix=self._write_prefix)

    async def reboot(self, node: str) -> None:
        # ASAP, nextstate= and reason= would each replace our drain or end it at the boot.
        await self._run("scontrol", "reboot", _node_list([node]), prefix=self._write_prefix)

    async def cancel_reboot(self, node: str) -> None:
        """Slurm clears the node's drain and its reason too, so they are written again at once."""
        before = (await self.nodes()).get(node)
        await self._run("scontrol", "cancel_reboot", _node_list([node]), prefix=self._write_prefix)
        if before is not None and before.drained:
            try:
                await self.drain([node], before.reason or "drained before a cancelled reboot")
            except SchedulerError as error:
                cause = f"Cancelling the reboot undrained {node}. {error.cause}"
                raise SchedulerError(cause, "Drain it again.") from None

    async def reboot_settings(self) -> RebootSettings:
        config = await self._config()
        timeout = config.get("ResumeTimeout", "").partition(" ")[0]
        return RebootSettings(
            program=config.get("RebootProgram") or None,
            resume_timeout_s=float(timeout) if timeout.isdecimal() else None,
            from_controller="reboot_from_controller"
            in config.get("SlurmctldParameters", "").lower(),
        )

    async def check_rights(self) -> None:
        try:
            await self.undrain(["gputui-no-such-node"])
        except SchedulerError as error:
            # Slurm checks permissions before it looks up the node.
            if "Invalid node name" not in error.cause:
                raise

    def requeue_command(self, jobs: Sequence[Job]) -> str | None:
        ids = dict.fromkeys(job.queue_id or job.id for job in jobs if job.can_requeue)
        listed = ",".join(filter(slurm_output.is_queue_id, ids))
        return f"scontrol requeue {listed}" if listed else None

    async def _config(self) -> dict[str, str]:
        output, _ = await self._run("scontrol", "show", "config")
        return slurm_output.parse_config(output)

    async def _remembered(self, ids: Sequence[str]) -> list[JobRecord]:
        fields, end = slurm_records.SQUEUE_FIELDS, slurm_records.new_separator()
        form = ",".join(f"{field}:{end}" for field in fields.values())
        try:
            output, _ = await self._run(
                "squeue", "-ah", "-t", "all", "-j", ",".join(ids), "-O", form
            )
        except SchedulerError as error:
            if "Invalid job id" in error.cause:
                return []
            raise
        return list(slurm_records.parse_records(output, list(fields), end))

    async def _accounted(
        self, ids: Sequence[str], fields: Mapping[str, str] = slurm_records.SACCT_FIELDS
    ) -> list[JobRecord]:
        """Empty where accounting is off or down."""
        end = slurm_records.new_separator()
        try:
            output, _ = await self._run(
                *("sacct", "-anpX", f"--delimiter={end}", "-j", ",".join(ids)),
                *("-o", ",".join(fields.values())),
            )
        except SchedulerError as error:
            if "Invalid field" in error.cause and fields is slurm_records.SACCT_FIELDS:
                return await self._accounted(ids, slurm_records.OLD_SACCT_FIELDS)
            return []
        return list(slurm_records.parse_records(output, list(fields), end))

    async def _update(self, nodes: Collection[str], *changes: str) -> None:
        names = f"NodeName={_node_list(nodes)}"
        await self._run("scontrol", "update", names, *changes, prefix=self._write_prefix)

    async def _run(self, tool: str, *arguments: str, prefix: Sequence[str] = ()) -> tuple[str, str]:
        # SINFO_PARTITION and similar variables would silently filter the output.
        filters = ("SINFO_", "SQUEUE_", "SCONTROL_", "SACCT_")
        unfiltered = {k: v for k, v in os.environ.items() if not k.startswith(filters)}
        status, output, errors = await self.runner.run(
            tool, *arguments, prefix=prefix, environment=unfiltered | {"SLURM_TIME_FORMAT": "%s"}
        )
        if status != 0:
            raise _failure(tool, errors or output)
        return output.decode(errors="replace"), errors.decode(errors="replace")


def _node_list(nodes: Collection[str]) -> str:
    # `scontrol reboot` takes ASAP and FORCE as options, and with no node left it may take ALL.
    if not nodes or any(node.upper() in ("ALL", "ASAP", "FORCE") for node in nodes):
        raise SchedulerError("To Slurm, that means the whole cluster", "Name each node.")
    for node in nodes:
        if not hostlist.is_name(node):
            raise SchedulerError(f"{node[:40]!r} is not a node's name", "Name each node.")
    return ",".join(nodes)  # before 23.11 a range may have no suffix


def _failure(tool: str, output: bytes) -> SchedulerError:
    message = re.sub(r"^(\w+[ :]+)?(error|fatal): ", "", last_line(output)) or "no message"
    if re.search(r"configuration (source|file)|slurm\.conf", message):
        fix = 'Set SLURM_CONF, or kind = "none" under [scheduler].'
        return NotConfiguredError("Slurm has no configuration on this host", fix)
    for pattern, cause, fix in _FAILURES:
        if re.search(pattern, message):
            kind = NoAnswerError if "timed out" in message else SchedulerError
            return kind(f"{cause} ({message})", fix)
    return SchedulerError(f"{tool} failed ({message})", f"Run {tool} by hand to see more.")


SCHEDULER = SchedulerKind(
    create=lambda settings: Slurm(settings.bin_dir, settings.write_prefix, settings.timeout_s),
    detect=lambda settings: shutil.which("sinfo", path=settings.bin_dir) is not None,
)
