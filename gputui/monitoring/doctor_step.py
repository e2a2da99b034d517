"""One line of `gputui doctor`."""

from typing import Literal, NamedTuple

Verdict = Literal["ok", "note", "broken"]


class DoctorStep(NamedTuple):
    link: str
    verdict: Verdict
    detail: str
    #: How to fix it. The field is a JSON key and keeps its name; `fix` reads it.
    mend: str = ""
    nodes: str = ""
    #: What it is shown as, if not as `link`, which scripts rely on.
    title: str = ""

    @property
    def fix(self) -> str:
        return self.mend
