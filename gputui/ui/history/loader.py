"""What the screens show, read and worked out away from the UI's thread."""

import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from gputui.actions.site import Site
from gputui.core.coverage import Gap
from gputui.core.history_records import Incident, Scope
from gputui.core.text import WEEK_S
from gputui.history.analysis import Analysis, review
from gputui.history.filters import Filters
from gputui.history.groups import Calendar, Group, groups
from gputui.history.queries import HistoryQueries
from gputui.history.statistics import Rate, rate
from gputui.history.sufficiency import shortfall
from gputui.history.wording import Statement, statements

_FRESH_FOR_S = 10
_MOST_GROUPS = 500


class HistoryLoader:
    """Screens share one, so that drilling down does not read the whole record again."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self._queries: HistoryQueries | None = None
        self._fresh_until = 0.0
        self._lock = threading.Lock()

    def archive(self) -> HistoryQueries:
        with self._lock:
            if self._queries is None or time.monotonic() > self._fresh_until:
                self._queries = HistoryQueries(self.site)
                self._fresh_until = time.monotonic() + _FRESH_FOR_S
            return self._queries

    def forget(self) -> None:
        with self._lock:
            self._queries = None


class Overview(NamedTuple):
    scope: Scope
    review: Analysis
    #: The verdict first.
    statements: list[Statement]
    components: list[Group]
    racks: list[Group]
    batches: list[Group]
    nodes: list[Group]
    #: What the filters may name.
    all_batches: list[str]
    all_racks: list[str]
    gaps: list[Gap]


def overview(reader: HistoryLoader, filters: Filters) -> Overview:
    queries = reader.archive()
    scope = filters.scope(queries.ledger, reader.site.config.tranches)
    selection = queries.select(scope)
    found = review(selection)
    offenders = {offender.node for offender in found.offenders}
    nodes = groups(selection, "node", _MOST_GROUPS)
    return Overview(
        scope,
        found,
        statements(found),
        groups(selection, "component"),
        _named(groups(selection, "rack", _MOST_GROUPS)),
        _named(groups(selection, "batch", _MOST_GROUPS)),
        sorted(_named(nodes), key=lambda node: node.key not in offenders),
        queries.ledger.batch.names[1:],
        queries.ledger.rack.names[1:],
        queries.gaps(scope),
    )


class Extract(NamedTuple):
    """The newest incidents in a scope, and the parts that failed in them."""

    total: int
    incidents: list[Incident]
    parts: Sequence[Group] = ()
    calendar: Calendar = Calendar(0, WEEK_S, 1)
    rate: Rate | None = None
    unit: str = "node"


def extract(reader: HistoryLoader, scope: Scope, most: int) -> Extract:
    queries = reader.archive()
    selection = queries.select(scope)
    return Extract(
        len(selection),
        list(queries.incidents(scope, most)),
        _named(groups(selection, "serial", _MOST_GROUPS)),
        Calendar.of(selection),
        None
        if shortfall(selection)
        else rate(selection.exposed.sum(), float(selection.host_days.sum())),
        "node" if selection.service.names_nodes else "part",
    )


def dismissed(reader: HistoryLoader, most: int) -> Extract:
    incidents = reader.archive().dismissed()
    return Extract(len(incidents), incidents[:most])


def _named(found: list[Group]) -> list[Group]:
    return [group for group in found if group.key]


# Released names.
Reader = HistoryLoader
