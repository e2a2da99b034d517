"""`[[webhooks]]`."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    Field,
    SecretStr,
    model_validator,
)

from gputui.core.settings.values import LocalPath, Section


def checked_address(text: str) -> str:
    try:
        parts = urlsplit(text)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:  # whose words would show it
        whole = False
    if not whole or not re.fullmatch(r"[!-~]+", text):
        raise ValueError("write one whole http or https address, in ASCII and with no spaces")
    return text


def _secret_address(value: object) -> SecretStr:
    return SecretStr(checked_address(value.strip() if isinstance(value, str) else ""))


class Webhook(Section):
    """One receiver of alerts. Give exactly one of `url`, `url_env` and `url_file`."""

    kind: Literal["slack", "alertmanager", "json"] = Field(description="The form of its messages")
    name: str = Field(
        pattern=r"^[A-Za-z0-9][\w-]{0,39}$",
        description="What logs, metrics and the database call it. Left out: its `kind`. Under a "
        "new name, it is sent the open alerts again.",
    )
    url: Annotated[SecretStr, BeforeValidator(_secret_address)] | None = Field(
        default=None, description="The address. For Alertmanager, `/api/v2/alerts` is added."
    )
    url_env: str | None = Field(
        default=None, pattern=r"^[A-Za-z_]\w*$", description="A variable that holds the address"
    )
    url_file: LocalPath | None = Field(
        default=None,
        repr=False,
        description="A file that holds the address. It is read for each post.",
    )
    severity: Literal["critical", "warning"] = Field(
        default="warning", description="The lowest severity that is sent"
    )

    @model_validator(mode="before")
    @classmethod
    def _named_for_its_kind(cls, given: Any) -> Any:
        return {"name": given.get("kind")} | given if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        if [self.url, self.url_env, self.url_file].count(None) != 2:
            raise ValueError("give exactly one of url, url_env and url_file")
        return self
