"""Faults as columns, packed in blocks, so that a million are read in a blink.

A block only repeats rows of `incidents`. Triggers drop it when one of them changes.
"""

import contextlib

import msgspec
import numpy as np

from gputui.history.columns import NUMBERS, FaultColumns, Labels, Row
from gputui.store.connection import Connection
from gputui.store.database import StoreError

#: The triggers hold this number too.
BLOCK_ROWS = 4096

_Packed = tuple[bytes, list[tuple[bytes, list[str]]]]


def read_columns(sql: Connection) -> FaultColumns:
    """Every fault that is not dismissed."""
    with contextlib.suppress(StoreError):  # they are only slower to read unpacked
        pack_full_blocks(sql)
    packed = dict(sql.query("SELECT block, columns FROM fault_blocks"))
    return FaultColumns.joined(
        _unpacked(packed.pop(block)) if block in packed else _from_rows(sql, block)
        for block in range(_last_block(sql) + 1)
    )


def pack_full_blocks(sql: Connection) -> None:
    """All but those with an open fault, which a monitor would soon drop again."""
    passed_over = sql.query(
        "SELECT block FROM fault_blocks UNION SELECT id / ? FROM incidents WHERE ended_at IS NULL",
        [BLOCK_ROWS],
    )
    for block in sorted(set(range(_last_block(sql))) - {block for (block,) in passed_over}):
        with sql.writing() as db:
            db.execute(
                "INSERT OR REPLACE INTO fault_blocks VALUES (?, ?)",
                [block, _packed(_from_rows(sql, block))],
            )


def _last_block(sql: Connection) -> int:
    return int(sql.query("SELECT coalesce(max(id), 0) FROM incidents")[0][0]) // BLOCK_ROWS


def _from_rows(sql: Connection, block: int) -> FaultColumns:
    rows = sql.query(
        "SELECT id, started_at, CASE WHEN end_known THEN ended_at END, ended_at IS NULL, severity,"
        " node, component, coalesce(serial, ''), coalesce(batch, ''), coalesce(rack, '')"
        " FROM incidents WHERE id >= ? AND id < ? AND NOT dismissed",
        [block * BLOCK_ROWS, (block + 1) * BLOCK_ROWS],
    )
    return FaultColumns.of([Row(*row) for row in rows])


def _packed(columns: FaultColumns) -> bytes:
    labels = [(codes.astype("<u2").tobytes(), names) for codes, names in columns[1:]]
    return msgspec.msgpack.encode((columns.numbers.tobytes(), labels))


def _unpacked(data: bytes) -> FaultColumns:
    numbers, labels = msgspec.msgpack.decode(data, type=_Packed)
    return FaultColumns(
        np.frombuffer(numbers, NUMBERS),
        *(Labels(np.frombuffer(codes, "<u2").astype(np.int32), names) for codes, names in labels),
    )
