"""How large the database is, what takes the room, and how fast it grows."""

from typing import NamedTuple

from gputui.core.text import DAY_S
from gputui.store.connection import Connection
from gputui.store.database import StoreError
from gputui.store.frames.frames import HOUR_S

#: Fresh minutes come and go within each hour, which would swamp the growth over less.
SHORTEST_HISTORY_S = 6 * HOUR_S
_KEPT_S = 30 * DAY_S


class Size(NamedTuple):
    used: int
    #: Room that deleted rows left in the file. SQLite fills it before the file grows.
    reusable: int


class Growth(NamedTuple):
    bytes_a_day: float
    over_s: float


class Sizes:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def now(self) -> Size:
        pages, free, page_size = (
            self._sql.query(f"PRAGMA {name}")[0][0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        return Size((pages - free) * page_size, free * page_size)

    def record(self, now: float) -> None:
        """At most once in each hour, however many monitors call it."""
        hour = int(now // HOUR_S)
        if not self._sql.query("SELECT 1 FROM database_sizes WHERE hour = ?", [hour]):
            with self._sql.writing() as db:
                db.execute(
                    "INSERT OR IGNORE INTO database_sizes (hour, at, bytes) VALUES (?, ?, ?)",
                    [hour, now, self.now().used],
                )
                db.execute("DELETE FROM database_sizes WHERE at < ?", [now - _KEPT_S])

    def growth(self, now: float) -> Growth | None:
        """Since the recorded size that is nearest to a day old. None with too little history."""
        for at, used in self._sql.query(
            "SELECT at, bytes FROM database_sizes WHERE at <= ? ORDER BY abs(at - ?) LIMIT 1",
            [now - SHORTEST_HISTORY_S, now - DAY_S],
        ):
            return Growth((self.now().used - used) * DAY_S / (now - at), now - at)
        return None

    def by_table(self) -> dict[str, int]:
        """Bytes with their indexes, largest first. It reads the whole file."""
        try:
            rows = self._sql.query(
                "SELECT tbl_name, sum(pgsize) FROM dbstat('main', 1) JOIN sqlite_master"
                " USING (name) GROUP BY 1 ORDER BY 2 DESC"
            )
        except StoreError:  # SQLite can be built without dbstat
            return {}
        return dict(rows)
