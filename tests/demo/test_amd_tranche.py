"""The demo's MI300X nodes, through the real reader, rules, checks and recovery."""

import zipfile

import pytest

from gputui.actions import evidence
from gputui.actions.reset import Reset
from gputui.burnin.control import RunControl
from gputui.burnin.suites import load_suite
from gputui.demo.builds import simulated_node
from gputui.demo.launch import simulated_site
from gputui.demo.scenario import plan_amd_nodes
from gputui.history.warranty import write_bundle
from gputui.monitoring.monitor import Monitor
from gputui.node.amdgpu_backend import AmdgpuBackend
from gputui.ui.app import GputuiApp
from tests.support.screens import shows, type_keys
from tests.support.waiting import eventually


def test_the_fatal_error_resets_every_gpu_and_leaves_its_memory_held(tmp_path):
    plan = plan_amd_nodes(4)[2]
    node, [fault] = simulated_node(plan, tmp_path), plan.faults
    backend = AmdgpuBackend(node.files)
    readers = backend.readers(backend.read_info().gpu_count)
    seen = []
    for since_s in (-1, 1, 6):
        node.advance(fault.at_s + since_s)
        last = [[read() for _ in range(21)][-1] for read in readers]
        seen.append({(gpu.state, gpu.health["memory_held"]) for gpu in last})
    assert seen == [{("ok", False)}, {("resetting", False)}, {("ok", True)}]


@pytest.mark.slow
async def test_a_reboot_recovers_the_faulty_node_while_an_idle_node_passes_its_checks(
    ran, early_faults, tmp_path
):
    with simulated_site(1, amd_nodes=4, replays_after_s=600) as site:
        control, runs = RunControl(site), site.store.runs
        [reset] = await Reset(site, {"mi04": "mi04"}).apply()
        run_id = await control.start(
            await control.propose("mi04", load_suite("quick", site.config))
        )
        monitor = Monitor(site, {name: name for name in ("mi01", "mi02", "mi03")})
        app = GputuiApp(monitor)
        async with app.run_test(size=(80, 24)):
            await eventually(lambda: all(node.jobs and node.live for node in monitor.nodes))
            await shows(app, "1 critical", "2 ok", "fatal hardware error")
            [(collected, _)] = await evidence.collect(site, {"mi03": "mi03"})
            await type_keys(app, "v")
            await shows(app, "Recover mi03", "j requeue the job")
            await type_keys(app, "j", "y")
            await shows(app, "rebooted, and back", "Back in service, on probation")
        await eventually(lambda: not runs.get(run_id).active)
        assert {result.verdict for result in runs.results(run_id)} == {"pass"}
        assert (reset.outcome, collected.detail) == ("reset", "4 of 4 items (SIMULATED)")
        with zipfile.ZipFile(write_bundle(site, "mi03", False, tmp_path).path) as bundle:
            report = bundle.read("report.md").decode()
    assert ("**SIMULATED" in report, "nvidia" in report.lower()) == (True, False)
    assert not ran.exists()
