"""Everything about a URL that is worked out once: its proxy and the head of its requests."""

import asyncio
from base64 import b64encode
from collections.abc import Mapping

from aiohttp import ClientRequest
from multidict import CIMultiDict
from yarl import URL

from rollmill_envs.errors import InfrastructureError
from rollmill_envs.network import proxy_for
from rollmill_envs.secret_filter import add_secret
from rollmill_workers.models.turn import CallError, Remedy


class Route:
    __slots__ = ("dial", "head", "origin", "shown", "url")

    def __init__(self, url: URL, headers: Mapping[str, str]) -> None:
        if url.scheme not in ("http", "https") or not url.host:
            raise CallError("base_url must start with http:// or https:// and name a host", Remedy.STOP_RUN)
        self.url = url
        self.origin = str(url.origin())
        self.shown = self.origin + url.path
        """The URL without its credentials and query."""
        try:
            proxy = proxy_for(url)
        except InfrastructureError as error:
            raise CallError(str(error), Remedy.STOP_RUN) from None
        self.dial = ClientRequest("POST", url.origin(), proxy=proxy, loop=asyncio.get_running_loop())
        ours = {
            "Host": str(url.host_port_subcomponent),
            "User-Agent": "rollmill",
            "Accept": "application/json, text/event-stream",
            "Accept-Encoding": "identity",
            "Content-Type": "application/json",
        }
        target = url.raw_path_qs
        if url.user:
            ours["Authorization"] = self._basic(url)
        if proxy and proxy.user:
            credentials = self._basic(proxy)
            if url.scheme == "http":  # Over TLS the connector gives them to the proxy alone.
                ours["Proxy-Authorization"] = credentials
        if proxy and url.scheme == "http":
            target = self.origin + target
        fields = CIMultiDict(ours)
        for name, value in headers.items():
            fields[name] = value
        if not all(value.isascii() and value.isprintable() for value in fields.values()):
            raise CallError("the API key or a header holds a line break or a character outside ASCII", Remedy.STOP_RUN)
        lines = [f"POST {target} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
        self.head = "\r\n".join([*lines, "Content-Length: "]).encode()

    def _basic(self, url: URL) -> str:
        token = b64encode(f"{url.user}:{url.password or ''}".encode()).decode()
        for secret in (token, url.password or ""):
            add_secret(f"credentials for {url.host}", secret)
        return f"Basic {token}"
