"""What automation and recoveries have done, in order, for recorders to pass on."""

import msgspec

from gputui.core.model import Announcement
from gputui.store.connection import Connection


class Announcements:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def add(self, announcement: Announcement) -> None:
        with self._sql.writing():
            self._sql.insert("announcements", msgspec.structs.asdict(announcement))

    def last_id(self) -> int:
        return int(self._sql.query("SELECT coalesce(max(id), 0) FROM announcements")[0][0])

    def last_id_before(self, at: float) -> int:
        sql = "SELECT id FROM announcements WHERE at < ? ORDER BY id DESC LIMIT 1"
        return next((int(number) for (number,) in self._sql.query(sql, [at])), 0)

    def after(self, last_id: int, limit: int = 1000) -> dict[int, Announcement]:
        """By id, oldest first."""
        rows = self._sql.rows("announcements", "id > ?", [last_id], order_by="id", limit=limit)
        return {row["id"]: msgspec.convert(row, Announcement, strict=False) for row in rows}
