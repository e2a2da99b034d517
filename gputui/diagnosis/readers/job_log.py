"""A crashed job's log: what its ranks, NCCL, torchrun and Slurm printed."""

import re
from collections import Counter
from dataclasses import replace

from gputui.core.vendors import NVIDIA, Vendor, vendor_in_log
from gputui.diagnosis.readers import _job_signs as signs
from gputui.diagnosis.readers._base import Diagnosis, Line, LocatedFinding, Reader, located
from gputui.diagnosis.readers._job_blame import SeenSign, decisive, findings_of
from gputui.diagnosis.readers._job_signs import Scope, Sign, Weight
from gputui.diagnosis.readers._job_writers import MAX_RANKS, Placement, Writer, writer_of

_MAX_SEEN_PER_SIGN = 2048
_MAX_QUOTE = 300
#: This many reports of a finite loss after an error show that the job survived it.
_STEPS_TO_SURVIVE = 5

_WORTH_READING = (
    *("rror", "RROR", "xception", "Traceback", "Interrupt", "NCCL", "srun:", "slurmstepd", "fail"),
    *("nan", "NaN", "NAN", "imeout", "imed out", "ignal", "Root Cause", "Other Fail", "CUDA"),
    *("host ", "host:", "local_rank", "exitcode", "No space", "quota", "OOM", "Assertion", "***"),
    *("Duplicate GPU", "HIP", "RCCL version", "by GPU node", "/dev/kfd"),
)
_PROGRESS = re.compile(r"loss\W{1,6}\d")
# Other tools' tables and JSON, and the system log, quote errors that are not the job's.
_NOT_A_JOBS = re.compile(
    r'\s*(?:\S+: )?(?:[|"]|\{ *"|\[ *\d+\.\d+\] |\[\w{3} +\w+ +\d[^\]]*\] (?:NVRM|\[[A-Z]+\] \[tid)'
    r"|(?:\w{3} +\d+ |[\d-]+T)\d\d:\d\d:\d\d\S* [\w.-]+ [\w./-]+(?:\[\d+\])?: "
    r"(?!.*(?:\[rank|NCCL)))"
)
_SOURCE_CODE = re.compile(r"(?:raise|if|elif|except|assert|return|File|#)[ (]")
_EXCEPTION = re.compile(r"(?:\w+\.)*(?:[A-Z]\w*)?(?:[a-zA-Z]Error|Exception)(?::|$)")
_ENTRY_FIELD = re.compile(r"(host|rank|exitcode) *: +(\S+)(?: \(local_rank: ([0-9]{1,2})\))?")
_FAILED_WORKER = re.compile(r"failed \(exitcode: (-?[0-9]{1,3})\) local_rank: ([0-9]{1,2})")
_INTEGER = re.compile(r"-?[0-9]{1,7}")
_SRUN = re.compile(r"srun: error: ([\w.-]{1,80}): tasks? ([0-9,-]{1,200}): (.*)")
_SRUN_ENDINGS = (
    ("Out Of Memory", signs.HOST_MEMORY),
    ("Segmentation fault", signs.CRASHED),
    ("Bus error", signs.CRASHED),
    ("Illegal instruction", signs.CRASHED),
)
_FAILED_NODE = re.compile(r"[Nn]ode failure on ([\w.-]{1,80})")
_COMMUNICATOR = re.compile(r" rank ([0-9]{1,7}) n[Rr]anks ")
_OWN_ADDRESS = re.compile(r"(?:Bootstrap ?: Using|OOB) [\w.-]+:([\w.:]{1,45})<")
_PEER = re.compile(r"(?:peer|[Cc]onnect to) ([\w.:%-]{1,80})<")
_ADAPTER = re.compile(r"\bhca ([\w.-]{1,40})|\b(mlx\d_\w{1,20}|ibp\w{1,20}|rocep\w{1,20})")
_FULL_GPU = re.compile(r"\bGPU ([0-9]{1,2})(?: has a total|;)")
_ROCM_MESSAGE = re.compile(r"(?:Memory access fault|HW Exception) by GPU|aborting with error :")
_AWAITING_RANK = re.compile(r"timeout from +rank ([0-9]{1,7})")


