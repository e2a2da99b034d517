"""The commented config that `gputui init` writes."""

import importlib.resources
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from gputui.core import hostlist
from gputui.core.errors import GputuiError, InputError


class Cluster(NamedTuple):
    """What the scheduler says."""

    scheduler: str
    #: Its GPU nodes.
    nodes: list[str]
    #: None unless all nodes have the same number.
    gpus_per_node: int | None
    racks: dict[str, list[str]]
    #: With no rack, why there is none.
    rack_source: str


def refuse_to_overwrite(path: Path) -> None:
    if os.path.lexists(path):
        raise GputuiError(
            f"{path} is there already, and was left as it is. "
            "Edit it, or name another file with --config."
        )


def write(
    path: Path,
    nodes: list[str] | None,
    ssh_config: str | None,
    transport: str | None,
    database: Path | None,
    cluster: Cluster | None = None,
) -> None:
    text = (importlib.resources.files("gputui.fixtures") / "config.toml").read_text("utf-8")
    known = {
        "nodes": nodes and hostlist.compress(nodes),
        "ssh_config": ssh_config and Path(ssh_config).absolute(),
        "transport": transport,
        "path": database,
    }
    if cluster is not None:
        text = _with_cluster(text, cluster)
    for key, value in known.items():
        if value:
            text = _replaced(text, key, f"{key} = {_quoted(value)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        if isinstance(error, FileExistsError):
            refuse_to_overwrite(path)
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Name another file with --config."
        ) from None


def _with_cluster(text: str, cluster: Cluster) -> str:
    """The nodes and their GPUs stay comments: as settings, they would go stale when nodes join."""
    if cluster.scheduler in ("slurm", "kubernetes"):
        text = _replaced(text, "kind", f"kind = {_quoted(cluster.scheduler)}")
    if cluster.nodes:
        text = _replaced(text, "nodes", f"# nodes = {_quoted(hostlist.compress(cluster.nodes))}")
    if cluster.gpus_per_node:
        text = _replaced(text, "gpus_per_node", f"# gpus_per_node = {cluster.gpus_per_node}")
    if not cluster.racks:
        return text
    lines = [
        f"# From {cluster.rack_source}. Delete them, and racks follow the scheduler as nodes join.",
        "[racks]",
        *(
            f"{_key(rack)} = {_quoted(hostlist.compress(cluster.racks[rack]))}"
            for rack in sorted(cluster.racks, key=hostlist.natural_key)
        ),
    ]
    return re.sub(r"(?m)^# \[racks\](\n#   .*)+", lambda _: "\n".join(lines), text, count=1)


def _replaced(text: str, key: str, line: str) -> str:
    return re.sub(rf"(?m)^# {key} = .*", lambda _: line, text, count=1)


def _quoted(value: object) -> str:
    return json.dumps(str(value), ensure_ascii=False)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _quoted(name)
