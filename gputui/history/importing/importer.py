"""One file into the history: all of it, or nothing."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from gputui.actions import audit
from gputui.actions.site import Site
from gputui.core.errors import InputError
from gputui.core.history_records import NewFault, ServicePeriod
from gputui.core.model import AuditEntry
from gputui.core.tables.headers import HEADER_WITHIN_ROWS, folded, locate, vocabulary
from gputui.core.tables.json_rows import is_json
from gputui.core.tables.reading import LeftOut, Reading, some
from gputui.core.tables.source import Source, opened
from gputui.core.tables.table import Table, read_table
from gputui.core.tables.workbook import is_workbook
from gputui.core.text import DAY_S, clean
from gputui.history.importing import failures, inventory, slurm
from gputui.history.importing.journal import is_journal
from gputui.history.importing.kernel_log import KernelLogImport, is_kernel_log
from gputui.history.importing.names import NodeSpellings, Spellings
from gputui.history.importing.table_reader import Hints, Kind, TableReader

MAX_FAULTS = 2_000_000
_PREVIEWED = 5


@dataclass
class Report:
    kind: Kind
    dry_run: bool
    rows: int = 0
    added: int = 0
    #: On record already; and of those, how many the file adds details to.
    known: int = 0
    updated: int = 0
    #: The same as an earlier row of the file.
    repeated: int = 0
    first_at: float = math.inf
    last_at: float = -math.inf
    #: The header that each column was read from.
    columns: dict[str, str] = field(default_factory=dict)
    unknown_components: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    preview: list[NewFault | ServicePeriod] = field(default_factory=list)
    columns_left_out: list[str] = field(default_factory=list)
    rows_left_out: list[LeftOut] = field(default_factory=list)

    @property
    def reading(self) -> Reading:
        return Reading(self.columns, self.columns_left_out, self.rows_left_out, self.notes)


def import_file(site: Site, file: str, hints: Hints, dry_run: bool = False) -> Report:
    if not dry_run:
        site.refuse_if_read_only()
    with opened(file, hints.encoding) as source:
        table = _table_in(source, hints)
        kind = _kind_of(source, table, hints)
        if hints.component and kind != "failures":
            raise InputError(f"{source.name} is not a failure log. Leave out --component.")
        job = _Import(site, source, hints, Report(kind, dry_run))
        if table is None:
            job.kernel_log()
        elif kind == "failures" and _is_slurms(table):
            job.slurm_history(table)
        elif kind == "failures":
            job.failure_log(table)
        else:
            job.inventory(table)
    return job.report


def _table_in(source: Source, hints: Hints) -> Table | None:
    if not is_workbook(source):
        if is_journal(source):
            return None
        if not is_json(source) and (table := slurm.parsable_table(source)):
            return table
    kinds = failures.COLUMNS, inventory.COLUMNS, slurm.EVENT_COLUMNS, slurm.JOB_COLUMNS
    return read_table(source, vocabulary(*kinds, mapped=hints.mapped.values()), hints.sheet)


def _is_slurms(table: Table) -> bool:
    return slurm.is_events(table.header) or slurm.is_jobs(table.header)


def _kind_of(source: Source, table: Table | None, hints: Hints) -> Kind:
    if table is None:
        if is_journal(source) or is_kernel_log(source):
            return "kernel-log"
        if not any(line.strip() for line in source.lines()):
            raise InputError(f"{source.name} is empty. Check that it is the right file.")
        raise InputError(
            f"{source.name} is not a kernel log, and has no known header in its first "
            f"{HEADER_WITHIN_ROWS} rows. Name its columns time, node and component, or say which "
            "header is which with --map COLUMN=HEADER. Run Slurm's commands without -n."
        )
    if not table.header:
        raise InputError(f"{source.name} has no rows. Check that it is the right file.")
    if hints.node or hints.year:
        raise InputError(f"{source.name} is a table. --node and --year are for kernel logs.")
    if hints.component or _is_slurms(table):
        return hints.kind or "failures"
    return hints.kind or _kind_by_columns(table, hints)


def _kind_by_columns(table: Table, hints: Hints) -> Kind:
    """An inventory may say what kind of part each is, and a failure log when it was installed."""
    for_one_alone: dict[Kind, set[str]] = {
        "failures": failures.COLUMNS.keys() - inventory.COLUMNS.keys(),
        "inventory": inventory.COLUMNS.keys() - failures.COLUMNS.keys(),
    }
    for kind, columns in for_one_alone.items():
        if columns & hints.mapped.keys():
            return kind
    distinct = list({folded(header): header for header in table.header}.values())
    as_log, as_inventory = (
        locate(distinct, columns, {}) for columns in (failures.COLUMNS, inventory.COLUMNS)
    )
    when = as_log.get("time", as_log.get("date"))
    if "start" not in as_inventory:
        return "inventory" if when is None and "component" not in as_log else "failures"
    if when != as_inventory["start"]:
        return "inventory" if when is None else "failures"
    if "component" not in as_log and "detail" not in as_log:
        return "inventory"
    if "serial" not in as_log or as_log.keys() >= {"component", "detail"}:
        return "failures"
    raise InputError(
        f"{table.name} could be a failure log or an inventory. "
        "Give --kind failures or --kind inventory."
    )


class _Import:
    def __init__(self, site: Site, source: Source, hints: Hints, report: Report) -> None:
        self._store, self._source, self._hints, self.report = site.store, source, hints, report
        self._imported = site.store.inventory.imported()
        self._spellings = _spellings(site, self._imported)

    def kernel_log(self) -> None:
        log = KernelLogImport(self._source, self._hints, self._spellings["node"])
        self._add_faults(log.faults(), exported=False)
        if years := " and ".join(map(str, sorted(log.assumed_years))):
            self.report.notes.append(
                f"Its lines have no year, and were dated {years}, based on when the file "
                "was saved. Set the first line's year with --year."
            )
        if log.journal and (count := log.journal.not_the_kernels):
            self.report.notes.append(f"Left out {count:,} of its entries, which programs wrote.")
        if log.journal and (count := log.journal.without_message):
            self.report.notes.append(
                f"Left out {count:,} of its entries, which have no message. Give journalctl --all."
            )

    def slurm_history(self, table: Table) -> None:
        reader = slurm.NodeEvents if slurm.is_events(table.header) else slurm.FailedJobs
        history = reader(table, self._hints, self._spellings)
        self._add_faults(history.faults(), exported=False)
        self._describe(history, "Not read")

    def failure_log(self, table: Table) -> None:
        log = failures.FailureLog(table, self._hints, self._spellings)
        self._add_faults(log.faults(), log.is_our_export)
        self._describe(log, "Kept as evidence")
        self.report.unknown_components = words = dict(log.unknown_components.most_common())
        if words:
            named = some(f"{clean(word, 40)} ({count:,})" for word, count in words.items())
            self.report.notes.append(
                f"Counted as other, with the word kept in the detail: {named}."
            )

    def inventory(self, table: Table) -> None:
        listing, report = inventory.InventoryList(table, self._hints, self._spellings), self.report
        periods = listing.stays()
        on_record = {period[:3]: period for period in self._imported}
        for period in periods:
            self._count(period)
            if (known := on_record.get(period[:3])) is not None:
                report.known += 1
                report.updated += any(
                    new and new != old for new, old in zip(period, known, strict=True)
                )
            on_record[period[:3]] = period
        report.added, report.repeated = len(periods) - report.known, listing.repeated
        report.rows += listing.repeated
        self._write(lambda: self._store.inventory.insert(periods))
        self._describe(listing, "Not read")
        if rows := sorted(listing.gone_without_end):
            report.notes.append(
                "These rows have no end, so they count as in service despite their status: "
                f"{some(map(str, rows))}. Give each an end."
            )
        if twice := inventory.in_two_places(on_record.values()):
            report.notes.append(
                f"In two places at once, so their days count twice: {some(twice)}. "
                "Import their earlier rows again, with an end."
            )

    def _add_faults(self, faults: Iterable[NewFault], exported: bool) -> None:
        report = self.report
        with self._store.faults.staged(self._counted(faults), exported) as staged:
            report.added, report.updated, report.repeated = (
                staged.new,
                staged.ended,
                staged.repeated,
            )
            report.known = report.rows - report.added - report.repeated
            self._write(staged.insert)
        if report.added and not report.dry_run:
            self._store.faults.pack()
        if report.last_at > time.time() + DAY_S:
            report.notes.append("Some of its times are in the future. Check their year and order.")

    def _counted(self, faults: Iterable[NewFault]) -> Iterator[NewFault]:
        for fault in faults:
            self._count(fault)
            if self.report.rows > MAX_FAULTS:
                raise InputError(f"{self._source.name} has over {MAX_FAULTS:,} rows. Split it.")
            yield fault

    def _count(self, record: NewFault | ServicePeriod) -> None:
        report, at = self.report, record.started_at
        report.rows += 1
        report.first_at, report.last_at = min(report.first_at, at), max(report.last_at, at)
        if report.rows <= _PREVIEWED:
            report.preview.append(record)

    def _write(self, insert: Callable[[], int]) -> None:
        report = self.report
        if report.dry_run or not (report.added or report.updated):
            return
        entries: list[AuditEntry] = []
        with self._store.audited(entries):
            added = insert()  # fewer than were new, if another import ran meanwhile
            report.added, report.known = added, report.known + report.added - added
            detail = f"{report.kind}: {added:,} added, {report.updated:,} updated"
            entries.append(audit.recorded("import", "", clean(self._source.name, 300), detail))

    def _describe(self, reader: TableReader, fate_of_other_columns: str) -> None:
        report, reading = self.report, reader.table.reading(reader.places, fate_of_other_columns)
        report.columns, report.columns_left_out = reading.columns, reading.columns_left_out
        report.rows_left_out = reading.rows_left_out
        report.notes += [*reading.notes, *reader.date_notes()]


def _spellings(site: Site, imported: list[ServicePeriod]) -> dict[str, Spellings]:
    faults, periods = site.store.faults.columns(), [*imported, *site.store.inventory.seen()]
    racks = site.rack_by_node()
    configured = {"node": [*racks, *(site.config.fleet.nodes or ())], "rack": list(racks.values())}
    return {
        name: (NodeSpellings if name == "node" else Spellings)(
            itertools.chain(
                getattr(faults, name).names,
                (getattr(period, name) for period in periods),
                configured.get(name, ()),
            )
        )
        for name in ("node", "serial", "batch", "rack")
    }
