"""What is wrong with a config file, and how to fix it. No message shows a secret."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from gputui.core.errors import did_you_mean
from gputui.core.text import clean

# It may be a webhook's, in the wrong place.
_WEB_ADDRESS = re.compile(r"(https?:/|hooks\.)[^\s'\"]+", re.IGNORECASE)


def syntax_advice(error: tomllib.TOMLDecodeError, text: str) -> str:
    found = re.search(r"line (\d+)", str(error))
    lines = text.rstrip().split("\n")
    line = lines[min(int(found[1]), len(lines)) - 1] if found else lines[-1]
    if re.search("[“”‘’]", line):
        fix = 'Replace the curly quotes with straight ones (").'
    elif "\xa0" in line:
        fix = "Replace the no-break spaces with plain ones."
    elif re.search("overwrite|twice", str(error)):
        fix = "Give each key and each [section] once."
    else:
        fix = 'Write key = "text", with text in straight quotes and numbers without.'
    above = lines[: int(found[1])] if found else lines
    section = next((each for each in reversed(above) if each.lstrip().startswith("[")), "")
    if re.search("webhook|routing_key|token", section + line) or _WEB_ADDRESS.search(line):
        return f"{error}. {fix}"  # the line may hold a secret
    return f"{clean(str(error), 200)}, in {clean(line.strip(), 80)!r}. {fix}"


def setting_advice(error: ErrorDetails, root: type[BaseModel]) -> str:
    return _WEB_ADDRESS.sub("…", _explain(error, root))


def _explain(error: ErrorDetails, root: type[BaseModel]) -> str:
    location = error["loc"]
    key = "".join(
        f"[{p + 1}]" if isinstance(p, int) else f".{clean(p, 60)}" for p in location
    ).lstrip(".")
    if error["type"] == "extra_forbidden":
        return f"{key} is not a setting.{_where_it_belongs(location, root)}"
    if error["type"] == "missing":
        return f"{key} is missing. Add it."
    if error["type"] == "value_error":
        advice = str(error["ctx"]["error"]).rstrip(".")
        return f"{key}: {advice}." if key else f"{advice}."
    wanted = {
        "model_type": "should be a [section]",
        "dict_type": "should be a [section]",
        "date_type": "should be a date without quotes, like 2026-10-05",
        "float_type": "should be a number without quotes",
        "int_type": "should be a whole number without quotes",
        "bool_type": "should be true or false, without quotes",
        "list_type": 'should be a list, like ["first", "second"]',
        "string_type": "should be text in quotes",
    }.get(error["type"], error["msg"].removeprefix("Input "))
    if location[:1] == ("webhooks",):  # the value may be a secret
        if error["type"] == "string_pattern_mismatch":
            wanted = "should be a plain name, not an address"
        return f"{key} {wanted if location[2:] else 'should be under [[webhooks]]'}."
    return f"{key} is {repr(error['input'])[:60]}, but {wanted}."


def _where_it_belongs(location: tuple[int | str, ...], root: type[BaseModel]) -> str:
    section = root
    for part in location[:-1]:
        if part in section.model_fields:
            section = next(_sections_in(section.model_fields[str(part)].annotation), section)
    key = str(location[-1])
    for name, field in root.model_fields.items():
        if isinstance(field.default, BaseModel) and key in type(field.default).model_fields:
            return f" Move it under [{name}]."
    known = section.model_fields
    return did_you_mean(key, known) or f" Remove it, or use one of: {', '.join(known)}."


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and not get_args(candidate):
            yield from [candidate] if issubclass(candidate, BaseModel) else []
