"""Each node is built as its settings say, or else as most of its peers are."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from pydantic import Field

from gputui.burnin.check import Check, Lab, Obstacle, Probe, Settings, Setup
from gputui.burnin.live_rules import live_findings
from gputui.core.check_results import (
    BlamedPart,
    CheckResult,
    CheckVerdict,
    Hardware,
    Relation,
    Threshold,
    ThresholdSource,
)
from gputui.core.model import Component, Finding
from gputui.core.telemetry import GpuHealth, GpuIdentity
from gputui.core.text import counted
from gputui.core.vendors import vendor_named
from gputui.diagnosis import catalogue
from gputui.diagnosis.rules import boot, gpus, links, ports

Value = str | float


class InventorySettings(Settings):
    """A setting that is left out is compared with the majority of the nodes."""

    gpus: int | None = Field(
        default=None, ge=1, le=64, description="GPUs in a node. Left out: [fleet] gpus_per_node."
    )
    model: str | None = Field(
        default=None, min_length=1, description="Words in each GPU's name, such as H100."
    )
    driver: str | None = Field(default=None, min_length=1, description="The driver's version.")
    vbios: str | None = Field(default=None, min_length=1, description="Each GPU's VBIOS version.")
    pcie_width: int | None = Field(
        default=None,
        ge=1,
        le=32,
        description="The fewest PCIe lanes for a GPU. Left out: [fleet] pcie_width.",
    )
    nvlinks: int | None = Field(
        default=None, ge=0, description="The fewest NVLinks or XGMI links up on a GPU."
    )
    ib_ports: int | None = Field(
        default=None, ge=0, description="The fewest active InfiniBand ports in a node."
    )
    ib_rate_gbps: float | None = Field(
        default=None, gt=0, description="The lowest rate of an active InfiniBand port."
    )


class Trait(NamedTuple):
    setting: str
    label: str
    component: Component
    #: Whether a node's GPUs or ports are alike by design. Widths and rates may vary by slot.
    uniform: bool = True
    #: If false, a value that no node reports means that the hardware does not have it.
    required: bool = False
    #: Its name in a threshold, if that is not its setting's.
    metric: str | None = None


_GPUS = Trait("gpus", "GPU count", Component.GPU)
_DRIVER = Trait("driver", "driver", Component.DRIVER, required=True)
_MODEL = Trait("model", "model", Component.GPU, required=True)
_VBIOS = Trait("vbios", "VBIOS", Component.GPU)
_WIDTH = Trait("pcie_width", "PCIe width", Component.PCIE, uniform=False)
_NVLINKS = Trait("nvlinks", "count of NVLinks up", Component.NVLINK)
_XGMI_LINKS = Trait("nvlinks", "count of XGMI links up", Component.XGMI, metric="xgmi_links")
_LINKS = {trait.component: trait for trait in (_NVLINKS, _XGMI_LINKS)}
_PORTS = Trait("ib_ports", "count of active InfiniBand ports", Component.CABLE)
_RATE = Trait("ib_rate_gbps", "rate in Gb/s", Component.CABLE, uniform=False)

_DRIVER_TROUBLES = {
    "no-library": "no NVIDIA driver, though GPUs are expected: libnvidia-ml.so.1 is missing",
    "not-loaded": "the {vendor.title} kernel module is not loaded",
    "mismatch": "the driver's library and kernel module differ in version",
    "hung": "the driver hung: {vendor.interface} does not answer",
    "denied": "no permission to read the GPUs",
}
_UNREADABLE = "{vendor.interface} cannot be read ({state})"
_CONFIG_KEYS = {"gpus": "[fleet] gpus_per_node", "pcie_width": "[fleet] pcie_width"}
_LEFT_TO_PEER_VOTES = {rule.id for rule in (gpus.MISSING, ports.DOWN, ports.UNMANAGED, ports.SLOW)}
_TREND_RULES = {trend.rule.id for rules in catalogue.shipped() for trend in rules.trends}


class Fact(NamedTuple):
    trait: Trait
    value: Value | None
    gpu: int | None = None
    port: str | None = None
    #: The GPU's model, for what is comparable only within a model.
    among: str | None = None

    @property
    def kind(self) -> Hashable:
        return self.trait, self.among

    @property
    def slot(self) -> Hashable:
        return self.kind, self.gpu, self.port

    @property
    def subject(self) -> str:
        if self.gpu is not None:
            return f"GPU {self.gpu}'s {self.trait.label}"
        return f"{self.port}'s {self.trait.label}" if self.port else f"the {self.trait.label}"


class PeerVotes:
    """What the nodes have, as votes."""

    def __init__(self, nodes: Iterable[Hardware]) -> None:
        self._votes: defaultdict[Hashable, Counter[Value]] = defaultdict(Counter)
        self._active_ports: Counter[str] = Counter()
        self.nodes = 0
        self.has_gpus = False
        #: Of the nodes that have GPUs.
        self.vendors: set[str] = set()
        for hardware in nodes:
            self.nodes += 1
            self.has_gpus |= bool(hardware.gpus)
            self.vendors.update([hardware.vendor] if hardware.gpus else ())
            self._active_ports.update(_active_ports(hardware))
            for fact in _facts(hardware):
                if fact.value is not None:
                    self._votes[fact.kind][fact.value] += 1
                    self._votes[fact.slot][fact.value] += 1

    def votes_on(self, fact: Fact) -> Counter[Value]:
        """The votes of the same slot in other nodes or, if they have no majority, of all similar
        slots.
        """
        slot = self._votes[fact.slot]
        settled = slot.total() > 1 and _majority(slot) is not None
        return slot if settled or not fact.trait.uniform else self._votes[fact.kind]

    def usual_ports(self) -> set[str]:
        return {name for name, count in self._active_ports.items() if 2 * count > self.nodes}


async def run(lab: Lab, settings: InventorySettings) -> list[CheckResult]:
    fleet = lab.config.fleet
    wanted = settings.model_copy(
        update={
            "gpus": settings.gpus or fleet.gpus_per_node,
            "pcie_width": settings.pcie_width or fleet.pcie_width,
        }
    )
    probes = {node: lab.probes[node] for node in (*lab.nodes, *lab.spares)}
    census = PeerVotes(probe.hardware for probe in probes.values())
    findings = live_findings(probes, wanted.pcie_width, rules=lab.config.rules)
    from_config = [name for name in _CONFIG_KEYS if getattr(settings, name) is None]
    return [
        judge(node, probes[node], wanted, census, findings[node]).judged_by(
            *_thresholds(probes[node].hardware, wanted, from_config, census)
        )
        for node in lab.nodes
    ]


def _thresholds(
    hardware: Hardware, wanted: InventorySettings, from_config: Collection[str], census: PeerVotes
) -> Iterator[Threshold]:
    for fact in _facts(hardware):
        name, votes = fact.trait.setting, census.votes_on(fact)
        given = getattr(wanted, name)
        expected = _majority(votes) if given is None else given
        if fact.value is None or expected is None or (given is None and votes.total() == 1):
            continue
        source: ThresholdSource = "peers"
        relation: Relation = "exactly"
        basis = "their majority"
        if given is not None:
            source, basis = (
                ("config", _CONFIG_KEYS[name]) if name in from_config else ("suite", name)
            )
            if fact.trait is _MODEL:
                relation = "contains"
            elif fact.trait is not _GPUS and not isinstance(given, str):
                relation = "at least"
        yield Threshold(
            metric=fact.trait.metric or name,
            value=fact.value,
            relation=relation,
            limit=expected,
            met=_compare(fact, given, census) is None,
            source=source,
            basis=basis,
            gpu=fact.gpu,
            device=fact.port,
        )


def _obstacles(setup: Setup, settings: InventorySettings) -> Iterator[Obstacle]:
    for node, probe in setup.probes.items():
        driver = probe.hardware.driver
        expected = settings.gpus or setup.config.fleet.gpus_per_node or probe.hardware.gpus_on_bus
        if driver in _DRIVER_TROUBLES and (driver != "no-library" or expected):
            yield Obstacle([node], _DRIVER_TROUBLES[driver].format(vendor=probe.vendor))


def judge(
    node: str,
    probe: Probe,
    wanted: InventorySettings,
    census: PeerVotes,
    findings: Sequence[Finding] | None = None,
) -> CheckResult:
    """`findings` come from the live rules. If None, they are computed with no peers."""
    hardware = probe.hardware
    if findings is None:
        findings = live_findings({node: probe}, wanted.pcie_width)[node]
    faults = list(_own_faults(hardware, findings, wanted))
    doubts = [
        f"GPU {index} gives no readings ({health.state})"
        for index, health in enumerate(hardware.health)
        if health.state != "ok"
    ]
    doubts += [f"{f.summary}, so soon after its boot" for f in findings if boot.is_excused(f)]
    if hardware.driver == "ok" and not (hardware.gpus and hardware.health):
        doubts.append("no GPU answers")
    blamed = {(fault.component, fault.gpu) for fault in faults}
    for fact in _facts(hardware):
        found = _compare(fact, getattr(wanted, fact.trait.setting), census)
        if isinstance(found, str):
            doubts.append(found)
        elif found and fact.trait is _PORTS:
            faults += list(_port_faults(hardware, census)) or [found]
        elif found and (found.component, found.gpu) not in blamed:
            faults.append(found)

    asked = (wanted.gpus, wanted.model, wanted.driver, wanted.vbios, wanted.pcie_width)
    gpus_expected = any(
        (*asked, wanted.nvlinks, census.has_gpus, hardware.gpus_on_bus, probe.cuda_devices)
    )
    if hardware.driver != "ok" and (hardware.driver != "no-library" or gpus_expected):
        verdict, summary = CheckVerdict.ERROR, _driver_trouble(probe, census)
    elif doubts:
        more = f" (+{len(doubts) - 1} more)" if len(doubts) > 1 else ""
        verdict, summary = CheckVerdict.INCOMPLETE, doubts[0] + more
    else:
        verdict, summary = CheckVerdict.PASS, _description(hardware, alone=census.nodes == 1)
    metrics: dict[str, float] = {"ib_ports_active": len(_active_ports(hardware))}
    if verdict is not CheckVerdict.ERROR:
        metrics["gpus"] = len(hardware.gpus)
    device = next((gpu.model for gpu in hardware.gpus if gpu.model), probe.device)
    return CheckResult(
        node=node, verdict=verdict, summary=summary, device=device, metrics=metrics
    ).failing(*faults)


def _driver_trouble(probe: Probe, census: PeerVotes) -> str:
    hardware = probe.hardware
    if not hardware.gpus_on_bus and census.vendors - {hardware.vendor}:
        return "no GPU is on its bus, though its peers have GPUs"
    trouble = _DRIVER_TROUBLES.get(hardware.driver, _UNREADABLE)
    return trouble.format(vendor=probe.vendor, state=hardware.driver)


def _facts(hardware: Hardware) -> Iterator[Fact]:
    if hardware.driver == "ok":
        yield Fact(_GPUS, len(hardware.gpus))
        yield Fact(_DRIVER, hardware.driver_version)
    for index, gpu, health in _answering_gpus(hardware):
        yield Fact(_MODEL, gpu.model, index)
        yield Fact(_VBIOS, gpu.firmware, index, among=gpu.model)
        # A superchip's PCIe link carries no data, and partitioning turns NVLink off.
        if gpu.copies_over_pcie:
            yield Fact(_WIDTH, health.pcie_width, index, among=gpu.model)
        if not gpu.partitioned:
            link = vendor_named(hardware.vendor).link_component
            yield Fact(_LINKS[link], health.gpu_links_up, index, among=gpu.model)
    yield Fact(_PORTS, len(_active_ports(hardware)))
    for port in hardware.ports:
        if port.state == "active" and not port.detachable:
            yield Fact(_RATE, port.rate_gbps, port=port.name)


def _compare(fact: Fact, wanted: Value | None, census: PeerVotes) -> BlamedPart | str | None:
    """A fault, a doubt in words, or None if all is well."""
    votes = census.votes_on(fact)
    if fact.value is None:
        known = wanted or votes or fact.trait.required
        return f"{fact.subject} cannot be read" if known else None
    expected = _majority(votes) if wanted is None else wanted
    if expected is None:
        split = ", ".join(f"{_shown(value)} ({n})" for value, n in votes.most_common(4))
        return f"no majority on {fact.subject}: {split}; set {fact.trait.setting} to settle it"
    source = "peers have" if wanted is None else "expected"
    difference = f"{fact.subject} is {_shown(fact.value)}, {source} {_shown(expected)}"
    if isinstance(fact.value, str) or isinstance(expected, str):
        have, want = str(fact.value).lower(), str(expected).lower()
        partly = fact.trait is _MODEL and wanted is not None
        if have == want or (partly and _words(want) in _words(have)):
            return None
    elif fact.value == expected:
        return None
    elif fact.value > expected:
        # Having more is not this node's fault, but it may be the majority's.
        return difference if wanted is None or fact.trait is _GPUS else None
    return BlamedPart(fact.trait.component, difference, fact.gpu, fact.port)


def _own_faults(
    hardware: Hardware, findings: Sequence[Finding], wanted: InventorySettings
) -> Iterator[BlamedPart]:
    """The faults that the fleet screen would show too."""
    if hardware.driver == "gpu-lost":
        yield BlamedPart(
            Component.PCIE, "the driver will not start: a GPU is lost or needs a reset"
        )
    for finding in findings:
        left_to_votes = finding.rule in _LEFT_TO_PEER_VOTES or (
            finding.rule in (links.LINK_DOWN.id, links.XGMI_DOWN.id) and wanted.nvlinks is not None
        )
        # One sample cannot show that a condition lasts, unless the GPU itself says why.
        passing = finding.rule in _TREND_RULES and not finding.certain
        if finding.is_fault and not (left_to_votes or passing):
            yield BlamedPart(finding.component, finding.summary, finding.gpu, finding.device)


def _port_faults(hardware: Hardware, census: PeerVotes) -> Iterator[BlamedPart]:
    """The ports that a node with too few is missing, if its peers use the same port names."""
    ports = {port.name: port for port in hardware.ports}
    usual = census.usual_ports()
    if usual.isdisjoint(ports):
        return
    for name in sorted(usual.difference(_active_ports(hardware))):
        port = ports.get(name)
        component = Component.CABLE if port and port.physical_state != "LinkUp" else Component.NIC
        state = (port.state or "down") if port else "missing"
        yield BlamedPart(
            component, f"InfiniBand {name} is {state}, and active on peers", device=name
        )


def _description(hardware: Hardware, alone: bool) -> str:
    ports = counted(len(_active_ports(hardware)), "active InfiniBand port")
    if not hardware.gpus:
        return f"no NVIDIA driver and no GPU expected; {ports}"
    built = f"{len(hardware.gpus)} × {hardware.gpus[0].model}, driver {hardware.driver_version}"
    return f"{built}, {ports}{'; no peers to compare with' if alone else ''}"


def _answering_gpus(hardware: Hardware) -> Iterator[tuple[int, GpuIdentity, GpuHealth]]:
    for index, (gpu, health) in enumerate(zip(hardware.gpus, hardware.health, strict=False)):
        if health.state == "ok":
            yield index, gpu, health


def _active_ports(hardware: Hardware) -> list[str]:
    return [port.name for port in hardware.ports if port.state == "active" and not port.detachable]


def _majority(votes: Counter[Value]) -> Value | None:
    return next((value for value, count in votes.items() if 2 * count > votes.total()), None)


def _words(name: str) -> str:
    """Pads a name for matching whole words, so that A10 is not found in A100."""
    return f" {' '.join(name.replace('-', ' ').split())} "


def _shown(value: Value) -> str:
    return value if isinstance(value, str) else f"{value:g}"


CHECK = Check(
    name="inventory",
    summary="GPUs, driver, VBIOS, links and InfiniBand ports match the majority or the settings",
    settings=InventorySettings,
    run=run,
    expected_s=lambda settings, nodes: 1.0,
    needs_torch=False,
    needs_gpus=False,
    loads=False,
    obstacles=_obstacles,
)


# Released names.
Census = PeerVotes
