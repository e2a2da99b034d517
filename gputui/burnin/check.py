"""The public API for writing a check. A module under `checks/` defines one, as `CHECK`.

A check's `run` asks the lab to execute commands, and judges the results with pure functions. The
lab stores each execution by its key, and a run is resumed by calling `run` again. So `run` must ask
for the same keys when it gets the same results: it must not use the clock or random numbers.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import msgspec
from msgspec import Struct
from pydantic import BaseModel, ConfigDict

from gputui.burnin.devices import DeviceId
from gputui.burnin.judging import (
    WITHOUT_A_GPU,
    NoVerdictError,
    PeerRule,
    against_peers,
    failure_message,
    records_of,
    require_all_ok,
    require_ok,
    with_hardware_faults,
)
from gputui.burnin.rendezvous import Network
from gputui.burnin.thresholds import NONE_ALLOWED, Limit
from gputui.core.check_results import (
    BlamedPart,
    CheckResult,
    CheckVerdict,
    Execution,
    GpuLoad,
    Hardware,
    Pair,
)
from gputui.core.config import Config
from gputui.core.model import Baseline, Component
from gputui.core.vendors import Vendor, vendor_named

__all__ = [
    "NONE_ALLOWED",
    "WITHOUT_A_GPU",
    "BlamedPart",
    "Check",
    "CheckResult",
    "CheckVerdict",
    "Command",
    "Component",
    "Execution",
    "Fault",
    "GpuLoad",
    "Hardware",
    "Lab",
    "Limit",
    "NoVerdictError",
    "Obstacle",
    "Pair",
    "PeerRule",
    "Probe",
    "Settings",
    "Setup",
    "Verdict",
    "against_peers",
    "failure_message",
    "last_words",
    "records_of",
    "require_all_ok",
    "require_ok",
    "with_hardware_faults",
    "with_witnessed",
]


class Settings(BaseModel):
    """A check's settings. Values may arrive as text, from `--set`. Give each a description."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


S = TypeVar("S", bound=Settings)


class Probe(Struct, frozen=True, kw_only=True):
    """A node's hardware and software, probed once at the start of a run."""

    hardware: Hardware = Hardware()
    #: None if `check_python` cannot import it; then `torch_error` says why.
    torch: str | None = None
    torch_error: str = ""
    #: The model of each device that torch can use, on ROCm too. With none, workloads run on the
    #: CPU. A device's place here is not always its GPU's index: ask `gpu_of`.
    cuda_devices: tuple[str, ...] = ()
    #: Whether that torch was built for GPUs.
    torch_has_cuda: bool = True
    cores: int = 1
    network: Network = msgspec.field(default_factory=Network)
    #: Which of dcgmi, all_reduce_perf and mpirun are on the checks' PATH.
    programs: frozenset[str] = frozenset()
    #: What the monitor has recorded about its GPUs before.
    baseline: Baseline = msgspec.field(default_factory=Baseline)
    #: What that torch was built for, as in `Vendor.torch_runtime`.
    torch_runtime: str | None = None
    device_ids: tuple[DeviceId, ...] = ()
    #: Each device's GPU, or None if it cannot be told. Empty if each has its GPU's index.
    device_gpus: tuple[int | None, ...] = ()

    @property
    def vendor(self) -> Vendor:
        return vendor_named(self.hardware.vendor)

    @property
    def usable_gpus(self) -> int:
        """How many GPUs torch can use. One that is divided counts once."""
        return len(set(self.device_gpus) - {None}) if self.device_gpus else len(self.cuda_devices)

    def gpu_of(self, device: int) -> int:
        """The index that gputui gives to the GPU of one of torch's devices."""
        gpu = self.device_gpus[device] if 0 <= device < len(self.device_gpus) else None
        return device if gpu is None else gpu

    @property
    def device(self) -> str:
        return self.cuda_devices[0] if self.cuda_devices else "cpu"


