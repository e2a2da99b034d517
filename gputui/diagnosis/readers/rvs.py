"""Reads what `rvs`, the ROCm Validation Suite, printed.

It runs actions one after another, each with one module. It names a GPU by kfd's `gpu_id`.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gputui.core.check_results import CheckVerdict
from gputui.core.model import Component, Finding, Remedy, Severity
from gputui.core.text import counted
from gputui.diagnosis.readers._base import (
    Cause,
    Diagnosis,
    Findings,
    Line,
    Reader,
    located,
    verdict_of,
)
from gputui.diagnosis.readers._hosts import ByHost
from gputui.diagnosis.rule import Rule

FAILED = Rule(
    "rvs-failed",
    Severity.WARNING,
    Component.GPU,
    "Run it again on the idle node, with the configuration file for this model. If it fails again, "
    "drain the node, and have its cooling, power and GPU checked.",
    remedy=Remedy.CHECK,
)
ALL_MISSED = Rule(
    "rvs-all-missed",
    Severity.WARNING,
    Component.SOFTWARE,
    "Do not drain yet. Check that the configuration file is for this model, that the node was "
    "idle, and its power cap. Then compare with another node.",
    remedy=Remedy.CHECK,
)
WRONG_RESULTS = Rule(
    "rvs-wrong-results",
    Severity.CRITICAL,
    Component.GPU,
    "Drain it, and run the test again to confirm it. Then have the GPU replaced.",
    remedy=Remedy.REPAIR,
)
UNTESTED = Rule(
    "rvs-untested",
    Severity.WARNING,
    Component.SOFTWARE,
    "Run it again on idle GPUs, and save all that it prints.",
    blind=True,
    remedy=Remedy.CHECK,
)

_LOGGED = re.compile(r"\[(RESULT|ERROR|INFO) *\] ?\[ *[0-9]+\.[0-9]+ *\] *(.*)")
_OWN_ERROR = re.compile(r"RVS-ERROR(?: \[[^\]]{0,80}\]){0,2} (.*)")
_TITLE = "ROCm Validation Suite (RVS) Summary"
_OPENS = re.compile(rf"{_LOGGED.pattern}|RVS-ERROR|\+={{20}}|\| *{re.escape(_TITLE)}")
_NAMING = re.compile(r"(Action|Module) name :(.{1,80})")
# The newer form has the id alone, or between kfd's node and the address. The older has the module.
_ABOUT = re.compile(
    r"\[(?P<action>[^\]]{1,80})\] +(?:\[GPU:: *(?:[0-9]+ - +)?(?P<id>[0-9]{1,10})[^\]]{0,30}\]"
    r"|(?P<module>[a-z]{2,8})\b(?: (?P<old_id>[0-9]{1,10})\b)?)? *(?P<rest>.*)"
)
_VERDICT = re.compile(r"(?:\b(?:met|pass) ?: ?|^)(TRUE|FALSE|true|false)$")
_GFLOPS = re.compile(r"GFLOPS ([0-9.]{1,20}) Target (?:GFLOPS|stress) ?: ([0-9.]{1,20})")
_MEMORY_TEST = re.compile(r"Test ([0-9]{1,2})(?: +\[|( : PASS)|:)")
_WRONG = re.compile(r"Number of errors :[1-9]|Validation failed on|self-check error")
_SET_UP = re.compile(
    r"key '|configu|No platform|No (?:AMD compatible )?(?:GPU|devices)|memory allocation|missing"
    r"|invalid|could not (?:load|open)|not found|yaml",
    re.I,
)
_SUMMARY_ROW = re.compile(r"\| (\S[^|]{0,80}?) *\| (\w{2,8}) *\| (PASS|FAIL) *\|")
_SUMMARY_ID = re.compile(r"[a-zA-Z][^|]{0,60} - ([0-9]{1,10}) *\|")
_SUMMARY_ADDRESS = re.compile(r"\| [0-9]+ - [0-9]+ - ([0-9a-f:.]{7,14}) ")
#: These end with a TRUE or FALSE for each GPU. The first four measure against a target.
_WITH_TARGET = ("gst", "iet", "edp", "perf")
_WITH_VERDICT = (*_WITH_TARGET, "tst", "pulse", "smqt")
_MOST_GPUS, _MOST_ACTIONS, _MOST_RESULTS = 256, 256, 2048


class _Result(NamedTuple):
    passed: bool
    text: str
    gflops: float | None = None
    target_gflops: float | None = None


@dataclass
class _Action:
    name: str
    module: str = ""
    #: The GPUs that have begun, and have no verdict yet.
    running: set[int] = field(default_factory=set)
    #: The key is None where the module names no GPU.
    results: dict[int | None, _Result] = field(default_factory=dict)
    wrong: dict[int | None, str] = field(default_factory=dict)
    #: For each memory test that is listed or begun, how often it passed.
    memory_passes: Counter[int] = field(default_factory=Counter)
    error: str = ""
    #: What RVS says of it as a whole.
    passed: bool | None = None

    @property
    def title(self) -> str:
        return f"{self.name} ({self.module})" if self.module else self.name

    def read(self, level: str, gpu: int | None, text: str) -> None:
        if _WRONG.search(text):
            self.wrong.setdefault(gpu, text)
        elif level == "ERROR":
            self.error = self.error or (text if gpu is None else f"gpu_id {gpu}: {text}")
        elif level == "INFO":
            return
        elif self.module == "mem" and (test := _MEMORY_TEST.search(text)):
            self.memory_passes[int(test[1])] += bool(test[2])
        elif verdict := _VERDICT.search(text):
            self.running -= {gpu}
            if gpu not in self.results or self.results[gpu].passed:
                figures = map(_number, found.groups()) if (found := _GFLOPS.search(text)) else ()
                self.results[gpu] = _Result(verdict[1].lower() == "true", text, *figures)
        elif gpu is not None and self.module in ("", *_WITH_VERDICT):
            self.running.add(gpu)

    @property
    def has_verdict(self) -> bool:
        return bool(self.results or self.memory_passes) or self.passed is not None

    def findings(self, names: dict[int, str]) -> Iterator[Finding]:
        def about(rule: Rule, gpu: int | None, what: str, evidence: str) -> Finding:
            device = None if gpu is None else names.get(gpu, f"gpu_id {gpu}")
            who = f"GPU {device}" if gpu in names else f"the GPU with {device}"
            summary = f"{'a GPU' if gpu is None else who} {what} {self.title}"
            return rule.finding(summary, 0.0, evidence, device=device)

        failed = {gpu: result for gpu, result in self.results.items() if not result.passed}
        for gpu, text in self.wrong.items():
            yield about(WRONG_RESULTS, gpu, "gave wrong results in", text)
        if self.module in _WITH_TARGET and 1 < len(failed) == len(self.results):
            summary = f"all {len(failed)} GPUs missed the target of {self.title}"
            yield ALL_MISSED.finding(summary, 0.0, next(iter(failed.values())).text)
        else:
            yield from (about(FAILED, gpu, "failed", each.text) for gpu, each in failed.items())
        if self.error:
            yield UNTESTED.finding(f"{self.title} stopped with an error", 0.0, self.error)
        elif self.passed is False and not (failed or self.wrong):
            yield FAILED.finding(f"{self.title} failed", 0.0, "RVS does not say on which GPU")
        elif self.running:
            summary = f"{self.title} gave no result for {counted(len(self.running), 'GPU')}"
            ids = ", ".join(map(str, sorted(self.running)))
            yield UNTESTED.finding(summary, 0.0, f"gpu_id {ids}")
        elif not self.wrong and self._lacks_memory_passes:
            # A test that finds errors just leaves out its PASS, and the action still passes.
            summary = f"not every test of {self.title} passed on every GPU"
            yield UNTESTED.finding(summary, 0.0, "With `-d 3` it prints memory errors too.")

    @property
    def _lacks_memory_passes(self) -> bool:
        counts = self.memory_passes
        # Every GPU passes the first. Some others say PASS more than once.
        return bool(counts) and min(counts.values()) < max(1, counts[min(counts)])


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]+(?:\.[0-9]+)?", text) else None


class _Host:
    def __init__(self, node: str | None) -> None:
        self.node = node
        self.actions: dict[str, _Action] = {}
        self.gpus: set[int] = set()
        #: By `gpu_id`, the PCI address that the summary gives.
        self.addresses: dict[int, str] = {}
        self.left_out = False
        self._current: _Action | None = None
        self._listed_ids: list[int] = []
        self._in_summary = self._summary_is_open = self._after_row = False

    def read(self, text: str) -> None:
        if logged := _LOGGED.search(text):
            self._read_logged(*logged.groups())
        elif error := _OWN_ERROR.search(text):
            action = self._current or self._action("RVS")
            if error[1].startswith("Action failed to run"):
                action.passed = False
            else:
                action.error = action.error or error[1][:300]
        elif _TITLE in text:
            self._in_summary = self._summary_is_open = True
        elif self._in_summary:
            self._read_summary(text)

    def _read_logged(self, level: str, text: str) -> None:
        if naming := _NAMING.match(text):
            if naming[1] == "Action":
                self._action(naming[2].strip())
            elif self._current:
                self._current.module = naming[2].strip()
        elif about := _ABOUT.match(text):
            action, digits = self._action(about["action"]), about["id"] or about["old_id"]
            action.module = action.module or about["module"] or ""
            gpu = int(digits) if digits else None
            if gpu is None or gpu in self.gpus or len(self.gpus) < _MOST_GPUS:
                self.gpus.update([] if gpu is None else [gpu])
                action.read(level, gpu, about["rest"][:300])
            else:
                self.left_out = True
        elif self._current:
            self._current.read(level, None, text[:300])

    def _read_summary(self, text: str) -> None:
        if rows := _SUMMARY_ROW.findall(text):
            name, module, result = rows[-1]
            action = self._action(name)
            action.module = action.module or module.lower()
            action.passed = result == "PASS" and action.passed is not False
        elif addresses := _SUMMARY_ADDRESS.findall(text):
            if len(self.addresses) < _MOST_GPUS:
                self.addresses.update(zip(self._listed_ids, addresses, strict=False))
        elif ids := _SUMMARY_ID.findall(text):
            self._listed_ids = list(map(int, ids))
        # The table ends with a ruler, right after its last action.
        if text.startswith("+---") and self._after_row:
            self._summary_is_open = False
        self._after_row = bool(rows) or (self._after_row and not text)

    def _action(self, name: str) -> _Action:
        if name not in self.actions and len(self.actions) >= _MOST_ACTIONS:
            self.left_out = True
            return _Action(name)
        self._current = self.actions.setdefault(name, _Action(name))
        return self._current

    @property
    def is_seen(self) -> bool:
        return bool(self.actions) or self._in_summary

    def findings(self) -> Iterator[Finding]:
        for action in self.actions.values():
            # An action that states no result is known to have ended only if another follows it.
            must_state = action is self._current or action.module in _WITH_VERDICT
            found = list(action.findings(self.addresses))
            yield from found
            if must_state and not (found or action.has_verdict):
                yield UNTESTED.finding(f"{action.title} gave no result", 0.0)
        if self._summary_is_open:
            yield UNTESTED.finding("the summary is cut short", 0.0)
        if self.left_out:
            yield UNTESTED.finding("it has more actions or GPUs than can be read at once", 0.0)


class RvsReader(Reader):
    kind = "rvs"
    reads = "rvs, the ROCm Validation Suite"
    cues = ("[RESULT]", "RVS-ERROR", _TITLE)

    def __init__(self) -> None:
        self._hosts = ByHost(_OPENS, _Host)

    def feed(self, line: Line) -> None:
        host, text = self._hosts.route(line)
        host.read(text.strip())

    def finish(self) -> Diagnosis | None:
        hosts, kept = [host for host in self._hosts if host.is_seen], Findings()
        if not hosts:
            return None
        for host in hosts:
            kept.add(*(located(finding, host.node) for finding in host.findings()))
        findings, actions = kept.in_order(), [a for host in hosts for a in host.actions.values()]
        verdict, errors = verdict_of(findings), [each.error for each in actions if each.error]
        if errors and verdict is not CheckVerdict.FAIL:
            verdict = CheckVerdict.ERROR
        gpus = sum(len(host.gpus | host.addresses.keys()) for host in hosts)
        faults = sum(finding.is_fault for finding in findings)
        outcome = {CheckVerdict.FAIL: counted(faults, "fault"), CheckVerdict.PASS: "no failure"}
        return Diagnosis.of(
            self.kind,
            f"{counted(len(actions), 'action')} on {counted(gpus, 'GPU')}, "
            + outcome.get(verdict, "not all tested"),
            findings,
            verdict=verdict,
            cause=Cause.CONFIGURATION if not faults and any(map(_SET_UP.search, errors)) else None,
            notes=tuple(_notes(actions, findings)),
            details={"gpus": gpus, "results": _results(hosts)},
            absorbs="job-log" if verdict in (CheckVerdict.ERROR, CheckVerdict.INCOMPLETE) else None,
        )


def _notes(actions: list[_Action], findings: Sequence[Finding]) -> Iterator[str]:
    if unjudged := sorted({each.module for each in actions if not each.has_verdict} - {""}):
        yield f"Not judged, since they state no result: {', '.join(unjudged[:10])}."
    if any((finding.device or "").startswith("gpu_id") for finding in findings):
        yield "A gpu_id is kfd's, not an index. `rvs -g` gives each one's PCI address."
    if all(action.passed is None for action in actions):
        yield "There is no summary table, so nothing shows whether more was to run."


def _results(hosts: list[_Host]) -> list[dict[str, object]]:
    """Failures first."""
    results: list[dict[str, object]] = [
        {
            "node": host.node,
            "action": action.name,
            "module": action.module or None,
            "gpu_id": gpu,
            "pci": None if gpu is None else host.addresses.get(gpu),
            "passed": result.passed,
            "gflops": result.gflops,
            "target_gflops": result.target_gflops,
        }
        for host in hosts
        for action in host.actions.values()
        for gpu, result in action.results.items()
    ]
    return sorted(results, key=lambda each: bool(each["passed"]))[:_MOST_RESULTS]


READER = RvsReader
