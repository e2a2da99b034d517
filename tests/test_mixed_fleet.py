"""NVIDIA and AMD nodes in one fleet, behind a real sshd and Slurm."""

import pytest

from tests.support import servers
from tests.support.amd import AmdNode
from tests.support.tmux import Tmux

pytestmark = pytest.mark.slow

NVIDIA, AMD = ("h1", "h2", "h3"), ("mi1", "mi2", "mi3")
BUSY = {"util_pct": 99, "hotspot_c": 88, "memory_c": 66, "power_w": 748, "clock_mhz": 1300}


@pytest.mark.timeout(400)
def test_an_mi300x_with_an_uncorrectable_error_comes_to_the_top_and_is_drained(
    cluster, gputui, monkeypatch
):
    for name in NVIDIA:
        cluster.node(name)
    amd = {name: AmdNode(cluster.node(name), **BUSY) for name in AMD}
    amd["mi1"].set(errors={("umc", "ue"): 2, ("xgmi_wafl", "ce"): 9000}, bad_pages="RR")
    with servers.slurm_cluster(",".join(NVIDIA + AMD)) as slurm:
        monkeypatch.setenv("SLURM_CONF", slurm.conf)
        nodes = gputui("status", "--json", "--window", 3, "-F", cluster.ssh_config).json["nodes"]
        read = {n["name"]: (n["state"], {gpu["vendor"] for gpu in n["gpus"]}) for n in nodes}
        assert read == {n: ("ok", {"amd" if n in AMD else "nvidia"}) for n in NVIDIA + AMD}

        tmux = Tmux(cluster.folder / "tmux")
        try:
            tmux.start("-F", cluster.ssh_config)
            tmux.shows("6 ok")
            amd["mi3"].set(5, errors={("umc", "ue"): 1})
            tmux.shows("❯ ✖ mi3")
            tmux.shows("GPU 5: 1 new uncorrectable ECC error")
            tmux.shows("5 ok")
            tmux.press("d")
            tmux.shows("Leaves 5 of 6 nodes")
            tmux.press("y")
            tmux.shows("mi3 drained")
        finally:
            tmux.run("kill-server")
        [(node, reason)] = slurm.reasons().items()
    assert (node, "uncorrectable" in reason) == ("mi3", True)
