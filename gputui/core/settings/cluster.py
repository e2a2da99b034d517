"""`[fleet]`, `[scheduler]`, `[store]` and `[ui]`."""

from typing import Literal

from pydantic import (
    Field,
)

from gputui.core.settings.values import Command, LocalPath, Nodes, Program, Section, Text


class FleetSettings(Section):
    """The nodes, and how to reach them."""

    name: Text | None = Field(
        default=None, description="Shown in the header, in reports and in alerts"
    )
    nodes: Nodes | None = Field(
        default=None, description="The nodes to watch. Left out: the scheduler's GPU nodes."
    )
    gpus_per_node: int | None = Field(
        default=None,
        ge=1,
        le=64,
        description="A node with fewer GPUs has a fault. Left out: the most that the scheduler, "
        "the PCI bus, the node's baseline or its peers show.",
    )
    pcie_width: int | None = Field(
        default=None,
        ge=1,
        le=32,
        description="The fewest PCIe lanes for a GPU. Left out: what its peers, its baseline or "
        "its node's other GPUs show.",
    )
    ssh_config: LocalPath | None = Field(
        default=None, description="As `-F`. Left out: ssh's own files."
    )
    transport: Literal["auto", "asyncssh", "ssh"] = Field(
        default="auto",
        description="As `--transport`: the built-in SSH client, the system's `ssh`, or with `auto` "
        "the system's for just the hosts that need it",
    )
    connect_by: Literal["name", "hostname", "address"] = Field(
        default="name", description="Which of the scheduler's names for a node is given to ssh"
    )
    python: Program | None = Field(
        default=None,
        description="Runs the agent: 3.6 or later. Left out: `python3`. RHEL 8 has "
        "`/usr/libexec/platform-python`.",
    )
    interval_s: float = Field(
        default=1.0,
        ge=0.1,
        le=10,
        description="The time between samples. Slow counters are read on every tenth sample. "
        "gputui makes it longer while the bastion cannot keep up.",
    )
    ignore_adapters: list[Text] = Field(
        default=[],
        description='InfiniBand devices that are not read, such as `["mlx5_bond_*"]`. Reading a '
        "restricted adapter floods its node's kernel log.",
    )
    check_python: Program | None = Field(
        default=None,
        description="Runs the checks: Python 3.9 and torch 2.6, or later. Left out: `python3`, "
        "or on `localhost` gputui's own.",
    )
    timings_dir: Text = Field(
        default="/dev/shm/gputui",
        description="The folder on each node where timed jobs write and the agent reads",
    )


class SchedulerSettings(Section):
    """The scheduler that lists the nodes and their jobs, and drains nodes."""

    kind: Text = Field(
        default="auto", description="`slurm`, `kubernetes`, `command`, `none` or `auto`"
    )
    bin_dir: LocalPath | None = Field(
        default=None,
        description="Where Slurm's commands, `kubectl` or the site's scripts are. Left out: on "
        "`PATH`.",
    )
    write_prefix: list[Text] = Field(
        default=[],
        description="Put before `scontrol update`, or before a site's script that writes, such as "
        '`["sudo", "-n"]`',
    )
    drain_limit_pct: float = Field(
        default=10.0,
        ge=0,
        le=100,
        description="gputui's drains together stay within this share of the GPU nodes, or 2 "
        "nodes if that is more",
    )
    poll_s: float = Field(
        default=30.0,
        ge=1,
        le=3600,
        description="The time between reads of the whole fleet. Any operator's drain causes a "
        "read at once.",
    )
    timeout_s: float = Field(
        default=30.0,
        ge=0.1,
        le=3600,
        description="The time allowed for each call. After it, a write's outcome is `unknown`.",
    )
    rack_feature: Text | None = Field(
        default=None,
        description="Slurm, with no `[racks]`: the node feature that names a rack, such as `cab*`. "
        "Left out: the topology, or else a feature such as `rack07`.",
    )
    rack_label: Text | None = Field(
        default=None,
        description="Kubernetes, with no `[racks]`: the label that names a node's rack. Left out: "
        "one such as `topology.kubernetes.io/rack`.",
    )
    kubeconfig: LocalPath | None = Field(
        default=None, description="Kubernetes: the kubeconfig. Left out: kubectl's own."
    )
    context: Text | None = Field(
        default=None,
        description="Kubernetes: the context. Left out: the current one when gputui starts.",
    )
    health_taints: list[Text] = Field(
        default=[
            "sagemaker.amazonaws.com/node-health-status=Unschedulable*",
            "*node-problem*",
            "amd-gpu-unhealthy",
            "amd-dcm",
            "node.kubernetes.io/not-ready",
            "node.kubernetes.io/unreachable",
            "node.kubernetes.io/out-of-service",
            "node.kubernetes.io/network-unavailable",
            "node.kubernetes.io/*-pressure",
        ],
        description="Kubernetes: the taints that take a node out of service, each as `KEY` or "
        "`KEY=VALUE`, where `*` is any text. Your list replaces this one.",
    )
    dra_drivers: list[Text] = Field(
        default=["gpu.nvidia.com", "gpu.amd.com"],
        description="Kubernetes: the drivers of Dynamic Resource Allocation whose devices are GPUs",
    )
    nodes_command: Command = Field(
        default=[],
        description="Prints `NAME STATE GPUS REASON` for each node. Without it nothing is "
        "drained, as the guards and the read-back need it.",
    )
    jobs_command: Command = Field(
        default=[],
        description="Prints `ID USER NODES NAME` for each job. Without it, a busy node's jobs are "
        "unknown.",
    )
    drain_command: Command = Field(
        default=[],
        description="Is given `NODE REASON`. It must keep new jobs off, and keep the whole reason.",
    )
    undrain_command: Command = Field(
        default=[], description="Is given `NODE`. It must lift the drain."
    )
    rights_command: Command = Field(
        default=[],
        description="Must fail if this user could not drain, and change nothing. Without it, "
        "`doctor` cannot test that right.",
    )


class StoreSettings(Section):
    """The database. Every running gputui deletes old data by its own config."""

    path: LocalPath | None = Field(
        default=None, description="As `--db`. Left out: `~/.local/share/gputui/gputui.db`."
    )
    samples_days: float = Field(
        default=365,
        ge=1,
        le=36_500,
        description="How long every sample is kept, from up to 5 minutes before a new fault to 5 "
        "minutes after it",
    )
    minutes_days: float = Field(
        default=7,
        ge=1,
        le=36_500,
        description="How long each node's minutes are kept (mean, minimum and maximum), before "
        "they are merged into hours",
    )
    hours_days: float = Field(
        default=90, ge=1, le=36_500, description="The age at which those hours are deleted"
    )
    events_days: float = Field(
        default=90,
        ge=1,
        le=36_500,
        description="The age at which kernel events are deleted. Imported ones stay, as do those "
        "from 10 minutes before an incident on their node to 5 minutes after it.",
    )
    timings_days: float = Field(
        default=90,
        ge=2,
        le=36_500,
        description="The age at which jobs' timings are deleted. Their GPU-hours stay, summed by "
        "day and job name, for the plan.",
    )
    routine_days: float = Field(
        default=90,
        ge=1,
        le=36_500,
        description="The age at which announcements, dry-run acts and the raw output of passed "
        "idle checks are deleted. The audit log and the verdicts stay.",
    )


class UiSettings(Section):
    """How the screens look."""

    theme: Literal["dark", "light"] = Field(default="dark", description="The theme at start")
    ascii: bool = Field(default=False, description="As `--ascii`")
