"""A device's files, where a read may fail or block, and then loses only its own value."""

import re
from typing import Any, Callable, Dict, Optional, Set

from .background_call import BackgroundCall
from .files import Files

#: Among `errors`, beside the values of errno.
BLOCKED = -1

_WAIT_S = 0.2
_WHOLE_NUMBER = re.compile(r"[0-9]{1,20}")


class _Worker(BackgroundCall[Any]):
    def __init__(self) -> None:
        self.task: Callable[[], Any] = list
        super().__init__(self.attempt)

    def attempt(self) -> Any:
        try:
            return self.task()
        except OSError as error:
            return error


class DeviceFiles:
    """For one thread. A read that blocks keeps its worker, and is not repeated until it ends."""

    def __init__(self, files: Files, folder: str) -> None:
        self._files = files
        self._folder = folder
        self._worker = _Worker()
        self._late: Dict[str, _Worker] = {}
        #: Why reads failed, since the caller last cleared them.
        self.errors: Set[Optional[int]] = set()

    def ask(self, name: str, task: Callable[[], Any]) -> Any:
        """The task's result, or None. A task that is always slow gives its previous result."""
        if not self._files.may_block:
            self._worker.task = task
            return self._unless_failed(self._worker.attempt())
        late = self._late.get(name)
        if late is not None and late.busy:
            self.errors.add(BLOCKED)
            return None
        worker, worker.task = self._worker, task
        worker.start()
        worker.wait(_WAIT_S)
        self._late.pop(name, None)
        if worker.busy:
            self._late[name], self._worker = worker, _Worker()
            if late is None:
                self.errors.add(BLOCKED)
                return None
            worker = late
        return self._unless_failed(worker.result)

    def _unless_failed(self, result: Any) -> Any:
        if isinstance(result, OSError):
            self.errors.add(result.errno)
            return None
        return result

    def read(self, name: str) -> Optional[bytes]:
        content: Optional[bytes] = self.ask(name, lambda: self._files.read(self._folder + name))
        return content

    def text(self, name: str) -> Optional[str]:
        content = self.read(name)
        return None if content is None else content.decode("utf-8", "replace").strip()

    def matching(self, name: str, pattern: str) -> Optional[str]:
        """Its text, if all of it matches."""
        text = self.text(name)
        return text if text and re.fullmatch(pattern, text) else None

    def number(self, name: str, unit: int = 1, most: int = 1 << 62) -> Optional[int]:
        """In whole units of `unit`. None if that is over `most`, as placeholders are."""
        text = self.text(name)
        if text is None or not _WHOLE_NUMBER.fullmatch(text):
            return None
        value = int(text) // unit
        return value if value <= most else None
