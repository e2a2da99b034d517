"""gputui logs in where the real ssh does with the same config, and nowhere else."""

import asyncio
import contextlib
import getpass
import hmac
import os
import subprocess
from types import SimpleNamespace

import asyncssh
import pytest

from gputui.fleet.messages import SshSettings
from gputui.fleet.problems import LinkError, login_problem
from gputui.fleet.ssh import config, connector, host_keys
from gputui.fleet.transport import transport_for
from tests.support import servers
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def keygen(*arguments):
    subprocess.run(["ssh-keygen", "-q", *map(str, arguments)], check=True, capture_output=True)


def certify(folder, key, validity="+1h"):
    keygen("-s", folder / "ca", "-I", "me", "-n", getpass.getuser(), "-V", validity, f"{key}.pub")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It also has a short RSA host key, takes certificates, and allows three tries."""
    keys = tmp_path_factory.mktemp("keys")
    for name in ("ca", "certified", "renewed", "held", *(f"other{n}" for n in range(7))):
        keygen("-t", "ed25519", "-N", "", "-f", keys / name)
    keygen("-t", "rsa", "-b", 1024, "-N", "", "-f", keys / "rsa")
    extra = f"HostKey {keys}/rsa\nTrustedUserCAKeys {keys}/ca.pub\nMaxAuthTries 3\n"
    with servers.ssh_cluster(None, f"{extra}Ciphers aes128-ctr,aes256-gcm@openssh.com") as cluster:
        folder = cluster.folder
        with (folder / "client_key.pub").open("a") as authorized:
            authorized.write((keys / "rsa.pub").read_text() + (keys / "held.pub").read_text())
        name = f"[127.0.0.1]:{cluster.port}"
        host_key, rsa = (folder / "host_key.pub").read_text(), (keys / "rsa.pub").read_text()
        other = (keys / "ca.pub").read_text()
        for file, text in {
            "rsa_known": f"{name} {rsa}",
            "network": f"127.0.0.0/8 {host_key}",
            "hashed": f"elsewhere {host_key}{name} {host_key}",
            "hashed_rsa": f"elsewhere {host_key}{name} {rsa}",
            "hashed_elsewhere": f"elsewhere {host_key}",
            "hashed_portless": f"127.0.0.1 {host_key}",
            "hashed_changed": f"127.0.0.1 {host_key}{name} {other}",
        }.items():
            (keys / file).write_text(text)
            if "hashed" in file:
                keygen("-H", "-f", keys / file)
        keygen("-k", "-f", keys / "krl", folder / "host_key.pub")
        keygen("-k", "-f", keys / "other_krl", keys / "ca.pub")
        (keys / "open").write_bytes((folder / "client_key").read_bytes())
        (keys / "open").chmod(0o644)
        certify(keys, keys / "certified")
        (keys / "certified-cert.pub").rename(keys / "certificate")
        with subprocess.Popen(
            ["ssh-agent", "-D", "-a", folder / "agent"], stdout=subprocess.PIPE
        ) as agent:
            try:
                until((folder / "agent").exists)
                held = [*sorted(keys.glob("other?")), keys / "certified", keys / "held"]
                environment = os.environ | {"SSH_AUTH_SOCK": str(folder / "agent")}
                subprocess.run(["ssh-add", "-q", *held], check=True, env=environment)
                for key in held:
                    key.unlink()
                yield SimpleNamespace(cluster=cluster, folder=folder, keys=keys)
            finally:
                agent.terminate()


@pytest.fixture
def configure(server, tmp_path):
    def configure(options, transport="auto"):
        text = options.replace(";", "\n").format(k=server.keys, f=server.folder)
        lines = (server.folder / "ssh_config").read_text().splitlines()
        inherited = [line for line in lines if "IdentityFile" not in line or "Identity" not in text]
        (tmp_path / "ssh_config").write_text("\n".join([text, *inherited]))
        return SshSettings(str(tmp_path / "ssh_config"), str(tmp_path / "own"), transport)

    return configure


def ssh_logs_in(settings):
    command = ["ssh", "-n", "-F", settings.config_file, "n1", "true"]
    return subprocess.run(command, capture_output=True).returncode == 0


async def problem_with(transport, host="n1"):
    try:
        await transport.visit(host)
    except LinkError as error:
        return error.problem.cause


AGENT = "IdentityAgent {f}/agent;IdentitiesOnly no"
RSA_HOST = "UserKnownHostsFile {k}/rsa_known"
COMMAND = "UserKnownHostsFile none;KnownHostsCommand /bin/cat"
SLOW_PROXY = "ProxyCommand sh -c 'sleep 1.5 && exec ssh -F {f}/ssh_config -W %h:%p jump'"
BUILT_IN, SYSTEM = "the built-in client", "the system's ssh"


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ("RevokedHostKeys {f}/host_key.pub", "revoked"),
        ("RevokedHostKeys {k}/ca.pub", BUILT_IN),
        ("RevokedHostKeys {k}/krl", "revoked"),
        ("RevokedHostKeys {k}/other_krl", SYSTEM),
        ("RevokedHostKeys {k}/absent", "RevokedHostKeys file cannot be read"),
        ("Host n1;ProxyJump jump;Host jump;RevokedHostKeys {k}/krl", "jump: the host key is rev"),
        ("Host n1;ProxyJump jump;Host jump;RevokedHostKeys {k}/other_krl", SYSTEM),
        (COMMAND + " {f}/known_hosts", SYSTEM),
        (COMMAND + " /dev/null", "unknown host key"),
        ("UserKnownHostsFile {k}/network", "unknown host key"),
        (AGENT + ";CertificateFile {k}/certificate", BUILT_IN),
        (AGENT + ";IdentityFile {k}/held", BUILT_IN),
        (AGENT, "login refused"),
        ("IdentityFile {k}/open", "login refused"),
        ("IdentityFile {k}/rsa", BUILT_IN),
        ("IdentityFile {k}/rsa;RequiredRSASize 2048", "login refused"),
        (RSA_HOST + ";RequiredRSASize 2048", "fewer than 2048 bits"),
        (RSA_HOST + ";HostKeyAlgorithms ssh-ed25519", "CHANGED"),
        ("PubkeyAcceptedAlgorithms rsa-sha2-512", "login refused"),
        ("PubkeyAuthentication no", "login refused"),
        ("PreferredAuthentications gssapi-with-mic", "login refused"),
        ("Ciphers aes128-ctr", BUILT_IN),
        ("Ciphers aes192-ctr", "no algorithm in common"),
        ("Ciphers aes128-ctr;MACs hmac-md5", "no algorithm in common"),
        ("AddressFamily inet6", ""),
        ("BindAddress 127.0.0.1", BUILT_IN),
        ("BindAddress ::1", ""),
        ("ConnectTimeout 1;" + SLOW_PROXY, "timed out"),
        (SLOW_PROXY, BUILT_IN),
        ("UserKnownHostsFile {k}/hashed", BUILT_IN),
        ("UserKnownHostsFile {k}/hashed_rsa", BUILT_IN),
        ("UserKnownHostsFile {k}/hashed_portless", BUILT_IN),
        ("UserKnownHostsFile {k}/hashed_elsewhere", "unknown host key"),
        ("UserKnownHostsFile {k}/hashed_changed", "CHANGED"),
        ("UserKnownHostsFile {k}/hashed;RevokedHostKeys {f}/host_key.pub", "revoked"),
    ],
)
async def test_the_same_config_gives_the_same_outcome(configure, monkeypatch, options, outcome):
    if options == SLOW_PROXY:  # it is not held to the time of a plain connection
        monkeypatch.setattr(connector, "CONNECT_WITHIN_S", 1)
    settings = configure(options)
    with contextlib.closing(transport_for(settings)) as transport:
        by_hand, cause = await asyncio.gather(
            asyncio.to_thread(ssh_logs_in, settings), problem_with(transport)
        )
    assert by_hand == (cause is None) == (outcome in (BUILT_IN, SYSTEM)), cause
    assert outcome in (cause or (SYSTEM if transport.reasons else BUILT_IN))


@pytest.mark.parametrize("validity", ["-1h:+1h", "-2h:-1h"])
async def test_a_host_certificate_gives_the_same_outcome(tmp_path, validity):
    for name in ("ca", "other", "host"):
        keygen("-t", "ecdsa", "-N", "", "-f", tmp_path / name)
    keygen("-s", tmp_path / "ca", "-hI", "h", "-n", "127.0.0.1", "-V", validity, tmp_path / "host")
    ca, other, key, certificate = (
        (tmp_path / f"{name}.pub").read_text() for name in ("ca", "other", "host", "host-cert")
    )
    extra = f"HostKey {tmp_path}/host\nHostCertificate {tmp_path}/host-cert.pub"
    with servers.ssh_cluster(None, extra) as cluster:
        listed, trusted = f"[127.0.0.1]:{cluster.port} {key}", f"@cert-authority * {ca}"
        for known, revoked, logs_in in [
            (trusted, "", validity == "-1h:+1h"),
            (trusted + listed, "", True),
            (f"@cert-authority * {other}{listed}", "", True),
            (listed, other, True),
            (listed, ca, False),
            (f"{trusted}@revoked * {certificate}", "", False),
        ]:
            cluster.known_hosts.write_text(known)
            (tmp_path / "revoked").write_text(revoked)
            cluster.host("n1", RevokedHostKeys=tmp_path / "revoked")
            settings = SshSettings(str(cluster.ssh_config), str(tmp_path / "own"), "asyncssh")
            with contextlib.closing(transport_for(settings)) as transport:
                cause = await problem_with(transport)
            assert ssh_logs_in(settings) == (cause is None) == logs_in, known
            assert logs_in or "revoked" in cause


async def test_a_renewed_certificate_is_read(server, configure):
    settings = configure("IdentityFile {k}/renewed")
    with contextlib.closing(transport_for(settings)) as transport:
        for validity, is_valid in (("-2h:-1h", False), ("+1h", True)):
            certify(server.keys, server.keys / "renewed", validity)
            assert (await problem_with(transport) is None) == ssh_logs_in(settings) == is_valid


async def test_the_built_in_client_when_chosen_refuses_what_it_cannot_check(configure):
    with contextlib.closing(transport_for(configure("RevokedHostKeys {k}/krl", "asyncssh"))) as ssh:
        assert "cannot honour RevokedHostKeys" in await problem_with(ssh)


def test_doctor_says_which_hosts_use_the_systems_ssh(server, configure, invoke):
    settings = configure("Host n2;KnownHostsCommand /bin/true")
    ran = invoke("doctor", "-w", "n[1-2]", "-F", settings.config_file, "--json")
    [step] = [step for step in ran.json["steps"] if step["link"] == "transport"]
    assert (step["nodes"], step["verdict"]) == ("n2", "ok")
    assert step["detail"].endswith("cannot honour KnownHostsCommand")


@pytest.mark.parametrize("kind", ["auto", "ssh"])
async def test_a_jump_host_that_refuses_is_left_alone(server, configure, monkeypatch, kind):
    monkeypatch.setattr(connector, "TUNNEL_RETRY_S", 0)
    log = server.folder / "sshd.log"
    before = log.read_text().count("User nobody")
    with contextlib.closing(transport_for(configure("Host jump;User nobody", kind))) as transport:
        for n in range(4):
            assert "jump: login refused" in await problem_with(transport, f"behind{n}")
    assert log.read_text().count("User nobody") == before + 1
    last = None
    waits = [(last := connector.jump_failure(login_problem("me"), last)).wait_s for _ in range(5)]
    assert waits == [10, 20, 40, 60, 60]


@pytest.mark.parametrize("shared_key", [False, True])
async def test_hashed_names_cost_in_proportion_to_the_fleet(tmp_path, monkeypatch, shared_key):
    keys = [asyncssh.generate_private_key("ssh-ed25519") for _ in range(200)]
    keys = keys[:1] * 200 if shared_key else keys
    path = tmp_path / "known_hosts"
    lines = (f"n{n} {key.export_public_key().decode()}" for n, key in enumerate(keys))
    path.write_text("".join(lines))
    keygen("-H", "-f", path)
    hashed, digest = [], hmac.digest
    monkeypatch.setattr(hmac, "digest", lambda *given: hashed.append(given) or digest(*given))
    known = host_keys.KnownHosts(str(path))
    for n, key in enumerate(keys):
        route = config.parse(f"n{n}", f"hostname n{n}\nport 22\n")
        await known.without_search(route)
        assert known.lists(route, key)
    assert len(hashed) == 200
