"""The failure history as the store holds it: what the screen and the commands read."""

import itertools
import time
from collections.abc import Iterator, Sequence

from gputui.actions.site import Site
from gputui.core.coverage import Gap
from gputui.core.errors import InputError, did_you_mean
from gputui.core.fault_columns import FaultColumns
from gputui.core.history_records import MERGE_WITHIN_S, Fault, Incident, Scope, ServicePeriod
from gputui.core.model import KernelEvent
from gputui.history.exposure import reconciled
from gputui.history.incident_index import IncidentIndex, Selection
from gputui.history.parts import PartHistory, part_history
from gputui.store.telemetry import LINES_AFTER_S, LINES_BEFORE_S

_READ_AT_ONCE = 2000
_MOST_LINES = 500


class HistoryQueries:
    """As of the moment it is made."""

    def __init__(self, site: Site, merge_within_s: float = MERGE_WITHIN_S) -> None:
        self._store = site.store
        seen = site.store.inventory.seen()
        first_seen = {s.node: s.started_at for s in sorted(seen, key=lambda s: -s.started_at)}
        self.ledger = IncidentIndex(
            site.store.faults.columns(),
            _service_periods(site, seen),
            time.time(),
            merge_within_s,
            first_seen,
        )

    def select(self, scope: Scope) -> Selection:
        return Selection(self.ledger, scope)

    def gaps(self, scope: Scope) -> list[Gap]:
        now = self.ledger.now
        return self._store.coverage.gaps(scope.since or 0.0, min(scope.until or now, now))

    def incidents(self, scope: Scope, most: int | None = None) -> Iterator[Incident]:
        """Newest first, read as they are needed."""
        numbers = iter(self.select(scope).newest(most))
        while some := list(itertools.islice(numbers, _READ_AT_ONCE)):
            yield from self._read(self.ledger, some)

    def incidents_of(self, serial: str) -> list[Incident]:
        """Newest first, with those in which another part of the node failed first."""
        faults = self.ledger.faults
        codes = set(faults.node.codes[faults.serial.among([serial])].tolist())
        there = self.incidents(Scope(nodes=frozenset(faults.node.names[code] for code in codes)))
        return [own for each in there if (own := each.led_by(serial)).lead.serial == serial]

    def dismissed(self) -> list[Incident]:
        """Newest first."""
        index = self._dismissed()
        return self._read(index, Selection(index, Scope()).newest())

    def incident(self, fault_id: int) -> Incident:
        """The one that holds this fault, dismissed or not."""
        for index in (self.ledger, self._dismissed()):
            if (number := index.incident_with(fault_id)) is not None:
                return self._read(index, [number])[0]
        raise InputError(f"There is no incident {fault_id}. `gputui history list` gives their ids.")

    def kernel_lines(self, incident: Incident) -> list[KernelEvent]:
        """Its node's kernel lines from a little before it to a little after, oldest first."""
        until = self.ledger.now if incident.open else incident.ended_at or incident.started_at
        return self._store.kernel_events_between(
            incident.lead.node,
            incident.started_at - LINES_BEFORE_S,
            until + LINES_AFTER_S,
            _MOST_LINES,
        )

    def serials(self) -> set[str]:
        return {*self.ledger.service.serial.names, *self.ledger.faults.serial.names} - {""}

    def nodes(self) -> set[str]:
        return {*(period.node for period in self.ledger.stays), *self.ledger.node.names} - {""}

    def part(self, serial: str) -> PartHistory:
        if serial not in self.serials():
            hint = did_you_mean(serial, self.serials(), 0.8)
            raise InputError(
                f"No part has the serial {serial}.{hint} `gputui history --by serial` lists those "
                "that have failed."
            )
        nodes = {period.node for period in self.ledger.stays if period.serial == serial}
        nodes |= {incident.lead.node for incident in self.incidents_of(serial)}
        periods = [
            s for s in self.ledger.stays if s.serial == serial or (s.node and s.node in nodes)
        ]
        there = self.incidents(Scope(nodes=frozenset(nodes)))
        return part_history(serial, periods, (incident.led_by(serial) for incident in there))

    def _dismissed(self) -> IncidentIndex:
        faults, index = FaultColumns.of(self._store.faults.dismissed()), self.ledger
        return IncidentIndex(faults, index.stays, index.now, index.merge_within_s)

    def _read(self, index: IncidentIndex, numbers: Sequence[int]) -> list[Incident]:
        ids = [index.fault_ids(number) for number in numbers]
        faults: dict[int, Fault] = self._store.faults.with_ids(list(itertools.chain(*ids)))
        return [
            Incident(
                faults[index.lead_id(number)],
                tuple(faults[fault_id] for fault_id in members),
                index.batch.names[index.batch.codes[number]],
                index.rack.names[index.rack.codes[number]],
            )
            for number, members in zip(numbers, ids, strict=True)
        ]


def _service_periods(site: Site, seen: Sequence[ServicePeriod]) -> list[ServicePeriod]:
    """Where the inventory has no rack or batch, the config's rack and tranche are used."""
    rack_of = site.rack_by_node()
    tranche_of = {node: tranche.name for tranche in site.config.tranches for node in tranche.nodes}
    return [
        period
        if period.batch and period.rack
        else period._replace(
            batch=period.batch or tranche_of.get(period.node, ""),
            rack=period.rack or rack_of.get(period.node, ""),
        )
        for period in reconciled(site.store.inventory.imported(), seen)
    ]


# Released names.
Archive = HistoryQueries
