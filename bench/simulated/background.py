"""What happens to healthy nodes. Rare things happen more often than in life, so that they occur."""

from collections.abc import Callable

from simulated.world import CABLED_PORTS, Agent, Script, World

Happening = Callable[[Agent], Script]


def xid_line(gpu: int, code: int, text: str = "") -> str:
    return f"NVRM: Xid (PCI:0000:{gpu + 1}b:00): {code}, pid=4711, name=python3, {text}"


def _errors(counter: str, median: float) -> Happening:
    def burst(agent: Agent) -> Script:
        rng = agent.world.rng
        owners = CABLED_PORTS if counter == "symbol_error" else agent.model.gpus
        agent.count(counter, int(rng.integers(owners)), 1 + int(median * rng.lognormal(0, 0.8)))
        yield 0

    return burst


def _logs(*lines: str) -> Happening:
    def log(agent: Agent) -> Script:
        agent.log(*lines)
        yield 0

    return log


def _job_crashes(agent: Agent) -> Script:
    code = int(agent.world.rng.choice([13, 31, 43]))
    agent.log(xid_line(int(agent.world.rng.integers(agent.model.gpus)), code))
    yield 2
    agent.log(*(xid_line(gpu, 45, "Ch 00000008") for gpu in range(agent.model.gpus)))


def _reconnects(agent: Agent) -> Script:
    agent.disconnect()
    yield agent.world.rng.uniform(2, 60)
    agent.connect()


def _cable_is_replugged(agent: Agent) -> Script:
    """Between two readings, so that only the counters show it."""
    port = int(agent.world.rng.integers(CABLED_PORTS))
    agent.count("link_downed", port, 1)
    agent.count("symbol_error", port, int(agent.world.rng.lognormal(5, 1)))
    yield 0


def _counters_are_cleared(agent: Agent) -> Script:
    for index, port in enumerate(agent.health.ports or ()):
        agent.set_port(index, errors=dict.fromkeys(port.errors, 0))
    yield 0


def _reboots(agent: Agent) -> Script:
    """Its sshd is up before the subnet manager has swept and Fabric Manager has finished."""
    agent.disconnect()
    yield agent.world.rng.uniform(120, 300)
    agent.reboot()
    for port in range(CABLED_PORTS):
        agent.set_port(port, state="init")
    agent.set_gpu(None, fabric="starting" if agent.model.has_fabric else None)
    agent.connect()
    agent.log("mlx5_core 0000:0c:00.0: Detected insufficient power on the PCIe slot (27W).")
    yield agent.world.rng.uniform(2, 20)
    for port in range(CABLED_PORTS):
        agent.set_port(port, state="active")
    yield agent.world.rng.uniform(5, 60)
    agent.set_gpu(None, fabric="ready" if agent.model.has_fabric else None)


_PER_NODE_DAY: list[tuple[float, Happening]] = [
    (8, _errors("ecc_corrected", 5)),
    (8, _errors("pcie_replays", 2)),
    (8, _errors("gpu_link_errors", 10)),
    (24, _errors("symbol_error", 1)),
    (2, _errors("ram_corrected", 1)),
    (1, _logs("EDAC MC0: 1 CE memory read error on CPU_SrcID#0_MC#0_Chan#1_DIMM#0")),
    (1, _logs("pcieport 0000:00:01.1: AER: Corrected error received: 0000:01:00.0")),
    (1, _logs("Memory cgroup out of memory: Killed process 4711 (python3)")),
    (4, _logs("mlx5_core 0000:0c:00.0: mlx5_cmd_out_err: ACCESS_REG(0x805) op_mod(0x1) failed")),
    (2, _job_crashes),
    (6, _reconnects),
    (0.5, _counters_are_cleared),
    (0.1, _cable_is_replugged),
    (0.1, _reboots),
]
_CLEARS_A_FAULT = (_reboots, _counters_are_cleared)


def everyday_life(world: World, doomed: set[int], share: float = 1) -> Script:
    """Nothing that would undo a fault happens to the `doomed` nodes, which are to get one."""
    rates = [rate for rate, _ in _PER_NODE_DAY]
    shares = [rate / sum(rates) for rate in rates]
    mean_wait_s = 86400 / (share * sum(rates)) / len(world.agents)
    while True:
        for _ in range(world.rng.poisson(world.interval_s / mean_wait_s)):
            _, happening = _PER_NODE_DAY[world.rng.choice(len(rates), p=shares)]
            agent = world.agents[world.rng.integers(len(world.agents))]
            spared = agent.node.index in doomed and happening in _CLEARS_A_FAULT
            if agent.connected and len(agent.health.gpus) == agent.model.gpus and not spared:
                world.start(happening(agent))
        yield world.interval_s
