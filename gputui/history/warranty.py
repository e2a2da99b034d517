"""One zip for a claim on a part, a node or a batch: gathers the evidence, and writes it."""

import io
import itertools
import math
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gputui.actions.site import Site
from gputui.burnin.reports.run_summary import DEMO_FLEET
from gputui.core.artifacts import Artifact, file_name, gpus_in_query, serial_in
from gputui.core.errors import InputError, did_you_mean
from gputui.core.history_records import Incident, Scope, ServicePeriod
from gputui.core.text import clean, timestamp
from gputui.core.vendors import VENDORS, Vendor, vendor_named, vendor_of_model
from gputui.history import claim_report, exports, parts, wording
from gputui.history.analysis import review
from gputui.history.claims import BatchFigures, Claim, CollectedGpu, Kind
from gputui.history.fault_readings import readings_at
from gputui.history.queries import HistoryQueries

_MOST_VERDICTS = 50
_QUERIES = {vendor.warranty.query: vendor for vendor in VENDORS.values()}


class Bundle(NamedTuple):
    path: Path
    claim: Claim
    files: list[str]


def write_bundle(site: Site, subject: str, batch: bool, output: Path | None) -> Bundle:
    """`subject` is a serial, a node or a batch; with `batch`, it can only be the last.

    `output` is a new file, or a folder to make one in. No file is ever overwritten.
    """
    queries = HistoryQueries(site)
    claim = _claim(site, queries, _kind(site, queries, subject, batch), subject)
    path = output or Path()
    try:
        path, file = _created(path, f"warranty-{_safe(subject)}-{wording.day(claim.made_at)}")
        try:
            with file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as bundle:
                for name, content in _files(site, queries, claim):
                    bundle.writestr(name, content)
        except BaseException:
            path.unlink()
            raise
    except FileExistsError:
        raise InputError(f"{path} exists already. Name another file, or a folder.") from None
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Name another path with -o."
        ) from None
    return Bundle(path.resolve(), claim, bundle.namelist())


def _kind(site: Site, queries: HistoryQueries, subject: str, batch: bool) -> Kind:
    names: dict[Kind, set[str]] = {"batch": set(queries.ledger.batch.names) - {""}}
    if not batch:
        nodes = queries.nodes() | {repair.node for repair in site.store.repairs.of(None)}
        nodes |= {artifact.node for artifact in site.store.collected.of(None)}
        names = {"part": queries.serials(), "node": nodes, **names}
    for kind, known in names.items():
        if subject in known:
            return kind
    spelt = {name.lower(): name for known in names.values() for name in known}
    hint = did_you_mean(subject, spelt.values(), 0.8)
    if subject.lower() in spelt:
        hint = f" Did you mean {spelt[subject.lower()]!r}?"
    what, by = ("batch", "batch") if batch else ("serial, node or batch", "serial")
    raise InputError(f"No {what} {subject!r} is on record.{hint} See `gputui history --by {by}`.")


def _claim(site: Site, queries: HistoryQueries, kind: Kind, subject: str) -> Claim:
    store, index = site.store, queries.ledger
    field = "serial" if kind == "part" else kind
    periods = [period for period in index.stays if getattr(period, field) == subject]
    periods.sort(key=lambda period: period.started_at)
    incidents = _incidents(queries, kind, subject)[::-1]
    spans = {subject: (-math.inf, math.inf)} if kind == "node" else _spans(kind, periods, incidents)

    def concerns(node: str, at: float) -> bool:
        return spans[node][0] <= at <= spans[node][1]

    artifacts = [e for e in store.collected.of(spans) if concerns(e.node, e.at)]
    failures = Counter(incident.lead.serial for incident in incidents if incident.lead.serial)
    serials = {period.serial for period in periods} | failures.keys()
    readings = _readings(artifacts, store.collected.content)
    worst = [subject] if kind == "part" else [s for s, _ in failures.most_common(_MOST_VERDICTS)]
    vendors, vendor = _vendors([*periods, *_seen(site, spans, serials)], artifacts)
    return Claim(
        kind=kind,
        subject=subject,
        made_at=index.now,
        simulated=site.config.fleet.name == DEMO_FLEET or any(e.simulated for e in artifacts),
        stays=periods,
        incidents=incidents,
        swaps=[
            swap
            for swap in parts.swaps(index.stays)
            if (swap.node == subject if kind == "node" else {swap.removed, swap.fitted} & serials)
        ],
        repairs=[r for r in store.repairs.of(spans) if concerns(r.node, r.started_at)],
        checks=[c for c in store.runs.results_on(spans) if concerns(c.result.node, c.at)],
        exhibits=artifacts,
        vitals=[each for incident in incidents for each in readings_at(store.telemetry, incident)],
        parts=[queries.part(serial) for serial in worst],
        readings={n: r for n, r in readings.items() if kind == "node" or r.serial in serials},
        batch=_batch_figures(queries, subject) if kind == "batch" else None,
        unassigned=_unassigned(queries, periods) if kind == "part" else 0,
        vendors=vendors,
        vendor=vendor,
    )