@dataclass(frozen=True)
class Command:
    """A program for a node. It runs in a folder of its own, in the environment of `[checks]`."""

    argv: Sequence[str]
    deadline_s: float
    env: Mapping[str, str] = field(default_factory=dict)
    #: Whether to read the node's `hardware` into the execution when the command ends.
    with_hardware: bool = False


@dataclass(frozen=True)
class Setup:
    """What the pre-flight knows before a run starts."""

    #: The nodes that answered, and that have torch if the check needs it.
    probes: Mapping[str, Probe]
    config: Config
    #: How many nodes the run has, including those that cannot take part.
    run_size: int
    #: The nodes on which `shared_dir` is not a folder that this login can write to.
    without_shared_dir: Sequence[str] = ()


@dataclass(frozen=True)
class Obstacle:
    """Why a check will not complete on some nodes. With no nodes, it is ignored."""

    nodes: Sequence[str]
    cause: str
    #: If false, the check can still pass, but tests less or in another way.
    stops: bool = True


class Lab(Protocol):
    #: The nodes to judge, in order. Each is reachable, and has torch if the check needs it.
    #: Their GPUs are of one vendor, unless the check `mixes_vendors`.
    nodes: Sequence[str]
    #: Nodes that passed this step earlier in the run. They can be partners, and get no verdict.
    spares: Sequence[str]
    #: How many such nodes the run has, including those that cannot take part now.
    run_size: int
    probes: Mapping[str, Probe]
    config: Config
    #: Unique to this run, step and attempt, and safe in a path: for files in `shared_dir`.
    token: str

    def workload(
        self,
        name: str,
        settings: Mapping[str, Any],
        deadline_s: float,
        *,
        with_hardware: bool = False,
    ) -> Command:
        """`checks/workloads/NAME.py`, as one process."""

    def torchrun(
        self, name: str, settings: Mapping[str, Any], deadline_s: float, options: Sequence[str]
    ) -> Command:
        """`checks/workloads/NAME.py` under torchrun, which is given `options`."""

    async def endpoint(self, key: str, node: str) -> tuple[str, int]:
        """An address and port on `node` that the other nodes can connect to."""

    async def execute(
        self, key: str, commands: Mapping[str, Command], *, together: bool = False
    ) -> dict[str, Execution]:
        """Runs each node's command, all at once. `key` is a word unique within the check.

        With `together`, one command's failure ends the others, which would only wait for it.
        Several calls may be awaited at once. A node's failure shows in its `Execution`: nothing is
        raised.
        """

    async def distributed(
        self,
        key: str,
        ranks: Mapping[str, int],
        name: str,
        settings: Mapping[str, Any],
        deadline_s: float,
    ) -> dict[str, Execution]:
        """One torchrun job, with `ranks[node]` ranks on each node. The first node has rank 0."""

    def record_pairs(self, pairs: Sequence[Pair]) -> None: ...

    def progress(self, fraction: float) -> None: ...


@dataclass(frozen=True)
class Check(Generic[S]):
    name: str
    #: What it proves, in a line.
    summary: str
    settings: type[S]
    #: One result for each of the lab's nodes. The runner adds what is common to all checks: it
    #: applies `peer_rules`, and fails a node for the `faults` of its executions.
    run: Callable[[Lab, S], Awaitable[list[CheckResult]]]
    #: Seconds, from the settings and the number of nodes.
    expected_s: Callable[[S, int], float]
    peer_rules: Sequence[PeerRule] = ()
    needs_torch: bool = True
    #: If true, the result is incomplete when the node has GPUs that torch cannot use.
    needs_gpus: bool = True
    #: If true, it refuses a busy node, and its load is stopped near the shutdown temperature.
    loads: bool = True
    #: For the pre-flight: what it needs and would not find, apart from torch and GPUs.
    obstacles: Callable[[Setup, S], Iterable[Obstacle]] | None = None
    #: If false, `run` and `obstacles` are called once for each vendor's nodes.
    mixes_vendors: bool = False


# Released names.
Verdict = CheckVerdict
Fault = BlamedPart
last_words = failure_message
with_witnessed = with_hardware_faults
