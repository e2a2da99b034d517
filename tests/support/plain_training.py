"""A training script that knows nothing of gputui. It keeps its own account of where time went."""

import json
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

trouble, folder = sys.argv[1], Path(sys.argv[2])
spent_s = Counter()


def dawdle(doing, seconds):
    began = time.monotonic()
    time.sleep(seconds)
    spent_s[doing] += time.monotonic() - began


class Samples:
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if trouble == "dataloader":
            dawdle("dataloader", 0.12)
        return torch.ones(4)


class SlowToSave:
    def __reduce__(self):
        dawdle("checkpoint", 0.4)
        return dict, ()


def train():
    rank = dist.get_rank()
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    (folder / f"{trouble}.{rank}.ready").touch()
    while not (folder / "go").exists():
        time.sleep(0.05)
    for step, batch in enumerate(DataLoader(Samples())):
        time.sleep(0.2)
        if trouble == "straggler" and rank == 1:
            dawdle("straggler", 0.1)
        model(batch).sum().backward()
        optimizer.step()
        if step == 0:
            spent_s.clear()
            began = time.monotonic()
        elif step % 4 == 0:
            if trouble == "checkpoint" and rank == 0:
                torch.save([model.state_dict(), SlowToSave()], folder / "checkpoint.pt")
            stop = torch.tensor(int((folder / "stop").exists()))
            dist.broadcast(stop, 0)
            if stop:
                break
    shares = {doing: s / (time.monotonic() - began) for doing, s in spent_s.items()}
    (folder / f"{trouble}.{rank}.truth").write_text(json.dumps(shares))


dist.init_process_group("gloo")
train()
dist.destroy_process_group()
