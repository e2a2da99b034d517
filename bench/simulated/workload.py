"""Jobs, as the load that they put on each GPU over time."""

import itertools
from collections.abc import Iterator

import numpy as np

from simulated.hardware import SLOTS, Array

#: The power of a GPU that spins in a collective, at 100% utilisation, as a share of its cap.
_SPINNING = 0.2
_JOB_IDS = itertools.count(1)


class Allocation:
    """Nodes that run one job after another. Each script yields how long its next phase lasts."""

    def __init__(self, nodes: range, util: Array, demand: Array, rng: np.random.Generator) -> None:
        self.nodes = nodes
        self.job: str | None = None
        #: Its training job runs to the end, since some faults show only under load.
        self.keeps_training = False
        self._util, self._demand = (array[nodes.start : nodes.stop] for array in (util, demand))
        self._rng = rng

    def phases(self) -> Iterator[float]:
        rng = self._rng
        while True:
            # The GPUs of all jobs that the scheduler does not know are taken for peers.
            self.job = str(next(_JOB_IDS)) if rng.random() < 0.85 else None
            kind = 0 if self.keeps_training else rng.choice(4, p=[0.6, 0.15, 0.1, 0.15])
            yield from (self._train, self._serve, self._share, self._idle)[kind]()

    def _idle(self) -> Iterator[float]:
        self.job = None
        yield self._load(0, 0, 60, 900)

    def _train(self) -> Iterator[float]:
        rng, shape = self._rng, self._util.shape
        # From bound by memory, to dense matrix products that the cap holds well below full clock.
        ranks = np.full(shape, rng.uniform(0.65, 1.5))
        match rng.integers(4):
            case 0:  # experts of uneven popularity
                ranks *= rng.lognormal(0, 0.12, shape)
            case 1:  # a pipeline whose last stage also computes the loss
                ranks.flat[-max(1, ranks.size // 8) :] *= rng.uniform(1.1, 1.5)
        first = np.arange(ranks.size).reshape(shape) == 0
        yield self._load(0, 0, 5, 60)
        while True:
            yield self._load(rng.uniform(90, 100), ranks, 120, 900)
            match rng.integers(4):
                case 0:  # the first rank writes a checkpoint, and the rest wait for it
                    yield self._load(100.0 * ~first, _SPINNING * ~first, 10, 120)
                case 1:  # a sharded checkpoint
                    yield self._load(0, 0, 5, 40)
                case 2:  # the first rank evaluates alone
                    yield self._load(100, np.where(first, ranks, _SPINNING), 30, 240)
                case 3:
                    yield self._load(85, 0.6 * ranks, 30, 120)
            if not self.keeps_training and rng.random() < 0.25:
                return

    def _serve(self) -> Iterator[float]:
        """Inference: each GPU has bursts of its own."""
        for _ in range(self._rng.integers(20, 120)):
            traffic = np.clip(self._rng.normal(0.65, 0.45, self._util.shape), 0, 1)
            yield self._load(100 * traffic, 0.95 * traffic, 3, 30)

    def _share(self) -> Iterator[float]:
        """Unrelated programs, one on each GPU, which nothing tells apart."""
        self.job = None
        for _ in range(4):
            used = self._rng.random((len(self.nodes), SLOTS)) < 0.75
            demand = np.where(used, self._rng.uniform(0.3, 1.6, used.shape), 0.0)
            yield self._load(np.where(used, 98.0, 0.0), demand, 100, 600)

    def _load(
        self, util: Array | float, demand: Array | float, least_s: float, most_s: float
    ) -> float:
        self._util[:], self._demand[:] = util, demand
        return float(self._rng.uniform(least_s, most_s))
