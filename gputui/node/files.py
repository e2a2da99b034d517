"""The node's /proc, /sys and /dev, where any file may be absent or fail on reading."""

import os
from typing import List, Optional


class Files:
    #: False if they are played back from memory.
    may_block = True

    def __init__(self, root: str = "") -> None:
        self.root = root

    @classmethod
    def of_this_host(cls) -> "Files":
        return cls(os.environ.get("GPUTUI_HOST_ROOT", ""))

    def read(self, path: str) -> bytes:
        """Raises OSError."""
        with open(self.root + path, "rb") as file:
            return file.read(1 << 20)

    def text(self, path: str) -> str:
        try:
            return self.read(path).decode("utf-8", "replace").strip()
        except OSError:
            return ""

    def number(self, path: str) -> Optional[int]:
        try:
            return int(self.text(path), 0)
        except ValueError:
            return None

    def names(self, path: str) -> List[str]:
        try:
            return sorted(os.listdir(self.root + path))
        except OSError:
            return []

    def link_name(self, path: str) -> str:
        """The last part of a symbolic link's target."""
        try:
            return os.path.basename(os.readlink(self.root + path))
        except OSError:
            return ""

    def exists(self, path: str) -> bool:
        return os.path.lexists(self.root + path)

    def disk(self, path: str) -> os.statvfs_result:
        """Raises OSError, and blocks for as long as a shared file system does."""
        return os.statvfs(self.root + path)
