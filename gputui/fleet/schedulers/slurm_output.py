"""What to ask sinfo and squeue for, and how to read their answers."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from gputui.core import hostlist
from gputui.core.errors import InputError
from gputui.core.model import Job, SchedulerNode
from gputui.core.text import clean
from gputui.fleet.schedulers.protocol import SchedulerError

# A reason or a job's name may hold any text, these two included. So it is its record's last field,
# and callers end records with a separator that is new for each call.
FIELD_END, RECORD_END = "\x1f", "\x1e"

NODE_FIELDS = ("NodeList", "NodeHost", "NodeAddr", "StateComplete", "Gres", "User", "Reason")
JOB_FIELDS = (
    *("JobID", "JobArrayID", "BatchFlag", "Requeue", "RestartCnt", "StartTime"),
    *("UserName", "State", "NodeList", "Name"),
)
#: From Slurm 25.11.
JOB_FIELDS_WITH_SLUID = ("SLUID", *JOB_FIELDS)

#: A job, a task of an array (8_2), or a component of a heterogeneous job (8+1).
_JOB_ID = re.compile(r"([0-9]{1,10}(?:_[0-9]{1,10})?)(?:\+[0-9]{1,10})?")
_WAITS_FOR_NODES = re.compile(
    r"(None|Resources|Priority|SchedDefer|NodeDown|ReqNodeNotAvail|Nodes required for job)\b"
)

_GPU_COUNT = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::([^:,]+))??(?::no_consume)?:(\d{1,9})(?=,|$)")
_MIG_PROFILE = re.compile(r"(?<!\d)([1-7])g\.\d+gb")
# Before 21.08 there is no StateComplete, and one word with a suffix stands for state and flags.
_OLD_STATES = {
    "drained": "idle+drain",
    "draining": "allocated+drain",
    "fail": "idle+fail",
    "failing": "allocated+fail",
    "maint": "idle+maintenance",
    "reserved": "idle+reserved",
    "completing": "idle+completing",
    "reboot": "idle+reboot_requested",
}
_OLD_SUFFIXES = {
    "*": "not_responding",
    "~": "powered_down",
    "%": "powering_down",
    "#": "powering_up",
    "$": "maintenance",
    "@": "reboot_requested",
    "^": "reboot_issued",
}


def format_option(fields: Sequence[str], end: str = RECORD_END) -> str:
    """The `-O` option for these fields. A field with a suffix is never truncated."""
    return f":{FIELD_END},".join(fields) + f":{end}"


def parse_nodes(output: str, end: str = RECORD_END) -> dict[str, SchedulerNode]:
    nodes = {}
    for record in _records(output, len(NODE_FIELDS), end):
        name = record[0]
        if hostlist.is_name(name) and name not in nodes:  # it is listed once for each partition
            nodes[name] = _cached_node_of(tuple(record))
    return nodes


def node_of(record: Sequence[str]) -> SchedulerNode:
    """From the values of NODE_FIELDS."""
    name, hostname, address, state, gres, user, reason = record
    base, *flags = _state_words(state)
    has_reason = reason not in ("", "none")
    return SchedulerNode(
        name=name,
        state=base,
        flags=frozenset(flags),
        gpus=gpu_count(gres),
        hostname=hostname if hostlist.is_name(hostname) else None,
        address=address if re.fullmatch(r"[\w:][\w.:-]*", address) else None,
        reason=reason if has_reason else None,
        reason_by=user if has_reason else None,
    )


# From one listing to the next, few records change.
_cached_node_of = functools.lru_cache(maxsize=20_000)(node_of)


def parse_jobs(output: str, end: str = RECORD_END, fields: Sequence[str] = JOB_FIELDS) -> list[Job]:
    """Fails on a record that it cannot read: were it skipped, a busy node would seem empty."""
    jobs = []
    for record in _records(output, len(fields), end):
        sluid = record.pop(0) if fields[0] == "SLUID" else ""
        job_id, full_id, batch, requeue, restarts, start, user, state, nodes, name = record
        if nodes in ("", "(null)"):
            continue  # a job that is just ending has no nodes left
        if not (_JOB_ID.fullmatch(job_id) and (ids := _JOB_ID.fullmatch(full_id))):
            raise _unreadable(f"{job_id} {full_id}")
        try:
            names = tuple(hostlist.expand(nodes))
        except InputError:
            raise _unreadable(nodes) from None
        jobs.append(
            Job(
                *(job_id, user, name, state.lower(), names),
                # A heterogeneous job is requeued whole, by its first component's id.
                queue_id=ids[1],
                can_requeue=batch != "0" and requeue == "1",
                started_at=float(start) if start.isdecimal() else None,
                restarts=int(restarts) if restarts.isdecimal() else 0,
                sluid=sluid if re.fullmatch(r"s[0-9A-Z]{13}", sluid) else "",
            )
        )
    return jobs


def waits_for_nodes(output: str, end: str) -> bool:
    """Given the reasons why jobs are pending."""
    return any(_WAITS_FOR_NODES.match(reason) for [reason] in _records(output, 1, end))


def parse_config(output: str) -> dict[str, str]:
    """The settings that have a value in `scontrol show config`."""
    found = re.findall(r"(?m)^(\w+) *= (.*)$", output)
    return {key: clean(value).strip() for key, value in found if value.strip() != "(null)"}


def is_queue_id(text: str) -> bool:
    return "+" not in text and _JOB_ID.fullmatch(text) is not None


def gpu_count(gres: str) -> int:
    """Physical GPUs. MIG slices count as the fewest GPUs that could hold them."""
    whole = 0
    slices: Counter[int] = Counter()
    for kind, count in _GPU_COUNT.findall(re.sub(r"\([^)]*\)", "", gres)):
        if profile := _MIG_PROFILE.search(kind):
            slices[int(profile[1])] += int(count)
        else:
            whole += int(count)
    if not slices:
        return whole
    # A GPU has at most 7 compute units, and a slice of 3 or 4 takes half of its memory.
    by_compute = sum(size * count for size, count in slices.items()) / 7
    by_memory = max((slices[3] + slices[4]) / 2, slices[4]) + slices[7]
    return whole + math.ceil(max(by_compute, by_memory))


def _state_words(state: str) -> list[str]:
    word = state.lower().rstrip("*~#!%$@^-+")
    flags = [flag for mark, flag in _OLD_SUFFIXES.items() if mark in state[len(word) :]]
    return _OLD_STATES.get(word, word).split("+") + flags


def _records(output: str, width: int, end: str = RECORD_END) -> Iterator[list[str]]:
    """The last field is free text, so it takes whatever is left."""
    *records, rest = output.split(end + "\n")
    if rest.strip():
        raise _unreadable(rest)
    for record in records:
        *fields, text = record.split(FIELD_END, width - 1)
        if len(fields) != width - 1:
            raise _unreadable(record)
        # A large job's host range can be longer than any limit for text.
        yield [*(clean(field, len(field)).strip() for field in fields), clean(text).strip()]


def _unreadable(text: str) -> SchedulerError:
    return SchedulerError(
        f"Slurm printed “{clean(text, 80).strip()}”, which is not what was asked for",
        "If sinfo or squeue is a wrapper here, set bin_dir under [scheduler] to Slurm's own.",
    )
