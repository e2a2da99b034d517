"""How to read `scontrol show node`, for what sinfo leaves out.

Its output has no separator that a reason or a comment cannot hold. So a name found here is only a
candidate, and a record counts only if the output has just the nodes that were asked for.
"""

import re
from collections.abc import Sequence

from gputui.core import hostlist
from gputui.core.model import SchedulerNode
from gputui.core.text import clean
from gputui.fleet.schedulers import slurm_output

_NAME = re.compile(r"^NodeName=(\S+)", re.M)
_FREE_TEXT = re.compile(r"\n   (?=(?:Reason|Comment|Extra)=)")
# Slurm signs a reason's first line, and indents the others.
_REASON = re.compile(r"Reason=([^\n]*?)(?: \[([^\s@\[]+)@[^\s\[]*\])?((?:\n {10}[^\n]*)*)(?:\n|$)")


def candidate_names(output: str) -> list[str]:
    return [name for name in dict.fromkeys(_NAME.findall(output)) if hostlist.is_name(name)]


def parse_nodes(output: str, asked: Sequence[str]) -> dict[str, SchedulerNode] | None:
    """None if it is in doubt which text is whose. One node's record never is."""
    found = list(_NAME.finditer(output))[: 1 if len(asked) == 1 else None]
    if sorted(match[1] for match in found) != sorted(asked):
        return None
    ends = [*(match.start() for match in found[1:]), len(output)]
    return {m[1]: _node(m[1], output[m.start() : end]) for m, end in zip(found, ends, strict=True)}


def _node(name: str, record: str) -> SchedulerNode:
    head, *free_text = _FREE_TEXT.split(record, maxsplit=1)

    def field(key: str) -> str:
        found = re.search(rf"^   (?:NodeAddr=\S+ )?{key}=(\S+)", head, re.M)
        return clean(found[1]) if found else ""

    signed = _REASON.match("".join(free_text))
    reason = clean(" ".join((signed[1] + signed[3]).split())) if signed else ""
    state = field("State") or "unknown"
    state += "+reboot_lifts_drain" * bool(field("NextState"))
    state += "+no_partition" * (not field("Partitions"))
    user = clean(signed[2] or "") if signed else ""
    return slurm_output.node_of(
        [name, field("NodeHostName"), field("NodeAddr"), state, field("Gres"), user, reason]
    )
