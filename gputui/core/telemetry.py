"""An agent's reports, as the bastion accepts them. What could not be read is None."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from gputui.node.wire import MAX_GPUS, MAX_INVALID_FILES, MAX_RANKS, MAX_RAS_PORTS

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
GpuState = Literal[
    "ok", "slow", "hung", "lost", "reset-required", "resetting", "denied", "unreadable"
]
DriverState = Literal[
    "ok",
    "starting",
    "paused",
    "pausing",
    "no-library",
    "not-loaded",
    "mismatch",
    "gpu-lost",
    "denied",
    "hung",
    "failed",
]
#: The recovery that the driver asks for. `drain` means stopping peer-to-peer traffic, and `imex`
#: means recovering the IMEX domain.
Recovery = Literal["none", "reset", "reboot", "drain", "imex"]
FabricState = Literal["ready", "not-started", "starting", "failed"]
FabricFault = Literal[
    "degraded-bandwidth", "route-recovery", "route-unhealthy", "timeout-recovery", "misconfigured"
]


class GpuIdentity(Struct, frozen=True, gc=False):
    uuid: str | None = None
    serial: str | None = None
    model: str | None = None
    firmware: str | None = None
    pci: str | None = None
    memory_total_mib: Count | None = None
    shares_host_memory: bool = False
    partitioned: bool = False
    max_clock_mhz: Count | None = None
    power_limit_w: Count | None = None
    temperature_limit_c: Count | None = None
    memory_temperature_limit_c: Count | None = None
    max_pcie_gen: Count | None = None
    max_pcie_width: Count | None = None
    shutdown_temperature_c: Count | None = None
    #: It reaches its CPU over NVLink-C2C, as on GH200 and GB200.
    superchip: bool = False
    default_power_limit_w: Count | None = None
    ecc_enabled: bool | None = None
    persistence: bool | None = None
    #: A name in `gputui.core.vendors`.
    vendor: str = "nvidia"
    #: How its cores and its memory are divided, such as CPX/NPS4.
    partition_mode: str | None = None

    @property
    def copies_over_pcie(self) -> bool:
        return not (self.superchip or self.shares_host_memory)


class Process(Struct, frozen=True, gc=False):
    pid: Count
    memory_mib: Count | None = None
    name: str | None = None
    user: str | None = None
    job: str | None = None


class GpuHealth(Struct, frozen=True, gc=False):
    state: GpuState
    ecc_corrected: Count | None = None
    ecc_uncorrected: Count | None = None
    ecc_uncorrected_since_reset: Count | None = None
    remapped_rows: Count | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    sram_worn_out: bool | None = None
    recovery: Recovery | None = None
    pcie_width: Count | None = None
    pcie_replays: Count | None = None
    gpu_links: Count | None = None
    gpu_links_up: Count | None = None
    gpu_link_errors: Count | None = None
    gpu_link_recoveries: Count | None = None
    fabric: FabricState | None = None
    reports_xids: bool = True
    processes: tuple[Process, ...] = ()
    fabric_faults: tuple[FabricFault, ...] = ()
    fabric_clique: Count | None = None
    #: The part of `gpu_link_errors` that got past the links' error correction.
    gpu_link_uncorrected: Count | None = None
    #: A spare memory channel or TPC takes over at the next reset.
    repair_pending: bool | None = None
    memory_unrepairable: bool | None = None
    #: Uncorrectable errors in values that no program has read yet.
    ecc_deferred: Count | None = None
    #: It is idle and has no process, yet much of its memory is in use.
    memory_held: bool = False


class Port(Struct, frozen=True, gc=False):
    name: str
    state: str | None = None
    physical_state: str | None = None
    rate_gbps: float | None = None
    errors: dict[str, Count] = {}
    #: InfiniBand, Ethernet (RoCE) or EFA.
    link_layer: str | None = None
    #: A virtual function that a hypervisor or a pod may take away.
    detachable: bool = False

    @property
    def title(self) -> str:
        network = {"Ethernet": "RoCE", "EFA": "EFA"}.get(self.link_layer or "", "InfiniBand")
        return f"{network} {self.name}"


class Services(Struct, frozen=True, gc=False):
    """Whether each is running. None if this login cannot tell, or the node does not need it."""

    fabric_manager: bool | None = None
    imex: bool | None = None
    #: The kernel module for GPUDirect RDMA.
    peermem: bool | None = None


class Mount(Struct, frozen=True, gc=False):
    """A shared file system."""

    path: str
    kind: str
    state: Literal["ok", "slow", "hung", "broken"]
    #: An automounter or a pod made it, and may remove it.
    transient: bool = False


class Inventory(Struct, frozen=True, tag="inventory"):
    """A node's hardware and software."""

    boot_id: str = ""
    python: str | None = None
    kernel_log: Literal["kmsg", "journal"] | None = None
    confined_to_job: str | None = None
    gpus_on_bus: Count = 0
    driver_version: str | None = None
    gpus: Annotated[tuple[GpuIdentity, ...], Meta(max_length=MAX_GPUS)] = ()
    nvswitches_on_bus: Count = 0
    #: The login is inside a container, which may be given only some of the GPUs on the bus.
    in_container: bool = False
    #: Of the GPUs on its bus, even if their driver is down.
    vendor: str = "nvidia"


