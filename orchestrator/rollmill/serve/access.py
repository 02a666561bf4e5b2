"""Who may use the server."""

import hmac
import ipaddress
import os
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rollmill.url_token import path_after
from rollmill_envs.errors import InputError

TOKEN_VARIABLE = "ROLLMILL_TOKEN"
_SHORTEST_TOKEN = 16


def read_token(host: str) -> str | None:
    """The user's own, if any. It comes from the environment, as other users can read a command line."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    make_one = f"Run `export {TOKEN_VARIABLE}=$(openssl rand -hex 16)`, and give clients the same value."
    if not token and not is_loopback(host):
        raise InputError(f"--host {host} can be reached from other machines, so it needs a token. {make_one}")
    if token and not (len(token) >= _SHORTEST_TOKEN and token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} should be {_SHORTEST_TOKEN} or more ASCII characters. {make_one}")
    return token or None


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def guard(token: str) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {token}".encode()) and path_after(token, request.path) is None:
            return refusal(401, "use the URL that the server printed, or send `Authorization: Bearer TOKEN`.")
        return await handler(request)

    return check


def refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
