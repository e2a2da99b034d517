"""What an action is. Its dialog and its command's prompt both draw its preview, and apply it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

from gputui.actions.site import Site
from gputui.core import hostlist
from gputui.core.errors import ExitCode
from gputui.core.model import Outcome, Result


class Option(NamedTuple):
    """A choice that widens what an action does."""

    flag: str
    key: str
    label: str

    def by_flag(self) -> str:
        return f"Pass {self.flag}"

    def by_key(self) -> str:
        return f"Press {self.key}"


#: How the operator turns an option on: `Option.by_flag` or `Option.by_key`.
HowTo = Callable[[Option], str]


class Note(NamedTuple):
    text: str
    tone: Literal["", "accent", "muted", "warning", "critical"] = ""


class Preview(NamedTuple):
    #: Groups of lines. Refusals come first.
    blocks: Sequence[Sequence[Note]]
    #: The nodes that it would change.
    changes: Sequence[str]
    #: It would change nothing, and something is refused.
    is_refused: bool = False
    #: The options that would make a difference here.
    options: Sequence[Option] = ()


class Action(ABC):
    """One change to some nodes. A new action is one file with a subclass."""

    #: As in "press y to drain".
    verb: ClassVar[str]

    def __init__(self, site: Site, nodes: Sequence[str]) -> None:
        site.refuse_if_read_only()
        self.site = site
        self.nodes = list(nodes)
        self.chosen: set[Option] = set()

    def question(self, nodes: Sequence[str]) -> str:
        return f"{self.verb.capitalize()} {named(nodes)}?"

    def toggle(self, option: Option) -> None:
        self.chosen ^= {option}

    async def read(self) -> None:  # noqa: B027 (most actions have nothing to read)
        """Reads what the preview needs. The operator's yes then covers only what was read."""

    @abstractmethod
    def preview(self, how_to: HowTo) -> Preview: ...

    @abstractmethod
    async def apply(self) -> list[Result]:
        """Audits the change, makes it and reads it back. It works without `read` too."""


def named(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{len(names)} nodes: {hostlist.compress(names)}"


def refusal_notes(refused: Mapping[str, str]) -> list[Note]:
    """From each node's reason, one line for each different reason."""
    alike: dict[str, list[str]] = {}
    for name, why in refused.items():
        alike.setdefault(why, []).append(name)
    return [Note(f"{hostlist.compress(names)}: {why}", "critical") for why, names in alike.items()]


def exit_code_of(results: Iterable[Result]) -> ExitCode:
    outcomes = {result.outcome for result in results}
    if not outcomes.isdisjoint((Outcome.REFUSED, Outcome.FAILED)):
        return ExitCode.FAILED
    return ExitCode.UNKNOWN if Outcome.UNKNOWN in outcomes else ExitCode.OK
