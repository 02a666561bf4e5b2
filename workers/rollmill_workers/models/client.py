"""One attempt at one model call, on any of the three APIs."""

import asyncio
import json
import time
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import structlog
from yarl import URL

from rollmill_envs.protocol import Prompt
from rollmill_envs.references import expand
from rollmill_envs.secret_filter import add_secret
from rollmill_workers.job import ModelSpec
from rollmill_workers.models.apis.anthropic import Anthropic
from rollmill_workers.models.apis.dialect import Dialect
from rollmill_workers.models.apis.ollama import Ollama, require_vision
from rollmill_workers.models.apis.openai_chat import OpenAIChat
from rollmill_workers.models.apis.openai_responses import OpenAIResponses
from rollmill_workers.models.apis.reply import Reply
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.failures import RejectionError, without_secrets
from rollmill_workers.models.first_call import FirstCall
from rollmill_workers.models.prices import cost_of, price_of
from rollmill_workers.models.providers import server_of
from rollmill_workers.models.reasoning import Parts, separate, split
from rollmill_workers.models.tokens import probe
from rollmill_workers.models.tokens.chat_route import ChatTokens
from rollmill_workers.models.tokens.formats import UnreadableError
from rollmill_workers.models.tokens.history import Interrupted
from rollmill_workers.models.tokens.llama_cpp import LlamaTokens
from rollmill_workers.models.tokens.server import Server, TokenChat, UnsupportedError
from rollmill_workers.models.turn import TRIAL_HEADER, TURN_HEADER, Caller, CallError, Remedy, Turn, Usage
from rollmill_workers.models.wire.codec import as_bytes
from rollmill_workers.models.wire.connections import Connections
from rollmill_workers.models.wire.http import Http, OnHeaders
from rollmill_workers.models.wire.route import Route

_DIALECTS: dict[str, type[Dialect]] = {
    "openai-chat": OpenAIChat,
    "openai-responses": OpenAIResponses,
    "anthropic": Anthropic,
}
_MAX_CORRECTIONS = 8
_PROBE_TOKENS = 400
_OTHER_PARSER = (
    "Start the server with a chat template that has tools, and with its model's parser (vLLM: "
    "--enable-auto-tool-choice --tool-call-parser; SGLang: --tool-call-parser; llama.cpp: --jinja, with assistant "
    "prefill). `agent.strategy: react` needs neither."
)


