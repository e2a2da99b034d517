"""The report for a ticket or a chat. It holds all that the HTML page does, except the plots."""

import re

from gputui.burnin.reports import run_summary
from gputui.burnin.reports.contents import contents
from gputui.burnin.reports.order import DECISIONS, NO_ORDER, SIGNED_FIELDS, Order
from gputui.burnin.reports.run_summary import Table
from gputui.core import hostlist
from gputui.core.check_results import RunRecord
from gputui.core.text import clean, counted

# Brackets alone, as in gpu[001-004], and underscores inside a word mean nothing to Markdown.
_MARKUP = re.compile(r"[\\`*|<>&~$]|(?<=\])[(\[]|(?<![^\W_])_|_(?![^\W_])")
_BLANK = "_" * 24


def render(record: RunRecord, order: Order = NO_ORDER) -> str:
    body = contents(record)
    suite = run_summary.printable_lines(record.run.suite_text)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", suite))])
    caveats = [f"> **{escaped(caveat).strip()}**" for caveat in run_summary.caveats(record)]
    blocks = [
        f"# {escaped(run_summary.title(record))}",
        *caveats,
        "\n".join(
            f"- **{group.title}** ({counted(len(group.nodes), 'node')}): "
            + (escaped(hostlist.compress(group.nodes)) or "none")
            for group in run_summary.groups(record)
        ),
        "## The order",
        _listed(order.fields),
        "## The run",
        _listed(run_summary.facts(record)),
        *map(tabulated, body.findings),
        "## Sign-off",
        *caveats,
        escaped(body.statement),
        "\n".join(f"- [ ] {decision}" for decision in DECISIONS),
        f"Remarks: {_BLANK}",
        *(
            f"**{party}**\n\n" + _listed([("Company", name), *((f, "") for f in SIGNED_FIELDS)])
            for party, name in order.parties
        ),
        "# Appendix",
        *map(tabulated, body.appendix),
        "## The suite",
        f"{fence}toml\n{suite}\n{fence}",
    ]
    return "\n\n".join(blocks) + "\n"


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", clean(text, len(text)))


def tabulated(table: Table) -> str:
    rows = [table.heading, ("---",) * len(table.heading), *table.rows]
    lines = (f"| {' | '.join(map(escaped, row))} |" for row in rows)
    note = f"{escaped(table.note)}\n\n" if table.note else ""
    return f"## {escaped(table.title)}\n\n{note}" + "\n".join(lines)


def _listed(fields: list[tuple[str, str]]) -> str:
    return "\n".join(f"- {name}: {escaped(value) or _BLANK}" for name, value in fields)
