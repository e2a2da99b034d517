"""The kernel events of each node: Xids and the other log lines that the rules read."""

import functools
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import msgspec

from gputui.core.model import ECHO_WITHIN_S, KernelEvent, KernelMessage
from gputui.node.kernel_messages import kind_of
from gputui.node.thinning import thin
from gputui.store.connection import Connection
from gputui.store.line_caps import LineCaps
from gputui.store.line_selection import selected

_ORDER = "at, sequence, source, boot_id"
_PAGE_SIZE = 5000


class KernelEvents:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection
        connection.db.create_function("kind_of", 4, lambda *message: repr(kind_of(*message)))

    def insert(self, events: Iterable[tuple[str, KernelEvent]]) -> None:
        """Inside a write, after the faults that they belong to. Takes events with their nodes."""
        caps = LineCaps(self._sql)
        for node, event in events:
            caps.admit(node, event, functools.partial(self._insert, node, event))

    def _insert(self, node: str, event: KernelEvent) -> bool:
        """False if it is stored. NVML gives only an Xid's number, so the log's line replaces it."""
        values = msgspec.structs.asdict(event) | msgspec.structs.asdict(event.message)
        values |= {"node": node, "echo": ECHO_WITHIN_S}
        duplicates = (
            "FROM kernel_events WHERE node = :node AND at BETWEEN :at - :echo AND :at + :echo"
            " AND kind = :kind AND code IS :code AND pci IS :pci"
        )
        if event.message.kind == "xid" and event.source != "nvml":
            self._sql.db.execute(f"DELETE {duplicates} AND source = 'nvml'", values)
        inserted = self._sql.db.execute(
            "INSERT OR IGNORE INTO kernel_events"
            " (node, boot_id, source, sequence, at, kind, code, pci, text)"
            " SELECT :node, :boot_id, :source, :sequence, :at, :kind, :code, :pci, :text"
            f" WHERE NOT EXISTS (SELECT 1 {duplicates}"
            "   AND (:source = 'nvml' OR source != :source AND text = :text))",
            values,
        )
        return bool(inserted.rowcount)

    def newest(
        self, nodes: Collection[str], since: float, per_node: int
    ) -> dict[str, list[KernelEvent]]:
        with_events = self._sql.query(
            "SELECT value FROM json_each(?)"
            " WHERE EXISTS (SELECT 1 FROM kernel_events WHERE node = value AND at >= ?)",
            [json.dumps(list(nodes)), since],
        )
        return {node: self._newest_of(node, since, per_node) for (node,) in with_events}

    def last_before(self, node: str, since: float, until: float, limit: int) -> list[KernelEvent]:
        order = "at DESC, sequence DESC"
        events = self._read(node, "at >= ? AND at < ?", [since, until], order, _PAGE_SIZE)[::-1]
        return events if len(events) <= limit else selected(events, limit, prefer_first=False)

    def first_between(self, node: str, since: float, until: float, limit: int) -> list[KernelEvent]:
        return selected(self._all_between(node, since, until), limit, prefer_first=True)

    def _newest_of(self, node: str, since: float, limit: int) -> list[KernelEvent]:
        events = self._read(node, "at >= ?", [since], "at DESC", limit)
        if len(events) == limit:
            newest_of_each_kind = (
                "kernel_events.rowid IN"
                " (SELECT id FROM (SELECT rowid AS id, max(at) FROM kernel_events"
                " WHERE node = ?1 AND at >= ?2 GROUP BY boot_id, kind_of(kind, code, pci, text)))"
            )
            events += self._read(node, newest_of_each_kind, [since])
        events = sorted(set(events), key=lambda event: (event.at, event.sequence))
        return thin(events, lambda event: kind_of(*msgspec.structs.astuple(event.message)), limit)

    def _all_between(self, node: str, since: float, until: float) -> Iterator[KernelEvent]:
        """In order, by pages: a flood from before there was a cap may not fit in memory."""
        after: list[Any] = [since, -1, "", ""]
        while True:
            page = self._read(
                node,
                f"at BETWEEN ? AND ? AND ({_ORDER}) > (?, ?, ?, ?)",
                [after[0], until, *after],
                _ORDER,
                _PAGE_SIZE,
            )
            yield from page
            if len(page) < _PAGE_SIZE:
                return
            after = [page[-1].at, page[-1].sequence, page[-1].source, page[-1].boot_id]

    def _read(
        self, node: str, where: str, values: list[Any], order_by: str = "at", limit: int = -1
    ) -> list[KernelEvent]:
        rows = self._sql.query(
            "SELECT boot_id, source, sequence, at, kind, code, pci, text, coalesce(omitted, 0)"
            " FROM kernel_events LEFT JOIN omitted_lines USING (node, boot_id, source, sequence)"
            f" WHERE node = ? AND {where} ORDER BY {order_by} LIMIT {limit:d}",
            [node, *values],
        )
        return [
            KernelEvent(boot_id, source, sequence, at, KernelMessage(*message), omitted)
            for boot_id, source, sequence, at, *message, omitted in rows
        ]
