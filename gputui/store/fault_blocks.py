"""Faults as columns, packed in blocks, so that a million are read quickly.

A block is a cache of rows of `incidents`. Triggers drop it when one of them changes.
"""

import contextlib
import itertools
import json

import msgspec
import numpy as np

from gputui.core.fault_columns import NUMBERS, FaultColumns, Labels, Row
from gputui.store.connection import Connection
from gputui.store.database import StoreError

#: The triggers in the schema have this number too.
BLOCK_ROWS = 4096

_FIELDS = FaultColumns._fields[1:]


def read_columns(sql: Connection) -> FaultColumns:
    """Every fault that is not dismissed."""
    with contextlib.suppress(StoreError):  # unpacked rows can still be read, only more slowly
        pack_full_blocks(sql)
    packed = dict(sql.query("SELECT block, columns FROM fault_blocks"))
    unpacked = [
        _from_rows(sql, block) for block in range(_last_block(sql) + 1) if block not in packed
    ]
    blocks = [msgspec.msgpack.decode(data, type=list[memoryview]) for data in packed.values()]
    numbers, *codes = (
        b"".join(block[column] for block in blocks) for column in range(len(FaultColumns._fields))
    )
    names: dict[str, list[str]] = {field: [""] for field in _FIELDS}
    for field, name in sql.query("SELECT field, name FROM fault_names ORDER BY field, code"):
        names[field].append(name)
    labels = map(Labels, (np.frombuffer(column, "<i4") for column in codes), names.values())
    return FaultColumns.joined([FaultColumns(np.frombuffer(numbers, NUMBERS), *labels), *unpacked])


def pack_full_blocks(sql: Connection) -> None:
    """Skips a block with an open fault, since a monitor's next write would drop it again."""
    skipped = sql.query(
        "SELECT block FROM fault_blocks UNION SELECT id / ? FROM incidents WHERE ended_at IS NULL",
        [BLOCK_ROWS],
    )
    for block in sorted(set(range(_last_block(sql))) - {block for (block,) in skipped}):
        with sql.writing():
            columns = _packed(sql, _from_rows(sql, block))
            sql.table("fault_blocks").upsert({"block": block, "columns": columns})


def _last_block(sql: Connection) -> int:
    return int(sql.query("SELECT coalesce(max(id), 0) FROM incidents")[0][0]) // BLOCK_ROWS


def _from_rows(sql: Connection, block: int) -> FaultColumns:
    rows = sql.query(
        "SELECT id, started_at, CASE WHEN end_known THEN ended_at END, ended_at IS NULL, severity,"
        " node, component, coalesce(serial, ''), coalesce(batch, ''), coalesce(rack, '')"
        " FROM incidents WHERE id >= ? AND id < ? AND NOT dismissed"
        # Neither says that anything failed. A node that stays silent is counted as node-down.
        " AND rule NOT IN ('drain-vanished', 'node-not-responding')",
        [block * BLOCK_ROWS, (block + 1) * BLOCK_ROWS],
    )
    return FaultColumns.of([Row(*row) for row in rows])


def _packed(sql: Connection, columns: FaultColumns) -> bytes:
    codes = (_stored_codes(sql, *each) for each in zip(_FIELDS, columns[1:], strict=True))
    return msgspec.msgpack.encode([columns.numbers.tobytes(), *codes])


def _stored_codes(sql: Connection, field: str, labels: Labels) -> bytes:
    """Inside a write. All blocks share one list of names, which only grows."""
    code_of = {"": 0} | dict(
        sql.query(
            "SELECT name, code FROM json_each(?) CROSS JOIN fault_names"
            " ON field = ? AND name = value",
            [json.dumps(labels.names), field],
        )
    )
    [(last,)] = sql.query("SELECT max(code) FROM fault_names WHERE field = ?", [field])
    new = dict(zip((n for n in labels.names if n not in code_of), itertools.count((last or 0) + 1)))
    sql.db.executemany(
        "INSERT INTO fault_names (field, name, code) VALUES (?, ?, ?)",
        [(field, *each) for each in new.items()],
    )
    code_of |= new
    return np.array([code_of[name] for name in labels.names], "<i4")[labels.codes].tobytes()
