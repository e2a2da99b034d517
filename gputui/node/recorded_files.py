"""A back end's files, with each answer kept for a capture."""

from typing import Any, Dict, List

from .files import Files
from .sysfs import BLOCKED

# The GPUs' processes are read under /proc, and nothing of them is kept.
_KEPT = ("/sys/", "/proc/sys/kernel/osrelease")


class RecordedFiles(Files):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._reads: Dict[str, List[Any]] = {}
        self._folders: Dict[str, List[str]] = {}
        self._links: Dict[str, str] = {}
        self._present: Dict[str, bool] = {}

    def record(self) -> Dict[str, Any]:
        return {
            # A counter's growth shows only between two answers.
            "reads": {
                path: answers[-1:] if answers[0] == answers[-1] else answers
                for path, answers in sorted(self._reads.copy().items())
                if path.startswith(_KEPT)
            },
            "folders": self._folders.copy(),
            "links": {path: name for path, name in self._links.copy().items() if name},
            "present": [path for path, exists in self._present.copy().items() if exists],
        }

    def read(self, path: str) -> bytes:
        before = self._reads.get(path, [])[-1:]
        self._reads[path] = [*before, {"errno": BLOCKED}]  # which stays if it never returns
        try:
            content = super().read(path)
        except OSError as error:
            self._reads[path] = [*before, {"errno": error.errno}]
            raise
        self._reads[path] = [*before, _text_or_hex(content)]
        return content

    def names(self, path: str) -> List[str]:
        self._folders[path] = super().names(path)
        return self._folders[path]

    def link_name(self, path: str) -> str:
        self._links[path] = super().link_name(path)
        return self._links[path]

    def exists(self, path: str) -> bool:
        self._present[path] = super().exists(path)
        return self._present[path]


def _text_or_hex(content: bytes) -> Any:
    is_text = all(32 <= byte < 127 or byte in b"\t\n" for byte in content)
    return content.decode("ascii") if is_text else {"hex": content.hex()}
