"""Problems that a GPU's own state shows, with no history needed."""

from collections.abc import Iterator, Sequence

from gputui.core.model import Component, Finding, Remedy, SchedulerNode, Severity
from gputui.core.telemetry import GpuHealth, GpuIdentity
from gputui.core.text import counted, number
from gputui.core.vendors import Vendor
from gputui.diagnosis.node import Node
from gputui.diagnosis.peer_builds import Build
from gputui.diagnosis.rule import Rule
from gputui.diagnosis.rule_set import RuleSet
from gputui.diagnosis.rules import fabric, links
from gputui.node.driver import HUNG_AFTER_S

_INFO, _WARNING, _CRITICAL = Severity.INFO, Severity.WARNING, Severity.CRITICAL
REPLACE_IT = "Drain it, run the vendor's field diagnostic, and ask for an RMA."
_LABELS_SHOWN = 4

#: The driver says that the GPU is lost, or the kernel logs that it fell off the bus (Xid 79).
LOST = Rule("gpu-lost", _CRITICAL, Component.PCIE, remedy=Remedy.REBOOT, certain=True)
#: The node has fewer GPUs than the config, the scheduler, the PCI bus, its past or its peers say.
#: Half of its peers' number, or fewer, counts as a smaller build.
MISSING = Rule("gpu-missing", _CRITICAL, Component.GPU, remedy=Remedy.REBOOT)
#: Kubernetes has fewer GPUs allocatable than the node's capacity, as when the device plugin marks
#: one unhealthy. Or the capacity is 0, as when the plugin has died. Or a label from AMD's
#: metrics exporter calls a GPU unhealthy.
WITHHELD = Rule(
    "gpu-withheld",
    _WARNING,
    Component.SOFTWARE,
    "See why in the log of the node's device plugin. Restart it once the GPU is fixed.",
    remedy=Remedy.TELL_SITE,
)
#: pam_slurm_adopt put the login inside a job, or the login is in a container. Either hides the
#: other GPUs.
CONFINED = Rule(
    "confined-login",
    _INFO,
    Component.CONNECTION,
    "Have operators exempted from pam_slurm_adopt to see every GPU.",
    blind=True,
    remedy=Remedy.TELL_SITE,
)
#: The driver has not answered for this GPU in 10 s.
HUNG = Rule(
    "gpu-hung", _CRITICAL, Component.DRIVER, "Drain it, then `gputui reboot`.", remedy=Remedy.REBOOT
)
#: One GPU has not answered for 2 s.
SLOW = Rule("gpu-slow", _INFO, Component.DRIVER, "Wait a moment.", blind=True, remedy=Remedy.NONE)
#: The driver is resetting GPUs. After 2 minutes they count as hung.
RESETTING = Rule(
    "gpu-resetting",
    _WARNING,
    Component.DRIVER,
    "Wait a moment. If nobody asked for this reset, the kernel log says why it began.",
    blind=True,
    remedy=Remedy.WATCH,
)
#: For three health readings, an idle GPU with no process has over a tenth of its memory in use.
MEMORY_HELD = Rule(
    "memory-held",
    _WARNING,
    Component.DRIVER,
    "Drain it, then `gputui reboot`: jobs will run out of memory, and a reset may not free it.",
    remedy=Remedy.REBOOT,
)
#: This user may not read one GPU, or it gives no readings.
UNREADABLE = Rule(
    "gpu-unreadable",
    _WARNING,
    Component.DRIVER,
    "Try the vendor's tool on the node.",
    blind=True,
    remedy=Remedy.TELL_SITE,
)
#: The driver asks for a GPU reset.
NEEDS_RESET = Rule("needs-reset", _CRITICAL, Component.GPU, remedy=Remedy.RESET, certain=True)
#: The driver asks for a reboot.
NEEDS_REBOOT = Rule("needs-reboot", _CRITICAL, Component.GPU, remedy=Remedy.REBOOT, certain=True)
#: A bad memory row could not be remapped, or a bad page retired.
REMAP_FAILED = Rule(
    "remap-failed",
    _CRITICAL,
    Component.HBM,
    REPLACE_IT,
    remedy=Remedy.REPAIR,
    certain=True,
)
#: A row remap or a page retirement is waiting for a reset.
REMAP_PENDING = Rule(
    "remap-pending", _WARNING, Component.HBM, remedy=Remedy.RESET_WHEN_IDLE, certain=True
)
#: The GPU has had an uncorrectable ECC error since its last reset.
ECC_SINCE_RESET = Rule(
    "ecc-since-reset", _WARNING, Component.HBM, remedy=Remedy.RESET_WHEN_IDLE, certain=True
)
#: The GPU is past its threshold of SRAM errors. Only root can read this.
SRAM_WORN_OUT = Rule(
    "sram-worn-out",
    _CRITICAL,
    Component.GPU,
    REPLACE_IT,
    remedy=Remedy.REPAIR,
    certain=True,
)
#: The driver says that a memory fault cannot be repaired.
UNREPAIRABLE = Rule(
    "memory-unrepairable",
    _CRITICAL,
    Component.HBM,
    REPLACE_IT,
    remedy=Remedy.REPAIR,
    certain=True,
)
#: The next reset will replace a faulty part with a spare.
REPAIR_PENDING = Rule(
    "repair-pending", _WARNING, Component.GPU, remedy=Remedy.RESET_WHEN_IDLE, certain=True
)
#: The driver asks for peer-to-peer traffic to stop. It clears this by itself.
PEER_TRAFFIC = Rule(
    "stop-peer-traffic",
    _WARNING,
    Component.NVLINK,
    "Do not reset it yet. End the jobs that use its NVLinks, and see whether this clears.",
    remedy=Remedy.WATCH,
)
#: The driver asks for the IMEX domain to be recovered.
IMEX_DOMAIN = Rule(
    "imex-recovery",
    _WARNING,
    Component.SOFTWARE,
    "Do not reset the GPU. Check nvidia-imex on its domain's nodes: `nvidia-imex-ctl -N`.",
    remedy=Remedy.TELL_SITE,
)


