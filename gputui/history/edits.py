"""What operators add to the history, or change in it. Each is audited, and none deletes."""

import time

from gputui.actions import audit
from gputui.actions.drain_policy import checked_reason
from gputui.actions.site import Site
from gputui.core import hostlist
from gputui.core.errors import InputError
from gputui.core.history_records import Fault, Incident, NewFault, Note
from gputui.core.model import Component
from gputui.core.text import clean

_MAX_SERIAL = 128


class HistoryEdits:
    def __init__(self, site: Site) -> None:
        site.refuse_if_read_only()
        self._store = site.store
        self._rack_of = site.rack_by_node()

    def add(self, fault: NewFault) -> int:
        """Returns its id."""
        if hostlist.expand(fault.node) != [fault.node]:
            raise InputError(f"{fault.node} is several nodes. Enter an incident for each.")
        if fault.started_at > time.time():
            raise InputError(
                "That time is in the future. Times are in UTC unless they name a zone."
            )
        if fault.ended_at is not None and fault.ended_at < fault.started_at:
            raise InputError("It would end before it began. Check both times.")
        fault = fault._replace(
            summary=checked_reason(fault.summary),
            serial=clean(fault.serial.strip(), _MAX_SERIAL),
            rack=self._rack_of.get(fault.node, ""),
        )
        with self._store.audited([audit.recorded("add-incident", fault.node, fault.summary)]):
            if not self._store.faults.insert([fault], "operator"):
                raise InputError("That is on record already. See `gputui history list`.")
            return self._store.faults.last_id()

    def annotate(self, incident: Incident, text: str) -> None:
        self._amend("annotate", incident, {incident.lead.id: checked_reason(text)})

    def reassign(
        self, incident: Incident, component: Component | None, serial: str | None, reason: str = ""
    ) -> None:
        """A note on each fault records the old value."""
        wanted = {"component": component, "serial": serial and clean(serial.strip(), _MAX_SERIAL)}
        changes = {name: str(value) for name, value in wanted.items() if value is not None}
        if not changes:
            raise InputError("Nothing to change. Give a component, a serial or both.")
        why = reason and f": {checked_reason(reason)}"
        notes = {fault.id: f"Reassigned {_moves(fault, changes)}{why}" for fault in incident.faults}
        self._amend("reassign", incident, notes, **changes)

    def dismiss(self, incident: Incident, reason: str) -> None:
        """It remains on record, but is left out of the statistics."""
        notes = {fault.id: f"Dismissed: {checked_reason(reason)}" for fault in incident.faults}
        self._amend("dismiss", incident, notes, dismissed=True)

    def restore(self, incident: Incident) -> None:
        notes = {fault.id: "Restored" for fault in incident.faults}
        self._amend("restore", incident, notes, dismissed=False)

    def _amend(
        self, action: str, incident: Incident, notes: dict[int, str], **changes: str | bool
    ) -> None:
        lead = incident.lead
        entry = audit.recorded(action, lead.node, notes[lead.id], f"incident {lead.id}")
        with self._store.audited([entry]):
            for fault_id, text in notes.items():
                self._store.faults.amend(fault_id, Note(entry.at, entry.operator, text), **changes)


def _moves(fault: Fault, changes: dict[str, str]) -> str:
    return ", ".join(
        f"{name} from {getattr(fault, name) or 'none'} to {value or 'none'}"
        for name, value in changes.items()
    )


# Released names.
Amendments = HistoryEdits
