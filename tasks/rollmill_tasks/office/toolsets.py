"""Two ways to reach the same endpoints: search and execute (`api`), or one function each (`direct`)."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, lru_cache, partial
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import orjson

from rollmill_envs.protocol import Call, call
from rollmill_envs.search import SearchIndex
from rollmill_envs.state.snapshot import Snapshot
from rollmill_envs.tools import Tool
from rollmill_tasks.office.apps import ENDPOINTS
from rollmill_tasks.office.apps.records import ApiError
from rollmill_tasks.office.apps.rest import Endpoint
from rollmill_tasks.office.story.scene import Step

Toolset = Literal["api", "direct"]

HOST = "api.fernwick.example"
_RESULTS = 5
_LISTED = list(ENDPOINTS.values())
_ROUTES = {(endpoint.method, endpoint.path): endpoint for endpoint in _LISTED}


def _entry(endpoint: Endpoint) -> dict[str, Any]:
    schema = endpoint.parameters
    properties = {name: value for name, value in schema["properties"].items() if name != "id"}
    entry = {"method": endpoint.method, "url": f"https://{HOST}{endpoint.path}", "description": endpoint.description}
    required = [name for name in schema.get("required", ()) if name != "id"]
    details = {"query" if endpoint.method == "GET" else "body": properties, "required": required}
    return entry | {name: value for name, value in details.items() if value}


@cache
def _index() -> SearchIndex:
    # The name counts twice: it says what an endpoint is for, while its fields only say what it touches.
    return SearchIndex(f"{each.name} {each.name} {each.description} {' '.join(each.fields)}" for each in _LISTED)


@lru_cache(maxsize=1024)
def _search(query: str) -> str:
    return orjson.dumps([_entry(_LISTED[position]) for position in _index().top(query, _RESULTS)]).decode()


def api_search(db: Snapshot, query: str) -> str:
    """Find REST endpoints by keyword. Returns the five best matches, each with its method, URL and parameters.

    Args:
        query: A few words, such as "list invoices" or "send mail".
    """
    return _search(query[:500])


def api_execute(db: Snapshot, method: str, url: str, body: dict[str, Any] | str | None = None) -> Any:
    """Make one request to an endpoint that api_search has shown.

    Args:
        method: GET, POST, PATCH or DELETE.
        url: The endpoint's URL, with any id filled in and any query string.
        body: The JSON body, for POST and PATCH.
    """
    try:
        address = urlsplit(url.strip())
        fields = orjson.loads(body or "{}") if isinstance(body, str) else body or {}
    except ValueError as error:
        raise ApiError(400, f"The request is malformed: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    parts = address.path.strip("/").split("/")
    arguments = dict(parse_qsl(address.query)) | fields
    if len(parts) > 2:
        arguments["id"], parts[2] = unquote(parts[2]), "{id}"
    path = "/" + "/".join(parts)
    endpoint = _ROUTES.get((method.upper(), path))
    if endpoint and address.netloc in ("", HOST):
        return endpoint(db, arguments)
    if not endpoint and (allowed := [each for each, route in _ROUTES if route == path]):
        raise ApiError(405, f"{path} allows {', '.join(allowed)}.")
    raise ApiError(404, "There is no such endpoint. Use api_search to find the right one.")


API_TOOLS = (api_search, api_execute)


@cache
def _function(endpoint: Endpoint) -> Tool:
    return Tool(endpoint.name, endpoint.description, endpoint.parameters, partial(Endpoint.__call__, endpoint))


@cache
def direct_tools(apps: frozenset[str]) -> tuple[Tool, ...]:
    return tuple(_function(endpoint) for endpoint in _LISTED if endpoint.kind.table.partition("/")[0] in apps)


@cache
def _search_for(endpoint: Endpoint) -> Call:
    return call("api_search", query=endpoint.name.replace("_", " "))


def _api_calls(steps: Iterable[Step]) -> Iterator[Call]:
    known = set()
    for endpoint, arguments in steps:
        if endpoint not in known:
            known.add(endpoint)
            yield _search_for(endpoint)
        url = f"https://{HOST}{endpoint.path.format_map(arguments)}"
        rest = {name: value for name, value in arguments.items() if name != "id"}
        if not rest:
            yield call("api_execute", method=endpoint.method, url=url)
        elif endpoint.method == "GET":
            yield call("api_execute", method="GET", url=f"{url}?{urlencode(rest)}")
        else:
            yield call("api_execute", method=endpoint.method, url=url, body=rest)


def _direct_calls(steps: Iterable[Step]) -> Iterator[Call]:
    return (Call(endpoint.name, arguments) for endpoint, arguments in steps)


CALLS: Mapping[Toolset, Callable[[Iterable[Step]], Iterator[Call]]] = {"api": _api_calls, "direct": _direct_calls}
"""How each toolset carries out a story's steps."""