class JobLogReader(Reader):
    kind = "job-log"
    reads = "a crashed job's log (torchrun, srun, CUDA, HIP, NCCL, RCCL, Python)"
    cues = _WORTH_READING

    def __init__(self) -> None:
        self._placement = Placement()
        #: Each sign, with the number of steps that had been reported when it was last seen.
        self._seen: dict[object, tuple[SeenSign, int]] = {}
        self._counts: Counter[Sign] = Counter()
        self._steps = 0
        self._in_traceback = False
        #: The entry of torchrun's summary that each launcher is printing.
        self._entries: dict[object, tuple[bool, Writer]] = {}
        self._root_causes: set[Writer] = set()
        self._exited_nodes: set[str] = set()
        self._vendor: Vendor | None = None

    def feed(self, line: Line) -> None:
        text = line.text
        if "loss" in text and _PROGRESS.search(text):
            self._steps += 1
        for word in _WORTH_READING:
            if word in text:
                if not _NOT_A_JOBS.match(text):
                    self._read(line.number, *writer_of(text))
                return

    def _read(self, number: int, writer: Writer, text: str) -> None:
        text = text.strip()
        if writer.task is not None and writer.rank not in (None, writer.task):
            self._placement.tasks_are_ranks = False
        if writer.node and writer.task is not None:
            self._placement.add_task(writer.task, writer.node)
        # Either may be all that shows the vendor: torch for ROCm can say "CUDA error" too.
        if "RCCL version" in text or "hipError" in text:
            self._vendor = self._vendor or vendor_in_log(text)
        if " NCCL INFO " in text:
            self._read_nccl_info(writer, text)
        elif "Traceback (most recent call last)" in text:
            self._in_traceback = True
        elif found := _SRUN.search(text):
            self._read_task_exit(number, found[1], found[2], found[3], text)
        elif self._read_torchrun(number, writer, text) or _SOURCE_CODE.match(text):
            return
        elif sign := signs.sign_in(text):
            self._see(sign, number, _named_by(sign, writer, text), text)
        elif (self._in_traceback or writer.rank is not None) and _EXCEPTION.match(text):
            self._see(signs.EXCEPTION, number, writer, text)

    def _read_nccl_info(self, writer: Writer, text: str) -> None:
        if found := _COMMUNICATOR.search(text):
            self._placement.add_process(writer, int(found[1]))
        elif writer.node and (found := _OWN_ADDRESS.search(text)):
            self._placement.add_address(found[1], writer.node)

    def _read_task_exit(self, number: int, node: str, tasks: str, how: str, text: str) -> None:
        spans = [(int(a), int(b or a)) for a, b in re.findall(r"(\d{1,7})(?:-(\d{1,7}))?", tasks)]
        for first, last in spans:
            for task in range(first, min(last, first + 255) + 1):
                self._placement.add_task(task, node)
        sign = next((sign for words, sign in _SRUN_ENDINGS if words in how), signs.STOPPED)
        # Once anything has failed, Slurm itself kills the tasks that are left.
        if how.startswith("Killed") and not self._seen:
            sign = signs.KILLED
        if code := re.search(r"exit code ([0-9]{1,3})", how):
            sign = signs.sign_of_exit(int(code[1]))
        if sign is not signs.STOPPED and len(self._exited_nodes) < 2:
            self._exited_nodes.add(node)
        # With one torchrun per node a task's number is not a rank, and this line does not say which
        # it is.
        self._see(sign, number, Writer(node), text)

    def _read_torchrun(self, number: int, writer: Writer, text: str) -> bool:
        launcher = writer.node, writer.task
        if text.startswith(("Root Cause", "Other Failures")):
            self._placement.tasks_are_ranks = False
            if len(self._entries) < MAX_RANKS:
                self._entries[launcher] = text.startswith("Root"), Writer()
        elif found := _FAILED_WORKER.search(text):
            self._placement.tasks_are_ranks = False
            self._see(signs.STOPPED, number, writer, text[found.start() :])
        elif launcher in self._entries and (found := _ENTRY_FIELD.match(text)):
            is_root, who = self._entries[launcher]
            key, value, local = found.groups()
            if key == "host":
                who = Writer(value[:80], task=writer.task)
            elif key == "rank" and _INTEGER.fullmatch(value):
                who = who._replace(rank=abs(int(value)), gpu=int(local) if local else None)
                self._place(who, is_root)
            elif is_root and _INTEGER.fullmatch(value):
                message = f"torchrun's root cause, {' '.join(text.split())}"
                self._see(signs.sign_of_exit(int(value)), number, who, message)
            self._entries[launcher] = is_root, who
        else:
            return False
        return True

    def _place(self, who: Writer, is_root: bool) -> None:
        if who.node and who.rank is not None:
            self._placement.add_rank(who.rank, who.node, who.gpu)
        if who.node and who.task is not None:
            self._placement.add_task(who.task, who.node)
        if is_root and len(self._root_causes) < MAX_RANKS:
            self._root_causes.add(who)

    def _see(self, sign: Sign, number: int, writer: Writer, text: str) -> None:
        device = peer = None
        if sign.cause == "network":
            adapter, other_end = _ADAPTER.search(text), _PEER.search(text)
            device = (adapter[1] or adapter[2]) if adapter else None
            peer = other_end[1] if other_end else None
        key = sign, writer, device, peer
        if key in self._seen:
            self._seen[key] = self._seen[key][0], self._steps
        elif self._counts[sign] < _MAX_SEEN_PER_SIGN:
            self._counts[sign] += 1
            self._vendor = self._vendor or vendor_in_log(text)
            seen = SeenSign(sign, writer, number, _quoted(text), device, peer)
            self._seen[key] = seen, self._steps

    def _completed(self, seen: SeenSign, steps: int) -> SeenSign:
        who = self._placement.completed(seen.writer)
        is_cause = seen.sign.weight <= Weight.CAUSE and seen.sign is not signs.NODE_FAILURE
        waited = self._counts[signs.TIMEOUT] or self._counts[signs.PEER_GONE]
        # With no prefix, an error is that of the one process that the launcher saw fail.
        if is_cause and who.rank is None and who.pid is None:
            roots = [root for root in self._root_causes if who.node in (None, root.node)]
            if len(roots) == 1 and not (waited and who.node is None):
                who = roots[0]
        if is_cause and who.node is None and len(self._exited_nodes) == 1 and not waited:
            who = who._replace(node=min(self._exited_nodes))
        return replace(
            seen,
            writer=who,
            peer=seen.peer and self._placement.node_at(seen.peer),
            survived=self._steps - steps >= _STEPS_TO_SURVIVE,
        )

    def finish(self) -> Diagnosis | None:
        if not self._seen:
            return None
        seen_signs = [self._completed(*each) for each in self._seen.values()]
        blamed = decisive(seen_signs)
        vendor = self._vendor or NVIDIA
        findings = [_for_vendor(finding, vendor) for finding in findings_of(blamed)]
        waiters = (each.writer.rank for each in seen_signs if each.sign is signs.TIMEOUT)
        others = {
            each.sign: f"Also, at line {each.line}: {_worded(each.sign.summary, vendor)}."
            for each in reversed(seen_signs)
            if each.sign.weight <= Weight.CAUSE and each.sign is not signs.EXCEPTION
        }
        reported = {each.sign for each in blamed}
        notes = [note for sign, note in reversed(others.items()) if sign not in reported]
        if any(finding.gpu is not None for finding in findings):
            notes.append(f"A GPU's number is the job's own. {vendor.visible_devices} can shift it.")
        if any("by GPU node-" in each.text for each in blamed):
            notes.append("`GPU node-N` is not GPU N. It is in the Node column of `rocm-smi`.")
        return Diagnosis.of(
            self.kind,
            _worded(blamed[0].sign.summary, vendor),
            findings,
            cause=blamed[0].sign.cause,
            notes=tuple(notes),
            details={"waited": sorted({rank for rank in waiters if rank is not None})},
        )


