"""The one classification of what a server says went wrong, be it by HTTP status or inside a 200."""

import json
import math
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Literal

from rollmill_envs.secret_filter import hide_in_error
from rollmill_workers.models.providers import FILTERED, NO_MONEY, OVERFLOWED, STATUS_OF_CODE
from rollmill_workers.models.turn import CallError, Remedy
from rollmill_workers.models.wire.codec import decode_loosely

MAX_RETRY_AFTER_S = 120.0
_MAX_MESSAGE_CHARS = 1000

_OVERFLOW = re.compile(
    r"maximum context length|(longer than|exceeds?|exceeded) .{0,40}context (length|size|window|limit)"
    r"|(prompt|input) is too long|maximum (model|allowed|prompt) length|input token count .{0,40}exceeds"
    r"|context (length|window) (is )?(exceeded|only)|input tokens exceed|max_tokens must be at least 1, got (-|0)"
    r"|exceeds? (the )?max(imum)?_model_len|reduce the length of the messages|`inputs` tokens \+ `max_new_tokens`"
)
_EMPTY_ACCOUNT = re.compile(
    r"credit balance is too low|reached your .{0,40}usage limits?|insufficient (balance|credit)"
)
_WRONG_KEY = re.compile(r"api key (not valid|expired)|(invalid|incorrect) api key|pass a valid api key")
_MISCONFIGURED = re.compile(
    r"enable-auto-tool-choice|requires --jinja|does not support tools|is not a valid model|invalid model"
    r"|image input is not supported"
)
_BLOCKED = re.compile(r"blocked by content filtering policy|contentpolicyviolationerror")
_OUR_MISTAKE = re.compile(r"failed to parse tool call arguments|invalid string: surrogate")
_MODERATED = re.compile(r"(input|prompt|content|message) .{0,20}flagged|flagged_input|requires moderation")
_WAIT = re.compile(r'(?:"retrydelay": "|(?:try again|retry) (?:in|after) )(?:(\d{1,9})m)?([\d.]+) ?(ms|s)')
_RESET = re.compile(r'"x-ratelimit-reset": "?(\d{13})')

_ADVICE = {
    401: "check the key that api_key_env, api_key_command or headers give",
    402: "add credit or raise the spending limit, then resume",
    403: "check that the key may use this model",
    404: "check the model's name, the endpoint's api, and base_url (it usually ends in /v1)",
    405: "check the endpoint's api and base_url",
    407: "check the proxy's credentials",
}


class RejectionError(CallError):
    """The server will not take this request as it is."""

    def __init__(
        self, message: str, said: str, ending: Literal["overflow", "refusal"] | None = None, param: str = ""
    ) -> None:
        super().__init__(message, Remedy.FAIL_ATTEMPT)
        self.param = param
        """The field that the server blames, if it names one apart from its words."""
        self.said = said
        """The server's own words, in lower case."""
        self.ending = ending
        """Set when the conversation itself is the cause, so that the trial ends and is scored."""


def classify_response(status: int, headers: Mapping[str, str], body: bytes) -> CallError:
    try:
        payload = decode_loosely(body.strip().removeprefix(b"data:"))
    except (ValueError, RecursionError):
        payload = body.decode(errors="replace")
    return _classify(f"HTTP {status}", status, headers, payload)


def classify_event(payload: Any) -> CallError:
    """Classify an error that came inside a 200."""
    error = _classify("error in the stream", None, {}, payload)
    error.billable = not is_overflow(error)
    return error


def is_overflow(error: CallError) -> bool:
    return isinstance(error, RejectionError) and error.ending == "overflow"


def without_secrets(text: str) -> str:
    """One printable line of bounded length. Secrets go first, so that the cut cannot leave half of one."""
    line = " ".join(hide_in_error(text).split())
    if len(line) > _MAX_MESSAGE_CHARS:
        line = f"{line[:_MAX_MESSAGE_CHARS]} ..."
    return "".join(character if character.isprintable() else "?" for character in line)


