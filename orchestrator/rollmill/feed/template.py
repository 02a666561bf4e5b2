"""A tokenizer's chat template, given messages in OpenAI chat form."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollmill_envs.protocol import Message
from rollmill_workers.models.tokens.formats import Schemas, UnreadableError
from rollmill_workers.models.wire.codec import parse_arguments


class Template:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._arguments_as_text = False
        self._added = frozenset(getattr(tokenizer, "added_tokens_decoder", ()))

    def render(self, messages: Sequence[Message], tools: Schemas, prompting: bool) -> str:
        text: str = self._tokenizer.apply_chat_template(
            [self._message(message) for message in messages],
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

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def closing(self, ids: Sequence[int]) -> str:
        """The text of the last id if that is a marker, special or not, since an engine may be told to stop at any."""
        added = ids and ids[-1] in self._added
        return self.decode([ids[-1]]) if added else end_text(self._tokenizer, ids)

    def first_token(self, text: str) -> str:
        return self.decode(self.encode(text)[:1])

    def spells(self, text: str) -> bool:
        return text.strip() in self.decode(self.encode(text))

    def _message(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        message = {**message, "content": message.get("content") or ""}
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
