"""Exact token ids from llama.cpp, whose chat route drops those of tokens that end inside a character.

The server renders and tokenises the prompt, samples through its token-in route, and parses the text for tool calls.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from rollmill_envs.protocol import Message
from rollmill_workers.models.apis.dialect import as_turn, request_seed
from rollmill_workers.models.apis.openai_chat_reply import real_logprob
from rollmill_workers.models.apis.reply import name_calls
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.failures import RejectionError
from rollmill_workers.models.reasoning import Parts, left_open, only_quoted, separate, split
from rollmill_workers.models.tokens import probe
from rollmill_workers.models.tokens.formats import UnreadableError
from rollmill_workers.models.tokens.server import Ids, Server, TokenChat
from rollmill_workers.models.turn import Caller, CallError, Tokens, Turn, Usage, call_as_dict

_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_JSON_GRAMMAR = r"""
object ::= "{" ws (string ":" ws value ws ("," ws string ":" ws value ws)*)? "}"
value ::= object | "[" ws (value ws ("," ws value ws)*)? "]" | string | number | "true" | "false" | "null"
string ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
ws ::= [ \n]{0,20}
"""


class _Rendered(Struct):
    prompt: str


class _Piece(Struct):
    piece: str | list[int]


class _Pieces(Struct):
    tokens: list[_Piece]


class _Probability(Struct):
    id: int
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: list["_Probability"] = []


class _Timings(Struct):
    cache_n: int | None = None


class _Completion(Struct):
    content: str
    tokens: list[int]
    stop_type: str
    model: str | None = None
    tokens_predicted: int | None = None
    completion_probabilities: list[_Probability] = []
    timings: _Timings | None = None


class _Choice(Struct):
    message: dict[str, Any]


class _Parsed(Struct):
    choices: list[_Choice]


class LlamaTokens:
    """Takes a model's turns on one replica."""

    def __init__(self, server: Server) -> None:
        self._dialect, self._ask = server.dialect, server.ask
        self._call_format: tuple[str, ...] | None = None

    async def turn(self, chat: TokenChat, caller: Caller, request: list[bytes], limit: int) -> Turn:
        """`request` is what the chat route would have been sent."""

        async def render(turn: Turn, messages: Sequence[Message], prompting: bool) -> list[int]:
            body = chat.rewritten(request, turn, messages) | {"add_generation_prompt": prompting}
            return await self._tokenize(await self._ask("/apply-template", body, _Rendered))

        rendered = await self._ask("/apply-template", request, _Rendered)
        try:
            extended = await chat.extended(render)
        except RejectionError:  # of a stand-in, which says nothing about the conversation
            extended = None
        prompt = extended or await self._tokenize(rendered)
        sampling = self._dialect.spec.sampling
        # Its own defaults truncate the distribution, after which the logprobs would not be the sampler's.
        settings: dict[str, Any] = {"top_k": 0, "min_p": 0, "top_p": sampling.top_p or 1}
        settings["temperature"] = 1 if sampling.temperature is None else sampling.temperature
        if sampling.send_seed:
            settings["seed"] = request_seed(caller)
        if chat.opening.tools.schemas:
            settings |= await self._call_grammar(chat)
        fixed = {"prompt": prompt, "n_predict": limit, "stream": False}
        asking = {"return_tokens": True, "n_probs": 1}
        sampled = await self._ask("/completion", settings | asking | sampling.extra_body | fixed, _Completion)

        spelled = await self._ask("/tokenize", {"content": sampled.tokens, "with_pieces": True}, _Pieces)
        pieces = [t.piece.encode() if isinstance(t.piece, str) else bytes(t.piece) for t in spelled.tokens]
        output = len(sampled.tokens) if sampled.tokens_predicted is None else sampled.tokens_predicted
        usage = Usage(len(prompt), output, sampled.timings.cache_n if sampled.timings else None)
        turn = Turn(sampled.content, [], "length" if sampled.stop_type == "limit" else "stop", usage, sampled.model)
        # Unlike the content, the pieces spell out special tokens, which some families' markers are.
        text = b"".join(pieces[:-1] if sampled.stop_type == "eos" else pieces).decode(errors="replace")
        opened = left_open(rendered.prompt)
        parts = split(text, opened, cut=turn.finish != "stop")
        if chat.opening.tools.schemas and sampled.stop_type == "eos" and sampled.content:
            read = await self._read_calls(request, text, sampled.tokens[-1])
            if read and only_quoted(opened + text, read.calls):
                parts = Parts(text, [])
            if read and parts.may_hold(read.calls):
                spoken = await self._read_calls(request, parts.blank(text), sampled.tokens[-1])
                read = read if spoken and len(spoken.calls) == len(read.calls) else spoken
            if read:
                turn.text, turn.calls = read.text, read.calls
                parts = parts._replace(speech=split(read.text).speech)
                name_calls(turn.calls, caller.calls)
        separate(turn, parts)
        turn.tokens = Tokens(prompt, sampled.tokens, await self._logprobs(prompt, sampled, pieces))
        return turn

    async def reads_calls(self, request: list[bytes], post: object) -> bool:
        """As in `ChatTokens`, but this server can simply be given the call."""
        body = msgspec.json.decode(b"".join(request))
        answered = await self._ask("/apply-template", body | {"messages": probe.ANSWERED}, _Rendered)
        if probe.drops_tools(answered.prompt):
            raise UnreadableError(probe.LEFT_OUT)
        text, ending = await self._written(probe.CALLING)
        if probe.NAME not in text:
            return False
        end_token = (await self._ask("/tokenize", {"content": ending}, Ids)).tokens[0]
        if not ((turn := await self._read_calls(request, text, end_token)) and probe.is_call(turn)):
            raise UnreadableError(f"{probe.NOT_READ_BACK}: {text!r}")
        return True

    async def _tokenize(self, rendered: _Rendered) -> list[int]:
        return (await self._ask("/tokenize", {"content": rendered.prompt, "add_special": True}, Ids)).tokens

    async def _read_calls(self, request: list[bytes], text: str, end_token: int) -> Turn | None:
        """Have the server parse `text` in its model's format: as the start of a reply that it must end at once."""
        body = msgspec.json.decode(b"".join(request))
        body["messages"].append({"role": "assistant", "content": text})
        body |= {"stream": False, "max_tokens": 1, "temperature": 0, "logit_bias": [[end_token, 100]]}
        body["chat_template_kwargs"] = {**body.get("chat_template_kwargs", {}), "enable_thinking": False}
        try:
            parsed = await self._ask(None, body, _Parsed)
        except CallError as error:
            if "Failed to parse" in str(error) or (isinstance(error, RejectionError) and error.ending):
                return None  # The model's own doing: what it wrote stays text.
            raise
        return next((read for choice in parsed.choices if (read := as_turn(choice.message)).calls), None)

    async def _logprobs(self, prompt: list[int], sampled: _Completion, pieces: list[bytes]) -> list[float | None]:
        """A character's tokens share one entry, which is the last one's. The others are asked for one by one."""
        entries = iter(sampled.completion_probabilities)
        entry = next(entries, None)
        logprobs: list[float | None] = []
        spelled = 0
        for position, (token, piece) in enumerate(zip(sampled.tokens, pieces, strict=False)):
            spelled += len(piece)
            if entry is not None and entry.id == token and spelled >= len(entry.bytes or ()):
                logprobs.append(real_logprob(entry.logprob))
                entry, spelled = next(entries, None), 0
            else:
                logprobs.append(await self._logprob_of(token, prompt + sampled.tokens[:position]))
        return logprobs

    async def _logprob_of(self, token: int, context: list[int]) -> float | None:
        for candidates in (64, 1 << 14):
            # Forcing a whole character makes the server report this position's candidates.
            body = {"prompt": context, "n_predict": 1, "n_probs": candidates, "grammar": 'root ::= "a"'}
            for entry in (await self._ask("/completion", body, _Completion)).completion_probabilities:
                for candidate in entry.top_logprobs:
                    if candidate.id == token:
                        return real_logprob(candidate.logprob)
        return None

    async def _call_grammar(self, chat: Chat) -> dict[str, Any]:
        """Keep a call well formed once the model has begun one, as the chat route does."""
        if self._call_format is None:
            self._call_format = await self._learn_call_format()
        if not self._call_format:
            return {}
        before, between, after = map(_literal, self._call_format)
        names = " | ".join(_literal(schema["function"]["name"]) for schema in chat.opening.tools.schemas)
        more = "" if self._dialect.spec.sampling.parallel_tool_calls is False else "(ws call)*"
        tags = _TAG.findall("".join(self._call_format))
        return {
            "grammar": f"root ::= call {more}\ncall ::= {before} ({names}) {between} object {after}{_JSON_GRAMMAR}",
            "grammar_lazy": True,
            "grammar_triggers": [{"type": 1, "value": tags[0]}],
            "preserved_tokens": tags,
        }

    async def _learn_call_format(self) -> tuple[str, ...]:
        """What the template writes around a call's name and JSON arguments, if it opens the call with a tag."""
        written, _ = await self._written(
            {**probe.CALLING, "tool_calls": [call_as_dict("c00000000", probe.NAME, '{"k":"v"}')]}
        )
        match = re.fullmatch(rf'({_TAG.pattern})(.*){probe.NAME}(.*)\{{"k": ?"v"\}}(.*)', written, re.DOTALL)
        return (match[1] + match[2], match[3], match[4]) if match else ()

    async def _written(self, calling: Message) -> tuple[str, str]:
        """What the template writes for a message with a call, and after it. Empty if that cannot be told."""
        bodies = ({"messages": [probe.ASKED, reply, probe.ASKED]} for reply in (probe.SPEAKING, calling))
        try:
            said, called = [(await self._ask("/apply-template", body, _Rendered)).prompt for body in bodies]
        except RejectionError:
            return "", ""
        opening, _, ending = said.partition(probe.SPEECH)
        if not (called.startswith(opening) and called.endswith(ending)):
            return "", ""
        return called.removeprefix(opening).removesuffix(ending).lstrip(), ending


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
