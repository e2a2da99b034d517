"""Runs the rules, and remembers from tick to tick how long each condition has lasted."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gputui.core.errors import explained
from gputui.core.model import Component, Finding, Severity, State
from gputui.diagnosis import catalogue
from gputui.diagnosis.baselines import GpuBaselines
from gputui.diagnosis.latch import Latch
from gputui.diagnosis.node import Node
from gputui.diagnosis.peer_builds import Build, Size, build_of, usual_builds_by_size
from gputui.diagnosis.renumbering import ABSENT, Renumbering
from gputui.diagnosis.rule_set import RuleSet
from gputui.diagnosis.rule_settings import DEFAULT_SETTINGS, RuleSettings
from gputui.diagnosis.rules import notices, scheduler_states
from gputui.diagnosis.rules.boot import Boots
from gputui.diagnosis.rules.reachability import link_finding
from gputui.diagnosis.thermal import Load, warmer_by
from gputui.diagnosis.trend import Place, Snapshot, Trend
from gputui.diagnosis.window import Window
from gputui.node.wire import GpuMetric

# Active findings are reviewed this often, a share of the fleet on each tick.
_TICKS_PER_ROUND = 5
_TICKS_PER_BASELINE = 120
# A pass in Python over every node is made less often, by a tick for each this many nodes.
_NODES_PER_TICK = 1000
#: From this many nodes, rules that take long to raise skip every other tick: they cost the most.
HALF_RATE_FROM_NODES = 2000
_LONG_TO_RAISE_S = 30
# With more time between judgements, they find a mildly hot GPU later or not at all.
_LONGEST_HALF_RATE_STEP_S = 2
_TICKS_PER_HALF_RATE_ROUND = 15
_SEEN_BY_DRIVER = (Component.GPU, Component.DRIVER, Component.NVSWITCH)


def state_of(findings: Sequence[Finding]) -> State:
    severities = {finding.severity for finding in findings if finding.is_fault}
    if Severity.CRITICAL in severities:
        return State.CRITICAL
    if any(finding.blind and finding.gpu is None for finding in findings):
        return State.UNKNOWN
    if severities:
        return State.WARNING
    unknown = any(f.blind or f.rule == scheduler_states.UNAVAILABLE.id for f in findings)
    return State.UNKNOWN if unknown else State.OK


def merged(findings: Iterable[Finding], earlier: Iterable[Finding] = ()) -> tuple[Finding, ...]:
    """Merges findings with the same key, dates each from its first sign, and sorts worst first."""
    began = {finding.key: finding.since for finding in earlier}
    by_key: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first = by_key.get(finding.key, finding)
        by_key[finding.key] = first.but(
            since=min(first.since, finding.since, began.get(finding.key, finding.since)),
            evidence=tuple(dict.fromkeys((*first.evidence, *finding.evidence))),
            certain=first.certain or finding.certain,
        )
    return tuple(sorted(by_key.values(), key=_precedence))


def _cannot_be_checked(finding: Finding, node: Node) -> bool:
    if not node.live or node.health is None:
        return True
    if node.health.gpus or finding.since <= node.returned_at:
        return False
    driver_not_queried = node.health.driver in ("paused", "pausing", "starting")
    return finding.gpu is not None or (driver_not_queried and finding.component in _SEEN_BY_DRIVER)


def _precedence(finding: Finding) -> tuple[bool, int, bool, float]:
    hides_node = finding.blind and finding.gpu is None
    return not hides_node, finding.severity.rank, not finding.advises_drain, finding.since


class RuleEngine:
    def __init__(
        self, nodes: Sequence[Node], window: Window, settings: RuleSettings = DEFAULT_SETTINGS
    ) -> None:
        self._nodes = nodes
        self._settings = settings
        for node in nodes:
            node.rule_settings = settings
        self._plug_in_errors: dict[str, str] = {}
        self._window = window
        self._ticks = 0
        self._builds: dict[int, tuple[str | None, Build]] = {}
        self._builds_changed = False
        self._peer_builds: dict[Size, Build] = {}
        self._baselines = GpuBaselines(len(nodes), 0)
        self._group_ids: dict[tuple[str, str | None], int] = {}
        self._groups = np.full((len(nodes), 0), -1)
        self._full_pcie_gen = np.zeros((len(nodes), 0), dtype=np.float32)
        self._models = np.full(len(nodes), -1)
        self._load = Load.unknown(len(nodes))
        self._boots = Boots()
        self._latches: dict[str, Latch] = {}
        self._lasting: defaultdict[int, dict[tuple[str, Place], Finding]] = defaultdict(dict)
        #: By rule: another monitor's findings, each with its node, for the next survey to latch.
        self._inherited: dict[str, list[tuple[Node, Finding]]] = {}
        self._find_racks()
        self._rack_latch = Latch.clear((len(self._racks),))
        self._hot_racks: dict[str, Finding] = {}
        self._source_notices: list[Finding] = []
        self.notices: tuple[Finding, ...] = ()
        self.snapshot = self._take_snapshot()

    @property
    def groups(self) -> NDArray[np.intp]:
        """[node, GPU]: one number for the GPUs of one model and job; negative if unknown."""
        return self._groups

    def renumber(self, moves: Renumbering) -> None:
        """After the nodes and the window have changed."""
        for node in self._nodes:
            node.rule_settings = self._settings
        self._move_rows(moves)
        self.regroup_racks()

    def regroup_racks(self) -> None:
        """After the nodes or their racks have changed."""
        old_places = {rack: place for place, rack in enumerate(self._racks)}
        self._find_racks()
        before, self._rack_latch = self._rack_latch, Latch.clear((len(self._racks),))
        if old_places:
            rack_moves = Renumbering([old_places.get(rack, ABSENT) for rack in self._racks])
            self._rack_latch = before.renumbered(rack_moves)
        self._hot_racks = {rack: f for rack, f in self._hot_racks.items() if rack in self._racks}

    def take_over(self, nodes: Sequence[Node], fleet_notices: Iterable[Finding]) -> None:
        """From another monitor. What it found to last stays raised until it is seen to clear."""
        taken = {node.index for node in nodes}
        self._move_rows(Renumbering([ABSENT if n.index in taken else n.index for n in self._nodes]))
        self._inherited = defaultdict(list, self._inherited)
        for node in nodes:
            for finding in node.findings:
                self._inherited[finding.rule].append((node, finding))
        hot = {each.part: each for each in fleet_notices if each.rule == notices.HOT_RACK.id}
        for place, rack in enumerate(self._racks):
            if rack in hot:
                self._hot_racks[rack] = hot[rack]
                self._rack_latch.set_raised((place,), hot[rack].since)

    def show_groups(self, groups: NDArray[np.intp]) -> None:
        """In place of a survey, while another monitor judges every node."""
        self._widen()
        self._groups[:, : groups.shape[1]], self._groups[:, groups.shape[1] :] = groups, -1
        self.snapshot, self.notices = self._take_snapshot(), ()

    def count_as_peer(self, node: Node) -> None:
        """In place of a review, for a node that another monitor judges."""
        node.needs_review = False
        self._group(node, self._peer_build_of(node))

    def _move_rows(self, moves: Renumbering) -> None:
        self._builds, self._builds_changed = moves.keys(self._builds), True
        self._baselines.renumber(moves)
        self._boots.renumber(moves)
        self._groups, self._models = moves.array(self._groups, -1), moves.array(self._models, -1)
        self._full_pcie_gen = moves.array(self._full_pcie_gen, 0)
        recent_w, settled = self._load
        self._load = Load(moves.array(recent_w, np.nan), moves.array(settled, False))
        self._latches = {rule: latch.renumbered(moves) for rule, latch in self._latches.items()}
        lasting = moves.keys(self._lasting)
        self._lasting.clear()
        for index, found in lasting.items():
            self._lasting[index] = {(rule, (index, *at[1:])): f for (rule, at), f in found.items()}
        self.snapshot = self._take_snapshot()

    def _find_racks(self) -> None:
        self._racks: dict[str, list[Node]] = {}
        for node in self._nodes:
            if node.rack is not None:
                self._racks.setdefault(node.rack, []).append(node)
        rack_ids = {rack: place for place, rack in enumerate(self._racks)}
        self._rack_of = np.array(
            [rack_ids.get(node.rack or "", -1) for node in self._nodes], dtype=np.intp
        )

    @functools.cached_property
    def _rule_sets(self) -> list[tuple[str | None, RuleSet, list[Trend]]]:
        """Each with the name of its plug-in, if it has one, and those of its trends that are on."""
        plug_ins, settings = catalogue.plug_ins(), self._settings
        self._plug_in_errors |= plug_ins.errors
        own = [*catalogue.shipped(), catalogue.site_rules(settings.configured)]
        return [
            (name, rule_set, catalogue.configured_trends(rule_set.trends, settings))
            for name, rule_set in (*((None, each) for each in own), *plug_ins.loaded.items())
        ]

    def _failed(self, plug_in: str | None, error: Exception) -> None:
        """A plug-in's error is noted, and the other rules still run. Our own errors are raised."""
        if plug_in is None:
            raise error
        self._plug_in_errors[plug_in] = explained(error)

    def survey(self, now: float, step_s: float) -> list[Node]:
        """Judges the fleet as a whole, and returns the nodes that are now due a review."""
        for _ in self.survey_in_steps(now, step_s):
            pass
        return self.due_a_review()

    def survey_in_steps(self, now: float, step_s: float) -> Iterator[None]:
        """Yields between its passes over the fleet, so that the caller may let other work in."""
        self._ticks += 1
        self._update_peer_builds()
        yield
        self._load = self._load.after(self._window.gpus, step_s)
        self.snapshot = self._take_snapshot()
        long_step_s = self._long_step_s(step_s)
        for plug_in, _, trends in self._rule_sets:
            try:
                for trend in trends:
                    yield
                    if trend.raise_after_s < _LONG_TO_RAISE_S:
                        self._follow(trend, now, step_s)
                    elif long_step_s:
                        self._follow(trend, now, long_step_s)
            except Exception as error:
                self._failed(plug_in, error)
        self._inherited = {}
        if long_step_s:
            yield
            self._follow_racks(now, long_step_s)
            yield
            self._update_baselines(long_step_s)
        for node in self._nodes[self._ticks % _TICKS_PER_BASELINE :: _TICKS_PER_BASELINE]:
            self._baselines.save(node)
        yield
        if self._is_fleet_pass_due:
            self._source_notices = list(notices.source_notices(self._nodes, now))
        found = [*self._hot_racks.values(), *self._source_notices]
        found += [
            notices.RULE_FAILING.finding(f"the rule {name} is failing", now, error, device=name)
            for name, error in self._plug_in_errors.items()
        ]
        self.notices = merged(found, self.notices)

    def due_a_review(self) -> list[Node]:
        changed = [node for node in self._nodes if node.needs_review]
        in_turn = self._nodes[-self._ticks % _TICKS_PER_ROUND :: _TICKS_PER_ROUND]
        return changed + [node for node in in_turn if node.findings and not node.needs_review]

    def review(self, node: Node, now: float) -> None:
        node.needs_review = False
        peer_build = self._peer_build_of(node)
        self._group(node, peer_build)
        if link := link_finding(node):
            findings = [link]
        else:
            lasting = list(self._lasting.get(node.index, {}).values())
            if node.rack is not None and node.rack in self._hot_racks:
                rack = self._racks[node.rack]
                lasting = [notices.blamed_on_rack(f, node, rack, self.snapshot) for f in lasting]
            findings = [*self._current_findings(node, peer_build, now), *lasting]
            findings = self._boots.excuse(node.vendor.applied(findings), node, now)
        findings = self._settings.applied(findings)
        # Keep a finding that can no longer be checked: nothing says that it was fixed.
        findings += [
            f.but(certain=False)
            for f in node.findings
            if f.is_fault
            and f.rule not in scheduler_states.RULE_IDS
            and _cannot_be_checked(f, node)
        ]
        findings += self._settings.applied(scheduler_states.scheduler_findings(node, findings, now))
        node.findings = merged(findings, node.findings)
        node.state = state_of(node.findings)
        node.gpu_count = max(len(node.gpus), node.expected_gpus[0])

    def _current_findings(self, node: Node, peer_build: Build, now: float) -> list[Finding]:
        found: list[Finding] = []
        for plug_in, rule_set, _ in self._rule_sets:
            try:
                found += rule_set.findings(node, peer_build, now) if rule_set.findings else ()
            except Exception as error:
                self._failed(plug_in, error)
        return found

    def _peer_build_of(self, node: Node) -> Build:
        model, build = self._builds.get(node.index, (None, Build()))
        return self._peer_builds.get((model, build.gpus), Build())

    def _update_baselines(self, step_s: float) -> None:
        fleet, past = self.snapshot, self._baselines
        past.heat = past.heat.after(fleet.whole_node_heat, fleet.above_usual_c, step_s)
        past.pcie_gen = np.fmax(past.pcie_gen, fleet[GpuMetric.PCIE_GEN])

    @property
    def _is_fleet_pass_due(self) -> bool:
        every_ticks = min(_TICKS_PER_ROUND, max(1, len(self._nodes) // _NODES_PER_TICK))
        return (self._ticks - 1) % every_ticks == 0

    def _long_step_s(self, step_s: float) -> float:
        """The seconds that this tick counts for in rules that take long to raise, or else 0."""
        is_small = len(self._nodes) < HALF_RATE_FROM_NODES
        if is_small or 2 * step_s > _LONGEST_HALF_RATE_STEP_S or self._inherited:
            return step_s
        # The round is odd, so that a fault which shows on every other sample is not always missed.
        place = (self._ticks - 1) % _TICKS_PER_HALF_RATE_ROUND
        if place == 0:  # the round before ended with a judgement
            return step_s
        return 0 if place % 2 else 2 * step_s

    def _has_turn(self, index: int) -> bool:
        return (index + self._ticks) % _TICKS_PER_ROUND == 0

    def _widen(self) -> bool:
        """Makes room for as many GPUs as the window has. False if there was room."""
        if (extra := self._window.width - self._groups.shape[1]) > 0:
            self._groups = np.pad(self._groups, ((0, 0), (0, extra)), constant_values=-1)
            self._full_pcie_gen = np.pad(self._full_pcie_gen, ((0, 0), (0, extra)))
            self._latches = {rule: latch.widened(extra) for rule, latch in self._latches.items()}
            self._baselines = GpuBaselines(*self._groups.shape)
        return extra > 0

    def _take_snapshot(self) -> Snapshot:
        if self._widen():
            self._regroup_all()
        return Snapshot(
            self._window.hosts,
            self._window.gpus,
            self._groups,
            self._full_pcie_gen,
            self._load,
            self._models,
            self._baselines,
            self._settings,
        )

    def _regroup_all(self) -> None:
        for node in self._nodes:
            if node.gpus:
                self._group(node, self._peer_build_of(node))

    def _group(self, node: Node, peer_build: Build) -> None:
        """Puts the node, and each of its GPUs, in the group of its peers."""
        if (build := build_of(node)) and self._builds.get(node.index) != (node.model, build):
            self._builds[node.index] = node.model, build
            self._builds_changed = True
        self._models[node.index] = self._group_id(model, None) if (model := node.model) else -1
        self._baselines.load(node)
        gpus = node.gpus[: self._groups.shape[1]]
        self._groups[node.index, : len(gpus)] = [
            self._group_id(gpu.model, node.job_on(index)) if gpu.model else -1
            for index, gpu in enumerate(gpus)
        ]
        self._full_pcie_gen[node.index, : len(gpus)] = [
            max(gpu.max_pcie_gen or 0, peer_build.max_pcie_gen or 0) if gpu.copies_over_pcie else 0
            for gpu in gpus
        ]

    def _group_id(self, model: str, job: str | None) -> int:
        return self._group_ids.setdefault((model, job), len(self._group_ids))

    def _update_peer_builds(self) -> None:
        if len(self._group_ids) > 2 * self._groups.size:  # most are of jobs that have ended
            self._group_ids.clear()
            self._regroup_all()
        if self._builds_changed and self._is_fleet_pass_due:
            self._builds_changed = False
            before, self._peer_builds = (
                self._peer_builds,
                usual_builds_by_size(self._builds.values()),
            )
            changed = {
                size[0]
                for size, peer_build in self._peer_builds.items()
                if before.get(size) != peer_build
            }
            for node in self._nodes if changed else ():
                node.needs_review |= node.model in changed

    def _follow(self, trend: Trend, now: float, step_s: float) -> None:
        verdicts = trend.judge(self.snapshot)
        rule = trend.rule.id
        before = self._latches.get(rule) or Latch.clear(verdicts.bad.shape)
        for node, found in self._inherited.get(rule, ()):
            at = (node.index,) if found.gpu is None else (node.index, found.gpu)
            if node.index != ABSENT and len(at) == before.level.ndim:
                before.set_raised(at, found.since)
                self._lasting[node.index][rule, at] = found
        latch = self._latches[rule] = before.after(verdicts, now, step_s, trend.raise_after_s)
        for place in map(tuple, np.argwhere(latch.raised | before.raised).tolist()):
            node = self._nodes[place[0]]
            if not latch.raised[place]:
                self._lasting[node.index].pop((rule, place), None)
            # While it is clearing, a finding keeps the figures that it was raised on.
            elif not before.raised[place] or (verdicts.bad[place] and self._has_turn(node.index)):
                finding = trend.finding(self.snapshot, place, float(latch.since[place]))
                if rack := self._racks.get(node.rack or ""):
                    finding = notices.without_drain_in_warm_rack(finding, node, rack, self.snapshot)
                self._lasting[node.index][rule, place] = finding
            else:
                continue
            node.needs_review = True

    def _follow_racks(self, now: float, step_s: float) -> None:
        if not self._racks or not self._settings.is_enabled(notices.HOT_RACK):
            return
        core_c = self.snapshot[GpuMetric.TEMPERATURE_C]
        warmer_c = warmer_by(core_c, self.snapshot.busy, self._load, self._models)
        verdicts = notices.judge_racks(self.snapshot, warmer_c, self._rack_of, len(self._racks))
        before = self._rack_latch
        latch = self._rack_latch = before.after(verdicts, now, step_s, notices.HOT_RACK_AFTER_S)
        racks = list(self._racks.items())
        for place in np.flatnonzero(latch.raised | before.raised):
            rack, members = racks[place]
            if not latch.raised[place]:
                del self._hot_racks[rack]
            elif verdicts.bad[place]:
                since = float(latch.since[place])
                self._hot_racks[rack] = notices.hot_rack_finding(warmer_c, rack, members, since)
            for node in members if latch.raised[place] != before.raised[place] else ():
                node.needs_review = True


# Released names.
Diagnostician = RuleEngine
