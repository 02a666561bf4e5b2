"""Requests for OpenAI's chat completions, and the variations of the servers that copy it."""

from collections.abc import Mapping, Sequence
from typing import Any

from yarl import URL

from rollmill_envs.protocol import Message
from rollmill_workers.job import ModelSpec
from rollmill_workers.models.apis.dialect import ListDialect, as_turn, valid_arguments
from rollmill_workers.models.apis.openai_chat_reply import ChatReply
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.failures import RejectionError
from rollmill_workers.models.providers import SELF_HOSTED, server_of
from rollmill_workers.models.turn import Turn

_WHOLE_DISTRIBUTION = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
"""A model's own defaults may truncate it, after which the logprobs would not be the sampler's."""
_TOKEN_FIELDS: dict[str | None, dict[str, Any]] = {
    "vllm": {"return_token_ids": True, **_WHOLE_DISTRIBUTION},
    "sglang": {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True, **_WHOLE_DISTRIBUTION},
    None: {"return_token_ids": True},  # A server of no stated kind is asked in vLLM's way.
}


class OpenAIChat(ListDialect):
    path = "/chat/completions"
    list_field = b"messages"

    def __init__(self, spec: ModelSpec, capture_tokens: bool) -> None:
        self.limit_field = "max_completion_tokens" if server_of(spec.endpoint) in ("openai", "azure") else "max_tokens"
        super().__init__(spec, capture_tokens)

    def settings(self) -> dict[str, Any]:
        sampling = self.spec.sampling
        fields: dict[str, Any] = {"reasoning_effort": sampling.reasoning_effort}
        if self.server == "openrouter" and sampling.reasoning_effort:
            fields = {"reasoning": {"effort": sampling.reasoning_effort}}
        if self.capture_tokens and self.server in _TOKEN_FIELDS:
            fields |= {"logprobs": True, "top_p": sampling.top_p or 1, **_TOKEN_FIELDS[self.server]}
        return fields

    def optional_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"stream_options": {"include_usage": True}}
        if self.spec.sampling.send_seed and self.server != "gemini":
            fields["seed"] = None
        if self.server == "openai":
            fields["prompt_cache_key"] = None
        if self.server == "openrouter" and "claude" in self.spec.name:
            fields["cache_control"] = {"type": "ephemeral"}
        return fields

    def root(self, base_url: URL) -> str:
        root = super().root(base_url)
        return f"/openai/deployments/{self.spec.name}" if self.server == "azure" and root == "/openai" else root

    def tool_fields(self, schemas: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {"tools": schemas, "parallel_tool_calls": self.spec.sampling.parallel_tool_calls}

    def system(self, texts: Sequence[str]) -> bytes:
        if len(texts) > 1 and self.server in ("gemini", *SELF_HOSTED):
            texts = ["\n\n".join(texts)]  # Many chat templates refuse, or drop, all but one.
        return super().system(texts)

    def message(self, message: Message, chat: Chat, index: int) -> bytes:
        if message["role"] == "assistant":
            return self.turn(as_turn(message), chat, index)
        return self.joined([message], chat, index)

    def turn(self, turn: Turn, chat: Chat, index: int) -> bytes:
        message: Message = {"role": "assistant", "content": turn.text}
        if turn.calls:
            message["content"] = turn.text or None
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": valid_arguments(call.arguments)},
                }
                for call in turn.calls
            ]
        elif not turn.text and self.server == "gemini":
            message["content"] = " "  # It refuses a message without text.
        if isinstance(turn.native, dict):
            _restore(message, turn.native, turn.reasoning)
        return self.joined([message], chat, index)

    def reply(self) -> ChatReply:
        return ChatReply(self.max_output_tokens, self.spec.endpoint.allow_missing_finish, self.capture_tokens)

    def learn(self, rejection: RejectionError, chat: Chat, limit: int | None) -> int | None:
        said = rejection.said
        if "max_completion_tokens' instead" in said or "max_completion_tokens instead" in said:
            self.limit_field = "max_completion_tokens"
        elif "unrecognized request argument" in said and "max_completion_tokens" in said:
            self.limit_field = "max_tokens"
        return super().learn(rejection, chat, limit)


def _restore(message: Message, native: dict[str, Any], reasoning: str | None) -> None:
    if "reasoning_field" in native:
        message[native["reasoning_field"]] = reasoning
    message.update(native.get("message", ()))
    for call, extra in zip(message.get("tool_calls", ()), native.get("calls", ()), strict=False):
        if extra:
            call["extra_content"] = extra
