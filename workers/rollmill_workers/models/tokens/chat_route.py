"""Token-in requests to vLLM and SGLang, whose chat routes take a prompt's ids in place of rendering its messages."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from rollmill_envs.protocol import Message
from rollmill_workers.logs import log
from rollmill_workers.models.apis.dialect import request_seed
from rollmill_workers.models.apis.reply import aborted, name_calls
from rollmill_workers.models.tokens import probe
from rollmill_workers.models.tokens.formats import (
    PROMPT_END,
    Parser,
    Schemas,
    UnreadableError,
    Written,
    find_parser,
    parse_tagged,
    read,
)
from rollmill_workers.models.tokens.history import Span, seed_after
from rollmill_workers.models.tokens.server import Ids, Server, TokenChat, UnsupportedError
from rollmill_workers.models.turn import Caller, CallError, Turn, Usage
from rollmill_workers.models.wire.codec import encode, members
from rollmill_workers.prefix import shared_length

Post = Callable[[list[bytes]], Awaitable[tuple[Turn, bool]]]
"""Sends a request to the chat route. Gives the turn, and whether the server aborted it."""

_CONSTRAINTS = {"tool_choice", "response_format", "structured_outputs", "regex", "ebnf", "stop", "min_tokens"}
"""A server would apply these to the rest of a turn as if it were a whole one."""
_SYNTAX = re.compile(r"[\\^$.|?*+()\[\]{}]")


class _Text(Struct):
    prompt: str | None = None
    text: str | None = None


class ChatTokens:
    """Takes a model's turns on one replica. The server's own prompt ids are what is recorded, whatever was sent."""

    def __init__(self, server: Server) -> None:
        self._server = server
        spec = server.dialect.spec
        self._renders = server.dialect.server in ("vllm", "sglang") and not spec.endpoint.simulated
        self._continues = self._renders and not _CONSTRAINTS & spec.sampling.extra_body.keys()
        self._parser: Parser | None = None
        self._finding = asyncio.Lock()

    async def turn(self, chat: TokenChat, caller: Caller, request: list[bytes], limit: int | None, post: Post) -> Turn:
        history = chat.history
        if history.spans and (turn := await self._go_on(chat, caller, request, limit, post)):
            return turn
        if prompt := await self._prompt(chat, request):
            request = [request[0], members(self._token_fields(prompt)), *request[1:]]
        turn, was_aborted = await post(request)
        if was_aborted:
            raise self._abort(chat, turn.tokens.prompt_ids if self._continues and turn.tokens else [], turn)
        return turn

    async def reads_calls(self, request: list[bytes], post: Post) -> bool:
        """Have the server sample the probe's call as its template writes it. False if that could not be done.

        Raises:
            UnreadableError: The server does not give the call back.
        """
        body = msgspec.json.decode(b"".join(request))
        answered = await self._detokenize(await self._tokenize(body | {"messages": probe.ANSWERED}, True))
        if probe.drops_tools(answered):
            raise UnreadableError(probe.LEFT_OUT)
        called, said = [
            await self._tokenize(body | {"messages": [probe.ASKED, reply]}, False)
            for reply in (probe.CALLING, probe.SPEAKING)
        ]
        # What both replies begin with, such as empty reasoning, goes in the prompt: a constraint holds only after that.
        start = shared_length(called, said)
        ids = called[start : len(called) - shared_length(called[::-1], said[::-1])]
        text = await self._detokenize(ids)
        if probe.NAME not in text or _CONSTRAINTS & body.keys():
            return False
        pattern = {"regex": _SYNTAX.sub(r"\\\g<0>", text).replace("\n", r"\n")}
        body |= pattern if self._server.dialect.server == "sglang" else {"structured_outputs": pattern}
        # The bias keeps a marker from being spelled in other tokens, which a parser may rightly take for text.
        body |= {"logit_bias": dict.fromkeys(map(str, ids), 100), **self._token_fields(called[:start])}
        try:
            turn, was_aborted = await post([encode(body)])
        except CallError as error:
            if "tool-call-parser" in str(error):
                raise UnreadableError("the server has no tool parser") from None
            raise
        if was_aborted:
            raise aborted("finish reason abort")
        if probe.is_call(turn):
            return True
        sampled = turn.tokens.output_ids[:-1] if turn.tokens and turn.finish == "stop" and not turn.reasoning else []
        if sampled[:1] + sampled[-1:] == [ids[0], ids[-1]] and await self._detokenize(sampled) == text:
            raise UnreadableError(f"{probe.NOT_READ_BACK}: {text!r}")
        return False

    async def _prompt(self, chat: TokenChat, request: list[bytes]) -> list[int] | None:
        """None leaves the rendering to the chat route."""

        def render(turn: Turn, messages: Sequence[Message], prompting: bool) -> Awaitable[list[int]]:
            return self._tokenize(chat.rewritten(request, turn, messages), prompting)

        try:
            return await chat.extended(render) if self._renders else None
        except UnsupportedError as error:
            if error.lasting and self._renders:
                self._renders = False
                log.warning("the server has no /tokenize, so a trial may fork into several sequences", error=str(error))
            return None

    async def _go_on(
        self, chat: TokenChat, caller: Caller, request: list[bytes], limit: int | None, post: Post
    ) -> Turn | None:
        """Sample the rest of an aborted turn. None if it must begin again."""
        history, body = chat.history, msgspec.json.decode(b"".join(request))
        prompt, sampled, dialect = history.prompt, history.sampled_ids, self._server.dialect
        rest = Turn("", [], "length", Usage(output=0))
        try:
            parse = await self._find_parser(body) if chat.opening.tools.schemas else parse_tagged
            if limit is None or limit > len(sampled):
                # Without tools, the server neither parses nor constrains what may be half a call.
                own = {name: value for name, value in body.items() if name not in ("tools", "parallel_tool_calls")}
                own |= self._token_fields(prompt + sampled)
                own |= {"seed": seed_after(request_seed(caller), len(sampled))} if "seed" in own else {}
                own |= {dialect.limit_field: limit - len(sampled)} if limit else {}
                rest, was_aborted = await post([encode(own)])
                if not rest.tokens or rest.tokens.prompt_ids != prompt + sampled:
                    raise UnreadableError("the server does not take a prompt's ids")
                if was_aborted:
                    raise self._abort(chat, prompt, rest)
            last = Span(rest.tokens.output_ids, rest.tokens.logprobs) if rest.tokens else Span([], [])
            tokens, cut = history.joined(prompt, last), rest.finish != "stop"
            ids = tokens.output_ids
            pieces = (ids, [], prompt[-PROMPT_END:]) if cut else (ids[:-1], ids[-1:], prompt[-PROMPT_END:])
            text, end, opening = [await self._detokenize(piece) for piece in pieces]
        except (UnreadableError, UnsupportedError) as error:
            if self._continues:
                log.warning("an aborted turn begins again", cause=str(error))
            self._continues = False
            history.spans.clear()
            return None
        turn = await read(parse, Written(text, end, opening, chat.opening.tools.as_sent()), cut=cut)
        name_calls(turn.calls, caller.calls)
        counted = None if rest.usage.output is None else len(sampled) + rest.usage.output
        turn.finish, turn.model, turn.tokens, turn.usage = rest.finish, rest.model, tokens, Usage(len(prompt), counted)
        return turn

    def _abort(self, chat: TokenChat, prompt: list[int], turn: Turn) -> CallError:
        tokens = turn.tokens
        if prompt and tokens and 0 < len(tokens.output_ids) == len(tokens.logprobs):
            return chat.history.interrupt(prompt, Span(tokens.output_ids, tokens.logprobs))
        return aborted("finish reason abort")

    async def _find_parser(self, body: dict[str, Any]) -> Parser:
        """A server parses only what one request has sampled, so a turn that took several is read here."""

        async def render(messages: list[Message], tools: Schemas, prompting: bool) -> str:
            return await self._detokenize(
                await self._tokenize(body | {"messages": messages, "tools": tools}, prompting)
            )

        async with self._finding:
            if not self._continues:
                raise UnreadableError("none of this server's turns can go on")
            self._parser = self._parser or await find_parser(render)
        return self._parser

    def _token_fields(self, prompt: list[int]) -> dict[str, Any]:
        if self._server.dialect.server == "sglang":
            return {"input_ids": prompt}
        return {"kv_transfer_params": {"prompt_token_ids": prompt}}

    async def _tokenize(self, body: dict[str, Any], prompting: bool) -> list[int]:
        asked: dict[str, Any] = {name: body[name] for name in ("messages", "tools") if name in body}
        effort = {"reasoning_effort": body["reasoning_effort"]} if "reasoning_effort" in body else {}
        if effort and self._server.dialect.server == "vllm":  # as its chat route tells the template
            effort["enable_thinking"] = body["reasoning_effort"] != "none"
        asked["chat_template_kwargs"] = effort | body.get("chat_template_kwargs", {})
        return (await self._server.ask_if_able("/tokenize", asked | {"add_generation_prompt": prompting}, Ids)).tokens

    async def _detokenize(self, ids: list[int]) -> str:
        if not ids:
            return ""
        said = await self._server.ask_if_able("/detokenize", {"tokens": ids, "skip_special_tokens": False}, _Text)
        return said.prompt or said.text or ""