def _classify(place: str, status: int | None, headers: Mapping[str, str], payload: Any) -> CallError:
    error = _innermost(payload)
    words = _words(error)
    said, everything = words.lower(), json.dumps(error).lower()
    codes = set(re.findall(r'"(?:code|type|status|reason|error_code|error_type)": "?([\w.-]+)', everything))
    status = status or _status_within(error, codes)
    message = f"{place}: {words or 'no explanation'}"
    wait = _retry_after(headers, everything)

    def stop(advice: str) -> CallError:
        return CallError(f"{message} ({advice})", Remedy.STOP_RUN)

    if codes & NO_MONEY or (status == 400 and _EMPTY_ACCOUNT.search(said)):
        return stop(_ADVICE[402])
    if codes & FILTERED or _BLOCKED.search(said):
        return RejectionError(message, said, "refusal")
    if status == 429:
        if re.search(r'"quotaid": "[^"]*perday', everything):
            return stop("the day's quota is used up; resume when it is renewed")
        if "request too large" in said:
            return RejectionError(f"{message} (it exceeds a whole minute's allowance; lower max_tokens)", said)
        return CallError(message, Remedy.SLOW_DOWN, retry_after=wait)
    if status == 529 or (status == 402 and "retry-after" in headers):
        return CallError(message, Remedy.SLOW_DOWN, retry_after=wait)
    if codes & OVERFLOWED or (status in (400, 413, 422, 500) and _OVERFLOW.search(said)):
        return RejectionError(message, said, "overflow")
    if (status == 403 or "invalid_prompt" in codes) and _MODERATED.search(everything):
        return RejectionError(message, said, "refusal")
    if status == 400 and ("api_key_invalid" in codes or _WRONG_KEY.search(said)):
        return stop(_ADVICE[401])
    if status in _ADVICE:
        return stop(_ADVICE[status])
    if status in (400, 500) and ("model_not_found" in codes or _MISCONFIGURED.search(said)):
        return stop("check the model's name and the server's options")
    passing = status in (408, 409, 424, 425, 498, 499) or status >= 500
    should_retry = headers.get("x-should-retry")
    if should_retry == "true" or (passing and should_retry != "false" and not _OUR_MISTAKE.search(said)):
        return CallError(message, Remedy.RETRY, retry_after=wait)
    param = error.get("param") if isinstance(error, dict) else None
    return RejectionError(message, said, param=param.lower() if isinstance(param, str) else "")


def _innermost(payload: Any) -> Any:
    """The error itself, out of Gemini's list or any `error` wrapper."""
    if isinstance(payload, list) and payload:
        payload = payload[0]
    while isinstance(payload, dict) and isinstance(payload.get("error"), dict):
        payload = payload["error"]
    return payload


def _words(error: Any) -> str:
    if not isinstance(error, dict):
        return "" if error is None else str(error)
    words = error.get("message") or error.get("error") or error.get("detail") or error
    metadata = error.get("metadata")
    upstream = metadata.get("raw") if isinstance(metadata, dict) else None  # OpenRouter quotes its provider here.
    parts = [part if isinstance(part, str) else json.dumps(part) for part in (words, upstream) if part]
    if isinstance(code := error.get("code") or error.get("type"), str):
        parts.append(f"[{code}]")
    return " ".join(parts)


def _status_within(error: Any, codes: set[str]) -> int:
    if isinstance(error, dict):
        for field in ("code", "status", "status_code"):
            if re.fullmatch("[45][0-9][0-9]", code := str(error.get(field))):
                return int(code)
    return next((status for code, status in STATUS_OF_CODE.items() if code in codes), 500)


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    for seconds in _waits_named(headers, body):
        if math.isfinite(seconds) and seconds >= 0:
            return min(seconds, MAX_RETRY_AFTER_S)
    return None


def _waits_named(headers: Mapping[str, str], body: str) -> Iterable[float]:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            yield float(headers.get(name, "")) * unit
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            yield mktime_tz(date) - time.time()
    if match := _WAIT.search(body):
        with suppress(ValueError):
            yield int(match[1] or 0) * 60 + float(match[2]) * (0.001 if match[3] == "ms" else 1)
    if match := _RESET.search(body):
        yield int(match[1]) / 1000 - time.time()
