"""Finds the hosts that ssh_config treats alike, so that `ssh -G` need not be run for each.

This only predicts. Whatever it does not fully understand is left to ssh, and `Routes` uses a
group's prediction only after ssh has confirmed it for two of its hosts.
"""

import contextlib
import functools
import glob
import ipaddress
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(r"\s*(\w+)(?:\s*=\s*|\s+)(.*?)\s*")
_WORD = re.compile(r'"([^"]*)"(?:\s+|$)|([^\s"]+)(?:\s+|$)')
_PLAIN_NAME = re.compile(r"[a-z0-9][a-z0-9._-]*")
_PLAIN_USER = re.compile(r"\w[\w.@-]*", re.ASCII)
_NUMBER = re.compile(r"0x[0-9a-f]*|[0-9]+")
_MAX_INCLUDE_DEPTH = 16
#: These may differ within a group.
_PER_HOST = ("hostname", "user")
#: `ssh -G` prints these with their tokens expanded.
_EXPANDED = ("controlpath", "userknownhostsfile", "identityagent", "revokedhostkeys")
#: Criteria whose result is the same for every host, unless they have a token.
_SAME_FOR_ALL = ("exec", "localuser", "localnetwork")


class NotUnderstoodError(Exception):
    """Only ssh can tell."""


class Prediction(NamedTuple):
    #: Equal for hosts whose `ssh -G` differs only in `own`.
    group: tuple[tuple[str, str], ...]
    own: dict[str, str]

    def applied_to(self, output: str) -> str:
        """This host's `ssh -G`, from that of another host of its group."""
        lines = (line for line in output.splitlines() if line.partition(" ")[0] not in self.own)
        return "\n".join([*(f"{key} {value}" for key, value in self.own.items()), *lines])


@dataclass(slots=True)
class _Block:
    """Lines that apply if the parent block does, and each criterion holds."""

    parent: int | None
    criteria: list[tuple[str, list[str]]]
    lines: list[tuple[str, str]] = field(default_factory=list)


