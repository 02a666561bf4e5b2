"""One session with an MCP server, through the official SDK."""

import asyncio
import os
import ssl
import sys
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, TypeVar

import httpx2
import orjson
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from yarl import URL

from rollmill_envs.content import from_base64
from rollmill_envs.errors import BadPicture, InfrastructureError
from rollmill_envs.images import Image, shows_images
from rollmill_envs.network import proxy_for
from rollmill_envs.protocol import Observation
from rollmill_envs.secret_filter import hide_in_error

T = TypeVar("T")

# The SDK makes this shell the leader of a new process group. It kills that group when the server ends or we die.
_SUPERVISOR = """
(while kill -0 $PPID; do sleep 1; done; kill -KILL -$$) </dev/null >/dev/null 2>&1 &
"$@"
kill -KILL -$$
"""
_LOG_TAIL = 1500


@dataclass(frozen=True)
class Server:
    command: list[str]
    url: str | None
    folder: Path
    env: dict[str, str]
    pass_env: list[str]
    token_env: str | None
    max_sessions: int
    timeout: float

    @property
    def files(self) -> list[Path]:
        """The files under its folder that the command names, such as the server's script."""
        paths = (Path(os.path.normpath(self.folder / word)) for word in self.command)
        return [path for path in paths if path.is_relative_to(self.folder) and os.path.isfile(path)]


class Session:
    """Any failure that is not a tool's own answer raises InfrastructureError."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._finish = asyncio.Event()
        self._log = ""
        self._http_failed = False
        # The SDK's contexts must be entered and left by one task, and cancel that task when the connection fails.
        self._host = asyncio.create_task(self._stay_connected())

    async def list_tools(self) -> list[types.Tool]:
        client = await self._guarded(asyncio.shield(self._client))
        page = await self._guarded(client.list_tools())
        tools = list(page.tools)
        while page.next_cursor:
            page = await self._guarded(client.list_tools(cursor=page.next_cursor))
            tools += page.tools
        return tools

    async def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        client = await self._guarded(asyncio.shield(self._client))
        return await self._guarded(self._observe(client, name, arguments))

    async def close(self) -> None:
        self._finish.set()
        if not self._client.done():
            self._host.cancel()
        await asyncio.wait([self._host])

    async def _observe(self, client: Client, name: str, arguments: dict[str, Any]) -> Observation:
        try:
            result = await client.call_tool(name, arguments)
        except MCPError as error:
            # Many servers report a tool's exception so. The SDK's own failures are subclasses or follow a bad status.
            if type(error) is not MCPError or self._http_failed:
                raise
            return Observation(f"Error: {error.message}", error=True)
        try:
            parts = list(map(_content, result.content))
        except BadPicture as error:
            if not arguments:  # Then the model did not choose it.
                raise
            return Observation(f"Error: {error}", error=True, exception=type(error).__name__)
        if shows_images(parts):
            return Observation(parts, error=result.is_error)
        text = "\n".join(map(str, parts))
        if not result.content and result.structured_content is not None:
            text = orjson.dumps(result.structured_content).decode()
        return Observation(text, error=result.is_error)

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._http_failed = not response.is_success

    async def _guarded(self, request: Awaitable[T]) -> T:
        pending = asyncio.ensure_future(request)
        try:
            await asyncio.wait([pending, self._host], timeout=self._server.timeout, return_when=asyncio.FIRST_COMPLETED)
            if pending.done() and not pending.exception():
                return pending.result()
            cause = pending.exception() if pending.done() else None
        finally:
            pending.cancel()
        await self.close()
        cause = cause or (None if self._host.cancelled() else self._host.result())
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        reason = f"{type(cause).__name__}: {cause}" if cause else f"no answer in {self._server.timeout:g} s"
        raise InfrastructureError(hide_in_error(f"The MCP server failed ({reason}). {self._log}".strip()))

    async def _stay_connected(self) -> Exception | None:
        try:
            async with AsyncExitStack() as stack:
                transport = await self._http(stack) if self._server.url else self._stdio(stack)
                # Only the handshake versions of the protocol have sessions.
                client = Client(transport, mode="legacy", validate_tool_results=False)
                self._client.set_result(await stack.enter_async_context(client))
                await self._finish.wait()
        except Exception as error:
            return error
        return None

    async def _http(self, stack: AsyncExitStack) -> Any:
        server = self._server
        headers = {"Authorization": f"Bearer {os.environ[server.token_env]}"} if server.token_env else {}
        address = proxy_for(URL(str(server.url)))
        proxy = address and httpx2.Proxy(str(address), ssl_context=_tls() if address.scheme == "https" else None)
        http = await stack.enter_async_context(
            httpx2.AsyncClient(
                headers=headers, timeout=server.timeout, verify=_tls(), proxy=proxy or None, trust_env=False
            )
        )
        http.event_hooks["response"].append(self._note_status)
        return streamable_http_client(str(server.url), http_client=http)

    def _stdio(self, stack: AsyncExitStack) -> Any:
        server = self._server
        scratch = stack.enter_context(TemporaryDirectory(prefix="rollmill-mcp-", ignore_cleanup_errors=True))
        log = stack.enter_context(TemporaryFile("a+", errors="replace"))  # noqa: SIM115
        stack.callback(self._keep_tail, log.fileno())

        def filled(text: str) -> str:
            return text.replace("{python}", sys.executable).replace("{scratch}", scratch)

        # The SDK adds only HOME, LOGNAME, PATH, SHELL, TERM and USER.
        env = {"TMPDIR": scratch} | {name: filled(value) for name, value in server.env.items()}
        env |= {name: os.environ[name] for name in server.pass_env}
        arguments = ["-c", _SUPERVISOR, "rollmill-mcp", *map(filled, server.command)]
        return stdio_client(StdioServerParameters(command="/bin/sh", args=arguments, env=env, cwd=server.folder), log)

    def _keep_tail(self, log: int) -> None:
        # More than is shown, so that no secret is cut in two before it is hidden.
        size = 10 * _LOG_TAIL
        text = os.pread(log, size, max(0, os.fstat(log).st_size - size)).decode(errors="replace")
        self._log = f"Its log ends: {hide_in_error(text)[-_LOG_TAIL:].strip()}" if text.strip() else ""


_tls = cache(ssl.create_default_context)


@asynccontextmanager
async def connect(server: Server) -> AsyncIterator[Session]:
    session = Session(server)
    try:
        yield session
    finally:
        await session.close()


def _content(block: types.ContentBlock) -> str | Image:
    part = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(part, types.ImageContent):
        return from_base64(part.data)
    if isinstance(part, types.BlobResourceContents) and (part.mime_type or "").startswith("image/"):
        return from_base64(part.blob)
    return str(getattr(part, "text", getattr(part, "uri", f"[{block.type} left out]")))
