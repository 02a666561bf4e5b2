import json
import re

import pytest

from rollmill_workers.models.reasoning import split
from tests.support.api_streams import EVENTS, body_of
from tests.support.scripted_http import answer, response, stream, talking


@pytest.mark.parametrize(
    ("text", "speech"),
    [
        ("<think>42</think>41", "41"),
        ("\n<think>\nIt is 42.\n</think>\n\n41", "41"),
        ("<think> maybe 42 </think> it is 41", "it is 41"),
        ("<think></think>41", "41"),
        ("<think>42</think>41<think>43</think>", "41"),
        ("Well.\n<thinking>42</thinking>\n41", "Well.\n\n41"),
        ("It is 42.\n</think>\n\n41", "41"),
        ("42</think>41", "41"),
        ("maybe 42 </think> 41", "41"),
        ('I could say "42"</think>"41"', '"41"'),
        ("<think>It may be 42", ""),
        ("<think> the answer may be 42, or", ""),
        ("Let me check: <thinking>42</thinking> 41", "Let me check:  41"),
        ("**42**</think>**41**", "**41**"),
        ("<think>I end with `</think>` and 42</think>41", "41"),
        ("<think>42</think>It ends with </think>, then 41.", "It ends with </think>, then 41."),
        ("[THINK]42[/THINK]41", "41"),
        ("◁think▷42◁/think▷41", "41"),
        ("<seed:think>42</seed:think>41", "41"),
        ("<|channel>thought\n42<channel|>41", "41"),
        ("<|START_THINKING|>42<|END_THINKING|><|START_RESPONSE|>41<|END_RESPONSE|>", "41"),
        ("<|channel|>analysis<|message|>42<|end|><|start|>assistant<|channel|>final<|message|>41<|return|>", "41"),
    ],
)
def test_reasoning_is_cut(text, speech):
    assert split(text).speech == speech


@pytest.mark.parametrize(
    "text",
    [
        " 1 < 2 [sic] ",
        "Models write <think> and </think> around it.",
        "Wrap it like <think>this</think> please.",
        "Use `<think>a</think>` for that.",
        'The tag "</think>" ends it.',
        "The closing tag is </think>.",
        "It ends with </think> in Qwen",
        "<think> is the tag that opens it.",
        "Like so:\n```xml\n<think>\na\n</think>\n```",
        "Done.<|end|>",
        "Use **</think>** there.",
    ],
)
def test_a_mention_is_speech(text):
    assert split(text) == (text, [], False)


@pytest.mark.parametrize("api", EVENTS)
async def test_a_reply_that_is_cut_off_in_its_reasoning_says_nothing(api):
    turn = await answer(stream(body_of(api, text="<think> it may be 42", cut_off=True)), api=api)
    assert (turn.text, turn.reasoning, turn.finish) == ("", "it may be 42", "length")


@pytest.mark.parametrize("api", EVENTS)
async def test_tags_across_chunks_are_read_and_go_back_as_they_came(api):
    text = "<think>It is 42.</think>\n41"
    async with talking(stream(body_of(api, text=text, piece=3)), api=api) as talk:
        turn = await talk.send()
        talk.chat.add_turn(turn)
        await talk.send()
    assert (turn.text, turn.reasoning) == ("41", "It is 42.")
    sent = json.dumps(talk.requests[1].body)
    assert json.dumps(text) in sent and sent.count("It is 42.") == 1


async def test_a_cut_reply_is_reasoning_once_the_template_is_known_to_open_it():
    whole, cut = (body_of("openai-chat", text=text, cut_off=text == "42 or") for text in ("42</think>41", "42 or"))
    async with talking(stream(whole), stream(cut)) as talk:
        assert [(await talk.send()).text for _ in range(2)] == ["41", ""]


@pytest.mark.parametrize(
    ("prompt", "text", "speech", "calls"),
    [
        ("Hi", "[THINK]42[/THINK]41", "41", []),
        ("Hi<think>\n", "It is 42", "", []),
        ("Hi", "<think><call>draft</call></think>41", "41", []),
        ("Hi<think>\n", "<call>draft</call></think>41<call>real</call>", "41", ["real"]),
    ],
)
async def test_the_token_route_of_llama_cpp(prompt, text, speech, calls):
    def server(request):
        if request.target == "/apply-template":
            return response(200, {"prompt": f"{request.body['messages'][2:]}{prompt}"})
        if request.target == "/tokenize":
            pieces = [{"piece": text}, {"piece": "<end>"}]
            return response(200, {"tokens": pieces if request.body.get("with_pieces") else [1]})
        if request.target == "/v1/chat/completions":
            written = request.body["messages"][-1]["content"]
            found = [{"id": name, "function": {"name": name}} for name in re.findall("<call>(.*?)</call>", written)]
            message = {"content": re.sub("<call>.*?</call>", "", written), "tool_calls": found}
            return response(200, {"choices": [{"message": message}]})
        content = re.sub(r"\[/?THINK\]", "", text)  # special tokens are left out
        return response(200, {"content": content, "tokens": [7, 2], "stop_type": "eos"})

    turn = await answer(server, server="llama.cpp", capture_tokens=True)
    assert (turn.text, [call.name for call in turn.calls], turn.tokens.output_ids) == (speech, calls, [7, 2])
