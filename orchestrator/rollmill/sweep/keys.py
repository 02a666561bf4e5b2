"""An endpoint's key and headers: checked without being quoted, and read from the environment."""

import os
import re
from collections.abc import Collection, Iterable
from urllib.parse import urlsplit

from rollmill.sweep.secrets import holds_credentials
from rollmill_envs.references import REFERENCE, expand, referenced
from rollmill_tasks.origin import KeyPath, Origin
from rollmill_workers.job import ModelSpec
from rollmill_workers.key_command import keys as command_keys
from rollmill_workers.settings import Endpoint

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_KEY_LIKE = re.compile(r"[A-Za-z0-9]{20}|(?=[A-Z]*[0-9])[A-Z0-9]{16}|^(?=.*[a-z])(?=.*[0-9])|^(sk|gsk|hf)_(?!token$)")
"""A long unbroken run, small letters with digits, or a provider's prefix. Names of variables rarely have them."""
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FRAMING_HEADERS = ("accept-encoding", "connection", "content-length", "transfer-encoding")
_USE_A_VARIABLE = "Put the key in an environment variable, and give that variable's name as `api_key_env`."


def check_endpoint(endpoint: Endpoint, path: KeyPath, origin: Origin) -> None:
    if endpoint.api_key_env is not None and not _is_variable_name(endpoint.api_key_env):
        message = f"should be a variable's name, such as MY_KEY, without a `$`, and never the key. {_USE_A_VARIABLE}"
        raise origin.error((*path, "api_key_env"), message)
    if endpoint.api_key_command is not None:
        if endpoint.api_key_env:
            raise origin.error((*path, "api_key_command"), "gives the key, and so does `api_key_env`. Keep one.")
        if not endpoint.api_key_command:
            raise origin.error((*path, "api_key_command"), "is empty. List the program and its arguments.")
    _check_headers(endpoint, (*path, "headers"), origin)
    if not endpoint.replicas:
        raise origin.error((*path, "base_url"), "lists no URL.")
    for url in endpoint.replicas:
        if problem := _url_problem(url):
            raise origin.error((*path, "base_url"), problem)


def _check_headers(endpoint: Endpoint, path: KeyPath, origin: Origin) -> None:
    names = [name.lower() for name in endpoint.headers]
    for name, value in endpoint.headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise origin.error(path, "has a name that no header can have. Write each as `Name: value`.")
        if name.lower() in _FRAMING_HEADERS:
            raise origin.error((*path, name), "is set by rollmill itself. Remove it.")
        if names.count(name.lower()) > 1:
            raise origin.error((*path, name), "is given twice, since case does not count. Keep one.")
        if not _can_be_sent(value):
            raise origin.error((*path, name), "holds a line break or a character outside ASCII.")


def _can_be_sent(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _is_variable_name(text: str) -> bool:
    if not _VARIABLE.fullmatch(text):
        return False
    # A shell that expanded $MY_KEY leaves a variable's value in place of its name.
    return text in os.environ or not (_KEY_LIKE.search(text) or text in os.environ.values())


def _url_problem(url: str) -> str | None:
    malformed = "should be a URL such as http://127.0.0.1:8000/v1."
    if referenced(re.match(r"[^/]*/*[^/?]*", url)[0]):  # type: ignore[index]
        return "may hold ${NAME} only in its path or query. To change the host, use --set."
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"[\s#]", url):
            return malformed
    except ValueError:
        return malformed
    if "@" in parts.netloc or holds_credentials(REFERENCE.sub("", url), bool):
        return f"seems to hold a key or password, and URLs are stored with the run. {_USE_A_VARIABLE}"
    return None


def same_host(urls: Iterable[str]) -> bool:
    """Whether a key meant for one of the URLs may go to all of them."""
    return len({tuple(url.split("/")[:3]) for url in urls}) == 1


def read_keys(models: Iterable[ModelSpec], declared: Collection[str], origin: Origin) -> dict[str, str]:
    """Check that the models have every secret that they need. Give the keys from variables, by endpoint name."""
    keys: dict[str, str] = {}
    commands = {}
    for model in models:
        endpoint = model.endpoint
        path: KeyPath = ("endpoints", model.endpoint_name) if model.endpoint_name in declared else ()
        with origin.blame(("extra_body",)):
            expand(model.sampling.extra_body, required=not endpoint.simulated)
        with origin.blame((*path, "base_url")):
            expand(endpoint.base_url)
        for name, value in endpoint.headers.items():
            with origin.blame((*path, "headers", name)):
                sent = expand(value)
            if not _can_be_sent(sent):
                raise origin.error((*path, "headers", name), _unusable(" or ".join(referenced(value))))
        if model.key_command:
            commands[model.key_command] = path
        elif variable := endpoint.api_key_env:
            key = keys[model.endpoint_name] = os.environ.get(variable, "").strip()
            path = path and (*path, "api_key_env")
            if not key:
                fix = f"Run `export {variable}=...`, or try the sweep without a key by adding --simulate."
                raise origin.error(path, f"{variable} is not set, and {model.alias} needs it. {fix}")
            if not _can_be_sent(key):
                raise origin.error(path, _unusable(variable))
    for command, path in commands.items():
        with origin.blame(path):
            command_keys.latest[command] = command.run()
    return keys


def _unusable(variable: str) -> str:
    return f"{variable} holds a line break or a character that no key has. Set it again."