class Client:
    """Calls one model with one role's settings."""

    def __init__(
        self, spec: ModelSpec, key: str | None, connections: Connections, capture_tokens: bool = False
    ) -> None:
        self._spec = spec
        self._connections = connections
        self._simulated = spec.endpoint.simulated
        self._dialect = _dialect_of(spec)(spec if self._simulated else _expanded(spec), capture_tokens)
        self._use_key((key or "").strip())
        self._token_in: dict[Route, LlamaTokens | ChatTokens] = {}
        self._call_faults: dict[str, str | None] = {}
        """By replica, once that is known: why it cannot be given tools."""
        self._checking = asyncio.Lock()
        self._starts_in_reasoning = False
        """The latest whole reply showed that the model's template opens its reasoning."""
        self._may_drop_images = self._dialect.server == "ollama"
        self.first_call = FirstCall()
        self._refusal: str | None = None
        """What the server said in refusing a setting of the user's. No later call is sent."""

    def _use_key(self, key: str) -> None:
        endpoint, dialect = self._spec.endpoint, self._dialect
        headers = dialect.headers(key)
        if not self._spec.key_command:
            add_secret(endpoint.api_key_env or f"key of {self._spec.endpoint_name}", key)
        elif dialect.server == "azure":  # Its own header is for keys, and takes no Entra token.
            headers = dialect.headers(None) | {"Authorization": f"Bearer {key}"}
        self._key = key
        self._http = Http(self._connections, endpoint.timeouts, headers | expand(endpoint.headers, required=False))
        self._routes: dict[str, Route] = {}

    @property
    def max_output_tokens(self) -> int:
        """No request asks for more."""
        return self._dialect.max_output_tokens

    @property
    def model_name(self) -> str:
        return self._spec.name

    def for_model(self, name: str) -> "Client":
        """A client for other weights at the same endpoint. It can go on with this one's chats."""
        other = type(self)(replace(self._spec, name=name), self._key, self._connections, self._dialect.capture_tokens)
        other._call_faults = self._call_faults
        return other

    def chat(self, prompt: Prompt) -> Chat:
        return (TokenChat if self._dialect.capture_tokens else Chat)(self._dialect, self._dialect.opening(prompt))

    async def send(
        self,
        chat: Chat,
        caller: Caller,
        base_url: str,
        on_headers: OnHeaders | None = None,
        max_output: int | None = None,
    ) -> Turn:
        """Return the model's next turn or raise CallError. Any wait for a connection is the turn's `queued_s`.

        `max_output` caps this request's output limit, which is then left out only if this very request is refused.
        A request refused for a default is corrected and sent again; that generates nothing.
        """
        started = time.monotonic()
        route = self._routes.get(base_url) or self._route(base_url)
        dialect = self._dialect
        header = _trial_header(caller) if self._simulated else b""
        limit = dialect.output_limit(chat) if max_output is None else min(max_output, dialect.max_output_tokens)
        request = dialect.request(chat, caller, limit)
        corrections = 0
        while True:
            if self._refusal:
                raise self._stop(caller)
            try:
                if self._may_drop_images and chat.has_images:
                    await require_vision(self._http, route, self._spec.name)
                    self._may_drop_images = False
                if self._token_in:
                    turn = await self._in_tokens(chat, caller, as_bytes(request), limit, route, on_headers, header)
                else:
                    reply, queued_s = await self._exchange(route, request, on_headers, header)
                    turn = reply.turn(caller.calls)
                    turn.queued_s = queued_s
                    _refuse_if_hollow(turn, caller)
                    self._separate(turn)
                    chat.opening.tools.restore(turn)
                    self._price(turn, reply.tier)
                dialect.accepted = True
                break
            except RejectionError as rejection:
                if rejection.ending and rejection.billable:  # It ended a reply under way, at a cost that is unknown.
                    turn = Turn("", [], rejection.ending, Usage())
                    break
                if request == dialect.request(chat, caller, limit):  # else another call has learned meanwhile
                    limit = dialect.learn(rejection, chat, limit)
                refused, request = request, dialect.request(chat, caller, limit)
                if request != refused and corrections < _MAX_CORRECTIONS:
                    corrections += 1
                    continue
                if rejection.ending:
                    turn = Turn("", [], rejection.ending, Usage(), cost_usd=0.0 if price_of(self._spec) else None)
                    break
                failure = self._publishable(rejection, route)
                if dialect.refused:
                    self._refusal = self._refusal or str(failure)
                    continue
            except Interrupted:
                raise
            except CallError as error:
                failure = self._publishable(error, route)
            try:
                raise failure  # Out here it is not chained to the original, whose text may hold the key.
            finally:
                del failure  # It refers to this frame, and the cycle would keep the request alive.
        turn.dropped = dialect.dropped
        turn.latency_s = time.monotonic() - started - turn.queued_s
        if self._token_in and chat.opening.tools.schemas:
            if turn.calls:
                self._call_faults.setdefault(base_url, None)
            elif fault := await self.fault_with_calls(caller, base_url):
                raise CallError(fault, Remedy.STOP_RUN)
        return turn

    async def fault_with_calls(self, caller: Caller, base_url: str) -> str | None:
        """Why a feed's replica would lose a call that its model wrote well. Each is tried once."""
        async with self._checking:
            if base_url not in self._call_faults:
                route = self._routes.get(base_url) or self._route(base_url)
                chat, fault = self.chat(Prompt((), probe.TOOLS)), None
                chat.add(probe.ASKED)
                request, post = self._dialect.request(chat, caller, _PROBE_TOKENS), partial(self._post, route, caller)
                try:
                    known = self._simulated or await self._token_in[route].reads_calls(as_bytes(request), post)
                except UnreadableError as error:
                    known, fault = (
                        True,
                        f"cannot train {self._spec.alias} on tasks with tools: {error}. {_OTHER_PARSER}",
                    )
                except (UnsupportedError, RejectionError):
                    known = False
                except CallError:
                    return None  # It is tried again. Raising would have the turn before it drawn again.
                if not known:
                    structlog.get_logger().warning(f"the tool parser at {route.shown} could not be checked")
                self._call_faults[base_url] = fault
        return self._call_faults[base_url]

    async def _in_tokens(
        self,
        chat: Chat,
        caller: Caller,
        request: list[bytes],
        limit: int | None,
        route: Route,
        on_headers: OnHeaders | None,
        header: bytes,
    ) -> Turn:
        assert isinstance(chat, TokenChat)
        token_in = self._token_in[route]
        if isinstance(token_in, LlamaTokens):
            turn = await token_in.turn(chat, caller, request, limit or self._dialect.max_output_tokens)
        else:
            turn = await token_in.turn(
                chat, caller, request, limit, partial(self._post, route, caller, on_headers=on_headers, header=header)
            )
            if not (turn.tokens and turn.tokens.spans):
                self._separate(turn)
            chat.opening.tools.restore(turn)
        self._price(turn, None)
        return turn

    async def _post(
        self, route: Route, caller: Caller, body: list[bytes], on_headers: OnHeaders | None = None, header: bytes = b""
    ) -> tuple[Turn, bool]:
        reply, queued_s = await self._exchange(route, body, on_headers, header)
        turn, aborted = reply.turn(caller.calls), getattr(reply, "aborted", False)
        turn.queued_s = queued_s
        if not aborted:
            _refuse_if_hollow(turn, caller)
        return turn, aborted

    def _exchange(
        self, route: Route, body: Sequence[bytes | str], on_headers: OnHeaders | None, header: bytes
    ) -> Awaitable[tuple[Reply[Any], float]]:
        extra, streamed = header + self._dialect.extra_header, self._dialect.streamed
        return self._http.post(route, body, self._reply, on_headers, extra_header=extra, streamed=streamed)

    def _reply(self) -> Reply[Any]:
        """The server has taken a request."""
        if not self.first_call.is_over:
            self.first_call.end()
        return self._dialect.reply()

    def _stop(self, caller: Caller) -> CallError:
        setting = f"{caller.role.replace('.', '.models.', 1)}.{self._dialect.refused}"
        fix = f"{self._spec.alias} does not accept this {setting}: change it, or remove it from the sweep"
        return CallError(f"{self._refusal} ({fix})", Remedy.STOP_RUN)

    def _route(self, base_url: str) -> Route:
        try:
            url = self._dialect.url(URL(expand(base_url.strip(), required=False)))
        except ValueError:
            raise CallError(f"endpoint {self._spec.endpoint_name}: base_url is not a URL", Remedy.STOP_RUN) from None
        route = self._routes[base_url] = self._http.route(url)
        if self._dialect.capture_tokens:
            server = Server(self._dialect, self._http, route)
            self._token_in[route] = LlamaTokens(server) if self._dialect.server == "llama.cpp" else ChatTokens(server)
        return route

    def _separate(self, turn: Turn) -> None:
        cut = turn.finish != "stop"
        parts = split(turn.text, cut=cut)
        if not cut:
            self._starts_in_reasoning = parts.opener_missing and bool(parts.speech or turn.calls)
        if self._starts_in_reasoning and cut and not (parts.thoughts or turn.reasoning):
            parts = Parts("", [turn.text])  # cut off before any marker
        separate(turn, parts)

    def _price(self, turn: Turn, tier: str | None) -> None:
        if self._spec.price is not None or turn.cost_usd is None:
            price = price_of(self._spec, turn.usage.input or 0, tier)
            if price is not None and (cost := cost_of(price, turn.usage)) is not None:
                turn.cost_usd = cost

    def _publishable(self, error: CallError, route: Route) -> CallError:
        failure = CallError(
            without_secrets(f"{route.shown}: {error}"),
            error.remedy,
            retry_after=error.retry_after,
            unreachable=error.unreachable,
            billable=error.billable,
        )
        failure.status = error.status
        return failure


