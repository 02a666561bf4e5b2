"""API keys: read from the environment, and refused, without being quoted, wherever they would be stored."""

import os
import re
from collections.abc import Collection, Iterable
from urllib.parse import parse_qsl, urlsplit

from rollmill_tasks.origin import KeyPath, Origin
from rollmill_workers.job import ModelSpec
from rollmill_workers.settings import Endpoint

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_KEY_LIKE = re.compile(r"[A-Za-z0-9]{20}|(?=[A-Z]*[0-9])[A-Z0-9]{16}|^(?=.*[a-z])(?=.*[0-9])|^(sk|gsk|hf)_(?!token$)")
"""A long unbroken run, small letters with digits, or a provider's prefix. Names of variables rarely have them."""
_SECRET_PARAMETER = re.compile(r"key|token|secret|passw|auth|sig|code|credential", re.IGNORECASE)
_PROVIDER_KEY = re.compile(r"[/=](sk-|gsk_|xai-|hf_|AIza)[\w-]{16}")
_USE_A_VARIABLE = "Put the key in an environment variable, and give that variable's name as `api_key_env`."


def check_endpoint(endpoint: Endpoint, path: KeyPath, origin: Origin) -> None:
    if endpoint.api_key_env is not None and not _is_variable_name(endpoint.api_key_env):
        message = f"should be a variable's name, such as MY_KEY, without a `$`, and never the key. {_USE_A_VARIABLE}"
        raise origin.error((*path, "api_key_env"), message)
    if not endpoint.replicas:
        raise origin.error((*path, "base_url"), "lists no URL.")
    for url in endpoint.replicas:
        if problem := _url_problem(url):
            raise origin.error((*path, "base_url"), problem)


def _is_variable_name(text: str) -> bool:
    if not _VARIABLE.fullmatch(text):
        return False
    # A shell that expanded $MY_KEY leaves a variable's value in place of its name.
    return text in os.environ or not (_KEY_LIKE.search(text) or text in os.environ.values())


def _url_problem(url: str) -> str | None:
    malformed = "should be a URL such as http://127.0.0.1:8000/v1."
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"[\s#]", url):
            return malformed
    except ValueError:
        return malformed
    parameters = [name for name, _ in parse_qsl(parts.query)]
    if "@" in parts.netloc or _PROVIDER_KEY.search(url) or any(map(_SECRET_PARAMETER.search, parameters)):
        return f"seems to hold a key or password, and URLs are stored with the run. {_USE_A_VARIABLE}"
    return None


def same_host(urls: Iterable[str]) -> bool:
    """Whether a key meant for one of the URLs may go to all of them."""
    return len({tuple(url.split("/")[:3]) for url in urls}) == 1


def read_keys(models: Iterable[ModelSpec], declared: Collection[str], origin: Origin) -> dict[str, str]:
    """The key of each endpoint that one of `models` uses, by the endpoint's name."""
    keys: dict[str, str] = {}
    for model in models:
        if not (variable := model.endpoint.api_key_env):
            continue
        key = keys[model.endpoint_name] = os.environ.get(variable, "").strip()
        path = ("endpoints", model.endpoint_name, "api_key_env") if model.endpoint_name in declared else ()
        if not key:
            fix = f"Run `export {variable}=...`, or try the sweep without a key by adding --simulate."
            raise origin.error(path, f"{variable} is not set, and {model.alias} needs it. {fix}")
        if not (key.isascii() and key.isprintable()):
            raise origin.error(path, f"{variable} holds a line break or a character that no key has. Set it again.")
    return keys
