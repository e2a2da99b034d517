"""The demo's recoveries: the real chain and screens, against simulated nodes."""

import pytest

from gputui.actions.node_call import call_node
from gputui.actions.reset_policy import Answer
from gputui.demo.launch import simulated_site
from gputui.demo.scenario import plan_fleet
from gputui.monitoring import fleet_status
from gputui.monitoring.monitor import Monitor
from gputui.ui.app import GputuiApp
from tests.support.screens import cursor, shows, type_keys
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def test_the_lost_gpu_is_there_from_the_start():
    [fault] = plan_fleet(48)[22].faults
    assert (fault.kind, fault.at_s) == ("off-the-bus", 0)


async def test_a_reboot_and_a_reset_return_their_nodes_and_a_third_needs_repair(ran, early_faults):
    names = ("gpu019", "gpu023", "gpu038")
    with simulated_site(48) as site:
        monitor = Monitor(site, {name: name for name in names})
        app = GputuiApp(monitor)
        async with app.run_test(size=(80, 24)):
            await eventually(lambda: all(n.jobs and n.live and n.findings for n in monitor.nodes))
            await shows(app, "2 critical", "1 warning", "v recover")
            await type_keys(app, "ctrl+a", "v")
            await shows(app, "Recover 3 nodes", "j requeue the jobs")
            await type_keys(app, "j", "y")
            await shows(app, "1 needs repair", "SIMULATED")
            await type_keys(app, "end")
            await shows(app, "gputui history warranty gpu038", "Press r to send it to repair")
            await shows(app, "2 recovered")
            await type_keys(app, "g")
            await shows(
                app, "GPU 0 reset", "passed after-recovery", "Back in service, on probation"
            )
            await type_keys(app, "down")
            await shows(app, "rebooted, and back", "Back in service, on probation")
            await type_keys(app, "escape", "g")
            await shows(app, "2 ok", "on probation for")
            assert cursor(app) == "gpu038"
            recovery = fleet_status.node_json(monitor.by_name["gpu038"], monitor.window, 0)
            assert recovery["recovery"]["state"] == "needs-repair"
            await type_keys(app, "3")
            await shows(app, "recovery finished")
        acts = [(entry.node, entry.action) for entry in site.store.audit(None, 200)]
        assert [act for act in acts if act[1] == "reboot"] == [("gpu023", "reboot")]
        assert "requeue" in {action for _, action in acts}
        request = {"op": "reset", "argv": ["sudo", "0"], "within_s": 5}
        assert (await call_node(site, "gpu043", request, Answer, 60)).output == "SIMULATED"
        assert not site.config.recovery.reboot_command
    assert not ran.exists()
