"""Which hosts use the system's ssh, and where it would get further than the built-in client."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping, Sequence

import msgspec

from gputui.core.model import LinkProblem
from gputui.fleet import problems
from gputui.fleet.messages import SshSettings
from gputui.fleet.problems import LinkError
from gputui.fleet.ssh.automatic import AutomaticSsh, reason_in_config
from gputui.fleet.ssh.openssh import SystemSsh

SWITCH = 'Pass `--transport ssh`, or set transport = "ssh" under [fleet].'
# Each try may be one more refused login in the site's logs.
_TRIES_OF_A_CAUSE = 3


async def why_ssh_is_used(
    hosts: Sequence[str], failed: Collection[str], settings: SshSettings
) -> dict[str, str]:
    """The reason for each host that the automatic transport gives to the system's ssh."""

    async def reason(host: str) -> str | None:
        with contextlib.suppress(LinkError):
            hops = await ssh.routes.hops_to(host)
            if found := reason_in_config(hops):
                return found
            if host not in failed and await ssh.other_login(hops):  # only a login can tell
                await ssh.visit(host)
        return ssh.reasons.get(host)

    with contextlib.closing(AutomaticSsh(settings)) as ssh:
        reasons = await asyncio.gather(*map(reason, hosts))
    return {host: given for host, given in zip(hosts, reasons, strict=True) if given}


async def why_ssh_is_needed(
    failed: Mapping[str, LinkProblem], settings: SshSettings
) -> dict[str, tuple[str, str]]:
    """A reason and a fix for each host that needs it. Only a few hosts are tried for each cause."""
    tried: dict[str, list[str]] = {}
    for host, problem in failed.items():
        if problem.stage in ("login", "network", "host-key") and problem.offer is None:
            tried.setdefault(problem.cause, []).append(host)
    hosts = [host for alike in tried.values() for host in alike[:_TRIES_OF_A_CAUSE]]
    with contextlib.closing(SystemSsh(msgspec.structs.replace(settings, transport="ssh"))) as ssh:
        advice = await asyncio.gather(*(_advice(ssh, host, failed[host]) for host in hosts))
    return {host: given for host, given in zip(hosts, advice, strict=True) if given}


async def _advice(ssh: SystemSsh, host: str, built_in: LinkProblem) -> tuple[str, str] | None:
    try:
        await ssh.visit(host)
    except LinkError as error:
        if problems.OPEN_A_MASTER in error.problem.mend:
            return error.problem.cause, f"{SWITCH} {error.problem.mend}"
        if not problems.is_at_jump_host(built_in) or problems.is_at_jump_host(error.problem):
            return None
        reason = "ssh gets past the jump host"
    else:
        reason = "ssh logs in where the built-in client cannot"
    if any(hop.has_control_socket for hop in await ssh.routes.hops_to(host)):
        reason += ", through your ControlMaster"
    return reason, SWITCH
