"""Reading a sample in its model family's format. The parser is the first that reads back what the template writes."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from types import SimpleNamespace
from typing import Any, NamedTuple

from rollmill_envs.protocol import Message
from rollmill_workers.models.apis.dialect import as_turn
from rollmill_workers.models.reasoning import Parts, left_open, only_quoted, separate, split, unframed
from rollmill_workers.models.tokens import probe
from rollmill_workers.models.turn import Turn
from rollmill_workers.models.wire.codec import parse_arguments
from rollmill_workers.prefix import shared_length

Schemas = Sequence[Mapping[str, Any]]
PROMPT_END = 32
"""So many of a prompt's last ids hold its generation prompt."""

_TAGGED = re.compile(r'<tool_call>((?:"(?:[^"\\]|\\.)*+"|(?!</?tool_call>)[^"])*+)</tool_call>', re.DOTALL)
"""A tag inside a JSON string is part of an argument."""
_HARMONY_CALL = re.compile(
    r"(?:<\|channel\|>\w+)? ?(to=functions\.[^\s<]+)(?:<\|channel\|>\w+)? ?(?:<\|constrain\|>)?\w*(?=<\|message\|>)"
)
"""gpt-oss names a tool before or after the channel. Its template, and so its response template, know only one way."""
_HARMONY_PREAMBLE = re.compile(r"<\|channel\|>commentary<\|message\|>(.*?)<\|end\|>", re.DOTALL)
"""What gpt-oss says to the user before a call, which its response template drops."""
_MENDED = {
    r"\\s*(?P<value>.*?)\\s*": r"\\n?(?P<value>.*?)\\n?",
    '"value_parser": {"name": "text"}': '"value_parser": {"name": "text", "args": {"strip": false}}',
    r"(?P<name>\\w+)": r"(?P<name>[\\w.-]+)",
}
"""In a response template's JSON. As published, some strip an argument's indentation, or miss a tool like `get-user`."""


class Written(NamedTuple):
    """A sample, with its special tokens spelled out."""

    text: str
    end: str
    """The token that ended it, which `text` is without."""
    prompt: str
    """At least its generation prompt."""
    tools: Schemas
    ids: list[int] | None = None


Parser = Callable[[Written], Awaitable[Message]]


class UnreadableError(Exception):
    """Says why calls in this template's format cannot be used."""


async def read(parse: Parser, written: Written, *, cut: bool) -> Turn:
    """The sample's speech, reasoning and calls. A call in reasoning, or in a sample that was cut off, is none."""
    message = {"content": written.text} if cut else await parse(written)
    turn, opened = _as_turn(message), left_open(written.prompt)
    quoted = only_quoted(opened + written.text, turn.calls)
    parts = Parts(written.text, []) if quoted else split(written.text, opened, cut=cut)
    if parts.may_hold(turn.calls) or (parts.thoughts and not (turn.calls or cut)):
        spoken = _as_turn(await parse(written._replace(text=parts.blank(written.text), ids=None)))
        turn = turn if len(spoken.calls) == len(turn.calls) else spoken
    if (own := split(turn.text, cut=cut)).thoughts:
        parts = parts._replace(speech=own.speech) if parts.thoughts else own
    else:  # The parser may have taken out the reasoning, or only its markers.
        whole = all(thought.strip() in turn.text for thought in parts.thoughts) and turn.text.strip() != parts.speech
        parts = parts._replace(speech=parts.blank(turn.text).strip() if whole and parts.thoughts else turn.text)
    if not parts.thoughts:
        turn.text = unframed(turn.text)
        turn.reasoning = message.get("reasoning_content") or message.get("thinking") or None
    separate(turn, parts)
    return turn


