"""An AMD GPU's error counts and bad pages. Each count's read queries the hardware."""

import collections
import re
from typing import Any, Dict, Iterable, Optional

from .backend import known
from .sysfs import DeviceFiles

_BLOCK_FILE = re.compile(r"(\w+)_err_count$|aca_(\w+)$")
_COUNT = re.compile(r"^(ue|ce|de): ([0-9]{1,15})$", re.M)
_BAD_PAGE = re.compile(r"0x[0-9a-f]+ : 0x[0-9a-f]+ : ([RPF])")
_LINKS, _PCIE = "xgmi_wafl", "pcie_bif"


class _Sum:
    """One kind of error over several blocks. It must grow by new errors, and by nothing else."""

    def __init__(self) -> None:
        self._last: Dict[str, int] = {}
        #: For a block that joined late, what it had counted by then.
        self._earlier: Dict[str, int] = {}
        self._whole: Optional[int] = None

    def update(self, counts: Dict[str, Optional[int]]) -> Optional[int]:
        """None while a block is silent, unless the others have new errors."""
        answers = known(counts)
        for block, count in answers.items():
            is_late = self._whole is not None and block not in self._last
            self._earlier[block] = count if is_late else min(count, self._earlier.get(block, 0))
        self._last.update(answers)
        total = sum(self._last.values()) - sum(self._earlier.values())
        if counts and len(answers) == len(counts):
            self._whole = total
            return total
        return total if self._whole is not None and total > self._whole else None


class Ras:
    def __init__(self, files: DeviceFiles) -> None:
        self._files = files
        #: A block is never forgotten. A sum without it would seem to grow when it came back.
        self._file_of_block: Dict[str, str] = {}
        self._sums: Dict[str, _Sum] = collections.defaultdict(_Sum)

    def read(self, names: Iterable[str]) -> Dict[str, Any]:
        """`names` are those in the folder ras/."""
        for found in filter(None, map(_BLOCK_FILE.match, names)):
            self._file_of_block[found.group(1) or found.group(2)] = "ras/" + found.string
        counts = {
            block: {kind: int(n) for kind, n in _COUNT.findall(self._files.text(name) or "")}
            for block, name in self._file_of_block.items()
        }
        inside = [block for block in counts if block != _LINKS]
        health = bad_pages(self._files.text("ras/gpu_vram_bad_pages"))
        for field, blocks, kind in (
            ("ecc_uncorrected", inside, "ue"),
            ("ecc_corrected", [block for block in inside if block != _PCIE], "ce"),
            ("ecc_deferred", ["umc"], "de"),
            ("gpu_link_uncorrected", [_LINKS], "ue"),
            ("gpu_link_errors", [_LINKS], "ce"),
        ):
            parts = {block: counts.get(block, {}).get(kind) for block in blocks}
            health[field] = self._sums[field].update(parts)
        return health


def bad_pages(text: Optional[str]) -> Dict[str, Any]:
    """Each page is retired (R), pending (P), or has failed to retire (F)."""
    pages = [_BAD_PAGE.fullmatch(line.strip()) for line in (text or "").splitlines()]
    flags = [page.group(1) for page in pages if page]
    is_whole = text is not None and len(flags) == len(pages)
    return {
        "remapped_rows": flags.count("R") if is_whole else None,
        "remap_pending": "P" in flags or (False if is_whole else None),
        "remap_failed": "F" in flags or (False if is_whole else None),
    }
