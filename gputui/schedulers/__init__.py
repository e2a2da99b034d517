"""The schedulers that gputui can list, drain and undrain nodes in."""

import os
import shutil

from gputui.config import SchedulerSettings
from gputui.schedulers.protocol import Scheduler
from gputui.schedulers.slurm import Slurm


def scheduler_for(settings: SchedulerSettings) -> Scheduler | None:
    search_path = os.fspath(settings.bin_dir) if settings.bin_dir else None
    if settings.kind == "slurm" or (
        settings.kind == "auto" and shutil.which("sinfo", path=search_path)
    ):
        return Slurm(settings.bin_dir, settings.write_prefix)
    return None
