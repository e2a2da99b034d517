"""Host ranges as Slurm writes them: `gpu[001-128]` to names, and back."""

import bisect
import itertools
import math
import re
from collections.abc import Iterable

from gputui.core.errors import InputError

MAX_NAMES = 100_000
#: The one node that is monitored without SSH.
THIS_HOST = "localhost"

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_PATTERN = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])++")
_BRACKETS = re.compile(r"\[([^\]]*)\]")
_SPAN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_LAST_NUMBER = re.compile(r"(.*?)([0-9]+)([^0-9]*)")

# Numbers, and the width to which they are padded.
_Span = tuple[range, int]


def is_name(text: str) -> bool:
    """True if it is safe to pass to ssh and a scheduler: no option, shell syntax or space."""
    return _NAME.fullmatch(text) is not None


def expand(hostlist: str) -> list[str]:
    """The names in order, without duplicates. The size is checked before any name is built."""
    if _PATTERN.sub("", hostlist).replace(",", "").strip():
        raise _refusal(hostlist, "its brackets do not pair up")
    patterns = [_parse(pattern) for pattern in _PATTERN.findall(hostlist)]
    total = sum(
        math.prod(sum(len(numbers) for numbers, _ in spans) for spans in brackets)
        for _, brackets in patterns
    )
    if total == 0:
        raise _refusal(hostlist, "it names no node")
    if total > MAX_NAMES:
        raise InputError(
            f"The node range {hostlist[:60]!r} has {total:,} names, and the limit is "
            f"{MAX_NAMES:,}. Name fewer nodes."
        )
    names = dict.fromkeys(name for pattern in patterns for name in _names(*pattern))
    for name in names:
        if not is_name(name):
            raise _refusal(
                hostlist,
                f"{name[:40]!r} is not a host name (letters, digits, '.', '_' and '-', "
                "with no '-' first)",
            )
    return list(names)


def compress(names: Iterable[str]) -> str:
    """The short form of a set of names."""
    parts: list[str] = []
    families: dict[tuple[str, str], list[str]] = {}
    for name in sorted(set(names), key=natural_key):
        if found := _LAST_NUMBER.fullmatch(name):
            families.setdefault((found[1], found[3]), []).append(found[2])
        else:
            parts.append(name)
    for (prefix, suffix), numbers in families.items():
        middle = numbers[0] if len(numbers) == 1 else f"[{_runs(numbers)}]"
        parts.append(prefix + middle + suffix)
    return ",".join(parts)


def abridged(names: Iterable[str], width: int) -> str:
    """The short form. If it is wider than this, that of the first names, and then "..."."""
    ordered = sorted(set(names), key=natural_key)
    if len(whole := compress(ordered)) <= width or len(ordered) == 1:
        return whole
    fit = bisect.bisect(range(1, len(ordered)), width - 4, key=lambda n: len(compress(ordered[:n])))
    return f"{compress(ordered[: max(1, fit)])},..."


def natural_key(name: str) -> list[tuple[str, int]]:
    """Sorts gpu2 before gpu10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", name)]


def _parse(pattern: str) -> tuple[list[str], list[list[_Span]]]:
    pieces = _BRACKETS.split(pattern)
    return pieces[::2], [[_span(pattern, s) for s in piece.split(",")] for piece in pieces[1::2]]


def _span(pattern: str, text: str) -> _Span:
    found = _SPAN.fullmatch(text.replace(" ", ""))
    if found is None:
        raise _refusal(pattern, f"{text[:40]!r} is neither a number nor first-last")
    first, last = int(found[1]), int(found[2] or found[1])
    if last < first:
        raise _refusal(pattern, f"{text} runs backwards")
    return range(first, last + 1), len(found[1])


def _names(literals: list[str], brackets: list[list[_Span]]) -> Iterable[str]:
    choices = [
        [str(number).zfill(width) for numbers, width in spans for number in numbers]
        for spans in brackets
    ]
    for numbers in itertools.product(*choices):
        yield "".join(text + digits for text, digits in zip(literals, (*numbers, ""), strict=True))


def _runs(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for digits in numbers:
        if runs and digits == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(digits)
        else:
            runs.append([digits])
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def _refusal(hostlist: str, why: str) -> InputError:
    return InputError(
        f"{hostlist[:60]!r} is not a node range: {why}. Write it like 'gpu[001-016,020],login1'."
    )
