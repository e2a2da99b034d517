"""One contract, held against a real Slurm, a real Kubernetes API server and the example script."""

import asyncio
import contextlib
import fcntl
import os

import pytest

from gputui.actions.drain_policy import Overrides
from gputui.actions.operations import Operations
from gputui.actions.site import operator_name
from gputui.core.model import Outcome
from gputui.ui.app import GputuiApp
from tests.fleet.schedulers import kubernetes_cases
from tests.recovery.conftest import rigged
from tests.support import servers
from tests.support.needs import ROOT
from tests.support.screens import lines, shows
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

NODES = [f"node0{n}" for n in range(1, 7)]
PLAIN, FORCE = Overrides(), Overrides(force=True)
AWKWARD = """fan 2 | $(touch x) `id` "{node}" 'ü' -rf \\n 100%s"""


class InSlurm:
    """Each of these three does by hand what others at the site would."""

    def __init__(self, slurm):
        self.slurm = slurm
        self.settings = {"kind": "slurm"}

    def start_job(self, node):
        self.slurm.start_job(node)

    def drain(self, node):
        self.slurm.set(node, "DRAIN", "ticket 7")

    def is_drained(self, node):
        return "drain" in self.slurm.flags(node)

    def hung(self):
        return servers.stopped(self.slurm.daemon("slurmctld"))


class InKubernetes:
    def __init__(self, cluster):
        self.cluster = cluster
        self.settings = cluster.settings | {"kind": "kubernetes", "context": "operator"}

    def start_job(self, node):
        self.cluster.create(kubernetes_cases.pod("train", node, gpus=8))

    def drain(self, node):
        self.cluster.run("cordon", node)

    def is_drained(self, node):
        return self.cluster.run("get", "node", node, "-o=jsonpath={.spec.unschedulable}") == "true"

    def hung(self):
        return servers.stopped(self.cluster.daemon("kube-apiserver"))


class InTheExampleScript:
    def __init__(self, folder):
        self.folder = folder
        (folder / "drained").mkdir(parents=True)
        (folder / "nodes").write_text("".join(f"{node} 8\n" for node in NODES))
        (folder / "jobs").touch()
        self.settings = {
            f"{action}_command": [str(ROOT / "fixtures/site-scheduler.sh"), str(folder), action]
            for action in ("nodes", "jobs", "drain", "undrain", "rights")
        }

    def start_job(self, node):
        (self.folder / "jobs").write_text(f"17 someone {node} train\n")

    def drain(self, node):
        (self.folder / "drained" / node).write_text("ticket 7\n")

    def is_drained(self, node):
        return (self.folder / "drained" / node).exists()

    @contextlib.contextmanager
    def hung(self):
        folder = os.open(self.folder, os.O_RDONLY)
        fcntl.flock(folder, fcntl.LOCK_EX)
        try:
            yield
        finally:
            os.close(folder)


async def outcome(operation):
    [result] = await operation
    return result.outcome


async def lists_drains_and_undrains(world, site):
    scheduler, operations = site.scheduler, Operations(site)
    await scheduler.check_rights()
    world.start_job("node01")
    world.drain("node02")
    assert list(await site.hosts()) == NODES

    assert await outcome(operations.drain({"node01": AWKWARD}, PLAIN)) == Outcome.DRAINED
    nodes, [job] = await scheduler.nodes(), await scheduler.jobs()
    assert [node.label for node in nodes.values()] == ["draining", "drained", *["idle"] * 4]
    assert nodes["node01"].reason == f"gputui: {AWKWARD} ({operator_name()})"
    assert (nodes["node03"].gpus, nodes["node03"].reason) == (8, None)
    assert (job.name, job.nodes, world.is_drained("node01")) == ("train", ("node01",), True)

    results = await operations.drain(dict.fromkeys(["node01", "node02", "all"], "x"), PLAIN)
    assert [result.outcome for result in results] == ["unchanged", "refused", "refused"]
    assert await outcome(operations.undrain(["node02"], PLAIN)) == Outcome.REFUSED
    assert await outcome(operations.drain({"node02": "ours now"}, FORCE)) == Outcome.DRAINED

    results = await operations.undrain(["node01", "node02"], PLAIN)
    assert [result.outcome for result in results] == [Outcome.UNDRAINED] * 2
    assert not world.is_drained("node01")
    assert not world.is_drained("node02")


async def survives_a_hang(world, fleet):
    """It hangs between the guards' read and the write, with the screen open."""
    scheduler, app = fleet.site.scheduler, GputuiApp(fleet)
    drain, patience = scheduler.drain, scheduler.runner.timeout_s

    def column_says(word):
        return any("node06" in line and f" {word} " in line for line in lines(app))

    await fleet.run_for(1)
    async with app.run_test(size=(100, 24)):
        await eventually(lambda: column_says("idle"))
        with contextlib.ExitStack() as hang:

            async def hang_and_drain(*arguments):
                hang.enter_context(world.hung())
                scheduler.runner.timeout_s = 0.3
                await drain(*arguments)

            scheduler.drain = hang_and_drain
            [result] = await Operations(fleet.site).drain({"node03": "fan"}, PLAIN)
            assert (result.outcome, "may still take effect" in result.detail) == (
                Outcome.UNKNOWN,
                True,
            )
            fleet.refresh()
            await eventually(lambda: not column_says("idle"))
            await fleet.run_for(1)
            await shows(app, "did not answer")
            assert all(node.scheduled is None and not node.jobs for node in fleet.nodes)
        scheduler.runner.timeout_s = patience
        fleet.refresh()
        await eventually(lambda: column_says("idle"))


async def keeps_the_contract(world, make_fleet):
    fleet = make_fleet(",".join(NODES), scheduler=world.settings)
    await lists_drains_and_undrains(world, fleet.site)
    await survives_a_hang(world, fleet)
    audit = [(e.action, e.node, e.outcome) for e in fleet.site.store.audit(None, 100)]
    assert ("drain", "node01", "drained") in audit
    assert ("drain", "node03", "unknown") in audit


async def test_slurm(slurm, make_fleet):
    await keeps_the_contract(InSlurm(slurm), make_fleet)


async def test_a_sites_own_script(tmp_path, make_fleet):
    await keeps_the_contract(InTheExampleScript(tmp_path / "cluster"), make_fleet)


@pytest.mark.timeout(600)
def test_kubernetes(make_fleet, make_site, invoke, subtests, stand_in_library, tmp_path):
    """One test holds all that needs the API server, so that only one worker starts it."""
    with servers.kubernetes_cluster() as cluster:
        world = InKubernetes(cluster)
        with subtests.test("the contract"):
            asyncio.run(keeps_the_contract(world, make_fleet))
        for case in kubernetes_cases.CASES:
            with subtests.test(case.__name__):
                asyncio.run(case(cluster, make_fleet(",".join(NODES), scheduler=world.settings)))
        with subtests.test("the commands"):
            kubernetes_cases.evicts_by_command(cluster, invoke)
        with (
            subtests.test("a recovery"),
            servers.ssh_cluster(stand_in_library) as nodes,
            rigged(nodes, None, make_site(), tmp_path) as rig,
        ):
            kubernetes_cases.recovers_a_node(cluster, rig, invoke)
