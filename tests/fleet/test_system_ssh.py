"""The system's ssh as the transport, against a real OpenSSH server."""

import asyncio
import contextlib
import socket
import subprocess
import sys

import psutil
import pytest

from gputui.core.model import State
from gputui.fleet.keyscan import scan_host_keys
from gputui.monitoring.monitor import Monitor
from tests.support import servers
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.slow

LAX = {"StrictHostKeyChecking": "no", "BatchMode": "no"}


@pytest.fixture
def problems_of(make_site):
    def problems_of(cluster, *names, transport="ssh"):
        site = make_site(fleet={"ssh_config": cluster.ssh_config, "transport": transport})
        return asyncio.run(scan_host_keys({name: name for name in names}, site.ssh))

    return problems_of


@pytest.fixture
def flags(cluster):
    return "-F", cluster.ssh_config, "--transport", "ssh"


@contextlib.contextmanager
def master(cluster, host, *options):
    path = cluster.folder / f"cm-{host}"
    cluster.host(host, ControlPath=path)
    with subprocess.Popen(["ssh", "-F", cluster.ssh_config, *options, "-NM", host]) as ssh:
        try:
            until(path.exists)
            yield
        finally:
            ssh.terminate()


def test_both_transports_give_the_same_causes_and_mends(cluster, problems_of, tmp_path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", tmp_path / "k"], check=True)
    name, key = cluster.known_hosts.read_text().split(" ", 1)
    (tmp_path / "changed").write_text(f"{name} {(tmp_path / 'k.pub').read_text()}")
    (tmp_path / "revoked").write_text(f"@revoked {name} {key}")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        cluster.host("off", Port=unheard.getsockname()[1])
        cluster.host("stranger", User="nobody")
        cluster.host("new", UserKnownHostsFile="none", **LAX)
        cluster.host("changed", UserKnownHostsFile=tmp_path / "changed", **LAX)
        cluster.host("revoked", UserKnownHostsFile=tmp_path / "revoked")
        cluster.host("far", ProxyJump=f"jump,inner:{cluster.port}")
        causes = {
            "far": None,
            "off": "connection refused",
            "stranger": "login refused for nobody",
            "new": "unknown host key",
            "changed": "the host key has CHANGED",
            "revoked": "the host key is revoked, or its certificate is not valid",
        }
        for hop in ("off", "stranger", "new"):
            cluster.host(f"past-{hop}", ProxyJump=hop)
            causes[f"past-{hop}"] = f"jump host {hop}: {causes[hop]}"
        found = problems_of(cluster, *causes)
        assert {name: problem and problem.cause for name, problem in found.items()} == causes
        assert found == problems_of(cluster, *causes, transport="asyncssh")

        cluster.host("off", ProxyJump="jump")
        cluster.host("helped", ProxyCommand="sh -c 'echo token expired >&2'")
        cluster.host("loop", ProxyJump="back")
        cluster.host("back", ProxyJump="loop")
        assert [p.cause for p in problems_of(cluster, "off", "helped", "loop").values()] == [
            "administratively prohibited: open failed",
            "ProxyCommand failed: token expired",
            "ProxyJump forms a loop",
        ]


def test_a_crowd_passes_max_startups_and_spares_a_jump_host_that_refuses(cluster, problems_of):
    crowd, log = [f"behind{n}" for n in range(12)], cluster.folder / "sshd.log"
    assert set(problems_of(cluster, *crowd).values()) == {None}
    assert "past MaxStartups" not in log.read_text()
    cluster.host("jump", User="nobody")
    [problem] = set(problems_of(cluster, *crowd).values())
    assert problem.cause == "jump host jump: login refused for nobody"
    assert 0 < log.read_text().count("User nobody") < 3


def test_trust_and_collect_forward_nothing_and_start_no_master(
    cluster, invoke, flags, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "100% mine"))
    generous = {
        "UserKnownHostsFile": "none",
        "ForwardAgent": cluster.folder / "agent",
        "LocalForward": f"{cluster.folder}/left-%n 127.0.0.1:{cluster.port}",
        "ControlMaster": "auto",
        "ControlPath": cluster.folder / "left-master-%n",
        "ControlPersist": 5,
        "PermitLocalCommand": "yes",
        "LocalCommand": f"touch {cluster.folder}/left-local",
    }
    cluster.host("jump", HostKeyAlias="jump", **generous)
    node = cluster.node("behind1", **generous)
    node.launch_with(before=f'echo "agent=$SSH_AUTH_SOCK" > {tmp_path}/seen')
    with socket.socket(socket.AF_UNIX) as agent:
        agent.bind(str(cluster.folder / "agent"))
        trusted = invoke("trust", "behind1", "--yes", *flags)
        assert (trusted.code, trusted.err.count("SHA256:")) == (0, 2), trusted.out
        assert "nvidia-bug-report.sh is not installed" in invoke("collect", "behind1", *flags).out
    assert (tmp_path / "seen").read_text() == "agent=\n"
    assert not list(cluster.folder.glob("left-*"))


