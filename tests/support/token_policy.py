"""A tokenizer with a ChatML-like template, and a policy for `token_server`'s suite whose ids are not canonical."""

import json
import re

from rollmill import BaseSuite, Sample
from tests.support import token_server

SPECIAL = {"<start>": 256, "<end>": 257}
DONE = 258
"""One token for a word that `encode` spells in bytes, as a sampler may choose and a tokenizer never would."""


class Tokenizer:
    """Its template drops the reasoning from old turns, and writes a newline after the end token."""

    def apply_chat_template(self, messages, tools, tokenize, add_generation_prompt):
        text = f"<start>tools\n{json.dumps([tool['function']['name'] for tool in tools])}<end>\n" if tools else ""
        for message in messages:
            calls = "".join(
                f"<tool_call>{json.dumps(c['function'])}</tool_call>" for c in message.get("tool_calls", ())
            )
            text += f"<start>{message['role']}\n{message['content'].rpartition('</think>')[2]}{calls}<end>\n"
        return text + "<start>assistant\n" * add_generation_prompt

    def encode(self, text, add_special_tokens=False):
        parts = re.split("(<start>|<end>)", text)
        return [token for part in parts for token in ([SPECIAL[part]] if part in SPECIAL else part.encode())]

    def decode(self, ids, skip_special_tokens=False):
        words = {token: b"" if skip_special_tokens else text.encode() for text, token in SPECIAL.items()}
        return b"".join((words | {DONE: b"Done"}).get(t, b"") if t > 255 else bytes([t]) for t in ids).decode()


def sample(prompt_ids, seed, max_tokens):
    tokenizer = Tokenizer()
    if "<start>tool\n" in tokenizer.decode(prompt_ids):
        ids = [DONE, SPECIAL["<end>"]]
    else:
        call = f'{{ "name":"pick", "arguments":{{"n":{seed >> 7 & 1}}} }}'
        ids = tokenizer.encode(f"<think>🦜</think><tool_call>{call}</tool_call><end>")
    kept = ids[:max_tokens]
    return Sample(kept, [-token / 1000 for token in kept], "stop" if kept == ids else "length")


def sweep(**options):
    return {"suites": [{"use": token_server.__file__}]} | options


class Forgetful(BaseSuite):
    """After each step it blanks the first message."""

    def __init__(self):
        self.inner = token_server.suite()
        self.info = self.inner.info

    task_ids = property(lambda self: self.inner.task_ids)

    def identity(self):
        return {"version": "1"}

    def task_identity(self, task_id):
        return {}

    def describe(self, task_id):
        return self.inner.describe(task_id)

    def open(self, task_id, trial):
        inner = self.inner.open(task_id, trial)
        forward = {name: staticmethod(getattr(inner, name)) for name in dir(inner) if not name.startswith("_")}
        forward["revise"] = lambda self, messages: [{"role": "user", "content": "gone"}, *messages[1:]]
        return type("Revising", (), forward)()