def _withheld(scheduled: SchedulerNode, now: float) -> Iterator[Finding]:
    labels = [f"label {key}=unhealthy" for key in scheduled.unhealthy_labels[:_LABELS_SHOWN]]
    if withheld := scheduled.gpus_withheld:
        summary = f"the scheduler withholds {withheld} of {counted(scheduled.gpus, 'GPU')}"
        fewer = "its allocatable GPUs are fewer than its capacity"
        yield WITHHELD.finding(summary, now, fewer, *labels)
    elif scheduled.had_gpus and not scheduled.gpus and scheduled.state != "down":
        summary = "the scheduler offers none of its GPUs"
        yield WITHHELD.finding(summary, now, "its capacity is 0, as when the device plugin died")
    elif labels:
        rule = WITHHELD.advising(Remedy.TELL_SITE, "See why in the log of the metrics exporter.")
        summary = "the scheduler still offers a GPU that is labelled unhealthy"
        yield rule.finding(summary, now, *labels)


def _findings(node: Node, peer_build: Build, now: float) -> Iterator[Finding]:
    health = node.health
    if node.scheduled is not None:
        yield from _withheld(node.scheduled, now)
    if health is None or health.driver != "ok":
        return
    yield from _missing(node, len(health.gpus), peer_build, now)
    # One reset takes every linked GPU, so these two are findings of the node.
    if resetting := sum(gpu.state == "resetting" for gpu in health.gpus):
        yield RESETTING.finding(f"the driver is resetting {counted(resetting, 'GPU')}", now)
    if held := [n for n, gpu in enumerate(health.gpus) if gpu.memory_held and gpu.state == "ok"]:
        yield memory_held_on(held, now)
    for index, (identity, gpu) in enumerate(zip(node.gpus, health.gpus, strict=False)):
        if gpu.state == "ok":
            for rule, summary, *evidence in (*_memory(gpu, node.vendor), *_recovery(gpu)):
                yield rule.finding(f"GPU {index} {summary}", now, *evidence, gpu=index)
        elif gpu.state != "resetting":
            yield _not_answering(index, identity, gpu, now)


def memory_held_on(gpus: Sequence[int], now: float) -> Finding:
    summary = f"memory is held on {counted(len(gpus), 'idle GPU')}"
    return MEMORY_HELD.finding(summary, now, f"GPU {', '.join(map(str, gpus))}")