def test_a_login_that_only_a_control_master_makes_possible(cluster, invoke, make_site):
    cluster.node("behind1").set(count=1)
    cluster.host("jump", User="nobody")  # only the operator's own ssh knows better
    fleet = {"ssh_config": cluster.ssh_config, "transport": "ssh", "interval_s": 0.2}

    async def watch():
        async with Monitor(make_site(fleet=fleet), {"behind1": "behind1"}).running() as monitor:
            [node] = monitor.nodes
            await eventually(lambda: node.state is State.OK)
            by_hand.close()
            await eventually(lambda: node.problem and node.problem.stage == "login")
            assert not node.live

    with contextlib.ExitStack() as by_hand:
        by_hand.enter_context(master(cluster, "jump", "-l", psutil.Process().username()))
        doctor = "doctor", "-w", "behind1", "-F", cluster.ssh_config, "--json"
        steps = {step["link"]: step for step in invoke(*doctor).json["steps"]}
        assert steps["ssh"]["verdict"] == "ok"
        assert steps["transport"]["detail"].endswith("needs your ControlMaster to jump")
        ran = invoke(*doctor, "--transport", "asyncssh")
        [advice] = [step for step in ran.json["steps"] if step["link"] == "transport"]
        assert "through your ControlMaster" in advice["detail"]
        assert "--transport ssh" in advice["mend"]
        asyncio.run(watch())


def test_a_check_runs_its_steps_through_a_master_to_the_node(cluster, invoke, flags, tmp_path):
    cluster.node("n1", User="nobody").set(count=1)
    (tmp_path / "site.toml").write_text(
        f'[checks]\nwork_dir = "{tmp_path}"\n[scheduler]\nkind = "none"\n'
    )
    with master(cluster, "n1", "-l", psutil.Process().username()):
        ran = invoke("check", "inventory", "-w", "n1", "--json", *flags)
    [result] = ran.json["results"]
    assert result["verdict"] in ("pass", "fail"), result
    assert result["metrics"]


def test_doctor_names_a_server_that_takes_no_key(stand_in_library, invoke):
    extra = "GSSAPIAuthentication yes\nMatch User nobody\nAuthenticationMethods gssapi-with-mic"
    with servers.ssh_cluster(stand_in_library, extra) as cluster:
        cluster.host("realm", User="nobody", GSSAPIAuthentication="no")
        cluster.host("keyless", User="daemon")
        ran = invoke("doctor", "-w", "realm,keyless", "-F", cluster.ssh_config, "--json")
    [advice] = [step for step in ran.json["steps"] if step["link"] == "transport"]
    assert advice["nodes"] == "realm"
    assert advice["detail"].endswith("the server asks for gssapi-with-mic")
    assert "kinit" in advice["mend"]


def test_kill_9_leaves_no_ssh_and_no_helper(cluster, flags):
    # Neither would end by itself: the node does not read its stdin, and nor does the helper.
    node = cluster.node("behind1")
    node.launch_with(before="while echo; do sleep 0.2; done; exit")
    cluster.host("stuck", ProxyCommand="sleep 600")
    command = [sys.executable, "-m", "gputui", "collect", "behind1,stuck", *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as gputui:

        def all_started():
            with contextlib.suppress(psutil.Error):
                ours = psutil.Process(gputui.pid).children(recursive=True)
                lines = [process.cmdline() for process in ours]
                stuck = ["sleep", "600"] in lines
                return stuck and any("-W" in line for line in lines) and ours

        ours = until(all_started)
        gputui.kill()

    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    until(lambda: not any(map(runs, ours)), deadline_s=8)  # before ssh's own ConnectTimeout
