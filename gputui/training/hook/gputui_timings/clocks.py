"""When things happened: by the host's clock, or by the GPU's.

A clock is given a method of the ledger, and calls it with the time once that is known.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

_READ_EVERY = 128  # marks, for a period with no step, such as an evaluation


class HostClock:
    def mark(self, tell: Callable[..., None], *details: Any) -> None:
        tell(time.monotonic(), *details)

    def catch_up(self) -> None:
        """Nothing lags on the host."""


class Captures:
    """Whether a CUDA graph is being captured. Querying an event then would break the capture."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.active = False
        self.optimizer: object = None  # the first that stepped in this capture

    def set(self, active: bool) -> None:
        with self.lock:
            self.active = active


class CudaClock:
    """Times phases with CUDA events on the training stream, read once they complete. It never
    waits.

    The host runs ahead of the GPU, so its clock would charge kernels to whichever call blocks next.
    Two events measure only the time that the stream lost: a wait that queued work hides counts as
    0.

    After a fatal CUDA error every call raises it again, so the host's clock takes over.
    """

    def __init__(
        self,
        cuda: Any,
        device: int,
        captures: Captures,
        on_error: Callable[[RuntimeError], None] = lambda error: None,
    ) -> None:
        self._cuda, self._device, self._captures = cuda, device, captures
        self._on_error, self._has_failed = on_error, False
        self._stream = cuda.current_stream(device)
        # Each has its event, and its time on the host.
        self._marks: deque[tuple[Any, float, Callable[..., None], tuple[Any, ...]]] = deque()
        self._spare: list[Any] = []
        self._last: Any = None
        self._now = time.monotonic()
        self._marked = 0

    def mark(self, tell: Callable[..., None], *details: Any) -> None:
        event = None
        try:
            if not (self._has_failed or self._is_capturing()):
                event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
                event.record(self._stream)
        except RuntimeError as error:
            self._fail(error)
        self._marks.append((event, time.monotonic(), tell, details))
        self._marked += 1
        if self._has_failed or self._marked % _READ_EVERY == 0:
            self._read_completed()

    def follow_step(self) -> None:
        try:
            if not (self._has_failed or self._is_capturing()):
                self._stream = self._cuda.current_stream(self._device)
        except RuntimeError as error:
            self._fail(error)
        self._read_completed()

    def catch_up(self) -> None:
        """Reads completed events from another thread, to find where a stuck GPU has stopped."""
        try:
            if self._marks and not self._has_failed:
                with self._cuda.device(self._device):
                    self._read_completed()
        except RuntimeError as error:
            self._fail(error)
        if self._has_failed:
            self._read_completed()

    def _fail(self, error: RuntimeError) -> None:
        self._on_error(error)
        self._has_failed = True

    def _is_capturing(self) -> bool:
        return self._captures.active or bool(self._cuda.is_current_stream_capturing())

    def _read_completed(self) -> None:
        if not self._captures.lock.acquire(blocking=False):
            return
        try:
            while self._marks and self._reach(*self._marks[0][:2]):
                _, _, tell, details = self._marks.popleft()
                tell(self._now, *details)
        finally:
            self._captures.lock.release()

    def _reach(self, event: Any, host_time: float) -> bool:
        """Moves the clock to a mark. False if the GPU has not passed it yet."""
        if not self._has_failed:
            try:
                if self._is_capturing() or not (event is None or event.query()):
                    return False
                if event is not None:
                    self._advance(event)
                return True
            except RuntimeError as error:
                self._fail(error)
        self._now = max(self._now, host_time)
        return True

    def _advance(self, event: Any) -> None:
        if self._last is not None:
            # Across a change of stream, the later mark may have passed first.
            self._now += max(0.0, self._last.elapsed_time(event) / 1000)
            self._spare.append(self._last)
        self._last = event


def gpu_name(torch: Any, device: int) -> str | None:
    """Its UUID or PCI address. Its index would not do: torch's order is not the agent's."""
    found = torch.cuda.get_device_properties(device)
    uuid = str(getattr(found, "uuid", "")).removeprefix("GPU-")
    if torch.version.hip:
        if hasattr(found, "pci_bus_id"):  # a partition has its GPU's address, but maybe not its id
            return f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"
        # HIP's 16 bytes are the text of the GPU's id, which torch then shows in hex.
        try:
            uuid = f"{int(bytes.fromhex(uuid.replace('-', '')), 16):016x}"
        except ValueError:  # the GPU has no id
            return None
    return f"GPU-{uuid}" if uuid else None


def training_device(cuda: Any) -> int | None:
    """The GPU that holds most of this process's memory. Finding it creates no CUDA context."""
    if not cuda.is_initialized():
        return None
    held = {device: cuda.memory_reserved(device) for device in range(cuda.device_count())}
    return max(held, key=held.__getitem__) if any(held.values()) else None
