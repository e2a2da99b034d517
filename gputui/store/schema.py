"""The schema, as ordered migrations. A released migration is never edited: add the next one.

Times are seconds since the epoch, UTC.
"""

from sqlite_utils import Database, Migrations

#: "GPUT". It tells our files from anyone else's.
APPLICATION_ID = 0x47505554

migrations = Migrations("gputui")


@migrations(name="001_live_fleet")
def _live_fleet(db: Database) -> None:
    for statement in (
        """CREATE TABLE parts (
            serial TEXT PRIMARY KEY,  -- the UUID, for a part that has no serial
            component TEXT NOT NULL,
            uuid TEXT,
            model TEXT,
            firmware TEXT,
            first_seen_at REAL NOT NULL,
            last_seen_at REAL NOT NULL
        )""",
        """CREATE TABLE placements (
            id INTEGER PRIMARY KEY,
            serial TEXT NOT NULL REFERENCES parts (serial),
            node TEXT NOT NULL,
            slot TEXT NOT NULL,  -- the PCI address, which outlasts a reboot
            gpu INTEGER,
            started_at REAL NOT NULL,
            ended_at REAL
        )""",
        "CREATE UNIQUE INDEX one_part_a_slot ON placements (node, slot) WHERE ended_at IS NULL",
        "CREATE INDEX placements_by_serial ON placements (serial)",
        """CREATE TABLE incidents (
            id INTEGER PRIMARY KEY,
            node TEXT NOT NULL,
            part TEXT NOT NULL,  -- gpu3, a port or a device; empty for the node itself
            rule TEXT NOT NULL,
            component TEXT NOT NULL,
            severity TEXT NOT NULL,
            serial TEXT,
            rack TEXT,
            summary TEXT NOT NULL,
            evidence TEXT NOT NULL,  -- a JSON list of lines
            started_at REAL NOT NULL,
            last_seen_at REAL NOT NULL,
            ended_at REAL
        )""",
        """CREATE UNIQUE INDEX one_open_incident ON incidents (node, part, rule)
            WHERE ended_at IS NULL""",
        "CREATE INDEX incidents_by_node ON incidents (node, part, rule)",
        "CREATE INDEX incidents_by_component ON incidents (component, started_at)",
        """CREATE TABLE kernel_events (
            node TEXT NOT NULL,
            boot_id TEXT NOT NULL,
            source TEXT NOT NULL,
            sequence INTEGER NOT NULL,
            at REAL NOT NULL,
            kind TEXT NOT NULL,
            code,  -- a number for Xid and SXid, else a word
            pci TEXT,
            text TEXT NOT NULL,
            PRIMARY KEY (node, boot_id, source, sequence)
        )""",
        "CREATE INDEX kernel_events_by_time ON kernel_events (node, at)",
        """CREATE TABLE pauses (
            node TEXT PRIMARY KEY,
            operator TEXT NOT NULL,
            at REAL NOT NULL,
            reason TEXT NOT NULL
        )""",
        """CREATE TABLE audit (
            id INTEGER PRIMARY KEY,
            at REAL NOT NULL,
            operator TEXT NOT NULL,
            action TEXT NOT NULL,
            node TEXT NOT NULL,
            reason TEXT NOT NULL,
            outcome TEXT NOT NULL,
            detail TEXT NOT NULL,
            overrides TEXT NOT NULL  -- a JSON list of flags
        )""",
        "CREATE INDEX audit_by_outcome ON audit (outcome, node, at)",
    ):
        db.execute(statement)