def _seen(site: Site, nodes: Collection[str], serials: set[str]) -> list[ServicePeriod]:
    """The GPUs that gputui saw on these nodes. Those with these serials come last."""
    seen = [period for period in site.store.inventory.seen() if period.node in nodes]
    return sorted(seen, key=lambda period: (period.serial in serials, period.started_at))


def _vendors(
    periods: list[ServicePeriod], artifacts: list[Artifact]
) -> tuple[dict[str, Vendor], Vendor]:
    """Each node's, and the commonest. What was collected outranks a model's name."""
    vendors = {period.node: vendor_of_model(period.model) for period in periods if period.model}
    vendors |= {each.node: _QUERIES[each.item] for each in artifacts if each.item in _QUERIES}
    counts = Counter(vendor.name for vendor in vendors.values())
    return vendors, vendor_named(max(counts, key=counts.__getitem__, default=None))


def _incidents(queries: HistoryQueries, kind: Kind, subject: str) -> list[Incident]:
    if kind == "part":
        return queries.incidents_of(subject)
    scope = Scope(nodes=frozenset([subject])) if kind == "node" else Scope(batch=subject)
    return list(queries.incidents(scope))


def _spans(
    kind: Kind, periods: list[ServicePeriod], incidents: list[Incident]
) -> dict[str, tuple[float, float]]:
    """When each node held the claim's subject. Of a batch's nodes, only those that failed count."""
    failed = {incident.lead.node for incident in incidents}
    held = [
        (period.node, period.started_at, period.until)
        for period in periods
        if period.node and (kind == "part" or period.node in failed)
    ]
    placed = {node for node, _, _ in held}
    held += [
        (i.lead.node, i.started_at, i.started_at if i.lead.node in placed else math.inf)
        for i in incidents
    ]
    spans: dict[str, tuple[float, float]] = {}
    for node, since, until in held:
        first, last = spans.get(node, (since, until))
        spans[node] = min(first, since), max(last, until)
    return spans


def _unassigned(queries: HistoryQueries, periods: list[ServicePeriod]) -> int:
    scopes = (
        Scope(
            since=period.started_at, until=period.until, nodes=frozenset([period.node]), serial=""
        )
        for period in periods
    )
    return sum(len(queries.select(scope)) for scope in scopes)


def _readings(
    artifacts: list[Artifact], content: Callable[[Artifact], bytes]
) -> dict[str, CollectedGpu]:
    """A GPU's name changes when its twin stops answering, so the newest is found by UUID."""
    newest = {
        (serial_in(fields), fields.get("GPU UUID", name)): (
            name,
            CollectedGpu(artifact.node, artifact.at, fields),
        )
        for artifact in artifacts
        if artifact.item in _QUERIES
        for name, fields in gpus_in_query(content(artifact)).items()
        if name
    }
    return dict(sorted(newest.values(), key=lambda named: named[1].at))


def _batch_figures(queries: HistoryQueries, name: str) -> BatchFigures:
    fleet = review(queries.select(Scope()))
    return BatchFigures(
        next((suspect for suspect in fleet.blame.batches if suspect.name == name), None),
        stratified=fleet.blame.cause != "cannot-separate",
        fleet_verdict=wording.statements(fleet)[0].sentence,
    )


def _files(site: Site, queries: HistoryQueries, claim: Claim) -> Iterator[tuple[str, str | bytes]]:
    yield "report.md", claim_report.render(claim)
    faults = io.StringIO()
    exports.write_faults(faults, claim.incidents)
    yield "incidents.csv", faults.getvalue()
    yield from claim_report.spreadsheets(claim)
    for incident in claim.incidents:
        if events := queries.kernel_lines(incident):
            lines = (f"{timestamp(e.at)} {clean(e.shown, 4000)}\n" for e in events)
            yield f"kernel/{_safe(incident.lead.node)}-{incident.lead.id}.log", "".join(lines)
    numbers = {at: n for n, at in enumerate(sorted({e.at for e in claim.exhibits}), 1)}
    for artifact in claim.exhibits:
        if content := site.store.collected.content(artifact):
            when = timestamp(artifact.at).replace(":", "")
            folder = f"{numbers[artifact.at]}-{_safe(artifact.node)}-{when}"
            yield f"collected/{folder}/{file_name(artifact.item, content)}", content


def _created(path: Path, stem: str) -> tuple[Path, BinaryIO]:
    if path.is_dir():
        stems = itertools.chain([stem], (f"{stem}-{copy}" for copy in itertools.count(2)))
        path = next(free for name in stems if not (free := path / f"{name}.zip").exists())
    return path, path.open("xb")


def _safe(name: str) -> str:
    """As one part of a path."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name)[:80]
