"""What a warranty claim has, which of the vendor's criteria it meets, and what it lacks."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gputui.core import hostlist
from gputui.core.artifacts import Artifact, items_of, serial_in
from gputui.core.check_results import DatedResult
from gputui.core.history_records import Fault, Incident, ServicePeriod
from gputui.core.repair_state import Repair
from gputui.core.text import counted, minute
from gputui.core.vendors import NVIDIA, Vendor
from gputui.history.batch_or_site import Suspect
from gputui.history.parts import PartHistory, Swap

Kind = Literal["part", "node", "batch"]

_XID_64 = re.compile(r"\bxid(?: \(PCI:[^)]*\))?[ :#=-]*64\b", re.IGNORECASE)
_INVENTORY_FIELDS = {
    "part_number": "The part number",
    "batch": "The batch",
    "delivered_at": "The delivery date",
    "warranty_ends_at": "The warranty's end",
}


class CollectedGpu(NamedTuple):
    """One GPU in a collected query, such as `nvidia-smi -q`."""

    node: str
    at: float
    fields: dict[str, str]

    @property
    def serial(self) -> str:
        return serial_in(self.fields)


class FaultReadings(NamedTuple):
    """One GPU's readings as an incident began. For a minute or an hour, the highest."""

    incident: int
    at: float
    resolution: str
    node: str
    gpu: int
    serial: str
    temperature_c: float | None
    memory_temperature_c: float | None
    power_w: float | None


class BatchFigures(NamedTuple):
    #: None if the inventory gives it no days in service.
    suspect: Suspect | None
    #: False where the batches sit in racks of their own.
    stratified: bool
    fleet_verdict: str


@dataclass(frozen=True)
class Claim:
    kind: Kind
    subject: str
    made_at: float
    simulated: bool
    #: All of these are oldest first.
    stays: list[ServicePeriod]
    incidents: list[Incident]
    swaps: list[Swap]
    repairs: list[Repair]
    checks: list[DatedResult]
    exhibits: list[Artifact]
    vitals: list[FaultReadings]
    #: The parts that failed most.
    parts: list[PartHistory]
    #: The newest of each GPU. Two may share a serial.
    readings: dict[str, CollectedGpu]
    batch: BatchFigures | None = None
    #: Of a part: the incidents on its nodes, while it sat there, that name no part.
    unassigned: int = 0
    #: Each node's, and that of the claim's subject.
    vendors: Mapping[str, Vendor] = field(default_factory=dict)
    vendor: Vendor = NVIDIA

    def vendor_on(self, node: str) -> Vendor:
        return self.vendors.get(node, self.vendor)


class Criterion(NamedTuple):
    #: A serial, or where the part sat if it has none.
    part: str
    criterion: str
    evidence: str


class MissingItem(NamedTuple):
    item: str
    why: str


def criteria_met(claim: Claim) -> list[Criterion]:
    """The RMA criteria for memory. The vendor's own test makes the final decision."""
    met: dict[tuple[str, str], str] = {}
    for fault in (fault for incident in claim.incidents for fault in incident.faults):
        part = fault.serial or f"{fault.node} {fault.part}".strip()
        of_another_part = claim.kind == "part" and part != claim.subject
        criterion = _criterion_of(fault, claim.vendor_on(fault.node))
        if criterion and not of_another_part:
            met.setdefault((part, criterion), f"{minute(fault.started_at)} UTC: {fault.summary}")
    for name, reading in claim.readings.items():
        warranty = claim.vendor_on(reading.node).warranty
        for flag, criterion in warranty.criterion_of_flag.items():
            if reading.fields.get(flag) == "Yes":
                serial = reading.serial or name
                which = "" if name == serial else f", of the GPU at {reading.fields['Bus Id']}"
                said = f"{warranty.query_source} says {flag}: Yes{which}"
                met[serial, criterion] = f"{minute(reading.at)} UTC: {said}"
    return [Criterion(*key, evidence) for key, evidence in met.items()]


def _criterion_of(fault: Fault, vendor: Vendor) -> str | None:
    """An imported fault has no rule, only its text."""
    rule = fault.rule or ("xid-64" if _XID_64.search(fault.summary) else "")
    return vendor.warranty.criterion_of_rule.get(rule)


