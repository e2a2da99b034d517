"""What to ask sinfo and squeue for, and how to read their answers."""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gputui.core import hostlist
from gputui.core.errors import InputError
from gputui.core.model import Job, SchedulerNode
from gputui.core.text import clean
from gputui.fleet.schedulers.partitions import WholeGpus, mode_in, whole_gpus
from gputui.fleet.schedulers.protocol import SchedulerError

# A reason, an account or a job's name may hold any text, these two included. So callers end fields
# and records with separators that are new for each call.
FIELD_END, RECORD_END = "\x1f", "\x1e"

#: The least that a record must have.
NODE_FIELDS = ("NodeList", "NodeHost", "NodeAddr", "StateComplete", "Gres", "User", "Reason")
JOB_FIELDS = ("JobID", "UserName", "State", "NodeList", "Name")
ALL_NODE_FIELDS = ("GresUsed", *NODE_FIELDS)
ALL_JOB_FIELDS = (
    *("JobArrayID", "BatchFlag", "Requeue", "RestartCnt", "StartTime"),
    *("Account", "tres-alloc", "tres-per-job", "tres-per-node", *JOB_FIELDS),
)
#: From Slurm 25.11.
JOB_FIELDS_WITH_SLUID = ("SLUID", *ALL_JOB_FIELDS)

#: A job, a task of an array (8_2), or a component of a heterogeneous job (8+1).
_JOB_ID = re.compile(r"([0-9]{1,10}(?:_[0-9]{1,10})?)(?:\+[0-9]{1,10})?")
_WAITS_FOR_NODES = re.compile(
    r"(None|Resources|Priority|SchedDefer|NodeDown|ReqNodeNotAvail|Nodes required for job)\b"
)

_GPU_COUNT = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::([^:,]+))??(?::no_consume)?:(\d{1,9})(?=,|$)")
_AMOUNT = re.compile(r"(?:^|,)(?:gres[:/])?(gpu|shard|mps)(:[^,=]+?)??(?:[:=](\d{1,9}))?(?=,|$)")
# A type is the site's own word, or with AutoDetect=rsmi the product's name.
_AMD_TYPE = re.compile(r"mi3\d\d|amd|instinct", re.IGNORECASE)
# So many GPUs of no type are partitions: some servers do hold 16, or 20.
_LEAST_UNTYPED_PARTITIONS = 24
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


def format_option(fields: Sequence[str], end: str = RECORD_END, field_end: str = FIELD_END) -> str:
    """The `-O` option for these fields. A field with a suffix is never truncated."""
    return f":{field_end},".join(fields) + f":{end}"


def parse_nodes(
    output: str, end: str = RECORD_END, fields: Sequence[str] = NODE_FIELDS
) -> dict[str, SchedulerNode]:
    nodes = {}
    for values in _records(output, len(fields), end):
        record, used = tuple(values[-len(NODE_FIELDS) :]), values[0] * (fields[0] == "GresUsed")
        name = record[0]
        if hostlist.is_name(name) and name not in nodes:  # it is listed once for each partition
            nodes[name] = _cached_node_of(record, used)
    return nodes


def node_of(record: Sequence[str], gres_used: str = "") -> SchedulerNode:
    """From the values of NODE_FIELDS."""
    name, hostname, address, state, gres, user, reason = record
    base, *flags = _state_words(state)
    has_reason = reason not in ("", "none")
    gpus, counts_partitions, allocated_share = _from_gres(gres, gres_used)
    return SchedulerNode(
        name=name,
        state=base,
        flags=frozenset(flags),
        gpus=gpus,
        counts_partitions=counts_partitions,
        hostname=hostname if hostlist.is_name(hostname) else None,
        address=address if re.fullmatch(r"[\w:][\w.:-]*", address) else None,
        reason=reason if has_reason else None,
        reason_by=user if has_reason else None,
        allocated_share=allocated_share,
    )


@functools.lru_cache(maxsize=1024)  # most nodes are alike
def _from_gres(gres: str, used: str) -> tuple[int, bool, float | None]:
    return gpu_count(gres), _amd_gpus(gres).from_partitions, _allocated_share(gres, used)


# From one listing to the next, few records change.
_cached_node_of = functools.lru_cache(maxsize=20_000)(node_of)


def parse_jobs(
    output: str,
    end: str = RECORD_END,
    fields: Sequence[str] = JOB_FIELDS,
    field_end: str = FIELD_END,
) -> list[Job]:
    """Fails on a record that it cannot read: were it skipped, a busy node would seem empty."""
    records = _records(output, len(fields), end, field_end)
    named = (defaultdict(str, zip(fields, record, strict=True)) for record in records)
    # A job that is just ending has no nodes left.
    return [_job_of(job) for job in named if job["NodeList"] not in ("", "(null)")]


