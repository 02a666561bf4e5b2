"""Trials' tools and users over MCP's streamable HTTP. The official SDK speaks the protocol, with no state."""

import asyncio
import logging
from collections.abc import MutableMapping
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec
from aiohttp import web
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from rollmill_envs.content import image_part, is_image, text_part
from rollmill_workers.gateway.session import Session
from rollmill_workers.models.wire.codec import encode

logging.getLogger("mcp.server").setLevel(logging.WARNING)  # it logs each request


class _Notice(msgspec.Struct):
    method: str = ""
    params: dict[str, Any] = {}


class McpServer:
    def __init__(self, max_body_bytes: int) -> None:
        server: Server[Any] = Server("rollmill", on_list_tools=self._list_tools, on_call_tool=self._call_tool)
        self._manager = StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=max_body_bytes
        )

    def running(self) -> AbstractAsyncContextManager[None]:
        return self._manager.run()

    async def handle(self, request: web.BaseRequest, session: Session, body: bytes) -> web.Response:
        """The SDK is an ASGI application."""
        if b"notifications/cancelled" in body:
            self._notice_giving_up(session, body)
        response, parts, unread = web.Response(), [], [{"type": "http.request", "body": body}]

        async def receive() -> MutableMapping[str, Any]:
            return unread.pop() if unread else await asyncio.get_running_loop().create_future()

        async def send(message: MutableMapping[str, Any]) -> None:
            if message["type"] == "http.response.start":
                response.set_status(message["status"])
                response.headers.extend((name.decode(), value.decode()) for name, value in message["headers"])
            else:
                parts.append(message.get("body", b""))

        headers = [(name.lower(), value) for name, value in request.raw_headers]
        scope = {"type": "http", "method": request.method, "path": "/mcp", "query_string": b"", "headers": headers}
        await self._manager.handle_request(scope | {"rollmill": (session, request)}, receive, send)
        response.body = b"".join(parts)
        if response.status >= 500 or (b'"code":%d,' % types.INTERNAL_ERROR) in response.body[:200]:
            raise RuntimeError(f"the MCP server failed: {response.body[:200]!r}")
        return response

    def _notice_giving_up(self, session: Session, body: bytes) -> None:
        try:
            notice = msgspec.json.decode(body, type=_Notice)
        except (msgspec.DecodeError, RecursionError):
            return  # the SDK says what is wrong with it
        if notice.method == "notifications/cancelled":
            session.cancelled(str(notice.params.get("requestId")))

    async def _list_tools(self, context: Any, _: object) -> types.ListToolsResult:
        session: Session = context.request.scope["rollmill"][0]
        tools = [
            types.Tool(
                name=tool["name"],
                description=tool.get("description"),
                input_schema={"type": "object", **(tool.get("parameters") or {})},
            )
            for tool in msgspec.json.decode(encode(session.tools()))
        ]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(self, context: Any, call: types.CallToolRequestParams) -> types.CallToolResult:
        session, request = context.request.scope["rollmill"]
        content, failed = await session.call_tool(call.name, call.arguments or {}, str(context.request_id), request)
        parts = [text_part(content)] if isinstance(content, str) else content
        return types.CallToolResult(content=list(map(_block, parts)), is_error=failed)


def _block(part: dict[str, Any]) -> types.ContentBlock:
    if not is_image(part):
        return types.TextContent(type="text", text=part["text"])
    shown = image_part(part).shown
    return types.ImageContent(type="image", data=shown.base64.decode(), mime_type=shown.image.media_type)
