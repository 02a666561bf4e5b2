"""A tokenizer's chat template, given messages in OpenAI chat form."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rollmill_envs.content import as_text
from rollmill_envs.protocol import Message
from rollmill_workers.models.tokens.formats import Schemas, UnreadableError
from rollmill_workers.models.wire.codec import parse_arguments

_BREAK = "\ufdd0\ufdef"
"""Two noncharacters. No token reaches across them, and `encode` leaves them out."""


class Template:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._arguments_as_text = False
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._added = frozenset(added)
        self._special = {number: token.content for number, token in added.items() if token.special}
        self._spelled_special = re.compile("|".join(map(re.escape, self._special.values())) or "(?!)")
        # Some tokenizers would turn `cd ./a` into `cd./a`.
        tidies = getattr(tokenizer, "clean_up_tokenization_spaces", False)
        self._verbatim = {"clean_up_tokenization_spaces": False} if tidies else {}

    def render(self, messages: Sequence[Message], tools: Schemas, prompting: bool) -> str:
        opening = next((at for at, message in enumerate(messages) if message["role"] == "assistant"), len(messages))
        text: str = self._tokenizer.apply_chat_template(
            [self._message(message, at < opening) for at, message in enumerate(messages)],
            tools=[dict(tool) for tool in tools] or None,
            tokenize=False,
            add_generation_prompt=prompting,
            **self._options,
        )
        return text

    async def probe(self, messages: Sequence[Message], tools: Schemas, prompting: bool) -> str:
        """`render`, which also learns whether this is one of the few templates that take arguments as JSON text."""
        try:
            return self.render(messages, tools, prompting)
        except Exception as error:
            if isinstance(error, TypeError) and not self._arguments_as_text:
                self._arguments_as_text = True
                return await self.probe(messages, tools, prompting)
            raise UnreadableError(f"the chat template fails on a conversation with tools ({error})") from None

    def encode(self, text: str, after: str = "") -> list[int]:
        """The ids that `text` has when it follows `after`. On its own, SentencePiece would begin it with a space."""
        ids = []
        for piece in text.split(_BREAK):
            before, whole = self._encode(after) if after else [], self._encode(after + piece)
            ids += whole[len(before) :] if whole[: len(before)] == before else self._encode(piece)
            after = "\n"
        return ids

    def decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False, **self._verbatim)
        return text

    def without_special(self, text: str, ids: Sequence[int]) -> str:
        """As a server leaves them out of a reply's content. One that the sample only spelled is text."""
        for token in self._special.keys() & ids:
            text = text.replace(self._special[token], "")
        return text

    def closing(self, ids: Sequence[int]) -> str:
        """The text of the last id if that is a marker, special or not, since an engine may be told to stop at any."""
        added = ids and ids[-1] in self._added
        return self.decode([ids[-1]]) if added else end_text(self._tokenizer, ids)

    def first_token(self, text: str) -> str:
        return self.decode(self.encode(text)[:1])

    def spells(self, text: str) -> bool:
        return text.strip() in self.decode(self.encode(text))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _message(self, message: Message, in_opening: bool) -> Message:
        content = as_text(message.get("content"))  # Many templates drop a list of parts, or print it as Python does.
        if message["role"] != "assistant":
            if not in_opening:  # A tool or a user who spells a special token must not end the message with it.
                content = self._spelled_special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], content)
            return {**message, "content": content}
        message = {**message, "content": content}
        if reasoning := message.get("reasoning"):
            message["reasoning_content"] = reasoning
            if not (message["content"] and message.get("tool_calls")):  # gpt-oss takes one or the other with a call
                message["thinking"] = reasoning
        if message.get("tool_calls") and not self._arguments_as_text:
            message["tool_calls"] = [
                {**call, "function": _with_object(call["function"])} for call in message["tool_calls"]
            ]
        return message


def end_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text of the last id if that is a special token, as one that ends a turn is."""
    last = list(ids[-1:])
    return "" if tokenizer.decode(last, skip_special_tokens=True) else tokenizer.decode(last, skip_special_tokens=False)


def _with_object(function: Message) -> Message:
    return {**function, "arguments": parse_arguments(function["arguments"]) or {}}
