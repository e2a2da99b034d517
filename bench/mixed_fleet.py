"""`gputui demo`, with a few real nodes added to its simulated ones.

Run as `mixed_fleet.py SIMULATED_NODES REVIEWS_LOG SSH_CONFIG REAL_NODE…`. The log gets a line for
each review of the jobs: when it began, and when it ended.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from gputui import cli
from gputui.actions.site import Site
from gputui.diagnosis.jobs.board import JobBoard


def main(simulated: str, reviews_log: str, their_config: str, real: list[str]) -> None:
    simulated_hosts, review = Site.hosts, JobBoard.review

    def logged_review(*arguments: Any) -> Iterator[None]:
        began = time.time()
        yield from review(*arguments)
        with Path(reviews_log).open("a") as log:
            print(began, time.time(), file=log)

    async def all_hosts(site: Site) -> dict[str, str]:
        config = site.config.fleet.ssh_config
        assert config is not None
        config.write_text(f"Include {their_config}\n{config.read_text()}")
        return {name: name for name in real} | await simulated_hosts(site)

    sys.argv = ["gputui", "demo", "--size", simulated]
    with (
        mock.patch.object(Site, "hosts", all_hosts),
        mock.patch.object(JobBoard, "review", logged_review),
    ):
        cli.main()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], sys.argv[4:])
