"""What every section is built from: its base class, and the kinds of value."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationInfo,
)

from gputui.core import hostlist
from gputui.core.errors import InputError


def _node_names(value: object) -> list[str]:
    ranges = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in ranges):
        raise ValueError('write a node range in quotes, like "gpu[001-016]"')
    try:
        return hostlist.expand(",".join(map(str, ranges)))
    except InputError as error:
        raise ValueError(str(error)) from None


def _path_beside_file(value: object, info: ValidationInfo) -> Path:
    if isinstance(value, Path):
        return value
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("write a path in quotes")
    try:
        return Path(info.context or ".") / Path(value).expanduser()
    except RuntimeError:
        raise ValueError(f"{value[:60]!r} names the home of no known user; write it out") from None


def _plain_program(value: str) -> str:
    if not re.fullmatch(r"[\w/.~][\w/.+@-]*", value, re.ASCII):
        raise ValueError('write one program with no spaces or arguments, like "/usr/bin/python3"')
    return value


def _printable(value: str) -> str:
    if not value or re.search(r"[\x00-\x1f\x7f-\x9f]", value):
        raise ValueError("write some text, with no control characters")
    return value


def _fixed_program(command: list[str]) -> list[str]:
    if command and "/" in command[0] and not command[0].startswith("/"):
        raise ValueError("write the program's whole path, or its bare name and set bin_dir")
    return command


Nodes = Annotated[list[str], BeforeValidator(_node_names)]
LocalPath = Annotated[Path, BeforeValidator(_path_beside_file)]
Program = Annotated[str, AfterValidator(_plain_program)]
Text = Annotated[str, AfterValidator(_printable)]
Command = Annotated[list[Text], AfterValidator(_fixed_program)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True
    )
