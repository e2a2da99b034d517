"""The files that a capture holds of a back end, played back through that back end."""

from typing import Annotated

from msgspec import Meta, Struct

from gputui.node.backend import SAMPLES_PER_HEALTH, Backend, GpuReading
from gputui.node.files import Files
from gputui.node.wire import GpuMetric

# A state that must last, such as held memory, takes three readings of a GPU's health.
_EARLIER_READINGS = 3 * SAMPLES_PER_HEALTH
# A reader works these out by the clock, and a replay takes no time.
_RATES = (GpuMetric.GPU_LINK_RX_MBS, GpuMetric.GPU_LINK_TX_MBS)


class NotText(Struct, frozen=True, omit_defaults=True):
    """A binary file, or a read that failed. One that never returned has the errno -1."""

    hex: str = ""
    errno: int | None = None


class CapturedFiles(Struct, frozen=True):
    #: By path, the last answer, after the one before it if that differed.
    reads: dict[str, Annotated[list[str | NotText], Meta(min_length=1, max_length=2)]]
    folders: dict[str, list[str]]
    links: dict[str, str]
    present: list[str]


def readings(backend_class: type[Backend], captured: CapturedFiles) -> list[GpuReading]:
    files = _Playback(captured)
    backend = backend_class(files)
    readers = backend.readers(backend.read_info().gpu_count)
    for read in readers * _EARLIER_READINGS:
        read()
    files.answer = -1
    last = [read() for read in readers]
    return [each._replace(values=each.values | dict.fromkeys(_RATES)) for each in last]


class _Playback(Files):
    """It never reads this machine's."""

    may_block = False

    def __init__(self, captured: CapturedFiles) -> None:
        super().__init__()
        self._captured = captured
        #: Which of each file's answers it gives.
        self.answer = 0

    def read(self, path: str) -> bytes:
        if path not in self._captured.reads:
            raise FileNotFoundError(path)
        answer = self._captured.reads[path][self.answer]
        if isinstance(answer, str):
            return answer.encode()
        if answer.errno is not None:
            raise OSError(answer.errno, "as captured")
        return bytes.fromhex(answer.hex)

    def names(self, path: str) -> list[str]:
        return self._captured.folders.get(path, [])

    def link_name(self, path: str) -> str:
        return self._captured.links.get(path, "")

    def exists(self, path: str) -> bool:
        return path in self._captured.present
