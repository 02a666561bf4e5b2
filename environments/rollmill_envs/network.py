"""Which proxy a request goes through. Model endpoints and MCP servers share the rule."""

import ipaddress
from contextlib import suppress
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from rollmill_envs.errors import InfrastructureError


def proxy_for(url: URL) -> URL | None:
    proxies = getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or _is_direct(url, proxies.get("no", "")):
        return None
    with suppress(ValueError):
        proxy = URL(address if "://" in address else f"http://{address}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise InfrastructureError(
        f"the environment's proxy is not an HTTP proxy: set {url.scheme.upper()}_PROXY to one, "
        f"or add {url.host} to NO_PROXY"
    )


def _is_direct(url: URL, no_proxy: str) -> bool:
    if url.host == "localhost" or proxy_bypass(f"{url.host}:{url.port}"):
        return True
    try:
        address = ipaddress.ip_address(str(url.host))
    except ValueError:
        return False
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if address in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return address.is_loopback or address.is_unspecified