class ConfigFiles:
    def __init__(self, files: Sequence[str], user_file: str | None) -> None:
        """`files` are those that ssh says it reads, in order. `user_file` is its -F."""
        self._blocks: list[_Block] = []
        self._by_name: defaultdict[str, list[int]] = defaultdict(list)
        self._for_any_name: list[int] = []
        self._has_final_pass = False
        self._files: list[str] = []
        self._versions: dict[str, tuple[int, ...]] = {}
        while len(self._files) < len(files):
            file = files[len(self._files)]
            self._read(file, "~/.ssh" if user_file else str(Path(file).parent), None, 0)
        if self._files != list(files):
            raise NotUnderstoodError

    @property
    def have_changed(self) -> bool:
        return any(file_version(path) != version for path, version in self._versions.items())

    def predict(self, name: str) -> Prediction:
        if not _is_plain(name):
            raise NotUnderstoodError
        own, shared = {"host": name}, list[tuple[str, str]]()
        self._apply(name, own, shared, final=False)
        own.setdefault("hostname", name)
        if self._has_final_pass:
            self._apply(own["hostname"], own, shared, final=True)
        return Prediction((*shared, *((key, "") for key in sorted(own))), own)

    def _apply(
        self, name: str, own: dict[str, str], shared: list[tuple[str, str]], final: bool
    ) -> None:
        #: The blocks that apply, and whether that is certain.
        applying: dict[int | None, bool] = {None: True}
        for index in sorted({*self._by_name.get(name, ()), *self._for_any_name}):
            block = self._blocks[index]
            subjects = {
                "pattern": name,
                "host": own.get("hostname", name),
                "originalhost": own["host"],
            }
            if block.parent not in applying or not all(
                _matches(subjects[kind], patterns) if kind in subjects else final or kind != "final"
                for kind, patterns in block.criteria
            ):
                continue
            certain = applying[index] = applying[block.parent] and not any(
                kind in _SAME_FOR_ALL for kind, _ in block.criteria
            )
            for key, value in block.lines:
                if key in _PER_HOST or key in _EXPANDED:
                    _take(key, value, own, shared, certain)
                elif (key == "canonicalizehostname" and value.lower() not in ("no", "false")) or (
                    key == "setenv" and "%" in value
                ):
                    raise NotUnderstoodError
                else:
                    shared.append((key if certain else f"{key} if {index}", value))

    def _read(self, file: str, folder: str, parent: int | None, depth: int) -> None:
        self._files.append(file)
        self._versions[file] = file_version(file)
        if depth > _MAX_INCLUDE_DEPTH or not (file == os.devnull or Path(file).is_file()):
            raise NotUnderstoodError
        current = self._add(parent, [])
        for line in Path(file).read_text(errors="replace").split("\n"):
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            if not (found := _LINE.fullmatch(line)):
                raise NotUnderstoodError
            key, value = found[1].lower(), found[2]
            if key == "host":
                current = self._add(parent, [("pattern", _words(value))])
            elif key == "match":
                current = self._add(parent, self._criteria(_words(value)))
            elif key == "include":
                for included in self._included(_words(value), folder):
                    self._read(included, folder, current, depth + 1)
                current = self._add(current, [])
            else:
                self._blocks[current].lines.append((key, value))

    def _included(self, patterns: list[str], folder: str) -> list[str]:
        files = []
        for pattern in patterns:
            if "%" in pattern or "$" in pattern:
                raise NotUnderstoodError
            path = Path(folder, pattern) if pattern[:1] != "~" else Path(pattern)
            path = Path(os.path.expanduser(path))  # noqa: PTH111
            if "*" in pattern:  # a file may be added
                self._versions[str(path.parent)] = file_version(str(path.parent))
            files += sorted(glob.glob(str(path)))  # noqa: PTH207
        return files

    def _criteria(self, words: list[str]) -> list[tuple[str, list[str]]]:
        criteria: list[tuple[str, list[str]]] = []
        while words:
            kind = words.pop(0).lower()
            if kind in ("all", "final"):
                self._has_final_pass |= kind == "final"
                criteria.append((kind, []))
            elif words and kind in ("host", "originalhost"):
                criteria.append((kind, words.pop(0).lower().split(",")))
            elif words and kind in _SAME_FOR_ALL and "%" not in words.pop(0):
                criteria.append((kind, []))
            else:
                raise NotUnderstoodError
        return criteria

    def _add(self, parent: int | None, criteria: list[tuple[str, list[str]]]) -> int:
        """A block for names alone is indexed by them: a fleet may have one for each node."""
        index = len(self._blocks)
        self._blocks.append(_Block(parent, criteria))
        match criteria:
            case [("pattern", names)] if all(map(_PLAIN_NAME.fullmatch, names)):
                for name in names:
                    self._by_name[name].append(index)
                criteria.clear()
            case _:
                self._for_any_name.append(index)
        return index


def file_version(path: str) -> tuple[int, ...]:
    """It changes when the file does. Empty if there is no such file."""
    with contextlib.suppress(OSError):
        status = os.stat(path)  # noqa: PTH116
        return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
    return ()


def _take(
    key: str, value: str, own: dict[str, str], shared: list[tuple[str, str]], certain: bool
) -> None:
    """As in ssh, the first value counts."""
    if key in own or (key not in _PER_HOST and any(key == seen for seen, _ in shared)):
        return
    if not certain:
        raise NotUnderstoodError
    text = " ".join(_words(value))
    if key == "hostname":
        text = own[key] = text.replace("%h", own["host"]).lower()
        if not _is_plain(text):
            raise NotUnderstoodError
    elif key == "user":
        own[key] = text
        if not _PLAIN_USER.fullmatch(text):
            raise NotUnderstoodError
    else:
        shared.append((key, value))
        if "%" in text:
            own[key] = text


def _words(text: str) -> list[str]:
    words: list[str] = []
    while text and not text.startswith("#"):
        if not (found := _WORD.match(text)) or "\\" in found[0] or "'" in (found[2] or ""):
            raise NotUnderstoodError
        words.append(found[2] or found[1])
        text = text[found.end() :]
    return words


def _is_plain(name: str) -> bool:
    """False for a name that ssh may rewrite or refuse, such as the address 010.1."""
    if not _PLAIN_NAME.fullmatch(name):
        return False
    if not all(_NUMBER.fullmatch(part) for part in name.split(".")):
        return True
    try:
        return str(ipaddress.IPv4Address(name)) == name
    except ValueError:
        return False


def _matches(name: str, patterns: list[str]) -> bool:
    matching = [each for each in patterns if _compiled(each.removeprefix("!")).fullmatch(name)]
    return bool(matching) and not any(each.startswith("!") for each in matching)


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."))
