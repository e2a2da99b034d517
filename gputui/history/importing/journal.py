"""`journalctl -o json` and `json-pretty`, as the lines that `-o short-iso` would give."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime

from gputui.core.errors import InputError
from gputui.core.tables import json_rows
from gputui.core.tables.source import Source
from gputui.node.kernel_log import journal_text

_TIME = "__REALTIME_TIMESTAMP"


def is_journal(source: Source) -> bool:
    if not json_rows.is_json(source):
        return False
    with source.text() as text:
        return f'"{_TIME}"' in text.read(1 << 16)


class Journal:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.not_the_kernels = 0
        #: journalctl gives null for a message of over 4,096 bytes, unless it is given --all.
        self.without_message = 0

    def lines(self) -> Iterator[str]:
        """One for each entry. It is empty unless the kernel wrote it."""
        for number, entry in enumerate(json_rows.records(self._source), 1):
            text = journal_text(entry | {"MESSAGE": _message(entry.get("MESSAGE", ""))})
            self.not_the_kernels += text is None
            self.without_message += text == ""
            yield f"{self._prefix(number, entry)} kernel: {text}" if text else ""

    def _prefix(self, number: int, entry: dict[str, str]) -> str:
        try:
            # Whole seconds, so that the same log in another format adds nothing.
            at = datetime.fromtimestamp(int(entry[_TIME]) // 10**6, UTC)
        except (KeyError, ValueError, OverflowError, OSError):
            raise InputError(
                f"{self._source.name}, entry {number}, has no valid {_TIME}. "
                "Save it again with `journalctl -k -o json`."
            ) from None
        return f"{at.isoformat()} {entry.get('_HOSTNAME', '')}".strip()


def _message(cell: str) -> str:
    """A message that is not printable UTF-8 comes as a list of its bytes."""
    try:
        return (
            bytes(map(int, json.loads(cell))).decode(errors="replace") if cell[:2] == '["' else cell
        )
    except (ValueError, TypeError, RecursionError):
        return cell