def _job_of(job: Mapping[str, str]) -> Job:
    job_id, full_id = job["JobID"], job.get("JobArrayID", job["JobID"])
    if not (_JOB_ID.fullmatch(job_id) and (ids := _JOB_ID.fullmatch(full_id))):
        raise _unreadable(f"{job_id} {full_id}")
    try:
        nodes = tuple(hostlist.expand(job["NodeList"]))
    except InputError:
        raise _unreadable(job["NodeList"]) from None
    # tres-alloc has GPUs only where they are in AccountingStorageTRES.
    in_all = _amounts(job["tres-alloc"])["gpu"] or _amounts(job["tres-per-job"])["gpu"]
    return Job(
        *(job_id, job["UserName"], job["Name"], job["State"].lower(), nodes),
        # A heterogeneous job is requeued whole, by its first component's id.
        queue_id=ids[1],
        can_requeue=job["BatchFlag"] != "0" and job.get("Requeue", "1") == "1",
        started_at=float(job["StartTime"]) if job["StartTime"].isdecimal() else None,
        restarts=int(job["RestartCnt"]) if job["RestartCnt"].isdecimal() else 0,
        sluid=job["SLUID"] if re.fullmatch(r"s[0-9A-Z]{13}", job["SLUID"]) else "",
        account="" if job["Account"] == "(null)" else job["Account"],
        gpus_per_node=in_all / len(nodes) or _amounts(job["tres-per-node"])["gpu"],
    )


def _allocated_share(gres: str, used: str) -> float | None:
    """Jobs hold a node's GPUs whole, or as shards or MPS shares of them."""
    offered, held = _amounts(gres), _amounts(used)
    if not (used and offered["gpu"]):
        return None
    return min(1.0, sum(held[kind] / amount for kind, amount in offered.items() if amount))


def _amounts(text: str) -> Counter[str]:
    """By kind. A count with no type, as in `gres/gpu=2,gres/gpu:h100=2`, includes the others."""
    typed, untyped = Counter[str](), Counter[str]()
    for kind, model, count in _AMOUNT.findall(re.sub(r"(?<!:)\([^)]*\)", "", text)):
        (typed if model or "=" not in text else untyped)[kind] += int(count or 1)
    return typed | untyped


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
    whole = _amd_gpus(gres).gpus
    slices: Counter[int] = Counter()
    for kind, count in _gpu_types(gres):
        if profile := _MIG_PROFILE.search(kind):
            slices[int(profile[1])] += count
        elif not _is_amds(kind, count):
            whole += count
    if not slices:
        return whole
    # A GPU has at most 7 compute units, and a slice of 3 or 4 takes half of its memory.
    by_compute = sum(size * count for size, count in slices.items()) / 7
    by_memory = max((slices[3] + slices[4]) / 2, slices[4]) + slices[7]
    return whole + math.ceil(max(by_compute, by_memory))


def _gpu_types(gres: str) -> list[tuple[str, int]]:
    return [(kind, int(n)) for kind, n in _GPU_COUNT.findall(re.sub(r"\([^)]*\)", "", gres))]


def _is_amds(kind: str, count: int) -> bool:
    if not kind:
        return count >= _LEAST_UNTYPED_PARTITIONS
    return bool(_AMD_TYPE.search(kind) or mode_in(kind))


def _amd_gpus(gres: str) -> WholeGpus:
    by_mode = Counter[str]()
    for kind, count in _gpu_types(gres):
        if _is_amds(kind, count):
            by_mode[mode_in(kind)] += count
    return whole_gpus(by_mode)


def _state_words(state: str) -> list[str]:
    word = state.lower().rstrip("*~#!%$@^-+")
    flags = [flag for mark, flag in _OLD_SUFFIXES.items() if mark in state[len(word) :]]
    return _OLD_STATES.get(word, word).split("+") + flags


def _records(
    output: str, width: int, end: str = RECORD_END, field_end: str = FIELD_END
) -> Iterator[list[str]]:
    """The last field is free text, so it takes whatever is left."""
    *records, rest = output.split(end + "\n")
    if rest.strip():
        raise _unreadable(rest)
    for record in records:
        *fields, text = record.split(field_end, width - 1)
        if len(fields) != width - 1:
            raise _unreadable(record)
        # A large job's host range can be longer than any limit for text.
        yield [*(clean(field, len(field)).strip() for field in fields), clean(text).strip()]


def _unreadable(text: str) -> SchedulerError:
    return SchedulerError(
        f"Slurm printed “{clean(text, 80).strip()}”, which is not what was asked for",
        "If sinfo or squeue is a wrapper here, set bin_dir under [scheduler] to Slurm's own.",
    )