def _worded(summary: str, vendor: Vendor) -> str:
    return summary.replace(NVIDIA.runtime, vendor.runtime)


def _for_vendor(finding: LocatedFinding, vendor: Vendor) -> LocatedFinding:
    [adapted] = vendor.applied([finding.but(summary=_worded(finding.summary, vendor))])
    return located(adapted, finding.node, finding.rank)


def _named_by(sign: Sign, writer: Writer, text: str) -> Writer:
    """Who the line is about, which for some signs is not its writer."""
    if sign is signs.NODE_FAILURE:
        found = _FAILED_NODE.search(text)
        return Writer(found[1].rstrip(".") if found else None)
    if sign is signs.TIMEOUT and "dump signal" in text:
        found = _AWAITING_RANK.search(text)
        return Writer(rank=int(found[1])) if found else Writer()
    if sign.scope is Scope.GPU and writer.gpu is None and (found := _FULL_GPU.search(text)):
        return writer._replace(gpu=int(found[1]))
    return writer


def _quoted(text: str) -> str:
    """Without the time, source file and process group that torch and NCCL put first."""
    text = re.sub(r"^(?:\[[^\]]{0,120}\] +)+|^.{0,200}?(?=NCCL WARN)", "", text)
    # ROCm's runtime writes into the middle of a progress bar, or after a long prefix of its own.
    if found := _ROCM_MESSAGE.search(text):
        text = text[found.start() :]
    return text[:_MAX_QUOTE]


READER = JobLogReader