def conclusion(claim: Claim) -> str:
    diagnostic = claim.vendor.warranty.diagnostic
    if parts := list(dict.fromkeys(met.part for met in criteria_met(claim))):
        who = ", ".join(parts) if len(parts) <= 3 else counted(len(parts), "part")
        return f"RMA candidate: {who}. The vendor's {diagnostic} decides."
    if not claim.incidents:
        none = "No incident names it" if claim.unassigned else "No incident is on record"
        return f"{none}, and none of the vendor's memory criteria is met."
    return (
        f"None of the vendor's memory criteria is met. The claim rests on "
        f"{counted(len(claim.incidents), 'incident')} and on the vendor's {diagnostic}."
    )


def gaps(claim: Claim) -> list[MissingItem]:
    found = [*_uncollected(claim), *_missing_from_inventory(claim)]
    if claim.parts and not any(part.points_to in ("part", "both") for part in claim.parts):
        why = "No fault has followed a part to another slot. Swap it with a healthy one."
        found.append(MissingItem("Proof that the host is not the cause", why))
    if claim.unassigned:
        item = f"The serial in {counted(claim.unassigned, 'incident')} on its node, left out here"
        why = "Give it with `gputui history reassign ID --serial S`, or claim on the node."
        found.append(MissingItem(item, why))
    if not claim.checks:
        why = f"Run `gputui check {claim.vendor.warranty.check} -w NODE`."
        found.append(MissingItem("Check results", why))
    if claim.batch and not (claim.batch.suspect and claim.batch.suspect.against_rest):
        why = "Import an inventory with this batch and another: `gputui history import FILE`."
        found.append(MissingItem("The ratio against other batches", why))
    if unrecorded := len(claim.incidents) - len({each.incident for each in claim.vitals}):
        why = f"Not recorded, or no longer kept, for {counted(unrecorded, 'incident')}."
        found.append(MissingItem("Temperature and power at the time", why))
    why = "The vendor supplies that tool; gputui cannot run it."
    return [*found, MissingItem(f"The {claim.vendor.warranty.diagnostic}'s log", why)]


def _uncollected(claim: Claim) -> Iterator[MissingItem]:
    """Evidence collected before a node's last incident does not count."""
    last_failed = {incident.lead.node: incident.started_at for incident in claim.incidents}
    if not last_failed and claim.kind != "batch":
        last_failed = {period.node: 0.0 for period in claim.stays[-1:] if period.node}
        last_failed |= {artifact.node: 0.0 for artifact in claim.exhibits}
    wanted = {node: items_of(claim.vendor_on(node)) for node in last_failed}
    for item, title in {i: t for items in wanted.values() for i, t in items.items()}.items():
        lacking: dict[str, list[str]] = {}
        for node, failed_at in last_failed.items():
            if item not in wanted[node]:
                continue
            since = failed_at if item in claim.vendor_on(node).warranty.items else 0.0
            tries = [e for e in claim.exhibits if (e.node, e.item) == (node, item)]
            if not any(e.state == "stored" and e.at >= since for e in tries):
                lacking.setdefault(_why_lacking(tries, since), []).append(node)
        for why, nodes in lacking.items():
            yield MissingItem(f"{title}, from {hostlist.compress(nodes)}", why)


def _why_lacking(tries: list[Artifact], since: float) -> str:
    if tries and tries[-1].at >= since:
        return f"It is {tries[-1].state}: {tries[-1].problem}."
    return "It dates from before the last incident. " * bool(tries) + "Run `gputui collect NODE`."


def _missing_from_inventory(claim: Claim) -> Iterator[MissingItem]:
    failed = {incident.lead.serial for incident in claim.incidents} - {""}
    periods = [period for period in claim.stays if period.serial in failed] or claim.stays
    parts = {period.serial for period in periods} | failed or {""}
    if claim.incidents and not failed and not any(parts):
        yield MissingItem(
            "The part's serial", "Give it with `gputui history reassign ID --serial S`."
        )
    for name, title in _INVENTORY_FIELDS.items():
        known = {period.serial for period in periods if getattr(period, name)}
        if name == "part_number":
            known |= {r.serial for r in claim.readings.values() if "Board Part Number" in r.fields}
        if lacking := parts - known:
            some = f", for {counted(len(lacking), 'part')}" * (len(parts) > 1)
            yield MissingItem(
                title + some, "Import an inventory that has it: `gputui history import FILE`."
            )


# Released names.
Reading = CollectedGpu
Vitals = FaultReadings
Gap = MissingItem