def _expanded(spec: ModelSpec) -> ModelSpec:
    """Planning has required the variables of every model that will be called."""
    extra_body = expand(spec.sampling.extra_body, required=False)
    return replace(spec, sampling=spec.sampling.model_copy(update={"extra_body": extra_body}))


def _dialect_of(spec: ModelSpec) -> type[Dialect]:
    dialect = _DIALECTS[spec.endpoint.api]
    return Ollama if dialect is OpenAIChat and server_of(spec.endpoint) == "ollama" else dialect


def _refuse_if_hollow(turn: Turn, caller: Caller) -> None:
    """Silence is the model's own only if it read the prompt and sampled something, if only an end token."""
    if turn.calls or turn.reasoning or turn.text.strip() or turn.finish in ("refusal", "overflow"):
        return
    sampled = len(turn.tokens.output_ids) if turn.tokens and turn.tokens.output_ids else turn.usage.output
    unproven = sampled == 0 or (sampled is None and turn.finish == "stop")
    # A user's or judge's silence is dealt with in the trial, whoever caused it.
    if turn.usage.input == 0 or (unproven and caller.role.startswith("agent")):
        raise CallError("the reply is empty, and the server counted no tokens for it", Remedy.RETRY, billable=True)


def _trial_header(caller: Caller) -> bytes:
    trial = [caller.suite, caller.task_id, caller.arm, caller.repeat, caller.role.partition(".")[0], caller.seed]
    header = json.dumps(trial).replace("\x7f", "\\u007f")
    return f"{TRIAL_HEADER}: {header}\r\n{TURN_HEADER}: {caller.turns}\r\n".encode()
