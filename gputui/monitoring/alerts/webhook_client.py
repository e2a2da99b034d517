"""Posts to a webhook. Its address is a secret: no text from a library or a server is passed on."""

import base64
import email.utils
import http.client
import json
import os
import socket
import ssl
import time
import urllib.error
import urllib.request
from urllib.parse import unquote, urlsplit

from gputui.core.config import Webhook, checked_address, read_text
from gputui.core.errors import InputError
from gputui.core.model import Component, Finding, Severity
from gputui.core.settings.alerts import checked_token
from gputui.monitoring.alerts import pagerduty, payloads
from gputui.monitoring.alerts.model import Alert, DeliveryFailure, Message

_TIMEOUT_S = 10
_ALERTMANAGER_PATH = "/api/v2/alerts"
_WORTH_A_RETRY = (408, 425, 429)
_BAD_MESSAGE = (400, 413, 422)
_SECRETS = {"url": "address", "routing_key": "routing key", "token": "token"}


def address_of(webhook: Webhook) -> str:
    return _secret(webhook, "url") or pagerduty.ADDRESS


def check_secrets(webhook: Webhook) -> None:
    for name in _SECRETS:
        _secret(webhook, name)


def _secret(webhook: Webhook, name: str) -> str | None:
    """Read anew each time, so that a file can be changed under a running recorder."""
    value, variable, file = webhook.sources(name)
    if value is not None:
        return value.get_secret_value()
    if file is not None:
        origin = f"its {name}_file"
        try:
            text = read_text(file, f"{name}_file")
        except InputError:  # which gives the path, and that may be a secret in the wrong place
            raise InputError(
                f"Webhook {webhook.name}: cannot read {origin}. "
                "Check the path, and that this user may read the file."
            ) from None
    elif variable is not None:
        # A key in the wrong place can pass for a variable's name. An address cannot.
        origin = f"the variable {variable}" if name == "url" else f"the variable of {name}_env"
        if not (text := os.environ.get(variable, "")):
            raise InputError(
                f"Webhook {webhook.name}: {origin} is not set. Set it to the {_SECRETS[name]}."
            )
    else:
        return None
    try:
        return (checked_address if name == "url" else checked_token)(text.strip().strip("\"'"))
    except ValueError as advice:
        raise InputError(f"Webhook {webhook.name}: in {origin}, {advice}.") from None


def send(
    webhook: Webhook, message: Message, fleet: str | None, now: float
) -> DeliveryFailure | None:
    """For PagerDuty, the message holds one event."""
    try:
        address = urlsplit(address_of(webhook))
        routing_key, token = _secret(webhook, "routing_key"), _secret(webhook, "token")
    except InputError as error:
        return DeliveryFailure(str(error).removeprefix(f"Webhook {webhook.name}: "))
    headers = {"Content-Type": "application/json", "User-Agent": "gputui"}
    login, _, host = address.netloc.rpartition("@")
    if token:
        headers["Authorization"] = f"Bearer {token}"
    elif login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    path = address.path
    if webhook.kind == "alertmanager":
        path = path.rstrip("/").removesuffix(_ALERTMANAGER_PATH) + _ALERTMANAGER_PATH
    document: object
    if webhook.kind == "pagerduty":
        document = {"routing_key": routing_key, **(pagerduty.event(message, fleet) or {})}
    else:
        document = payloads.BY_KIND[webhook.kind](message, fleet, now)
    body = json.dumps(document).encode()
    return _post(address._replace(netloc=host, path=path).geturl(), body, headers)


def send_test(webhook: Webhook, fleet: str | None, operator: str) -> DeliveryFailure | None:
    finding = Finding(
        rule="test",
        severity=Severity.INFO,
        component=Component.OTHER,
        summary=f"a test message from {operator}",
        action="Nothing to do.",
        since=time.time(),
    )
    alert, now = Alert(finding), finding.since
    failure = send(webhook, Message((alert,)), fleet, now)
    if failure or webhook.kind != "pagerduty":
        return failure
    return send(webhook, Message(resolved=((alert, now),)), fleet, now)  # or it stays open


def _opener() -> urllib.request.OpenerDirector:
    """With no handler for redirects or errors, so that every answer comes back as it is."""
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    opener.add_handler(urllib.request.UnknownHandler())
    return opener


def _post(url: str, body: bytes, headers: dict[str, str]) -> DeliveryFailure | None:
    try:
        request = urllib.request.Request(url, body, headers)
        with _opener().open(request, timeout=_TIMEOUT_S) as answer:
            status, retry_after = answer.status, answer.headers.get("Retry-After", "")
    except (OSError, http.client.HTTPException, ValueError) as error:
        return DeliveryFailure(
            _cause(error.reason if isinstance(error, urllib.error.URLError) else error)
        )
    return None if 200 <= status < 300 else _refusal(status, retry_after)


def _refusal(status: int, retry_after: str) -> DeliveryFailure:
    said = f"it answered {status} {http.client.responses.get(status, '')}".rstrip()
    if status >= 500 or status in _WORTH_A_RETRY:
        return DeliveryFailure(f"{said}.", retry_after_s=seconds_asked(retry_after, time.time()))
    if status < 400:
        return DeliveryFailure(
            f"{said}, and redirects are not followed. Give the final address.", True
        )
    advice = (
        "its address, its kind, and any key or token"
        if status < 404
        else "its address and its kind"
    )
    return DeliveryFailure(f"{said}. Check {advice}.", True, bad_message=status in _BAD_MESSAGE)


def seconds_asked(retry_after: str, now: float) -> float:
    """The header gives seconds or a date."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    try:
        return max(0.0, email.utils.parsedate_to_datetime(retry_after).timestamp() - now)
    except (ValueError, OverflowError):
        return 0.0


def _cause(error: object) -> str:
    match error:
        case ssl.SSLCertVerificationError():
            return "its certificate is not trusted. Name your site's CA in SSL_CERT_FILE."
        case ssl.SSLError():
            return "TLS failed. Check that it speaks https."
        case socket.gaierror():
            return "its host is not known here. Check the address, or set https_proxy."
        case TimeoutError():
            return f"no answer in {_TIMEOUT_S} s. Check the firewall, or set https_proxy."
        case OSError(errno=int(number)):
            return f"{os.strerror(number).lower()}. Check the address, and that it is up."
    return "no HTTP answer came. Check the address, and any proxy."