def _missing(node: Node, present: int, peer_build: Build, now: float) -> Iterator[Finding]:
    expected, source = node.expected_gpus
    # Half of the usual number, or fewer, is taken for a smaller kind of node.
    if (
        node.configured_gpus is None
        and peer_build.gpus
        and expected < peer_build.gpus < 2 * present
    ):
        expected, source = peer_build.gpus, "its peers have"
    if present >= expected:
        return
    if job := node.inventory and node.inventory.confined_to_job:
        yield CONFINED.finding(f"this login sees only the {present} GPUs of job {job}", now)
    elif _is_given_fewer(node, present):
        rule = CONFINED.advising(Remedy.TELL_SITE, "Log in to the host to see every GPU.")
        yield rule.finding(f"this container is given {present} of {expected} GPUs", now)
    else:
        summary = f"{counted(expected - present, 'GPU')} missing: {present} of {expected} present"
        yield MISSING.finding(summary, now, f"the driver shows {present}, and {source} {expected}")


def _is_given_fewer(node: Node, present: int) -> bool:
    """A container sees every GPU on the host's bus, but may be given only some of them.

    It still needs as many as it had earlier, and as the config and the scheduler list.
    """
    listed = node.scheduled.gpus if node.scheduled else 0
    own = max(node.configured_gpus or 0, node.most_gpus_seen, listed)
    return bool(node.inventory and node.inventory.in_container) and present >= own


def _not_answering(index: int, identity: GpuIdentity, gpu: GpuHealth, now: float) -> Finding:
    rule, summary, since = {
        "lost": (LOST, "is lost: it fell off the bus", now),
        "reset-required": (NEEDS_RESET, "is unusable until it is reset", now),
        "hung": (HUNG, "hung: the driver does not answer for it", now - HUNG_AFTER_S),
        "slow": (SLOW, "is slow to answer", now),
        "denied": (UNREADABLE, "cannot be read by this user", now),
        "unreadable": (UNREADABLE, "gives no readings", now),
    }[gpu.state]
    where = (
        [f"serial {identity.serial or identity.uuid} at {identity.pci}"] if identity.uuid else []
    )
    return rule.finding(f"GPU {index} {summary}", since, *where, gpu=index)


_Problem = tuple[Rule, str, *tuple[str, ...]]


def _memory(gpu: GpuHealth, vendor: Vendor) -> Iterator[_Problem]:
    if gpu.remap_failed:
        yield REMAP_FAILED, vendor.remap_failed, f"{vendor.remapped}: {number(gpu.remapped_rows)}"
    elif gpu.remap_pending:
        yield REMAP_PENDING, vendor.remap_pending
    elif errors := gpu.ecc_uncorrected_since_reset:
        yield (
            ECC_SINCE_RESET,
            f"has had {counted(errors, 'uncorrectable ECC error')} since its reset",
        )
    if gpu.sram_worn_out:
        yield SRAM_WORN_OUT, "is past its threshold of SRAM errors"
    if gpu.memory_unrepairable:
        yield UNREPAIRABLE, "has a memory fault that cannot be repaired"
    elif gpu.repair_pending:
        yield REPAIR_PENDING, "has a faulty part that the next reset replaces with a spare"


def _recovery(gpu: GpuHealth) -> Iterator[_Problem]:
    if gpu.recovery == "reboot":
        yield NEEDS_REBOOT, "needs the node rebooted, says the driver"
    elif gpu.recovery == "reset":
        yield NEEDS_RESET, "needs a reset, says the driver"
    elif gpu.recovery == "drain":
        yield PEER_TRAFFIC, "needs its peer-to-peer traffic stopped, says the driver"
    elif gpu.recovery == "imex":
        yield IMEX_DOMAIN, "needs its IMEX domain recovered, says the driver"


RULES = RuleSet(_findings, order=30)


# Released names.
NARROW_LINK, LINK_DOWN = links.NARROW_LINK, links.LINK_DOWN
FABRIC_DOWN, FABRIC_WAITING = fabric.FABRIC_DOWN, fabric.FABRIC_WAITING


def gpu_findings(node: Node, norm: Build, now: float) -> Iterator[Finding]:
    for findings in (_findings, links.link_findings, fabric.fabric_findings):
        yield from findings(node, norm, now)
