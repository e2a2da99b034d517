"""Slurm, through its own commands."""

import contextlib
import os
import pwd
import re
import shutil
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from gputui.core import hostlist
from gputui.core.job_records import JobRecord
from gputui.core.model import Job, SchedulerNode
from gputui.core.text import last_line
from gputui.fleet.schedulers import slurm_node_details, slurm_output, slurm_records
from gputui.fleet.schedulers.protocol import (
    NoAnswerError,
    NotConfiguredError,
    RebootSettings,
    SchedulerError,
    SchedulerKind,
)
from gputui.fleet.schedulers.racks import FoundRacks, from_features, from_topology
from gputui.fleet.schedulers.runner import CommandRunner
from gputui.fleet.schedulers.slurm_output import (
    ALL_JOB_FIELDS,
    ALL_NODE_FIELDS,
    JOB_FIELDS_WITH_SLUID,
    format_option,
)

_IDS_AT_ONCE = 2000
_FIND_NODES_EVERY_S = 600
_FIND_RACKS_EVERY_S = 600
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
        self,
        bin_dir: Path | None = None,
        write_prefix: Sequence[str] = (),
        timeout_s: float = 30,
        rack_feature: str | None = None,
    ) -> None:
        self.runner = CommandRunner(
            subject="Slurm's controller",
            if_absent="Put Slurm's commands on PATH, or set bin_dir under [scheduler].",
            if_silent=_CHECK_CONTROLLER,
            bin_dir=bin_dir,
            timeout_s=timeout_s,
        )
        self._write_prefix = write_prefix
        self._node_fields: Sequence[str] = ALL_NODE_FIELDS
        self._job_fields: Sequence[str] = JOB_FIELDS_WITH_SLUID
        self._in_partitions: set[str] = set()
        self._in_no_partition: list[str] = []
        self._find_nodes_at = 0.0
        self._writes_reach_this_cluster = not write_prefix
        self._rack_feature = rack_feature
        self._racks: FoundRacks | SchedulerError | None = None
        self._racks_are_for: set[str] = set()
        self._find_racks_at = 0.0

    async def nodes(self) -> dict[str, SchedulerNode]:
        end = slurm_records.new_separator()  # or a reason could pass for another node's record
        form = format_option(self._node_fields, end)
        output, errors = await self._run("sinfo", "--local", "-ahN", "-O", form)
        if "StateComplete" in errors and "StateComplete" in self._node_fields:
            # Slurm before 21.08. An unknown field only gives a warning on stderr.
            self._node_fields = [f.replace("StateComplete", "StateLong") for f in ALL_NODE_FIELDS]
            return await self.nodes()
        nodes = slurm_output.parse_nodes(output, end, self._node_fields)
        await self._find_nodes_in_no_partition(set(nodes))
        rebooting = [name for name, node in nodes.items() if node.reboot_pending]
        for name, node in (await self._details([*self._in_no_partition, *rebooting])).items():
            if name not in nodes:
                nodes[name] = node
            elif node.reboot_lifts_drain:
                nodes[name] = replace(nodes[name], flags=nodes[name].flags | {"reboot_lifts_drain"})
        return nodes

    async def jobs(self) -> list[Job]:
        # Or a job's name could pass for another job's record, and its account for other fields.
        end, field_end = slurm_records.new_separator(), slurm_records.new_separator()
        fields, refusal = self._job_fields, "format specification: SLUID"
        try:
            output, errors = await self._run(
                "squeue",
                "--local",
                "-ah",
                "-t",
                _ON_A_NODE,
                "-O",
                format_option(fields, end, field_end),
            )
        except SchedulerError as error:
            if refusal not in error.cause or fields is ALL_JOB_FIELDS:
                raise
            output, errors = "", error.cause
        if refusal in errors and fields is not ALL_JOB_FIELDS:
            self._job_fields = ALL_JOB_FIELDS
            return await self.jobs()
        return slurm_output.parse_jobs(output, end, fields, field_end)

    async def racks(self, listed: Mapping[str, SchedulerNode]) -> FoundRacks:
        """Slurm is asked when a node joins, and every 10 minutes. A failure is kept as long."""
        is_old = time.monotonic() >= self._find_racks_at
        if self._racks is None or is_old or not self._racks_are_for.issuperset(listed):
            try:
                self._racks = await self._find_racks()
            except SchedulerError as error:
                self._racks = error
            self._racks_are_for = set(listed)
            self._find_racks_at = time.monotonic() + _FIND_RACKS_EVERY_S
        if isinstance(self._racks, SchedulerError):
            raise self._racks.with_traceback(None)
        return self._racks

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
        await self._write("requeue", job.queue_id)

    async def reboot(self, node: str) -> None:
        # ASAP, nextstate= and reason= would each replace our drain or end it at the boot.
        await self._write("reboot", _node_list([node]))

    async def cancel_reboot(self, node: str) -> None:
        """Slurm clears the node's drain and its reason too, so they are written again at once."""
        before = (await self.nodes()).get(node)
        await self._write("cancel_reboot", _node_list([node]))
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

    async def _find_racks(self) -> FoundRacks:
        """One switch for every node says little, so features come before that."""
        by_switch, refusal = ({}, "") if self._rack_feature else await self._topology()
        if len(set(by_switch.values())) < 2:
            output, _ = await self._run("sinfo", "--local", "-ahN", "-o", "%N %f")
            if by_feature := from_features(output, self._rack_feature):
                return FoundRacks(by_feature, "Slurm's node features")
        if by_switch:
            return FoundRacks(by_switch, "Slurm's topology")
        if self._rack_feature:
            return FoundRacks({}, f"no node has a feature like {self._rack_feature}")
        return FoundRacks({}, f"Slurm gives no topology{refusal}, and no feature names a rack")

    async def _topology(self) -> tuple[dict[str, str], str]:
        """With what scontrol said against it. Raises if the controller could not be asked."""
        try:
            output, errors = await self._run("scontrol", "show", "topology")
        except SchedulerError as error:
            output, errors = "", error.cause
        if re.search(r"Unable to contact|timed out", errors):  # scontrol exits 0 all the same
            raise _failure("scontrol", errors.encode())
        said = "" if "No topology information" in errors else last_line(errors.encode())
        return from_topology(output), f" ({said})" * bool(said)

    async def _find_nodes_in_no_partition(self, in_partitions: set[str]) -> None:
        """sinfo leaves them out. This lists every node a second time, so it is seldom done."""
        if in_partitions == self._in_partitions and time.monotonic() < self._find_nodes_at:
            return
        with contextlib.suppress(SchedulerError):  # sinfo's nodes are still worth having
            output, _ = await self._run("scontrol", "--local", "-a", "show", "node")
            names = slurm_node_details.candidate_names(output)
            self._in_no_partition = [name for name in names if name not in in_partitions]
            self._in_partitions = in_partitions
            self._find_nodes_at = time.monotonic() + _FIND_NODES_EVERY_S

    async def _details(self, names: Sequence[str]) -> dict[str, SchedulerNode]:
        """Leaves out names that are not nodes. Output in doubt is asked for again in halves."""
        if not (names := list(dict.fromkeys(names))):
            return {}
        try:
            output, _ = await self._run(
                "scontrol", "--local", "-a", "show", "node", ",".join(names)
            )
        except SchedulerError as error:
            if not error.cause.startswith("scontrol failed"):  # the controller is down or silent
                raise
            output = ""
        if (nodes := slurm_node_details.parse_nodes(output, names)) is not None:
            return nodes
        if not (half := len(names) // 2):
            return {}
        return await self._details(names[:half]) | await self._details(names[half:])

    async def _config(self, prefix: Sequence[str] = ()) -> dict[str, str]:
        output, _ = await self._run("scontrol", "show", "config", prefix=prefix)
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
        await self._write("update", names, *changes)

    async def _write(self, *arguments: str) -> None:
        if not self._writes_reach_this_cluster:
            await self._compare_clusters()
            self._writes_reach_this_cluster = True
        await self._run("scontrol", *arguments, prefix=self._write_prefix)

    async def _compare_clusters(self) -> None:
        """sudo drops the variables that choose a cluster, and node names repeat across clusters."""
        keep = "Have write_prefix keep SLURM_CONF and SLURM_CLUSTERS, as sudo's env_keep does."
        try:
            read = (await self._config()).get("ClusterName")
            written = (await self._config(self._write_prefix)).get("ClusterName")
        except SchedulerError as error:
            # A sudoers rule may allow only the writes. With no variable to drop, that is safe.
            if os.environ.keys().isdisjoint({"SLURM_CONF", "SLURM_CLUSTERS", "SLURM_CONF_SERVER"}):
                return
            raise SchedulerError(
                f"Cannot tell which cluster write_prefix reaches: {error.cause}",
                f"It must be able to run `scontrol show config`. {keep}",
            ) from None
        if read != written:
            cause = f"gputui reads the cluster {read}, but write_prefix reaches {written}"
            raise SchedulerError(cause, keep)

    async def _run(self, tool: str, *arguments: str, prefix: Sequence[str] = ()) -> tuple[str, str]:
        # SINFO_PARTITION and similar variables would silently filter the output.
        filters = ("SINFO_", "SQUEUE_", "SCONTROL_", "SACCT_", "SLURM_TOPO_LEN")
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
    create=lambda settings: Slurm(
        settings.bin_dir, settings.write_prefix, settings.timeout_s, settings.rack_feature
    ),
    detect=lambda settings: shutil.which("sinfo", path=settings.bin_dir) is not None,
)
