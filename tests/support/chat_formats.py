"""Small chat templates in the manner of three model families, and a vLLM-like or SGLang-like server for the first."""

import json
import re

from aiohttp import web

from tests.support import families

_MARKERS = ("<start>", "<end>", "<return>", "<call>", "<user>", "<result>", "<reply>")
_SPLIT = re.compile(f"({'|'.join(_MARKERS)})")


class Tagged:
    """As Qwen3: calls are JSON in tags, and reasoning before the last user message is dropped."""

    def apply_chat_template(self, messages, tools=None, tokenize=False, add_generation_prompt=False):
        last_user = max(at for at, message in enumerate(messages) if message["role"] == "user")
        text = "".join(
            self.message(message, at > last_user, message is messages[-1]) for at, message in enumerate(messages)
        )
        return (
            text
            + self.message({"role": "assistant", "content": "\0"}, False, False).partition("\0")[0]
            * add_generation_prompt
        )

    def message(self, message, recent, last):
        thought = (
            f"<think>{message['reasoning_content']}</think>\n\n" if recent and message.get("reasoning_content") else ""
        )
        calls = [f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in message.get("tool_calls", ())]
        said = "\n".join(filter(None, [message["content"], *calls]))
        return f"<start>{message['role']}\n{thought}{said}<end>\n"

    def encode(self, text, add_special_tokens=False):
        parts = _SPLIT.split(text)
        return [
            token for part in parts for token in ([256 + _MARKERS.index(part)] if part in _MARKERS else part.encode())
        ]

    def decode(self, ids, skip_special_tokens=False):
        markers = [b"" if skip_special_tokens else marker.encode() for marker in _MARKERS]
        return b"".join(markers[token - 256] if token > 255 else bytes([token]) for token in ids).decode()


class Swapping(Tagged):
    """As gpt-oss: the last turn ends with a token that the history never has."""

    def message(self, message, recent, last):
        text = super().message(message, recent, last).removesuffix("\n")
        if message["role"] != "assistant":
            return text
        return text.replace("<end>", "<call>" if message.get("tool_calls") else "<return>" if last else "<end>")


class Opening(Tagged):
    """As GLM: a turn ends with the token that opens the next message, and calls are not JSON in tags."""

    def message(self, message, recent, last):
        calls = (
            f"@{c['function']['name']} {json.dumps(c['function']['arguments'])}" for c in message.get("tool_calls", ())
        )
        opener = {"assistant": "<reply>", "tool": "<result>"}.get(message["role"], "<user>")
        return opener + message["content"] + "".join(calls)

    def parse(self, ids):
        said, _, call = self.decode(ids, skip_special_tokens=True).partition("@")
        name, _, arguments = call.partition(" ")
        return {"content": said, "tool_calls": [{"function": {"name": name, "arguments": arguments}}] if call else []}


class TokenInServer:
    """Plays the painting task in `Tagged`, writing a call otherwise than the template does."""

    PATHS = ("/tokenize", "/detokenize")
    CALL = json.dumps({"name": "paint", "arguments": json.dumps(families.ARGUMENTS)})
    TURNS = (
        "<think>Ask.</think>\n\nWhich colour?",
        f"<think>Go.</think>\n\n<tool_call>{CALL}</tool_call>",
        "It is done.",
    )

    def __init__(self):
        self.tokenizer, self.requests, self.ledger = Tagged(), [], []
        self.aborts_after = None
        """So many tokens of each request."""
        self.on_abort = lambda: None
        self.takes_ids = self.parses = self.constrains = True

    def render(self, body):
        messages = json.loads(json.dumps(body["messages"]))
        for message in messages:
            message["content"] = message["content"] or ""
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        prompting = body.get("add_generation_prompt", True)
        return self.tokenizer.encode(self.tokenizer.apply_chat_template(messages, add_generation_prompt=prompting))

    async def complete(self, request):
        body = await request.json()
        sglang = "return_input_ids_in_sglext" in body
        if request.path == "/tokenize":
            return web.json_response({"tokens": self.render(body)})
        if request.path == "/detokenize":
            return web.json_response({"prompt": self.tokenizer.decode(body["tokens"])})
        given = body.get("input_ids") if sglang else body.get("kv_transfer_params", {}).get("prompt_token_ids")
        prompt = (self.takes_ids and given) or self.render(body)
        text = self.tokenizer.decode(prompt)
        whole = self.TURNS[families.turn_in(text)]
        if self.constrains and (pattern := body.get("structured_outputs", body).get("regex")):
            whole = re.sub(r"\\(.)", r"\1", pattern)
        rest = self.tokenizer.encode(whole + "<end>")[len(text.rpartition("<start>assistant\n")[2]) :]
        probe = body["messages"][0]["content"] in ("Hello.", "Go.")
        output = rest[: min(body["max_tokens"], (not probe and self.aborts_after) or len(rest))]
        finish = "stop" if output == rest else "length" if len(output) == body["max_tokens"] else "abort"
        logprobs = [-(len(prompt) + at) / 1000 for at in range(len(output))]
        if not probe:
            self.requests.append(body)
            self.ledger += [(prompt + output[: at + 1], logprob) for at, logprob in enumerate(logprobs)]
        if finish == "abort":
            self.on_abort()
        delta = {"content": self.tokenizer.decode(output, skip_special_tokens=True)}
        call = re.search("<tool_call>(.*)</tool_call>", delta["content"])
        if self.parses and "tools" in body and finish == "stop" and call:
            function = json.loads(call[1])
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"])
            delta = {"content": whole.partition("<tool_call>")[0], "tool_calls": [{"id": "c", "function": function}]}
        choice = {"delta": delta, "finish_reason": finish, "logprobs": {"content": [{"logprob": p} for p in logprobs]}}
        chunks = [{"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(output)}}]
        if sglang:
            chunks.append({"choices": [], "sglext": {"input_ids": prompt, "output_ids": [output]}})
        else:
            choice |= {"token_ids": output, "prompt_token_ids": prompt}
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        return web.Response(text=events + "data: [DONE]\n\n", content_type="text/event-stream")
