"""The schema, as ordered migrations. A released migration is never edited: add the next one.

Times are seconds since the epoch, UTC. SQLite stores each statement's text, so even the comments
in a released one stay as they are.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sqlite_utils import Database

#: An SQL statement, or a function for what ALTER TABLE cannot do, such as a `transform()`.
MigrationStep = str | Callable[["Database"], object]

#: "GPUT". It marks a file as a gputui database.
APPLICATION_ID = 0x47505554

MIGRATIONS: dict[str, tuple[MigrationStep, ...]] = {
    "001_live_fleet": (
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
    ),
    "002_runs": (
        """CREATE TABLE runs (
            id INTEGER PRIMARY KEY,
            state TEXT NOT NULL,  -- waiting, running, finished or cancelled
            note TEXT NOT NULL DEFAULT '',
            target TEXT NOT NULL,
            suite TEXT NOT NULL,
            suite_text TEXT NOT NULL,
            fleet TEXT,
            operator TEXT NOT NULL,
            plan TEXT NOT NULL,  -- JSON: the config and the options that it started with
            attempt INTEGER NOT NULL DEFAULT 1,
            cancelling INTEGER NOT NULL DEFAULT 0,
            started_at REAL NOT NULL,
            ended_at REAL
        )""",
        """CREATE TABLE run_nodes (
            run INTEGER NOT NULL REFERENCES runs (id),
            node TEXT NOT NULL,
            position INTEGER NOT NULL,
            held INTEGER NOT NULL DEFAULT 0,
            was_in_service INTEGER NOT NULL DEFAULT 0,  -- until this run held it
            gpus TEXT NOT NULL DEFAULT '[]',  -- JSON
            PRIMARY KEY (run, node)
        )""",
        """CREATE TABLE run_steps (
            run INTEGER NOT NULL REFERENCES runs (id),
            step TEXT NOT NULL,
            position INTEGER NOT NULL,
            check_name TEXT NOT NULL,
            expected_s REAL NOT NULL,
            started_at REAL,
            ended_at REAL,
            fraction REAL,
            PRIMARY KEY (run, step)
        )""",
        """CREATE TABLE results (
            run INTEGER NOT NULL REFERENCES runs (id),
            step TEXT NOT NULL,
            node TEXT NOT NULL,
            check_name TEXT NOT NULL,
            verdict TEXT NOT NULL,
            at REAL NOT NULL,
            result TEXT NOT NULL,  -- JSON, with the metrics
            PRIMARY KEY (run, step, node)
        )""",
        """CREATE TABLE executions (
            id INTEGER PRIMARY KEY,
            run INTEGER NOT NULL REFERENCES runs (id),
            step TEXT NOT NULL,
            node TEXT NOT NULL,
            attempt INTEGER NOT NULL,
            key TEXT NOT NULL,
            ok INTEGER NOT NULL,
            execution BLOB NOT NULL,  -- JSON, with the raw output, packed by zlib
            UNIQUE (run, step, node, attempt, key)
        )""",
        """CREATE TABLE pairs (
            run INTEGER NOT NULL REFERENCES runs (id),
            step TEXT NOT NULL,
            first TEXT NOT NULL,
            second TEXT NOT NULL,
            busbw_gbs REAL,
            PRIMARY KEY (run, step, first, second)
        ) WITHOUT ROWID""",
    ),
    "003_job_timings": (
        """CREATE TABLE job_timings (
            name TEXT NOT NULL,
            user TEXT NOT NULL,
            bucket INTEGER NOT NULL,  -- tens of minutes since the epoch
            job_id TEXT NOT NULL,
            began_at REAL NOT NULL,
            ended_at REAL NOT NULL,
            gpus INTEGER NOT NULL,
            verdict TEXT NOT NULL,
            looks INTEGER NOT NULL DEFAULT 1,  -- how many the means below are of
            step_s REAL,
            dataloader REAL,
            pcie REAL,
            checkpoint REAL,
            checkpoint_stall_s REAL,
            PRIMARY KEY (name, user, bucket, job_id)
        ) WITHOUT ROWID""",
    ),
    "004_history": (
        "ALTER TABLE incidents ADD COLUMN source TEXT NOT NULL DEFAULT 'live'",
        "ALTER TABLE incidents ADD COLUMN batch TEXT",
        "ALTER TABLE incidents ADD COLUMN end_known INTEGER NOT NULL DEFAULT 1",
        "ALTER TABLE incidents ADD COLUMN dismissed INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE incidents ADD COLUMN fingerprint BLOB",  # of what was imported or entered
        """CREATE UNIQUE INDEX one_fault_a_fingerprint ON incidents (fingerprint)
            WHERE fingerprint IS NOT NULL""",
        "CREATE INDEX dismissed_incidents ON incidents (id) WHERE dismissed",
        "DROP INDEX incidents_by_component",
        "DROP INDEX incidents_by_node",
        "CREATE INDEX incidents_by_node ON incidents (node, part, rule) WHERE source = 'live'",
        """CREATE TABLE notes (
            id INTEGER PRIMARY KEY,
            fault INTEGER NOT NULL REFERENCES incidents (id),
            at REAL NOT NULL,
            operator TEXT NOT NULL,
            text TEXT NOT NULL
        )""",
        "CREATE INDEX notes_by_fault ON notes (fault)",
        """CREATE TABLE inventory (
            serial TEXT NOT NULL,  -- empty for a whole node
            node TEXT NOT NULL,  -- empty if the file named none
            started_at REAL NOT NULL,
            ended_at REAL,
            batch TEXT NOT NULL,
            rack TEXT NOT NULL,
            slot TEXT NOT NULL,
            model TEXT NOT NULL,
            part_number TEXT NOT NULL,
            delivered_at REAL,
            warranty_ends_at REAL,
            PRIMARY KEY (serial, node, started_at)
        ) WITHOUT ROWID""",
        "CREATE TABLE fault_blocks (block INTEGER PRIMARY KEY, columns BLOB NOT NULL)",
        """CREATE TABLE fault_names (
            field TEXT NOT NULL,
            code INTEGER NOT NULL,  -- what stands for it in a block, counting from 1
            name TEXT NOT NULL,
            PRIMARY KEY (field, code),
            UNIQUE (field, name)
        ) WITHOUT ROWID""",
        """CREATE TRIGGER changed_fault AFTER UPDATE ON incidents
            BEGIN DELETE FROM fault_blocks WHERE block = old.id / 4096; END""",
        """CREATE TRIGGER deleted_fault AFTER DELETE ON incidents
            BEGIN DELETE FROM fault_blocks WHERE block = old.id / 4096; END""",
    ),
    "005_repairs": (
        """CREATE TABLE repairs (
            id INTEGER PRIMARY KEY,
            node TEXT NOT NULL,
            ticket TEXT NOT NULL,
            started_at REAL NOT NULL,
            back_at REAL,
            note TEXT NOT NULL DEFAULT ''  -- what was done
        )""",
        "CREATE INDEX repairs_by_node ON repairs (node)",
        "CREATE INDEX run_nodes_by_node ON run_nodes (node)",
        "CREATE INDEX witnessed_faults ON incidents (node, started_at) WHERE source != 'import'",
        """CREATE TABLE collected (
            node TEXT NOT NULL,
            at REAL NOT NULL,  -- the same for all that one `collect` brought
            item TEXT NOT NULL,
            simulated INTEGER NOT NULL,
            origin TEXT NOT NULL,  -- the command or file that gave it
            problem TEXT NOT NULL,  -- why it is missing, or not whole
            size INTEGER NOT NULL,
            content BLOB NOT NULL,
            UNIQUE (node, at, item)
        )""",
    ),
    "006_telemetry": (
        """CREATE TABLE telemetry (
            node TEXT NOT NULL,
            shelf TEXT NOT NULL,  -- samples, fresh, minutes or hours
            at INTEGER NOT NULL,  -- the minute or the hour in which its frames began
            spans TEXT NOT NULL,  -- JSON: the stretches that they cover
            frames BLOB NOT NULL,
            PRIMARY KEY (node, shelf, at)
        )""",
        "CREATE INDEX telemetry_by_age ON telemetry (shelf, at)",
        "CREATE INDEX job_timings_by_id ON job_timings (job_id, bucket)",
    ),
    "007_plan": (
        """CREATE TABLE stage_changes (
            id INTEGER PRIMARY KEY,
            tranche TEXT NOT NULL,
            stage TEXT NOT NULL,
            date TEXT NOT NULL,  -- when it is due, or was done
            done INTEGER NOT NULL,
            promised TEXT
        )""",
        "CREATE TABLE minimum_changes (id INTEGER PRIMARY KEY, min_gpus INTEGER NOT NULL)",
    ),
    "008_recording": (
        """CREATE TABLE coverage (
            id INTEGER PRIMARY KEY,
            began_at REAL NOT NULL,
            ended_at REAL NOT NULL,  -- it grows while its monitor hears nodes
            nodes INTEGER NOT NULL,
            unattended INTEGER NOT NULL  -- by `gputui record`
        )""",
        """CREATE TABLE recorders (
            host TEXT NOT NULL,
            pid INTEGER NOT NULL,
            operator TEXT NOT NULL,
            began_at REAL NOT NULL,
            seen_at REAL NOT NULL,
            PRIMARY KEY (host, pid)
        )""",
        """CREATE TABLE acks (
            node TEXT NOT NULL,  -- empty for a notice about the fleet
            part TEXT NOT NULL,
            rule TEXT NOT NULL,
            severity TEXT NOT NULL,  -- the worst that it covers
            operator TEXT NOT NULL,
            at REAL NOT NULL,
            until REAL NOT NULL,
            reason TEXT NOT NULL,
            silence INTEGER NOT NULL,  -- it outlasts the incident
            PRIMARY KEY (node, part, rule)
        )""",
        """CREATE TABLE looks (
            operator TEXT PRIMARY KEY,
            at REAL NOT NULL,
            incident INTEGER NOT NULL  -- the newest on record then
        )""",
        "CREATE INDEX witnessed_ends ON incidents (ended_at) WHERE source != 'import'",
    ),
    "009_alerts": (
        """CREATE TABLE alerts (
            webhook TEXT PRIMARY KEY,  -- its name, and never its address
            revision INTEGER NOT NULL,
            ledger TEXT NOT NULL  -- JSON: what it was told, what it is owed, and any claim
        )""",
    ),
    "010_baselines": (
        """CREATE TABLE baselines (
            node TEXT PRIMARY KEY,
            baseline TEXT NOT NULL  -- JSON: its GPUs' links at their best, and their usual heat
        )""",
    ),
    "011_jobs": (
        """CREATE TABLE jobs (
            id TEXT NOT NULL,
            user TEXT NOT NULL,
            nodes TEXT NOT NULL,  -- a host range. A requeued job may have several rows.
            status TEXT NOT NULL,
            seen_at REAL NOT NULL,  -- when it ended, or else when a monitor found it running
            record TEXT NOT NULL,  -- JSON
            PRIMARY KEY (id, user, nodes)
        )""",
        "CREATE INDEX jobs_by_time ON jobs (seen_at)",
        """CREATE TABLE fault_jobs (
            fault INTEGER NOT NULL REFERENCES incidents (id),
            job_id TEXT NOT NULL,
            user TEXT NOT NULL,
            name TEXT NOT NULL,
            on_gpu INTEGER NOT NULL,  -- else it is only known to have been on the node
            PRIMARY KEY (fault, job_id)
        )""",
    ),
    "012_recovery": (
        """CREATE TABLE recoveries (
            run INTEGER NOT NULL REFERENCES runs (id),
            node TEXT NOT NULL,
            facts TEXT NOT NULL,  -- JSON: the fault, the drain's reason and the boot, at its start
            outcome TEXT,
            detail TEXT NOT NULL DEFAULT '',
            ended_at REAL,
            repair INTEGER REFERENCES repairs (id),  -- the row that holds its probation
            PRIMARY KEY (run, node)
        )""",
        "CREATE INDEX recoveries_by_end ON recoveries (ended_at)",
        """CREATE TABLE recovery_steps (
            run INTEGER NOT NULL REFERENCES runs (id),
            node TEXT NOT NULL,
            position INTEGER NOT NULL,
            step TEXT NOT NULL,  -- JSON
            PRIMARY KEY (run, node, position)
        )""",
        """CREATE TABLE auto_acts (
            id INTEGER PRIMARY KEY,
            at REAL NOT NULL,
            node TEXT NOT NULL,
            part TEXT NOT NULL,
            rule TEXT NOT NULL,
            action TEXT NOT NULL,  -- drain, requeue, reset, reboot, or leave: a person has it
            dry_run INTEGER NOT NULL
        )""",
        "CREATE INDEX auto_acts_by_node ON auto_acts (node, at)",
        """CREATE TABLE breaker_trips (
            id INTEGER PRIMARY KEY,
            at REAL NOT NULL,
            reason TEXT NOT NULL,
            reset_at REAL
        )""",
        """CREATE TABLE auto_modes (
            host TEXT NOT NULL,  -- with the pid, a row of `recorders`
            pid INTEGER NOT NULL,
            mode TEXT NOT NULL,
            PRIMARY KEY (host, pid)
        )""",
        """CREATE TABLE announcements (
            id INTEGER PRIMARY KEY,
            at REAL NOT NULL,
            node TEXT NOT NULL,  -- empty for the whole fleet
            action TEXT NOT NULL,
            text TEXT NOT NULL,
            needs_attention INTEGER NOT NULL
        )""",
    ),
    "013_bounded_storage": (
        """CREATE TABLE line_caps (
            node TEXT NOT NULL,
            period TEXT NOT NULL,  -- an incident's first fault, or a day outside any incident
            class TEXT NOT NULL,  -- with the next two, the kind of line
            family TEXT NOT NULL,
            subject TEXT NOT NULL,
            stored INTEGER NOT NULL,
            boot_id TEXT NOT NULL,  -- with the rest, its newest line
            source TEXT NOT NULL,
            sequence INTEGER NOT NULL,
            at REAL NOT NULL,
            PRIMARY KEY (node, period, class, family, subject)
        ) WITHOUT ROWID""",
        """CREATE TABLE omitted_lines (
            node TEXT NOT NULL,  -- with the next three, a row of `kernel_events`
            boot_id TEXT NOT NULL,
            source TEXT NOT NULL,
            sequence INTEGER NOT NULL,
            omitted INTEGER NOT NULL,  -- lines of its kind since the last one that is stored
            PRIMARY KEY (node, boot_id, source, sequence)
        ) WITHOUT ROWID""",
        """CREATE TABLE job_days (
            name TEXT NOT NULL,
            day INTEGER NOT NULL,  -- since the epoch. It sums the deleted rows of `job_timings`.
            began_at REAL NOT NULL,
            ended_at REAL NOT NULL,
            gpu_s REAL NOT NULL,
            PRIMARY KEY (name, day)
        ) WITHOUT ROWID""",
        "CREATE INDEX job_timings_by_age ON job_timings (bucket)",
        """CREATE TABLE database_sizes (
            hour INTEGER PRIMARY KEY,  -- since the epoch
            at REAL NOT NULL,
            bytes INTEGER NOT NULL
        )""",
    ),
    "014_usage": (
        """CREATE TABLE usage (
            id INTEGER PRIMARY KEY,
            grain_s INTEGER NOT NULL,  -- 0 as recorded, or the minute, hour or day that it joins
            began_at REAL NOT NULL,
            ended_at REAL NOT NULL,
            entries BLOB NOT NULL  -- GPU-seconds by node, label and use
        )""",
        "CREATE INDEX usage_by_time ON usage (began_at, id, ended_at)",
        "CREATE INDEX usage_by_grain ON usage (grain_s, began_at)",
        """CREATE TABLE usage_nodes (
            id INTEGER PRIMARY KEY,
            name TEXT NOT NULL UNIQUE,
            gpus INTEGER NOT NULL,
            first_at REAL NOT NULL,
            last_at REAL NOT NULL
        )""",
        """CREATE TABLE usage_labels (
            id INTEGER PRIMARY KEY,
            user TEXT NOT NULL,
            account TEXT NOT NULL,
            cause TEXT NOT NULL,
            UNIQUE (user, account, cause)
        )""",
    ),
    "015_racks": (
        """CREATE TABLE racks (
            node TEXT PRIMARY KEY,
            rack TEXT NOT NULL  -- as the scheduler last gave it. The config's racks come first.
        ) WITHOUT ROWID""",
    ),
}
