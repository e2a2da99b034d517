"""`Store`, the one entry to the database, and the writes that span several of its tables."""

import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from gputui.core.model import AuditEntry, KernelEvent, Outcome, Pause, Severity
from gputui.store.acks import Acks
from gputui.store.alerts import DeliveryStateStore
from gputui.store.announcements import Announcements
from gputui.store.audit import AuditLog
from gputui.store.automation import AutomationStore
from gputui.store.baselines import Baselines
from gputui.store.collected import Collected
from gputui.store.connection import Connection
from gputui.store.coverage import Coverage
from gputui.store.database import StoreError as StoreError
from gputui.store.database import async_file_lock, file_lock
from gputui.store.faults import Faults
from gputui.store.inventory import Inventory
from gputui.store.job_records import JobRecords
from gputui.store.job_timings import JobTimings
from gputui.store.kernel_events import KernelEvents
from gputui.store.last_seen import LastSeenStore
from gputui.store.live_faults import LiveFaults
from gputui.store.parts import Parts
from gputui.store.pauses import Pauses
from gputui.store.plans import Plans
from gputui.store.racks import Racks
from gputui.store.records import FaultKey, Observations, OperatorState
from gputui.store.recoveries import Recoveries
from gputui.store.repairs import Repairs
from gputui.store.runs import RunStore
from gputui.store.sizes import Sizes
from gputui.store.telemetry import TelemetryStore
from gputui.store.usage import Usage


class Store:
    """Safe to call from any thread. Calls block while another process writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._sql = Connection(path)
        self._audit = AuditLog(self._sql)
        self.pauses = Pauses(self._sql)
        self._parts = Parts(self._sql)
        self._events = KernelEvents(self._sql)
        self._live_faults = LiveFaults(self._sql)
        self.runs = RunStore(self._sql)
        self.jobs = JobTimings(self._sql)
        self.job_records = JobRecords(self._sql)
        self.telemetry = TelemetryStore(self._sql)
        self.faults = Faults(self._sql)
        self.inventory = Inventory(self._sql)
        self.racks = Racks(self._sql)
        self.repairs = Repairs(self._sql)
        self.collected = Collected(self._sql)
        self.plans = Plans(self._sql)
        self.last_seen = LastSeenStore(self._sql)
        self.acks = Acks(self._sql)
        self.alerts = DeliveryStateStore(self._sql)
        self.announcements = Announcements(self._sql)
        self.recoveries = Recoveries(self._sql)
        self.automation = AutomationStore(self._sql)
        self.coverage = Coverage(self._sql)
        self.sizes = Sizes(self._sql)
        self.baselines = Baselines(self._sql)
        self.usage = Usage(self._sql)

    def close(self) -> None:
        self._sql.close()

    @property
    def journal_mode(self) -> str:
        return str(self._sql.query("PRAGMA journal_mode")[0][0])

    def exclusively(self) -> contextlib.AbstractContextManager[None]:
        """Locks out other operators, so that two cannot both take the last place under a limit."""
        return file_lock(self.path, "drain")

    def drain_lock(self) -> contextlib.AbstractAsyncContextManager[None]:
        """`exclusively` for a task, whose wait can be cancelled."""
        self._sql.require_same_file()
        return async_file_lock(self.path, "drain")

    @contextlib.contextmanager
    def audited(self, entries: Sequence[AuditEntry]) -> Iterator[None]:
        """One write, stored with its audit entries or not at all. The block may add entries."""
        with self._sql.writing():
            yield
            self._audit.insert(entries)

    def check_writable(self) -> None:
        with self._sql.writing():
            self._sql.table("pauses").delete_where("0")

    def record(self, seen: Observations, now: float) -> None:
        with self._sql.writing():
            for node, gpus in seen.gpus.items():
                for index, gpu in enumerate(gpus):
                    self._parts.place(node, index, gpu, now)
            for missed in seen.missed:  # first: a fault whose events are stored counts as known
                self._live_faults.insert_missed(missed)
            for fault in seen.faults.values():
                self._live_faults.confirm(fault, now)
            self._events.insert(seen.events)
            self._live_faults.end_recovered(seen, now)
            self.jobs.insert(seen.stints)
            self.job_records.insert(seen.jobs, now)
            self.baselines.insert(seen.baselines)

    def end_faults(self, nodes: Collection[str], rule: str, now: float) -> None:
        with self._sql.writing():
            self._live_faults.end(nodes, rule, now)

    def open_faults(self, seen_since: float) -> dict[FaultKey, float]:
        """When each open fault began."""
        return self._live_faults.start_times(seen_since)

    def open_severities(self, seen_since: float) -> dict[FaultKey, Severity]:
        return self._live_faults.severities(seen_since)

    def failed_checks(self, since: float) -> list[FaultKey]:
        """The checks that failed after `since`, and have not passed again."""
        return self._live_faults.failed_checks(since)

    def kernel_events(
        self, nodes: Collection[str], since: float, per_node: int
    ) -> dict[str, list[KernelEvent]]:
        """Each node's newest events, oldest first. A flood of one kind does not hide the others."""
        return self._events.newest(nodes, since, per_node)

    def kernel_events_before(
        self, node: str, since: float, until: float, most: int
    ) -> list[KernelEvent]:
        """The last events of each kind before `until`, oldest first. They count the others."""
        return self._events.last_before(node, since, until, most)

    def kernel_events_between(
        self, node: str, since: float, until: float, most: int
    ) -> list[KernelEvent]:
        """Each kind's first events, which are the most useful, and its last, with their count."""
        return self._events.first_between(node, since, until, most)

    def operator_state(self) -> OperatorState:
        self._sql.require_same_file()  # or the pauses in a new file would go unseen
        now = time.time()
        return OperatorState(
            pauses=self.pauses.by_node(),
            returned_at=self._audit.undrained_at(),
            changes=self._audit.count_drains_and_undrains(),
            latest=self._sql.query("SELECT (SELECT max(id) FROM audit), max(ended_at) FROM runs")[
                0
            ],
            repairs=self.repairs.in_progress(now),
            acks=self.acks.active(now),
            reset_at=self._audit.reset_at(),
            recoveries=self.recoveries.open(),
            automation=self.automation.state(now),
        )

    def set_pause(
        self, nodes: Sequence[str], pause: Pause | None, audit: Sequence[AuditEntry]
    ) -> None:
        with self.audited(audit):
            self.pauses.set(nodes, pause)

    def add_audit(self, entries: Sequence[AuditEntry]) -> list[int]:
        with self._sql.writing():
            return self._audit.insert(entries)

    def set_audit_outcomes(self, outcomes: dict[int, tuple[Outcome, str]]) -> None:
        """Completes the entries that were written before their action ran."""
        with self._sql.writing():
            self._audit.set_outcomes(outcomes)

    def pending_audit(self, action: str, node: str) -> dict[int, AuditEntry]:
        """By id, the node's entries of this action that have no final outcome yet."""
        return self._audit.pending(action, node)

    def open_drains(self) -> dict[str, AuditEntry]:
        """The nodes that gputui has drained and not undrained, each with that drain."""
        return self._audit.open_drains()

    def audit_between(self, since: float, until: float) -> list[AuditEntry]:
        return self._audit.between(since, until)

    def audit(self, nodes: Collection[str] | None, limit: int) -> list[AuditEntry]:
        """The newest entries, oldest first."""
        return self._audit.newest(nodes, limit)

    # Released names.
    footage = property(lambda self: self.telemetry)
    looks = property(lambda self: self.last_seen)
    directives = operator_state
    end_incidents = end_faults
    open_incidents = open_faults
    settle_audit = set_audit_outcomes
