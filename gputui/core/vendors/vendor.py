"""What differs between GPU vendors on the bastion: their words, tools and kernel lines."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gputui.core.model import Component, Finding, Remedy
from gputui.node.wire import GpuMetric

_OF_GPUS = (Component.GPU, Component.HBM, Component.XGMI, Component.DRIVER)


@dataclass(frozen=True, kw_only=True)
class ResetTool:
    #: The GPUs are appended to it as one argument.
    command: tuple[str, ...]
    #: By exit status, the cause and the fix.
    statuses: Mapping[int, tuple[str, str]]
    #: If a reset always takes every GPU of the node, the argument that names them all.
    every_gpu: str = ""
    #: If it can fail and still exit with 0, a pattern for what it then prints.
    failure: str = ""


@dataclass(frozen=True, kw_only=True)
class Warranty:
    """What `collect` stores of its GPUs, and what that means for a claim."""

    #: Each item with its title. The node's back end gathers them.
    items: Mapping[str, str]
    #: The item that lists each GPU's fields, what that comes from, and the fields to report.
    query: str
    query_source: str
    fields: tuple[str, ...]
    #: The criteria for an RMA: by a fault's rule, and by a field that says Yes.
    criterion_of_rule: Mapping[str, str]
    criterion_of_flag: Mapping[str, str]
    #: The check whose results a claim should have, and the vendor's test that decides it.
    check: str
    diagnostic: str


@dataclass(frozen=True, kw_only=True)
class Vendor:
    #: As its back end on the node gives it.
    name: str
    title: str
    #: What the agent reads its GPUs through.
    interface: str
    #: Its tool on the node.
    smi: str
    #: A link between its GPUs, and the part that such a link is.
    link: str
    link_component: Component
    #: What it calls a GPU that is divided, unless the GPU names its own mode.
    partitioned: str
    #: Finds the models whose links are wired on a board, and so are never just left unbridged.
    baseboard_models: str
    #: What a GPU did with bad memory: it failed to replace it, or has yet to.
    remap_failed: str
    remap_pending: str
    remapped: str
    #: Whether a real GPU has been seen to report faults as our rules expect. If not, none of its
    #: GPUs' findings is certain, and automation neither acts on them nor checks its idle nodes.
    is_proven: bool
    reset: ResetTool
    warranty: Warranty
    #: What programs call its GPUs through, and the variable that picks them.
    runtime: str
    visible_devices: str
    #: Whether its datasheets' all-reduce figures are floors that it publishes, and not usual ones.
    has_allreduce_floors: bool = False
    #: Patterns for its models' names, and for lines of a log that only its software prints. The
    #: default vendor needs neither.
    models: str = ""
    log_marks: str = ""
    #: What its torch is built for, and its library of collectives.
    torch_runtime: str
    collectives: str
    #: Whether torch numbers and names its GPUs as the agent does.
    torch_matches_agent: bool
    #: The environment of every check, and the one in which torch sees no GPU.
    check_env: Mapping[str, str]
    hide_gpus_env: Mapping[str, str]
    #: What a login needs to run a program on its GPUs.
    gpu_access: str
    #: The checks that do not apply to its GPUs, and why.
    skipped_checks: Mapping[str, str] = field(default_factory=dict)
    #: By a rule's id and remedy, advice that replaces the rule's own.
    advice: Mapping[tuple[str, Remedy], str] = field(default_factory=dict)
    #: Codes from `GPU_EVENTS`, each with a pattern for the start of a kernel line. The first match
    #: wins. The group `pci` is the GPU's address.
    kernel_lines: tuple[tuple[str, str], ...] = ()
    #: A scheduler that lists more GPUs than this for a node is counting their partitions.
    most_gpus: int | None = None
    #: The Prometheus labels that only its GPUs have. `{index}` is the GPU's.
    metric_labels: Mapping[str, str] = field(default_factory=dict)
    #: The title of the column that counts what `remapped` names.
    remapped_title: str = "REMAP"
    #: What its back end never reads, so that the screens give it no room.
    unread_metrics: frozenset[GpuMetric] = frozenset()
    #: What shows of its driver's events while the kernel log is unreadable.
    without_kernel_log: str = "no event shows here"

    def is_proven_for(self, finding: Finding) -> bool:
        """What is found of the host holds whichever GPUs it has."""
        return self.is_proven or (finding.gpu is None and finding.component not in _OF_GPUS)

    def applied(self, findings: Iterable[Finding]) -> list[Finding]:
        """The findings of a node that has this vendor's GPUs."""
        adapted = []
        for found in findings:
            action = self.advice.get((found.rule, found.remedy), found.action)
            certain = found.certain and self.is_proven_for(found)
            is_same = (action, certain) == (found.action, found.certain)
            adapted.append(found if is_same else found.but(action=action, certain=certain))
        return adapted
