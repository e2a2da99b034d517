"""What the pre-flight says of a `shared_dir` that nodes cannot use."""

from gputui.burnin.check import Obstacle, Setup


def unusable_shared_dir(setup: Setup) -> Obstacle:
    cause = (
        f"shared_dir ({setup.config.checks.shared_dir}) is not a folder that this login can "
        "write to: mount it, or change it under [checks]"
    )
    return Obstacle([node for node in setup.without_shared_dir if node in setup.probes], cause)
