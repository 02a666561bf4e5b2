"""Chat on Ollama's own route. Its OpenAI route cuts a prompt that is too long, and cannot be told not to."""

import re
from typing import Any

import msgspec
from yarl import URL

from rollmill_workers.models.apis.dialect import text_of
from rollmill_workers.models.apis.openai_chat import OpenAIChat
from rollmill_workers.models.apis.openai_chat_reply import ChatReply
from rollmill_workers.models.apis.reply import parse_object
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.turn import Caller, CallError, Remedy
from rollmill_workers.models.wire.codec import Pieces, as_bytes, encode
from rollmill_workers.models.wire.http import Document, Http
from rollmill_workers.models.wire.route import Route

_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "seed", "stop", "frequency_penalty", "presence_penalty")


class Ollama(OpenAIChat):
    streamed = False

    def url(self, base_url: URL) -> URL:
        return base_url.with_path(self.root(base_url).removesuffix("/v1") + "/api/chat", keep_query=True)

    def request(self, chat: Chat, caller: Caller, limit: int | None) -> Pieces:
        body = msgspec.json.decode(b"".join(as_bytes(super().request(chat, caller, limit))))
        options = {field: body.pop(field) for field in _OPTIONS if field in body}
        if self.limit_field in body:
            options["num_predict"] = body.pop(self.limit_field)
        if effort := body.pop("reasoning_effort", None):
            body["think"] = effort != "none" and effort
        names: dict[str, str] = {}
        for message in body["messages"]:
            if isinstance(parts := message.get("content"), list):
                urls = (part["image_url"]["url"] for part in parts if "image_url" in part)
                message["images"] = [url.partition(",")[2] for url in urls]
            message["content"] = text_of(message.get("content"))
            if "reasoning" in message:
                message["thinking"] = message.pop("reasoning")
            for call in message.get("tool_calls", ()):
                names[call["id"]] = call["function"]["name"]
                call["function"]["arguments"] = msgspec.Raw(call["function"]["arguments"])
            if message.get("tool_call_id") in names:
                message["tool_name"] = names[message["tool_call_id"]]
        fixed = {"options": options | body.get("options", {}), "stream": False, "truncate": False, "shift": False}
        return [encode(body | fixed)]

    def reply(self) -> ChatReply:
        return _OllamaReply(self.max_output_tokens, False, False)


class _OllamaReply(ChatReply):
    __slots__ = ()

    def take_document(self, document: dict[str, Any]) -> None:
        message = document.get("message") or {}
        finish = document.get("done_reason") if document.get("done_reason") in ("stop", "length") else "aborted"
        choice = {"message": message | {"reasoning": message.get("thinking")}, "finish_reason": finish}
        usage = {"prompt_tokens": document.get("prompt_eval_count"), "completion_tokens": document.get("eval_count")}
        super().take_document({"model": document.get("model"), "choices": [choice], "usage": usage})


async def require_vision(http: Http, route: Route, model: str) -> None:
    """Ollama answers for a model that takes no images as if the request had none."""
    root = re.sub(r"/(api|v1)/[\w/]+$", "", route.url.path)
    show = http.route(route.url.with_path(f"{root}/api/show", keep_query=True))
    details, _ = await http.post(show, [encode({"model": model})], Document, streamed=False)
    if "vision" not in (parse_object(details.body).get("capabilities") or ()):
        raise CallError(
            f"{model} takes no images, and Ollama would leave them out (choose a vision model)", Remedy.STOP_RUN
        )