async def find_parser(
    render: Callable[[list[Message], Schemas, bool], Awaitable[str]], tokenizer: Any = None, given: Parser | None = None
) -> Parser:
    """`render` takes messages, tools and whether to add the generation prompt.

    Raises:
        UnreadableError: The template loses a call or its result, or no parser gets the call back.
    """
    prompt = await render([probe.ASKED], probe.TOOLS, True)
    called = _reply_in(await render([probe.ASKED, probe.CALLING], probe.TOOLS, False), prompt)
    if probe.NAME not in called.text or probe.RESULT not in await render(probe.ANSWERED, probe.TOOLS, True):
        raise UnreadableError(probe.LEFT_OUT)
    said = _reply_in(await render([probe.ASKED, probe.SPEAKING], probe.TOOLS, False), prompt)
    ending = said.text.partition(probe.SPEECH)[2]
    samples = [one._replace(text=one.text.removesuffix(ending), end=ending) if one.text.endswith(ending) else one
               for one in (called, said)]  # fmt: skip

    parsers = iter([given]) if given else _parsers(tokenizer, ending)
    while parse := await asyncio.to_thread(next, parsers, None):  # importing TRL takes seconds
        try:
            call_turn, speech_turn = [await read(parse, sample, cut=False) for sample in samples]
        except Exception as error:
            raise UnreadableError(f"the parser fails on {called.text!r} ({error!r})") from error
        if probe.is_call(call_turn) and (given or (speech_turn.text.strip(), speech_turn.calls) == (probe.SPEECH, [])):
            return parse
    tried = "`parse` does not read" if given else "no parser reads"
    raise UnreadableError(f"{tried} back this call, as the chat template writes it: {called.text!r}")


async def parse_tagged(written: Written) -> Message:
    """JSON in `<tool_call>` tags, which needs no library. A call that is not well formed stays text, as in vLLM."""
    calls = [parse_arguments(body) for body in _TAGGED.findall(written.text) if written.tools]
    if not calls or not all(call and isinstance(call.get("name"), str) for call in calls):
        return {"content": written.text}
    return {"content": _TAGGED.sub("", written.text).strip(), "tool_calls": [{"function": call} for call in calls]}


def _parsers(tokenizer: Any, ending: str) -> Iterator[Parser]:
    if (own := getattr(tokenizer, "response_template", None)) and _has_library():
        yield _library_parser(own, ending)
    yield parse_tagged
    needs = "calls are not JSON in <tool_call> tags, and other formats need"
    if not _has_library():
        raise UnreadableError(f'{needs} transformers 5.15 or later and TRL\'s response templates ("rollmill[trl]")')
    try:
        from trl import chat_template_utils as known
    except (ImportError, RuntimeError) as error:  # TRL wraps the failures of its own imports
        raise UnreadableError(f'{needs} TRL\'s response templates (pip install "rollmill[trl]"; {error})') from None
    with suppress(ValueError):
        recognised = known.add_response_schema(SimpleNamespace(chat_template=getattr(tokenizer, "chat_template", "")))
        yield _library_parser(recognised.response_template, ending)
    for template in vars(known).values():  # A fine-tuned model often has its family's format under another template.
        if isinstance(template, dict) and "fields" in template:
            yield _library_parser(template, ending)


def _has_library() -> bool:
    """Earlier versions guess an argument's type, or take reasoning for speech."""
    try:
        return tuple(map(int, version("transformers").split(".")[:2])) >= (5, 15)
    except PackageNotFoundError:
        return False


def _library_parser(template: Mapping[str, Any], ending: str) -> Parser:
    from transformers.utils.chat_parsing import parse_response

    source = json.dumps(template)
    for published, mended in _MENDED.items():
        source = source.replace(published, mended)
    template = json.loads(source)

    async def parse(written: Written) -> Message:
        text = _HARMONY_CALL.sub(r" \1<|channel|>commentary json", written.text)
        text = _HARMONY_PREAMBLE.sub(r"<|channel|>final<|message|>\1<|return|>", text)
        for end in dict.fromkeys((written.end, ending)):  # A model may have more end tokens than its template.
            with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
                message = parse_response(text + end, template, prefix=written.prompt, tools=list(written.tools))
                calls = message.get("tool_calls", ())
                if all(written.tools and isinstance(call["function"]["name"], str) for call in calls):
                    return {**message, "content": (message.get("content") or "").removesuffix(end)}
        return {"content": written.text}

    return parse


def _reply_in(conversation: str, prompt: str) -> Written:
    """A generation prompt may begin the reply otherwise than the history does, as with an open `<think>`."""
    shared = prompt[: shared_length(prompt, conversation)]
    shared = shared if shared == prompt else re.sub(r"<[^<>]*\Z", "", shared)
    return Written(conversation[len(shared) :].rstrip(), "", shared, probe.TOOLS)


def _as_turn(message: Message) -> Turn:
    return as_turn({**message, "tool_calls": [{"id": "", **call} for call in message.get("tool_calls") or ()]})
