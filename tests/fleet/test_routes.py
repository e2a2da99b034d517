"""Routes that are derived, against what the real `ssh -G` says of each host."""

import asyncio
import random
import subprocess
import sys

import pytest

from gputui.fleet.ssh import config

NAMES = [f"{kind}{n}" for kind in ("a", "b") for n in range(1, 8)] + ["A1", "10.0.0.7", "010.1"]
HEADS = [
    *("Host *", "Host a*", "Host b? !b3", "Host a4 b5", "Host=a6", 'Host "b6" # a5', "Host !a5"),
    *("Host *.lan", "Host a5,a6", "Match all", "Match final all", "Match host *.lan,!a5.lan"),
    *("Match originalhost A7,b*", "Match exec true", "Match host b* exec false", "Host b7.lan"),
]
RARE = ['Match exec "test %n = b6"', "Match user ops", "Match !host a6", "CanonicalizeHostname no"]
LINES = [
    *("HostName %h.LAN", "HostName 10.0.0.1", "hostname=b7", "User ops", 'User "eve"', "Port 2222"),
    *("ProxyJump gate-%h", "ProxyCommand nc %h %p %n", "IdentityFile /k/%n-%r", "SetEnv A=b"),
    *("UserKnownHostsFile /k/%h /k/%n", "UserKnownHostsFile /k/all", "ControlPath /k/%r@%h:%p"),
    *("ControlPath /k/%C", "HostKeyAlias one", "IdentityAgent /k/%n", "ConnectTimeout 7"),
]


@pytest.fixture
def asked(monkeypatch):
    commands, run = [], config._run
    monkeypatch.setattr(config, "_run", lambda command: commands.append(command) or run(command))
    return commands


def random_config(rng, path, depth=0):
    lines = []
    for n in range(rng.randint(4, 12)):
        kind = rng.random()
        if kind < 0.1 and depth < 2:
            random_config(rng, path.with_name(f"{path.name}-{n}.conf"), depth + 1)
            lines.append(f"Include {path}-{n}.c?nf")
        else:
            lines.append(rng.choice(RARE if kind > 0.98 else HEADS if kind < 0.45 else LINES))
    path.write_text("\n".join(lines) + "\n")


@pytest.mark.slow
async def test_every_route_is_the_one_that_ssh_gives(tmp_path, asked):
    derived = 0
    for seed in range(25):
        random_config(random.Random(seed), path := tmp_path / f"config{seed}")
        expected = await asyncio.gather(*(config.resolve(name, str(path)) for name in NAMES))
        asked.clear()
        assert await asyncio.gather(*map(config.Routes(str(path)).to, NAMES)) == expected, seed
        derived += len(NAMES) + 1 - len(asked)
    assert derived > 100


async def test_a_block_for_each_node_costs_no_ssh_for_each(tmp_path, asked):
    path = tmp_path / "config"
    blocks = "".join(f"Host n{n}\n HostName 10.0.0.{n}\n User u{n}\n" for n in range(200))
    path.write_text(f"{blocks}Match final all\n Port 2222\n")
    routes = config.Routes(str(path))
    found = await asyncio.gather(*(routes.to(f"n{n}") for n in range(200)))
    assert [(r.hostname, r.user, r.port) for r in found] == [
        (f"10.0.0.{n}", f"u{n}", 2222) for n in range(200)
    ]
    assert len(asked) == 5

    routes.doubt("n99")
    assert (await routes.to("n99"), asked[-1][-1]) == (found[99], "n99")
    path.write_text(f"Host new\n HostName 10.0.1.1\n User u\n{path.read_text()}")
    assert (await routes.to("new")).hostname == "10.0.1.1"


def test_routes_need_no_asyncssh():
    program = "import sys, gputui.fleet.ssh.config; sys.exit('asyncssh' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
