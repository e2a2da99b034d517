"""The monitor and its collector against a real OpenSSH server."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess

import psutil
import pytest

from gputui.actions.operations import Operations
from gputui.core.model import State
from gputui.monitoring.monitor import Monitor
from tests.support import servers
from tests.support.processes import children_running
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.slow


@pytest.fixture
def watch(cluster, make_site):
    @contextlib.asynccontextmanager
    async def watch(nodes, ssh_config=cluster.ssh_config, **fleet):
        site = make_site(
            fleet={"nodes": nodes, "ssh_config": ssh_config, "interval_s": 0.2, **fleet}
        )
        async with Monitor(site, await site.hosts()).running() as monitor:
            yield monitor

    return watch


async def all_ok(monitor, *names):
    nodes = [monitor.by_name[name] for name in names] or monitor.nodes
    await eventually(lambda: all(node.state is State.OK for node in nodes))


async def problem_of(monitor, name):
    node = monitor.by_name[name]
    await eventually(lambda: node.findings and node.findings[0].rule == "unreachable")
    assert node.state is State.UNKNOWN
    return node.findings[0]


@pytest.fixture
def dead_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


def keygen(*arguments):
    subprocess.run(["ssh-keygen", "-q", *map(str, arguments)], check=True)


async def test_many_nodes_share_one_tunnel_and_pass_max_startups(cluster, watch):
    nodes = [cluster.node(f"behind{n:02}") for n in range(1, 25)]
    for node in nodes:
        node.set(count=1)
    logins = cluster.logins
    async with watch("behind[01-24]") as monitor:
        await all_ok(monitor)
        assert cluster.logins == logins + 24 + 1
    assert "past MaxStartups" not in (cluster.folder / "sshd.log").read_text()
    until(lambda: not nodes[0].processes and not nodes[-1].processes)


@pytest.mark.parametrize("nested", [False, True], ids=["list", "nested"])
async def test_two_hops(cluster, watch, nested):
    cluster.node("n1", ProxyJump="inner" if nested else f"outer,inner:{cluster.port}")
    cluster.host("inner", **({"ProxyJump": "outer"} if nested else {}))
    logins = cluster.logins
    async with watch("n1") as monitor:
        await all_ok(monitor)
        assert cluster.logins == logins + 3


async def test_the_hop_that_failed_is_named(cluster, watch, dead_port):
    cluster.node("n1", ProxyJump="outer,inner")
    cluster.host("outer", Port=dead_port)
    cluster.node("n2", ProxyJump="loop")
    cluster.host("loop", ProxyJump="back")
    cluster.host("back", ProxyJump="loop")
    async with watch("n[1-2]") as monitor:
        assert "jump host outer: connection refused" in (await problem_of(monitor, "n1")).summary
        assert "loop" in (await problem_of(monitor, "n2")).summary


async def test_proxy_command(cluster, watch):
    cluster.node("n1", ProxyCommand=f"ssh -F {cluster.folder}/ssh_config -W %h:%p jump")
    async with watch("n1") as monitor:
        await all_ok(monitor)


async def test_a_key_that_only_ssh_agent_can_use(cluster, watch, tmp_path, monkeypatch):
    cluster.node("n1")
    config = tmp_path / "ssh_config"
    inherited = (cluster.folder / "ssh_config").read_text().replace("  IdentityAgent none\n", "")
    config.write_text(f"SetEnv TEST_NODE=n1\n{inherited}")
    agent_socket = cluster.folder / "agent"
    monkeypatch.setenv("SSH_AUTH_SOCK", str(agent_socket))
    with subprocess.Popen(["ssh-agent", "-D", "-a", agent_socket], stdout=subprocess.PIPE) as agent:
        try:
            until(agent_socket.exists)
            subprocess.run(["ssh-add", "-q", cluster.folder / "client_key"], check=True)
            keygen("-p", "-P", "", "-N", "passphrase", "-f", cluster.folder / "client_key")
            async with watch("n1", config) as monitor:
                await all_ok(monitor)
        finally:
            agent.terminate()
    async with watch("n1", config) as monitor:
        finding = await problem_of(monitor, "n1")
        assert "login refused" in finding.summary
        assert "ssh-add" in finding.action


async def test_certificates_for_the_host_and_the_user(stand_in_library, make_site, tmp_path):
    authority, host_key, user_key = (tmp_path / name for name in ("ca", "host", "user"))
    for key in (authority, host_key, user_key):
        keygen("-t", "ecdsa", "-N", "", "-f", key)
    keygen("-s", authority, "-I", "host", "-h", "-n", "127.0.0.1", f"{host_key}.pub")
    keygen("-s", authority, "-I", "user", "-n", psutil.Process().username(), f"{user_key}.pub")
    extra = f"HostKey {host_key}\nHostCertificate {host_key}-cert.pub\n"
    extra += f"TrustedUserCAKeys {authority}.pub"
    with servers.ssh_cluster(stand_in_library, extra) as cluster:
        cluster.node("n1", IdentityFile=user_key)
        (cluster.folder / "client_key").unlink()
        cluster.known_hosts.write_text(f"@cert-authority * {(tmp_path / 'ca.pub').read_text()}")
        site = make_site(fleet={"nodes": "n1", "ssh_config": cluster.ssh_config})
        async with Monitor(site, await site.hosts()).running() as monitor:
            await all_ok(monitor)


@pytest.mark.parametrize("known_hosts", ["none", "/dev/null", "absent"])
async def test_host_keys_are_verified_whatever_ssh_config_says(cluster, watch, known_hosts):
    path = cluster.folder / known_hosts if known_hosts == "absent" else known_hosts
    node = cluster.node("n1", UserKnownHostsFile=path, StrictHostKeyChecking="no")
    async with watch("n1") as monitor:
        finding = await problem_of(monitor, "n1")
        assert (finding.summary, node.processes) == ("unknown host key", [])
        assert "SHA256:" in finding.action
        await Operations(monitor.site).trust([monitor.nodes[0].problem.offer])
        monitor.refresh()
        await all_ok(monitor)


async def test_a_changed_key_is_told_from_an_unknown_one(cluster, watch, tmp_path):
    cluster.node("n1")
    keygen("-t", "ecdsa", "-N", "", "-f", tmp_path / "other")
    other = (tmp_path / "other.pub").read_text()
    cluster.known_hosts.write_text(f"damaged\n[127.0.0.1]:{cluster.port} {other}")
    async with watch("n1") as monitor:
        finding = await problem_of(monitor, "n1")
        assert "CHANGED" in finding.summary
        assert "ssh-keygen -R" in finding.action
        assert monitor.nodes[0].problem.offer is None


async def test_each_sick_node_costs_that_node_alone(cluster, watch, dead_port):
    cluster.node("well")
    cluster.node("noisy").launch_with(
        before=r"printf 'Welcome \033[1m\377 to [gpu]'; echo oops >&2"
    )
    cluster.node("refusing", Port=dead_port)
    cluster.node("pythonless").launch_with("/no/python3")
    cluster.node("endless").launch_with(before="echo GPUTUI-AGENT-1; exec cat /dev/zero")
    cluster.node("stalled").launch_with(before="echo GPUTUI-AGENT-1; exec cat >/dev/null")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        cluster.node("mute", Port=mute.getsockname()[1])
        async with watch("mute,refusing,pythonless,endless,stalled,well,noisy") as monitor:
            await all_ok(monitor, "well", "noisy")
            assert monitor.by_name["noisy"].login_noise == "Welcome \ufffd to [gpu]"
            for name, summary in {
                "refusing": "no answer (connection refused)",
                "pythonless": "python3 is not on the node",
                "endless": "the node sends output that is not the agent's",
                "mute": "no answer (timed out)",
                "stalled": "the stream stalled",
            }.items():
                assert (await problem_of(monitor, name)).summary == summary
            await all_ok(monitor, "well", "noisy")


async def test_pam_slurm_adopt_is_named(stand_in_library, make_site, tmp_path):
    banner = tmp_path / "banner"
    banner.write_text("Access denied by pam_slurm_adopt: you have no active jobs on this node\n")
    with servers.ssh_cluster(stand_in_library, f"Banner {banner}") as cluster:
        cluster.node("n1", User="nobody")
        site = make_site(fleet={"nodes": "n1", "ssh_config": cluster.ssh_config})
        async with Monitor(site, await site.hosts()).running() as monitor:
            assert "not down" in (await problem_of(monitor, "n1")).action


async def test_an_xid_is_counted_once_across_a_reconnect_and_a_true_repeat_twice(cluster, watch):
    hardware = cluster.node("behind1")
    hardware.log("NVRM: Xid (PCI:0000:10:00): 48, DBE")
    async with watch("behind1") as monitor:
        node = monitor.nodes[0]
        await eventually(lambda: node.state is State.CRITICAL and hardware.holders)
        [sampler] = hardware.holders
        sshd = psutil.Process(int((cluster.folder / "pid").read_text()))
        for connection in sshd.children():  # the tunnel too
            with contextlib.suppress(psutil.NoSuchProcess):  # it went with the tunnel
                connection.kill()
        await eventually(lambda: node.live and hardware.holders - {sampler})
        hardware.log("NVRM: Xid (PCI:0000:10:00): 48, again")
        await eventually(lambda: any("again" in event.message.text for event in node.events))
        assert len(list(node.events)) == 2
    assert len(monitor.site.store.kernel_events(["behind1"], 0, 10)["behind1"]) == 2


async def test_a_stalled_stream_shows_no_stale_value_and_leaves_no_agent(cluster, watch):
    hardware = cluster.node("n1")
    async with watch("n1") as monitor:
        await all_ok(monitor)
        agent = next(p for p in hardware.processes if "gputui-agent" in (p.info["cmdline"] or ()))
        agent.suspend()
        try:
            await eventually(lambda: monitor.nodes[0].state is State.UNKNOWN)
            assert all(value != value for value in monitor.window.gpus.flat)
            await all_ok(monitor)  # by a new agent
        finally:
            agent.resume()
        await eventually(lambda: not agent.is_running() or agent.status() == psutil.STATUS_ZOMBIE)
    await eventually(lambda: not hardware.processes)


async def test_a_collector_that_dies_is_replaced(cluster, watch):
    cluster.node("n1")
    async with watch("n1") as monitor:
        await all_ok(monitor)
        [collector] = children_running(psutil.Process(), "gputui.fleet.collector")
        os.kill(collector.pid, signal.SIGKILL)
        assert "collector" in (await problem_of(monitor, "n1")).summary
        await all_ok(monitor)


async def test_one_operators_pause_frees_the_handles_of_all(cluster, watch):
    hardware = cluster.node("n1")
    async with watch("n1") as first, watch("n1") as second:
        await asyncio.gather(all_ok(first), all_ok(second))
        assert len(hardware.holders) == 2
        await Operations(first.site).pause(["n1"], "reset GPU 3")
        for monitor in (first, second):
            await eventually(lambda m=monitor: "reset GPU 3" in str(m.nodes[0].findings))
        assert not hardware.holders
        opened = hardware.ever_opened_by
        async with watch("n1") as latecomer:
            await latecomer.watch(1)
        assert hardware.ever_opened_by == opened
        await Operations(second.site).unpause(["n1"])
        await asyncio.gather(all_ok(first), all_ok(second))
