"""An AMD GPU's error counts and bad pages. Each count's read queries the hardware."""

import re
from typing import Any, Dict, Iterable, List, Optional

from .sysfs import DeviceFiles

_BLOCK_FILE = re.compile(r"(\w+)_err_count$|aca_(\w+)$")
_COUNT = re.compile(r"^(ue|ce|de): ([0-9]{1,15})$", re.M)
_BAD_PAGE = re.compile(r"0x[0-9a-f]+ : 0x[0-9a-f]+ : ([RPF])")
_LINKS, _PCIE = "xgmi_wafl", "pcie_bif"

#: By block, its count of each kind of error.
_Counts = Dict[str, Dict[str, int]]


class Ras:
    def __init__(self, files: DeviceFiles) -> None:
        self._files = files
        #: A block is never forgotten. A sum without it would seem to grow when it came back.
        self._file_of_block: Dict[str, str] = {}

    def read(self, names: Iterable[str]) -> Dict[str, Any]:
        """`names` are those in the folder ras/."""
        for found in filter(None, map(_BLOCK_FILE.match, names)):
            self._file_of_block[found.group(1) or found.group(2)] = "ras/" + found.string
        counts = {
            block: {kind: int(n) for kind, n in _COUNT.findall(self._files.text(name) or "")}
            for block, name in self._file_of_block.items()
        }
        inside = [block for block in counts if block != _LINKS]
        return dict(
            bad_pages(self._files.text("ras/gpu_vram_bad_pages")),
            ecc_uncorrected=_total(counts, inside, "ue"),
            ecc_corrected=_total(counts, [block for block in inside if block != _PCIE], "ce"),
            ecc_deferred=_total(counts, ["umc"], "de"),
            gpu_link_uncorrected=_total(counts, [_LINKS], "ue"),
            gpu_link_errors=_total(counts, [_LINKS], "ce"),
        )


def _total(counts: _Counts, blocks: List[str], kind: str) -> Optional[int]:
    """None unless every block gave its count."""
    values = [counts[block][kind] for block in blocks if kind in counts.get(block, ())]
    return sum(values) if values and len(values) == len(blocks) else None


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
