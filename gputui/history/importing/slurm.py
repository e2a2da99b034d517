"""Slurm's own history as faults: `sacctmgr show event`, and `sacct`'s jobs that lost a node."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial

from gputui.core.errors import InputError
from gputui.core.history_records import NewFault
from gputui.core.model import Component
from gputui.core.tables.cells import is_blank, text_of
from gputui.core.tables.headers import HEADER_WITHIN_ROWS, Header, Row, Synonyms, folded, locate
from gputui.core.tables.source import Source
from gputui.core.tables.table import Table
from gputui.core.text import counted
from gputui.history.importing import failures
from gputui.history.importing.components import component_called
from gputui.history.importing.names import Spellings
from gputui.history.importing.table_reader import NODE, Hints, TableReader

EVENT_COLUMNS: Synonyms = {
    "time": ("TimeStart", "Start"),
    "node": ("NodeName",),
    "end": ("TimeEnd",),
    "detail": ("Reason",),
    "state": (),
    "user": (),
}
JOB_COLUMNS: Synonyms = {
    "time": ("End",),
    "node": ("NodeList",),
    "failed_node": (),
    "state": (),
    "job": ("JobID", "JobIDRaw"),
    "name": ("JobName",),
    "user": (),
}
_SACCT = "sacct -a -X -D -P -S 2026-01-01 -o JobID,State,End,NodeList,FailedNode"
# As sinfo abbreviates them. A state that ends in * is that of a node that does not answer.
_OUT_OF_SERVICE = re.compile(r"DOWN|DRAIN|DRNG|FAIL|INVAL|\*$", re.IGNORECASE)
_OF_A_SITES_OWN_LOG = {"component", "node", *map(folded, NODE)}
_SLURMS_OWN_REASON = "Not responding"
_NAMES_A_COMPONENT = {"component", *map(folded, failures.COLUMNS["component"])}
_LOST_A_NODE = ("NODE_FAIL", "BOOT_FAIL")
# Slurm quotes nothing, and only these may hold the separator.
_FREE_TEXT = ("Reason", "JobName", "Comment")


def is_events(header: Sequence[str]) -> bool:
    names = set(map(folded, header))
    return {"nodename", "timestart"} <= names and names.isdisjoint(_NAMES_A_COMPONENT)


def is_jobs(header: Sequence[str]) -> bool:
    names = set(header)
    has_job = not names.isdisjoint(("JobID", "JobIDRaw")) or {"State", "NodeList"} <= names
    of_sacct = not names.isdisjoint(("State", "NodeList", "JobName", "ExitCode"))
    return has_job and of_sacct and _OF_A_SITES_OWN_LOG.isdisjoint(map(folded, header))


def parsable_table(source: Source) -> Table | None:
    """The output of -p or -P."""
    for number, line in enumerate(itertools.islice(source.lines(), HEADER_WITHIN_ROWS), 1):
        header = line.strip().split("|")
        if is_events(header) or is_jobs(header):
            return Table(source.name, Header(0, number, header), partial(_rows, source, header))
    return None


def _rows(source: Source, header: list[str]) -> Iterator[Row]:
    free = next((header.index(name) for name in _FREE_TEXT if name in header), None)
    for number, line in enumerate(source.lines(), 1):
        cells = line.split("|")
        if free is not None and (extra := len(cells) - len(header)) > 0:
            cells[free : free + extra + 1] = ["|".join(cells[free : free + extra + 1])]
        yield number, [cell.strip() for cell in cells]


def _component_in(reason: str) -> Component | None:
    return Component.CONNECTION if reason == _SLURMS_OWN_REASON else component_called(reason)


class _SlurmTable(TableReader):
    def __init__(
        self, table: Table, columns: Synonyms, hints: Hints, spellings: Mapping[str, Spellings]
    ) -> None:
        places = locate(table.header, columns, hints.mapped)
        super().__init__(table, places, ("time", "end"), hints, spellings)
        self.hints = hints
        if hints.zone.utcoffset(None) == timedelta(0):
            table.notes.append(
                "Slurm prints local times, and they were read as UTC. If the cluster's clock is "
                "not in UTC, give --timezone."
            )

    def _whole_nodes(self, column: str) -> list[str]:
        if self.cell(column).endswith("+"):
            raise self.fault(column, "was cut short by Slurm. Run the command again with -P.")
        return self.nodes(column)

    def _evidence(self, *columns: str) -> tuple[str, ...]:
        return tuple(
            f"{self.table.header[self.places[column]]}: {text_of(self.cell(column))}"
            for column in columns
            if self.cell(column)
        )


class NodeEvents(_SlurmTable):
    """A fault for each time that a node was down, drained or failing."""

    def __init__(self, table: Table, hints: Hints, spellings: Mapping[str, Spellings]) -> None:
        super().__init__(table, EVENT_COLUMNS, hints, spellings)
        self.require("time")
        self.require("node")

    def faults(self) -> Iterator[NewFault]:
        cut = unnamed = still_open = 0
        for _ in self.each_row():
            state, reason = self.cell("state"), text_of(self.cell("detail"))
            if not self.cell("node"):
                self.leave_out("events of the whole cluster")
            elif state and not _OUT_OF_SERVICE.search(state):
                self.leave_out("not down, drained or failing, such as maintenance or power saving")
            else:
                component = self.hints.component or _component_in(reason)
                cut, unnamed = cut + reason.endswith("+"), unnamed + (component is None)
                started_at = self.date("time")
                ended_at = self.end(started_at)
                still_open += ended_at is None
                for node in self._whole_nodes("node"):
                    yield NewFault(
                        node,
                        component or Component.OTHER,
                        started_at,
                        ended_at,
                        summary=reason,
                        evidence=self._evidence("state", "user"),
                    )
        if still_open:
            self.table.notes.append(
                f"Still open, so stored with no end: {counted(still_open, 'event')}. "
                "A later import adds the end."
            )
        if cut:
            self.table.notes.append(
                f"Slurm cut {counted(cut, 'reason')} short. -P gives them whole."
            )
        if unnamed:
            self.table.notes.append(
                f"Counted as other: {counted(unnamed, 'event')} whose reason names no component. "
                "Planned drains are among them, if there were any."
            )


class FailedJobs(_SlurmTable):
    """A fault for each job that Slurm ended because a node failed, if the node is known."""

    def __init__(self, table: Table, hints: Hints, spellings: Mapping[str, Spellings]) -> None:
        super().__init__(table, JOB_COLUMNS, hints, spellings)
        places = self.places.keys()
        if not places >= {"time", "state"} or places.isdisjoint(("node", "failed_node")):
            raise InputError(
                f"{table.name} is from sacct, but does not say how, when and on which nodes its "
                f"jobs ended. Run `{_SACCT}`, without FailedNode before Slurm 23.02."
            )

    def faults(self) -> Iterator[NewFault]:
        for _ in self.each_row():
            state, job = self.cell("state"), text_of(self.cell("job"))
            column = "node" if is_blank(self.cell("failed_node")) else "failed_node"
            nodes = self.cell(column)
            if state.endswith("+") and any(each.startswith(state[:-1]) for each in _LOST_A_NODE):
                raise self.fault("state", "was cut short by Slurm. Run the command again with -P.")
            if "." in job:
                self.leave_out("steps of jobs")
            elif state not in _LOST_A_NODE:
                self.leave_out("jobs that did not end in NODE_FAIL or BOOT_FAIL")
            elif nodes in ("", "None assigned"):
                self.leave_out("jobs with no node")
            elif (
                column == "node" and "node" not in self.hints.mapped and re.search(r"[,\[]", nodes)
            ):
                self.leave_out(
                    "jobs on several nodes, of which any may have failed: add FailedNode to "
                    "sacct's -o, or blame them all with --map node=NodeList"
                )
            else:
                for node in self._whole_nodes(column):
                    yield NewFault(
                        node,
                        self.hints.component or Component.OTHER,
                        self.date("time"),
                        summary=f"Job {job} ended in {state}" if job else f"A job ended in {state}",
                        evidence=self._evidence("name", "user", "node"),
                    )
