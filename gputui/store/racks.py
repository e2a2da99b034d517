"""The racks that the scheduler last gave, for the commands that do not ask it."""

from collections.abc import Iterable, Mapping

from gputui.store.connection import Connection


class Racks:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def by_node(self) -> dict[str, str]:
        return dict(self._sql.query("SELECT node, rack FROM racks"))

    def save(self, nodes: Iterable[str], rack_of: Mapping[str, str]) -> None:
        """For these nodes only. One that has left the fleet keeps its rack, for the history."""
        stored = self.by_node()
        if not (changed := [node for node in nodes if stored.get(node) != rack_of.get(node)]):
            return
        with self._sql.writing():
            self._sql.db.executemany("DELETE FROM racks WHERE node = ?", [(n,) for n in changed])
            self._sql.db.executemany(
                "INSERT INTO racks (node, rack) VALUES (?, ?)",
                [(node, rack_of[node]) for node in changed if node in rack_of],
            )
