"""The keys that requeue, reset and reboot, against a real Slurm and sshd."""

from gputui.ui.app import GputuiApp
from tests.support.screens import shows
from tests.support.waiting import eventually


async def test_a_node_is_emptied_reset_and_rebooted_and_quitting_does_not_wait_for_its_boot(
    slurm, cluster, make_fleet
):
    cluster.node("node03")
    job = slurm.start_job("node03", name="[b]llm")
    slurm.set("node03", "DRAIN", "gputui: Xid 95 (ada)")
    fleet = make_fleet(
        "node[01-06]",
        scheduler={"kind": "slurm"},
        fleet={"ssh_config": cluster.ssh_config},
        recovery={"reboot_command": ["true"], "reset_command": ["true"]},
    )
    fleet["node03"].set_health(2, recovery="reset")
    await fleet.run_for(1)
    app = GputuiApp(fleet)
    async with app.run_test(size=(80, 24), notifications=True) as pilot:
        await shows(app, "draining")
        await pilot.press("slash", *"node03", "enter", "B")
        await shows(app, "Reboot node03?", f"job {job} of", "is running there")
        await pilot.press("n", "Q")
        await shows(app, f"Requeue job {job}?", "“[b]llm”", "5 idle ones", "not known")
        await pilot.press("y")
        await shows(app, f"{job} requeued")
        await eventually(lambda: slurm.flags("node03") == {"idle", "drain"})
        await pilot.press("Z")
        await shows(app, "Reset GPU 2 of node03?")
        await pilot.press("a")
        await shows(app, "Reset every GPU of node03?")
        await pilot.press("y")
        await shows(app, "node03 reset")
        await pilot.press("B")
        await shows(app, "Runs `true NODE`")
        await pilot.press("y")
        await shows(app, "node03 started")
        await pilot.press("q")
        await eventually(lambda: app.return_code is not None)
    assert fleet.site.store.audit(["node03"], 1)[0].outcome == "started"
