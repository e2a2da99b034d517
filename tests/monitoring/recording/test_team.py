"""A recorder and three UIs of two Unix users, on real sshd and Slurm."""

import contextlib
import os
import pwd
import socket
import subprocess
import sys

import psutil
import pytest

from gputui.core import hostlist
from gputui.monitoring.sharing import frames
from tests.support.needs import need_program
from tests.support.servers import SLURM_NODES
from tests.support.tmux import Tmux
from tests.support.waiting import until

TEAM_GID, OUTSIDER = 61_000, 61_001


def first_frame_as_outsider(path):
    """None if it cannot connect."""
    with socket.socket(socket.AF_UNIX) as connection:
        if (child := os.fork()) == 0:
            try:
                os.setgroups([])
                os.setgid(OUTSIDER)
                os.setuid(OUTSIDER)
                os._exit(connection.connect_ex(str(path)))
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1]:
            return None
        with connection.makefile("rb") as stream:
            return frames.decode_hello(stream.read()[4:])


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_a_team_shares_one_agent_a_node_and_outlives_the_recorder(cluster, slurm, gputui):
    nodes = {name: cluster.node(name) for name in hostlist.expand(SLURM_NODES)}
    folder, nobody = cluster.folder / "team", pwd.getpwnam("nobody")
    (folder / "bin").mkdir(parents=True)
    os.chown(folder, 0, TEAM_GID)
    folder.chmod(0o2775)
    polls = folder / "polls"
    polls.touch()
    polls.chmod(0o666)
    for name in ("sinfo", "squeue", "scontrol"):
        script = f'#!/bin/sh\necho $PPID >>{polls}\nexec {need_program(name)} "$@"\n'
        (folder / "bin" / name).write_text(script)
        (folder / "bin" / name).chmod(0o755)
    config = folder / "config.toml"
    config.write_text(
        f'[fleet]\nssh_config = "{cluster.ssh_config}"\n[store]\npath = "{folder}/team.db"\n'
        f'[scheduler]\nkind = "slurm"\nbin_dir = "{folder}/bin"\npoll_s = 1\n'
    )
    # It may read what root may, such as this Python and the test's SSH key, but write only its own.
    as_nobody = (
        *(need_program("setpriv"), f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}"),
        *(f"--groups={TEAM_GID}", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
        *("env", f"HOME={folder}", f"XDG_DATA_HOME={folder}", "PYTHONDONTWRITEBYTECODE=1"),
    )

    def agents():
        """How many logins run an agent on each node."""
        found = [node.processes for node in nodes.values()]
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            return {len({os.getsid(process.pid) for process in each}) for each in found}

    with contextlib.ExitStack() as stack:

        def record():
            command = [sys.executable, "-m", "gputui", "record", "--config", config]
            recorder = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            stack.callback(recorder.kill)
            return recorder

        recorder, path = record(), folder / "team.db.sock"
        until(path.exists)
        uis = [Tmux(cluster.folder / f"tmux{n}") for n in range(3)]
        for ui, wrapper in zip(uis, ((), as_nobody, as_nobody), strict=True):
            stack.callback(ui.run, "kill-server")
            ui.start("--config", config, wrapper=wrapper)
        for ui in uis:
            ui.shows(" attached ")
            ui.shows("6 ok")
        assert agents() == {1}
        polls.write_text("")
        until(lambda: len(polls.read_text().split()) > 3)
        assert set(polls.read_text().split()) == {str(recorder.pid)}

        assert first_frame_as_outsider(path) is None
        path.chmod(0o666)
        assert first_frame_as_outsider(path).refused

        logins = cluster.logins
        assert gputui("status", "--config", config, "--window", "0").code == 0
        assert cluster.logins == logins
        nodes["node02"].log("NVRM: Xid (PCI:0000:40:00): 48, DBE")
        for ui in uis:
            ui.shows("1 critical")

        recorder.kill()
        for ui in uis:
            ui.shows("the recorder has gone")
        for ui in uis:
            ui.shows("48/48 GPUs")
            ui.shows("5 ok")
            ui.shows("1 critical")
        until(lambda: agents() == {3})

        record()
        for ui in uis:
            ui.shows(" attached ")
        until(lambda: agents() == {1})
