"""A task with a tool, reasoning and a simulated user, and a policy that solves it in any chat template's format."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

from rollmill import Sample, Suite, Task, Tool, call
from rollmill_workers.prefix import shared_length
from tests.support.function_model import sweep_on

ANSWER, RESULT = "Blue, two coats.", "It is painted."
ARGUMENTS = {"colour": "light blue", "coats": 2}
FUNCTION = {"name": "paint", "arguments": ARGUMENTS}
TURNS = (
    ({"content": "Which colour?"}, {"role": "user", "content": ANSWER}),
    (
        {"content": "", "tool_calls": [{"id": "c00001000", "type": "function", "function": FUNCTION}]},
        {"role": "tool", "tool_call_id": "c00001000", "name": "paint", "content": RESULT},
    ),
    ({"content": "The wall is done."}, {"role": "user", "content": "Thanks."}),
)
MARKER = re.compile(r"<[|｜/]?[\w▁:\"]+[|｜]?>|\[/?[A-Z_]+\]")


def paint(db, colour: str, coats: int) -> str:
    """Paint the wall.

    Args:
        colour: Of the paint.
        coats: How many.
    """
    db["walls"]["w"] = {"colour": colour, "coats": coats}
    return RESULT


def painting():
    task = Task("wall", "Paint it.", user="You want blue.", solution=[call("paint", **ARGUMENTS)], says=["done"])
    return Suite("painting", state={"walls": {}}, tools=[paint], tasks=[task], system="Be brief.")


def user(body):
    return "###STOP###" if "done" in body["messages"][-1]["content"] else ANSWER


def sweep(user_model, **keys):
    return sweep_on(user_model, painting(), user={"model": "m"}, **keys)


def turn_in(prompt):
    return (ANSWER in prompt) + (RESULT in prompt)


def conversation(turns):
    """The messages before the perfect policy's turn of this number."""
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Paint it."}]
    for reply, answer in TURNS[:turns]:
        messages += [{"role": "assistant", **reply}, answer]
    return messages


def trl_templates():
    return Path(find_spec("trl").origin).with_name("chat_templates")


def trl_tokenizer(name):
    """Byte-level, with the template's markers as special tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    template, alphabet = (trl_templates() / f"{name}.jinja").read_text(), sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(sorted(set(MARKER.findall(template))))
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template)


def renderer(tokenizer):
    def render(messages, prompting):
        options = {"tools": [Tool.from_function(paint).schema], "tokenize": False, "add_generation_prompt": prompting}
        try:
            return tokenizer.apply_chat_template(messages, **options)
        except TypeError:  # it takes arguments as text
            as_text = json.dumps(messages).replace(json.dumps(ARGUMENTS), json.dumps(json.dumps(ARGUMENTS)))
            return tokenizer.apply_chat_template(json.loads(as_text), **options)

    return render


class Perfect:
    """Writes each turn as the template does."""

    def __init__(self, tokenizer):
        self._tokenizer, self._render = tokenizer, renderer(tokenizer)
        self.prompts = []

    def __call__(self, request):
        self.prompts.append(prompt := self._tokenizer.decode(request.prompt_ids))
        ids = self._tokenizer.encode(self.text(turn_in(prompt)), add_special_tokens=False)
        return Sample(ids, [-1.0] * len(ids))

    def text(self, number):
        (reply, answer), before, thought = TURNS[number], conversation(number), f"Thought {number}."
        messages = [*before, {"role": "assistant", "reasoning_content": thought, "thinking": thought, **reply}]
        prompt, whole = self._render(before, True), self._render(messages, False)
        # From the end of the message before, as the template may have moved what came earlier.
        opening, written = (text.rpartition(before[-1]["content"])[2] for text in (prompt, whole))
        shared = re.sub(r"<[^<>]*\Z", "", opening[: shared_length(opening, written)])
        text = written[len(shared) :].rstrip()
        if "</think>" in opening or "<channel|>" in opening:  # the prompt has closed the reasoning
            text = re.split(r"</think>|<channel\|>", text)[-1].lstrip()
        elif opening.rstrip().endswith("<think>") and not re.search(f"{thought}.*</think>", text, re.DOTALL):
            text = f"{thought}</think>{text.rpartition('</think>')[2]}"
        if "<|observation|>" in self._render(conversation(2), True):  # GLM ends a turn by opening the next message
            text += "<|observation|>" if answer["role"] == "tool" else "<|user|>"
        return text
