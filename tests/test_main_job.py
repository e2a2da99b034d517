"""The whole path in a real terminal: OpenSSH and a jump host, pynvml over the stand-in, Slurm."""

import psutil
import pytest

from tests.support.processes import children_running
from tests.support.tmux import Tmux
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def tmux(cluster):
    tmux = Tmux(cluster.folder / "tmux")
    yield tmux
    tmux.run("kill-server")


def gone(*processes):
    return not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


def test_see_the_sick_node_drain_it_and_bring_it_back(cluster, slurm, tmux, gputui):
    nodes = {f"node0{n}": cluster.node(f"node0{n}", ProxyJump="jump") for n in range(1, 7)}
    ui = tmux.start("-F", cluster.ssh_config)
    tmux.shows("6 ok")

    nodes["node05"].set(3, temperature=91, reasons=0x20, clock=1110)
    tmux.shows("❯ ▲ node05")
    tmux.press("d")
    tmux.shows("Leaves 5 of 6 nodes")
    tmux.press("y")
    tmux.shows("node05 drained")
    assert slurm.reasons()["node05"].startswith(
        "gputui: GPU 3 at 91 °C, peers 62: thermal slowdown"
    )

    tmux.press("u")
    tmux.shows("Undrain node05?")
    tmux.press("y")
    tmux.shows("node05 undrained")
    assert slurm.reasons() == {}

    tmux.press("q")
    until(lambda: gone(ui) and not any(node.processes for node in nodes.values()))
    assert [e["outcome"] for e in gputui("audit", "--json").json["entries"]] == [
        "drained",
        "undrained",
    ]


def test_a_shell_opens_on_the_node_and_a_pause_is_obeyed_meanwhile(cluster, slurm, tmux, gputui):
    node = cluster.node("node01")
    tmux.start("-F", cluster.ssh_config, "-w", "node01")
    tmux.shows("1 ok")
    tmux.press("s")
    until(
        lambda: (
            "1 ok" not in tmux.run("capture-pane", "-p") and tmux.run("capture-pane", "-p").strip()
        )
    )
    tmux.press("echo on-$TEST_NODE", "Enter")
    tmux.shows("on-node01")
    gputui("pause", "node01", "--yes")
    until(lambda: not node.holders)
    assert "GPUS" not in tmux.run("capture-pane", "-p")
    tmux.press("exit", "Enter")
    tmux.shows("paused by")


@pytest.mark.parametrize("hangup", ["", "trap '' HUP;"], ids=["signalled", "ignored"])
def test_a_dropped_login_leaves_no_process_and_loses_no_fault(
    cluster, slurm, tmux, make_site, hangup
):
    node, site = cluster.node("node01"), make_site()
    wrapper = ("sh", "-c", f'{hangup} exec "$@"', "sh")
    ui = tmux.start(
        "-F", cluster.ssh_config, "-w", "node01", "--db", site.database_path, wrapper=wrapper
    )
    tmux.shows("1 ok")
    node.log("NVRM: Xid (PCI:0000:10:00): 48, DBE")
    tmux.shows("Xid 48")
    stored = until(lambda: site.store.open_severities(0))
    ours = [ui, *ui.children()]
    tmux.run("kill-server")
    until(lambda: gone(*ours) and not node.processes)
    assert site.store.open_severities(0) == stored


def test_the_demo_says_that_it_is_simulated_and_touches_no_real_scheduler(slurm, tmux, tmp_path):
    ui = tmux.start("demo", "--size", 12)
    tmux.shows("SIMULATED")
    tmux.shows("❯ ✖")
    tmux.press("d", "y")
    tmux.shows("drained")
    ours = [ui, *ui.children()]
    tmux.press("q")
    until(lambda: gone(*ours))
    assert slurm.reasons() == {}
    assert not (tmp_path / "data/gputui/gputui.db").exists()


@pytest.mark.timeout(600)
def test_b_burns_a_tranche_in_with_real_torch_and_a_kill_loses_nothing(
    cluster, slurm, tmux, gputui, tmp_path, warm_python
):
    nodes = [cluster.node(f"node0{n}") for n in (1, 2, 3)]
    for node in nodes:
        node.launch_with(driver=False)
    (tmp_path / "site.toml").write_text(
        f'[fleet]\nnodes = "node[01-03]"\nssh_config = "{cluster.ssh_config}"\n'
        f'check_python = "{warm_python}"\n'
        f'[checks]\nwork_dir = "{tmp_path}/work"\nenv = {{ GLOO_SOCKET_IFNAME = "lo" }}\n'
        '[[tranches]]\nname = "spring"\nnodes = "node[01-03]"'
    )
    ui = tmux.start()
    tmux.shows("3 nodes")
    tmux.press("3")
    tmux.shows("spring")
    tmux.press("b")
    tmux.shows("known-loss")
    tmux.press("y")
    [run] = until(lambda: children_running(ui, "gputui.burnin.process"))
    try:
        until(lambda: list(tmp_path.glob("work/*/*/1-nccl-*")), deadline_s=300)
    finally:
        run.kill()
    tmux.shows("interrupted")
    tmux.press("q")
    before = gputui("burnin", "show", 1, "--json").json
    assert len(slurm.reasons()) == 3

    after = gputui("burnin", "resume", 1, "--wait", "--json")
    assert (after.code, len(after.json["results"])) == (0, 15), after.out
    assert after.json["results"][:9] == before["results"]
    assert {result["device"] for result in after.json["results"]} == {"cpu"}
    assert gputui("burnin", "report", 1, "-o", tmp_path).code == 0
    assert {path.suffix for path in tmp_path.glob("burnin-1.*")} == {".md", ".csv", ".xml", ".html"}
    gputui("burnin", "release", 1, "--yes")
    assert slurm.reasons() == {}
    until(lambda: not any(node.processes for node in nodes))
