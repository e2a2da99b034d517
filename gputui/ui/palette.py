"""The two themes, and what each named ink looks like in them."""

import functools
from dataclasses import dataclass

from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.filter import LineFilter
from textual.strip import Strip
from textual.theme import Theme

from gputui.text import to_ascii
from gputui.ui.lines import Span

HEAT_LEVELS = 8


@dataclass(frozen=True, eq=False)
class Palette:
    name: str
    colours: dict[str, str]
    #: From cool to hot.
    heat: tuple[str, ...]

    @property
    def theme(self) -> Theme:
        colours = self.colours
        return Theme(
            name=f"gputui-{self.name}",
            dark=self.name == "dark",
            primary=colours["accent"],
            accent=colours["accent"],
            foreground=colours["text"],
            background=colours["paper"],
            surface=colours["paper"],
            panel=colours["bar"],
            success=colours["ok"],
            warning=colours["warning"],
            error=colours["critical"],
            variables={
                "border-blurred": colours["faint"],
                "scrollbar": colours["faint"],
                "scrollbar-background": colours["paper"],
                "block-cursor-background": colours["cursor"],
                "block-cursor-foreground": colours["text"],
            },
        )

    def colour(self, name: str) -> str:
        return self.heat[int(name[4:])] if name.startswith("heat") else self.colours[name]


DARK = Palette(
    "dark",
    {
        "paper": "#10141c",
        "bar": "#1b2230",
        "cursor": "#26344d",
        "band": "#232f45",
        "text": "#d7dde8",
        "muted": "#8793a8",
        "faint": "#3d485c",
        "accent": "#6cb6ff",
        "load": "#3f9e7c",
        "ok": "#5fce9a",
        "info": "#8793a8",
        "unknown": "#c0a0f5",
        "warning": "#f2bd5a",
        "critical": "#ff6b72",
    },
    ("#3d5a8a", "#3f7aa6", "#3f9aa6", "#46a87c", "#9cb857", "#e3bb4e", "#f08c48", "#ff6060"),
)
LIGHT = Palette(
    "light",
    {
        "paper": "#fbfbf9",
        "bar": "#e9ecf1",
        "cursor": "#d6e4fa",
        "band": "#dfe8f5",
        "text": "#1f2633",
        "muted": "#5c6779",
        "faint": "#b9c1ce",
        "accent": "#0b63c5",
        "load": "#4aa585",
        "ok": "#13794f",
        "info": "#5c6779",
        "unknown": "#7645c4",
        "warning": "#9c6400",
        "critical": "#c8232c",
    },
    ("#6f8fc4", "#4f8fbd", "#389aa8", "#3c9f72", "#82a030", "#c29412", "#dd6f22", "#d42f2f"),
)
PALETTES = {palette.theme.name: palette for palette in (DARK, LIGHT)}


@functools.lru_cache(maxsize=512)
def _style(palette: Palette, ink: str, paper: str) -> Style:
    """An ink is a colour's name, then perhaps `bold`, `reverse` or `on-` and a second name."""
    colour, *effects = (ink or "text").split()
    paper = next((effect[3:] for effect in effects if effect.startswith("on-")), paper)
    return Style(
        color=palette.colour(colour),
        bgcolor=palette.colour(paper),
        bold="bold" in effects or None,
        reverse="reverse" in effects or None,
    )


@functools.lru_cache(maxsize=1024)
def paint(palette: Palette, line: tuple[Span, ...], width: int, paper: str = "paper") -> Strip:
    """Segments are never parsed as markup, so text from nodes stays text."""
    segments = [Segment(text, _style(palette, ink, paper)) for text, ink in line if text]
    return Strip(segments).adjust_cell_length(width, _style(palette, "", paper)).simplify()


class AsciiFilter(LineFilter):
    """Applied to all that is drawn, Textual's own borders included."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(to_ascii(text), style, control) for text, style, control in segments]
