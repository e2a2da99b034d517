"""Calls that may never return, kept off the thread that must."""

import threading
import time
from typing import Callable, Generic, Iterable, Optional, TypeVar

T = TypeVar("T")


class Errand(Generic[T]):
    """Runs one function in the background, and never a second time behind a stuck call."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._thread: Optional[threading.Thread] = None
        self._started_at = 0.0
        self.result: Optional[T] = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def busy_for_s(self) -> float:
        return time.monotonic() - self._started_at if self.busy else 0.0

    def start(self) -> None:
        if not self.busy:
            self._started_at = time.monotonic()
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def wait(self, patience_s: float) -> None:
        """Waits until the call is `patience_s` old, so a stuck one costs a single wait."""
        if self._thread is not None:
            self._thread.join(max(0.0, self._started_at + patience_s - time.monotonic()))

    def _run(self) -> None:
        try:
            self.result = self._work()
        except BaseException:
            self.result = None  # an old result must not pass for a fresh one
            raise


def run_all(errands: Iterable[Errand[T]], patience_s: float) -> None:
    errands = list(errands)
    for errand in errands:
        errand.start()
    for errand in errands:
        errand.wait(patience_s)
