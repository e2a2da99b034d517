"""`[[webhooks]]` and `[metrics]`."""

import re
from pathlib import Path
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


def checked_token(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,8192}", text):
        raise ValueError("write it alone, in ASCII and with no spaces")
    return text


def _secret_token(value: object) -> SecretStr:
    return SecretStr(checked_token(value.strip() if isinstance(value, str) else ""))


_Token = Annotated[SecretStr, BeforeValidator(_secret_token)]
_VARIABLE = r"^[A-Za-z_]\w*$"


class MetricsSettings(Section):
    """What `gputui record --listen` serves."""

    hostname_label: Literal["Hostname", "hostname"] = Field(
        default="Hostname",
        description="The label that names a node. dcgm-exporter has used both: choose the one "
        "that your dashboards read.",
    )


class Webhook(Section):
    """One receiver of alerts. Give exactly one of `url`, `url_env` and `url_file`.

    PagerDuty needs no address, but one of `routing_key`, `routing_key_env` and `routing_key_file`.
    """

    kind: Literal["slack", "alertmanager", "pagerduty", "json"] = Field(
        description="The form of its messages"
    )
    name: str = Field(
        pattern=r"^[A-Za-z0-9][\w-]{0,39}$",
        description="What logs, metrics and the database call it. Left out: its `kind`. Under a "
        "new name, it is sent the open alerts again.",
    )
    url: Annotated[SecretStr, BeforeValidator(_secret_address)] | None = Field(
        default=None, description="The address. For Alertmanager, `/api/v2/alerts` is added."
    )
    url_env: str | None = Field(
        default=None, pattern=_VARIABLE, description="A variable that holds the address"
    )
    url_file: LocalPath | None = Field(
        default=None,
        repr=False,
        description="A file that holds the address. It is read for each post.",
    )
    routing_key: _Token | None = Field(
        default=None, description="PagerDuty's integration key for the Events API v2"
    )
    routing_key_env: str | None = Field(
        default=None, pattern=_VARIABLE, repr=False, description="A variable that holds that key"
    )
    routing_key_file: LocalPath | None = Field(
        default=None,
        repr=False,
        description="A file that holds that key. It is read for each post.",
    )
    token: _Token | None = Field(default=None, description="A bearer token for Alertmanager")
    token_env: str | None = Field(
        default=None, pattern=_VARIABLE, repr=False, description="A variable that holds the token"
    )
    token_file: LocalPath | None = Field(
        default=None,
        repr=False,
        description="A file that holds the token. It is read for each post.",
    )
    severity: Literal["critical", "warning"] = Field(
        default="warning", description="The lowest severity of alert that is sent"
    )

    @model_validator(mode="before")
    @classmethod
    def _named_for_its_kind(cls, given: Any) -> Any:
        return {"name": given.get("kind")} | given if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        pages = self.kind == "pagerduty"
        if self.given("url") > 1 or not (self.given("url") or pages):
            raise ValueError("give exactly one of url, url_env and url_file")
        if pages and self.given("routing_key") != 1:
            raise ValueError(
                "give exactly one of routing_key, routing_key_env and routing_key_file"
            )
        if self.given("routing_key") and not pages:
            raise ValueError('a routing key is only for kind = "pagerduty"')
        if self.given("token") and self.kind != "alertmanager":
            raise ValueError('a token is only for kind = "alertmanager"')
        if self.given("token") > 1:
            raise ValueError("give only one of token, token_env and token_file")
        return self

    def sources(self, secret: str) -> tuple[SecretStr | None, str | None, Path | None]:
        """The value, the variable and the file of `url`, `routing_key` or `token`."""
        return (
            getattr(self, secret),
            getattr(self, f"{secret}_env"),
            getattr(self, f"{secret}_file"),
        )

    def given(self, secret: str) -> int:
        return sum(source is not None for source in self.sources(secret))
