"""Removes from a capture everything that identifies a machine, a part, a person or their work."""

import re
from typing import Any, Dict, List, Match

from .services import FABRIC_MANAGER, IMEX

_UUID = r"[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}"
# Each has one group, which is what is replaced.
_IDENTIFIERS = {
    "uuid": rf"({_UUID})",
    "serial": r"Serial(?: Number)?:? +(\w+)",
    "program": (
        r"\bname=(?!<unknown>)([^,]+),|[Pp]rocess \d+ \((.{1,15}?)\)(?: |$)|\[(.{1,15}):\d+\]"
        r"|\btask[ =](.{1,15}?)(?::\d+|,pid=)|^(.{1,15})(?:\[\d+\]:| invoked oom)|\bComm: (\S+)"
    ),
    # amdgpu names a process and its thread in one line.
    "process": r"\b(?:[Pp]rocess|thread|comm) (.{1,15}?) pid:? \d",
    "user": r"\b(?:UID|uid)[:=] ?(\d+)",
    "path": r"(?<=[ =])(/[\w.-]+/[^\s,]*)",
    "nqn": r"\b(nqn\.[^\s\",]+)",
    "address": (
        r"(?<![\w.])(\d{1,3}(?:\.\d{1,3}){3})(?![\w.])"
        r"|(?<![\w:])((?:[0-9a-f]{0,4}:){3,7}[0-9a-f]{1,4})(?![\w:.])|\benx([0-9a-f]{12})\b"
    ),
}
# In kfd's files these are decimal. A GPU's own file has its id in hex.
_KFD_ID = re.compile(r"^((?:unique|hive)_id )([1-9][0-9]{0,19})$", re.M)
_NO_IDENTIFIER = re.compile(r"0*|N/A")
_PER_PROCESS = re.compile(r"/proc/\d+/")
_WORDS_OF_A_CGROUP = re.compile(r"slurm|job_|kubepods|docker|libpod|lxc")


class _Aliases:
    """One identifier keeps one alias, so that what was equal stays equal."""

    def __init__(self) -> None:
        self._given: Dict[str, Dict[str, str]] = {}

    def of(self, kind: str, identifier: str) -> str:
        given = self._given.setdefault(kind, {})
        number = len(given) + 1
        alias = {
            "uuid": f"00000000-0000-0000-0000-{number:012d}",
            "serial": f"{number:013d}",
            "mount": f"/shared{number}",
            "id": f"{number:016x}",
        }.get(kind, f"{kind}{number}")
        return given.setdefault(identifier, alias)

    def in_text(self, text: str) -> str:
        for kind in ("serial", "id", "host"):
            for identifier, alias in list(self._given.get(kind, {}).items()):
                text = re.sub(rf"\b{re.escape(identifier)}\b", alias, text)
        for kind, pattern in _IDENTIFIERS.items():
            text = re.sub(pattern, lambda found, kind=kind: self._in_match(kind, found), text)  # type: ignore[misc]
        return text

    def _in_match(self, kind: str, found: Match[str]) -> str:
        group = found.lastindex or 0
        identifier = found.group(group)
        if identifier in self._given.get(kind, {}).values():
            return found.group()
        start, end = (place - found.start() for place in found.span(group))
        return found.group()[:start] + self.of(kind, identifier) + found.group()[end:]


def scrubbed(capture: Dict[str, Any], hostname: str) -> Dict[str, Any]:
    aliases = _Aliases()
    for name in (hostname, hostname.partition(".")[0]):
        aliases.of("host", name)
    gpus = [
        dict(gpu, answers=_answers(gpu["answers"], aliases)) if "answers" in gpu else gpu
        for gpu in capture["gpus"]
    ]
    if "sysfs" in capture:
        reads = {
            path: [_sysfs_answer(path, answer, aliases) for answer in answers]
            for path, answers in capture["sysfs"]["reads"].items()
        }
        capture = dict(capture, sysfs=dict(capture["sysfs"], reads=reads))
    files = _files(capture["files"], aliases)
    daemons = [path.split("/")[2] for path in files if _PER_PROCESS.match(path)]
    return dict(
        capture,
        gpus=gpus,
        files=files,
        folders=dict(capture["folders"], **{"/proc": daemons}),
        mounts=[dict(each, path=aliases.of("mount", each["path"])) for each in capture["mounts"]],
        kernel_lines=[[*rest, aliases.in_text(text)] for *rest, text in capture["kernel_lines"]],
    )


def _answers(answers: Dict[str, Any], aliases: _Aliases) -> Dict[str, Any]:
    kept = dict(answers)
    for query, answer in answers.items():
        if query == "Serial" and isinstance(answer, str):
            kept[query] = answer and aliases.of("serial", answer)
        elif query == "UUID" and isinstance(answer, str):
            kept[query] = "GPU-" + aliases.of("uuid", answer.rpartition("GPU-")[2])
        elif isinstance(answer, dict) and "clusterUuid" in answer:
            kept[query] = dict(answer, clusterUuid=None)
    return kept


def _sysfs_answer(path: str, answer: Any, aliases: _Aliases) -> Any:
    name = path.rpartition("/")[2]
    if not isinstance(answer, str):
        is_garbled_identifier = name in ("serial_number", "unique_id") and "hex" in answer
        return {"hex": "ff"} if is_garbled_identifier else answer
    text = answer.strip()
    if name == "serial_number" and not _NO_IDENTIFIER.fullmatch(text):
        return aliases.of("serial", text) + "\n"
    if name == "unique_id" and not _NO_IDENTIFIER.fullmatch(text):
        return aliases.of("id", text.zfill(16)) + "\n"

    def in_decimal(found: Match[str]) -> str:
        return found.group(1) + str(int(aliases.of("id", f"{int(found.group(2)):016x}"), 16))

    return _KFD_ID.sub(in_decimal, answer)


def _files(files: Dict[str, str], aliases: _Aliases) -> Dict[str, str]:
    """Scrubs the files. Of other processes it keeps only the names of NVIDIA's daemons."""
    daemons = (FABRIC_MANAGER.comm, IMEX.comm)
    kept = {
        path: text
        for path, text in sorted(files.items())
        if not _PER_PROCESS.match(path) or (path.endswith("/comm") and text in daemons)
    }
    mounts: List[str] = files.get("/proc/self/mounts", "").splitlines()
    kept["/proc/self/mounts"] = "\n".join(line for line in mounts if " /proc proc " in line)
    words = _WORDS_OF_A_CGROUP.findall(files.get("/proc/self/cgroup", ""))
    kept["/proc/self/cgroup"] = "/".join(["", *words, ""]).replace("job_", "job_1")
    kept["/proc/sys/kernel/random/boot_id"] = aliases.of("uuid", "boot")
    return kept
