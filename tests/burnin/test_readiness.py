"""What the pre-flight concludes from the nodes' answers."""

import subprocess

import pytest

from gputui.burnin import readiness
from gputui.burnin.check import Probe
from gputui.burnin.readiness import Answers, described, problems
from gputui.burnin.suites import estimate, load_suite, single_check
from gputui.core.check_results import Execution, Hardware
from gputui.core.config import CheckSettings, Config
from gputui.core.telemetry import GpuIdentity

SHARED = Config(checks=CheckSettings(shared_dir="/shared"))
TOOLS = frozenset({"dcgmi", "all_reduce_perf"})


def node(gpus=8, **changes):
    hardware = Hardware("ok", gpus=(GpuIdentity(model="H100"),) * gpus)
    fields = {"torch": "2.13", "cuda_devices": ("H100",) * gpus, "programs": TOOLS}
    return Probe(hardware=hardware, **fields | changes)


def stopped(answers, config=SHARED, suite=None):
    found = problems(suite or load_suite("acceptance", config), answers, config)
    return {(step, *each.nodes) for each in found if each.stops for step in each.steps}


def test_nodes_that_have_everything_get_one_line():
    suite = load_suite("acceptance", SHARED)
    found = problems(suite, Answers({"a": node(), "b": node()}), SHARED)
    assert described(suite, found) == [("Pre-flight: nothing was found that stops a step.", False)]


@pytest.mark.parametrize(
    ("answers", "config", "expected"),
    [
        (Answers({"a": node(), "b": node(programs=frozenset())}), SHARED, {("dcgm", "b")}),
        (Answers({"a": node(), "b": node()}), Config(), {("storage", "a", "b")}),
        (
            Answers({"a": node(), "b": node()}, without_shared_dir=["a"]),
            SHARED,
            {("storage", "a"), ("coldstart", "a"), ("reshard", "a")},
        ),
        (Answers({"a": node(gpus=1)}), SHARED, {("nccl", "a"), ("elastic", "a")}),
        (Answers({"a": node(), "b": node()}, slow=["c"]), SHARED, set()),
    ],
)
def test_it_names_only_the_steps_and_nodes_that_lack_something(answers, config, expected):
    assert stopped(answers, config) == expected


def test_a_node_with_no_torch_also_leaves_its_partner_alone():
    found = stopped(Answers({"a": node(), "b": node(torch=None)}))
    assert {("stress", "b"), ("storage", "b"), ("nccl", "a")} <= found
    assert found.isdisjoint({("inventory", "b"), ("dcgm", "b"), ("stress", "a")})


def test_more_ranks_than_gpus_cannot_reshard():
    suite = single_check("reshard", {"save_world": "17"}, SHARED)
    assert stopped(Answers({"a": node(), "b": node()}), suite=suite) == {("reshard", "a", "b")}


@pytest.mark.parametrize(("has_cuda", "expected"), [(True, set()), (False, {("stress", "a")})])
def test_a_busy_node_is_judged_by_how_its_torch_was_built(has_cuda, expected):
    record, answers = {"torch": "2.13", "torch_has_cuda": has_cuda}, Answers()
    ran = Execution(ended="exited", status=0, records=[record], hardware=node().hardware)
    readiness._note(answers, "a", ran, in_use=True)
    assert stopped(answers, suite=single_check("stress", {}, SHARED)) == expected


def test_the_name_of_shared_dir_stays_a_name(tmp_path):
    folder = tmp_path / "a b; $(exit)"

    def lacks():
        argv = readiness._command(None, str(folder)).argv
        return "lacks shared_dir" in subprocess.check_output(argv, text=True)

    assert lacks()
    folder.mkdir()
    assert not lacks()


def test_an_estimate_keeps_its_minutes():
    assert list(map(estimate, (45, 100, 3590, 10_400))) == ["45s", "2m", "1h 00m", "2h 53m"]
