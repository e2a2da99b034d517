"""The report for CI: a test suite for each step, and a test case for each node."""

from collections import Counter
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from gputui.burnin.reports import run_summary
from gputui.burnin.reports.order import NO_ORDER, Order
from gputui.core import hostlist
from gputui.core.check_results import CheckResult, CheckVerdict, RunRecord
from gputui.core.text import clean

# CI shows a skipped test as green, and a node that was not tested has not passed.
_ELEMENTS = {
    CheckVerdict.FAIL: "failure",
    CheckVerdict.ERROR: "error",
    CheckVerdict.INCOMPLETE: "error",
}


def render(record: RunRecord, order: Order = NO_ORDER) -> str:
    results = run_summary.every_result(record)
    root = _element("testsuites", name=run_summary.title(record), **_counts(results))
    about = [
        *((name, value) for name, value in order.fields if value),
        *run_summary.facts(record),
        *(("Caveat", caveat) for caveat in run_summary.caveats(record)),
        *((group.title, hostlist.compress(group.nodes)) for group in run_summary.groups(record)),
    ]
    for step in record.run.steps:
        own = [result for result in results if result.step == step.name]
        took_s = step.ended_at - step.started_at if step.started_at and step.ended_at else 0
        suite = _element("testsuite", name=step.name, time=f"{took_s:.1f}", **_counts(own))
        suite.append(_properties(about))
        suite.extend(_case(record, result) for result in own)
        suite.append(_element("system-out", record.run.suite_text))
        root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _element(tag: str, text: str = "", **attributes: str) -> Element:
    """XML cannot hold a control character, even escaped."""
    element = Element(tag, {name: clean(value, len(value)) for name, value in attributes.items()})
    element.text = run_summary.printable_lines(text)
    return element


def _counts(results: Sequence[CheckResult]) -> dict[str, str]:
    counts = Counter(_ELEMENTS.get(result.verdict) for result in results)
    return {
        "tests": str(len(results)),
        "failures": str(counts["failure"]),
        "errors": str(counts["error"]),
    }


def _properties(values: Iterable[tuple[str, str]]) -> Element:
    properties = Element("properties")
    properties.extend(_element("property", name=name, value=value) for name, value in values)
    return properties


def _case(record: RunRecord, result: CheckResult) -> Element:
    case = _element("testcase", classname=result.step, name=result.node)
    if tag := _ELEMENTS.get(result.verdict):
        blames = "\n".join(run_summary.blame(record, result.node, fault) for fault in result.faults)
        case.append(_element(tag, blames, type=result.verdict.value, message=result.summary))
    elif result.skipped:
        case.append(_element("skipped", message=result.summary))
    lines = [
        result.summary,
        *([f"device: {result.device}"] if result.device else []),
        *(f"{metric}: {value:g}" for metric, value in result.metrics.items()),
    ]
    case.append(_element("system-out", "\n".join(lines)))
    return case