class Health(Struct, frozen=True, tag="health"):
    """States and counters that change seldom."""

    driver: DriverState
    driver_detail: str | None = None
    gpus: Annotated[tuple[GpuHealth, ...], Meta(max_length=MAX_GPUS)] = ()
    ports: tuple[Port, ...] | None = None
    adapter_hung: bool = False
    ram_corrected: Count | None = None
    ram_uncorrected: Count | None = None
    services: Services = Services()
    mounts: tuple[Mount, ...] | None = None
    #: It booted so recently that its fabrics may still be coming up.
    just_booted: bool = False

    def only_memory_differs(self, other: "Health") -> bool:
        """Processes' memory changes all the time, and no rule reads it."""
        return (
            len(self.gpus) == len(other.gpus)
            and replace(self, gpus=other.gpus) == other
            and all(map(_alike_but_for_memory, self.gpus, other.gpus))
        )


def _alike_but_for_memory(one: GpuHealth, other: GpuHealth) -> bool:
    if len(one.processes) != len(other.processes):
        return False
    for process, twin in zip(one.processes, other.processes, strict=True):
        if replace(process, memory_mib=twin.memory_mib) != twin:
            return False
    return replace(one, processes=other.processes) == other


class KernelLine(Struct, frozen=True, array_like=True):
    sequence: Count
    age_s: Annotated[float, Meta(ge=0, le=1e9)]
    text: str


class KernelLines(Struct, frozen=True, tag="kernel"):
    source: Literal["kmsg", "journal"]
    lines: tuple[KernelLine, ...]
    dropped: Count = 0


class Xids(Struct, frozen=True, tag="xids"):
    """Xids received through NVML, as GPU index and code."""

    events: tuple[tuple[Count, Count], ...]


Amount = Annotated[float, Meta(ge=0, le=1e18)]
Phase = Literal["dataloader", "pcie", "checkpoint", "collective", "evaluation"]
#: A rank that `died` wrote no final line, as after kill -9.
RankState = Literal["running", "ended", "failed", "died"]


class Span(Struct, frozen=True, array_like=True, gc=False):
    """What a rank did over a range of whole steps. The fields follow `wire.TOTALS`."""

    wall_s: Annotated[float, Meta(gt=0, le=1e18)]
    steps: Amount
    dataloader_s: Amount | None = None
    pcie_s: Amount | None = None
    checkpoint_s: Amount | None = None
    collective_s: Amount | None = None
    pcie_bytes: Amount | None = None
    pageable_bytes: Amount | None = None
    checkpoints: Amount | None = None
    evaluation_s: Amount | None = None
    #: Time in single steps that took far longer than the one before, for no known reason.
    pause_s: Amount | None = None


class Checkpoint(Struct, frozen=True, array_like=True, gc=False):
    stall_s: Amount
    #: From the previous checkpoint's start to this one's, or from this one's to now if that is
    #: longer.
    every_s: Amount
    bytes: Amount | None = None
    kind: Literal["single", "sharded", "async"] | None = None
    #: If true, there is no previous checkpoint, and `every_s` is only the training time so far.
    is_first: bool = False


class RankTimings(Struct, frozen=True, array_like=True, gc=False):
    file: str
    job_id: str
    job: str
    user: str
    rank: Count
    state: RankState
    steps: Count
    #: Since it last made progress, or since it ended.
    quiet_s: Amount
    #: Since its process began.
    started_s: Amount
    #: A span that is long enough to judge, and the last few seconds of it.
    recent: Span | None = None
    latest: Span | None = None
    checkpoint: Checkpoint | None = None
    phase: Phase | None = None
    world: Count | None = None
    pid: Count | None = None
    host: str | None = None
    #: A UUID, or NVML's index.
    gpu: str | Count | None = None
    first_step_s: Amount | None = None
    workers: Count | None = None
    cores: Amount | None = None
    #: Since its newest line.
    silent_s: Amount = 0
    #: The longest pause that its owner expects.
    hung_after_s: Amount | None = None
    #: Its pipeline stage, if the hook saw one. Ranks of one stage do the same work.
    stage: Count | None = None
    #: The first error that its GPU returned to the hook.
    error: str | None = None
    #: Since its last step, checkpoint or evaluation.
    since_step_s: Amount | None = None
    #: One rank loads the data for all.
    shared_loader: bool = False


class Timings(Struct, frozen=True, tag="timings"):
    """Every rank that has a file on the node."""

    ranks: Annotated[tuple[RankTimings, ...], Meta(max_length=MAX_RANKS)]
    #: The names of some files that hold no valid line.
    invalid_files: Annotated[tuple[str, ...], Meta(max_length=MAX_INVALID_FILES)] = ()


class RasAnswer(Struct, frozen=True):
    port: Count
    #: What NCCL's RAS wrote, compressed with zlib.
    packed: bytes = b""
    problem: Literal["timeout", "refused", "too-long"] | None = None


class Ras(Struct, frozen=True, tag="ras"):
    """One round of queries to NCCL's RAS. It has no answers if nothing listens."""

    #: None once the GPUs no longer look hung.
    answers: Annotated[tuple[RasAnswer, ...], Meta(max_length=MAX_RAS_PORTS)] | None = None
    #: The last processes of the GPUs that have none now: GPU, pid and job.
    exited: tuple[tuple[Count, Count, str | None], ...] = ()


class GpuLoader(Struct, frozen=True, array_like=True, gc=False):
    gpu: Count
    workers: Count
    #: How much of a core a worker uses, on average.
    busy_pct: Count


class Loaders(Struct, frozen=True, tag="loaders"):
    """The data loaders' workers of the GPUs that are mostly idle."""

    gpus: Annotated[tuple[GpuLoader, ...], Meta(max_length=MAX_GPUS)] = ()


Report = Inventory | Health | KernelLines | Xids | Timings | Ras | Loaders
