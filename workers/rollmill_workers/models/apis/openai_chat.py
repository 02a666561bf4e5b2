"""Requests for OpenAI's chat completions, and the variations of the servers that copy it."""

from collections.abc import Mapping, Sequence
from typing import Any

from yarl import URL

from rollmill_envs.content import ImagePart, images_in
from rollmill_envs.protocol import Message
from rollmill_workers.models.apis.dialect import ListDialect, as_turn
from rollmill_workers.models.apis.images import url_gap, written
from rollmill_workers.models.apis.openai_chat_reply import ChatReply
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.failures import RejectionError
from rollmill_workers.models.turn import Turn, call_as_dict


class OpenAIChat(ListDialect):
    path = "/chat/completions"
    list_field = b"messages"

    def settings(self) -> dict[str, Any]:
        sampling, profile = self.sampling, self.profile
        fields: dict[str, Any] = {"reasoning_effort": sampling.reasoning_effort}
        if profile.nested_effort and sampling.reasoning_effort:
            fields = {"reasoning": {"effort": sampling.reasoning_effort}}
        if self.capture_tokens and profile.token_fields:
            fields |= {"logprobs": True, "top_p": sampling.top_p or 1, **dict(profile.token_fields)}
        return fields

    def optional_fields(self) -> dict[str, Any]:
        fields, profile = super().optional_fields(), self.profile
        if profile.stream_options:
            fields["stream_options"] = {"include_usage": True}
        if profile.seed_field and self.sampling.send_seed:
            fields[profile.seed_field] = None
        if profile.cache_control:
            fields["cache_control"] = {"type": "ephemeral"}
        return fields

    def root(self, base_url: URL) -> str:
        root = super().root(base_url)
        return f"/openai/deployments/{self.spec.name}" if self.server == "azure" and root == "/openai" else root

    def tools(self, schemas: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        return schemas

    def system(self, texts: Sequence[str]) -> bytes:
        if len(texts) > 1 and self.profile.one_system_message:
            texts = ["\n\n".join(texts)]  # Many chat templates refuse, or drop, all but one.
        return super().system(texts)

    def message(self, message: Message, chat: Chat, index: int) -> bytes:
        if message["role"] == "assistant":
            return self.turn(as_turn(message), chat, index)
        if type(content := message.get("content")) is list and images_in(content):
            message = {**message, "content": written(content, _image)}
        if message["role"] == "tool" and self.profile.tool_name:
            message = {**message, "tool_call_id": self.call_id(message["tool_call_id"])}
            if "name" in message:
                message["name"] = chat.opening.tools.name_out(message["name"])
        return self.joined([message], chat, index)

    def turn(self, turn: Turn, chat: Chat, index: int) -> bytes:
        message: Message = {"role": "assistant", "content": turn.text}
        if turn.calls:
            message["content"] = turn.text or None
            message["tool_calls"] = [call_as_dict(*self.as_sent(call, chat)) for call in turn.calls]
            if self.profile.reasoning_on_calls:
                message[self.profile.reasoning_on_calls] = ""
            if signature := self.profile.unsigned_call:
                message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": signature}}
        elif not turn.text and self.profile.no_empty_reply:
            message["content"] = " "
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


def _image(part: ImagePart) -> dict[str, Any]:
    return {"type": "image_url", "image_url": part["image_url"] | {"url": url_gap(part)}}


def _restore(message: Message, native: dict[str, Any], reasoning: str | None) -> None:
    if "reasoning_field" in native:
        message[native["reasoning_field"]] = reasoning
    if "thinking" in native:
        text = [{"type": "text", "text": message["content"]}] if message["content"] else []
        message["content"] = native["thinking"] + text
    message.update(native.get("message", ()))
    for call, extra in zip(message.get("tool_calls", ()), native.get("calls", ()), strict=False):
        if extra:
            call["extra_content"] = extra
