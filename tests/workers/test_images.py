"""Images on their way to each API, from suites, agents and programs, and into a run's directory."""

import json
import shutil
import tracemalloc

import anthropic
import openai
import pytest

import rollmill
from rollmill import Feed, FeedError, Image, Observation, Suite, Task, call
from rollmill.query.images import read_image, reference_in
from rollmill.store.folder import LocalFolder
from rollmill.store.replies import RECENT_FOLDER, adopt_recent
from rollmill_envs.content import as_content
from rollmill_workers.models.turn import CallError
from rollmill_workers.trial.journal import Journal
from tests.support import plain_program
from tests.support.counter import serving
from tests.support.function_model import FunctionModel, rows, run, sweep_on, turn
from tests.support.gateway import PLAIN, says, sweeping
from tests.support.pictures import b64, data_url, picture, pictures_in, stored_pictures
from tests.support.scripted_http import PROMPT, response, talking
from tests.support.token_server import TokenServer, sweep_for

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.IncompleteRunWarning")
PHOTO, LEFT, RIGHT, OWN = picture(0, "JPEG"), picture(1), picture(2), picture(3)
LOOKS = [("look", '{"side": "left"}'), ("look", '{"side": "none"}'), ("look", '{"side": "right"}')]


def look(db, side: str):
    return {"left": ["The left:", Image(LEFT)], "right": Image(RIGHT), "none": "Nothing."}[side]


def gallery(**task):
    task = {"prompt": ["What is this?", Image(PHOTO)], "says": "noise"} | task
    return Suite("gallery", system="Be brief.", tools=[look], tasks=[Task("t", **task)])


def text(words, kind="text"):
    return {"type": kind, "text": words}


def chat_image(data, kind="png"):
    return {"type": "image_url", "image_url": {"url": data_url(data, kind)}}


def responses_image(data, kind="png"):
    return {"type": "input_image", "image_url": data_url(data, kind), "detail": "auto"}


def messages_image(data, kind="png"):
    return {"type": "image", "source": {"type": "base64", "media_type": f"image/{kind}", "data": b64(data)}}


CARRIED = [
    *(text(f"[{Image(LEFT).label}], from the tool results above:"), chat_image(LEFT)),
    *(text(f"[{Image(RIGHT).label}], from the tool results above:"), chat_image(RIGHT)),
]
EXPECTED = {
    "openai-chat": [
        ("user", [text("What is this?"), chat_image(PHOTO, "jpeg")]),
        ("tool", f"The left:\n[{Image(LEFT).label} follows the results]"),
        ("tool", "Nothing."),
        ("tool", f"[{Image(RIGHT).label} follows the results]"),
        ("user", CARRIED),
    ],
    "openai-responses": [
        ("user", [text("What is this?", "input_text"), responses_image(PHOTO, "jpeg")]),
        ("tool", [text("The left:", "input_text"), responses_image(LEFT)]),
        ("tool", "Nothing."),
        ("tool", [responses_image(RIGHT)]),
    ],
    "anthropic": [
        ("user", [text("What is this?"), messages_image(PHOTO, "jpeg")]),
        ("tool", [text("The left:"), messages_image(LEFT)]),
        ("tool", "Nothing."),
        ("tool", [messages_image(RIGHT)]),
    ],
}


def told(body):
    """What the user and the tools said, on any API."""
    for item in body.get("messages") or body["input"]:
        if item.get("type") == "function_call_output":
            yield "tool", item["output"]
        elif item.get("role") in ("user", "tool"):
            results = [part for part in item["content"] if isinstance(part, dict) and part["type"] == "tool_result"]
            yield from [("tool", part["content"]) for part in results] or [(item["role"], item["content"])]


def images_of(result, row):
    parts = (part for message in json.loads(row["messages"]) for part in message["content"] or ())
    return [read_image(result, name)[0] for name in map(reference_in, parts) if name]


@pytest.mark.parametrize("api", EXPECTED)
async def test_each_api_gets_images_in_its_own_form_and_a_run_stores_each_once(tmp_path, api):
    def script(request):
        return says(api, text="noise") if len(list(told(request.body))) > 1 else says(api, text="", calls=LOOKS)

    async with sweeping(tmp_path, script, api=api, suite=gallery(), repeats=3) as (play, requests):
        found = await play()
    sent = [list(told(request.body)) for request in requests]
    assert sorted(sent, key=len) == [EXPECTED[api][:1]] * 3 + [EXPECTED[api]] * 3
    assert stored_pictures(tmp_path) == sorted([PHOTO, LEFT, RIGHT])
    for row in found:
        assert row["passed"] and len(row["messages"]) + len(row["record"]) < len(LEFT) / 2
        assert images_of(rollmill.open(tmp_path), row) == [PHOTO, LEFT, RIGHT]


async def test_servers_with_rules_of_their_own_get_a_results_image():
    result = {"role": "tool", "tool_call_id": "c12345678", "content": as_content(Image(LEFT))}
    async with talking(says(), server="mistral") as mistral:
        mistral.chat.add(result)
        await mistral.send()
    assert [one["role"] for one in mistral.requests[0].body["messages"]][-3:] == ["tool", "assistant", "user"]
    async with talking(says("anthropic"), api="anthropic", server="llama.cpp") as llama:
        llama.chat.add(result)
        llama.chat.add(result | {"content": "Nothing."})
        await llama.send()
    blocks = llama.requests[0].body["messages"][-1]["content"]
    assert [block["type"] for block in blocks] == ["text", "tool_result", "tool_result", "text", "image"]
    details = [response(200, {"capabilities": ["completion", *more]}) for more in ([], ["vision"])]
    async with talking(*details, says(), server="ollama") as ollama:
        ollama.chat.add(result)
        with pytest.raises(CallError, match="takes no images"):
            await ollama.send()
        await ollama.send()
        await ollama.send()
    assert [request.target for request in ollama.requests] == ["/api/show"] * 2 + ["/api/chat"] * 2
    assert ollama.requests[-1].body["messages"][-1]["images"] == [b64(LEFT)]


async def test_chats_share_an_images_bytes_and_count_its_pixels():
    small, padded = Image(picture(0, side=600)), Image(picture(0, side=600) + bytes(1 << 20))
    async with talking(says()) as talk:

        def chat_with(image):
            chat = talk.client.chat(PROMPT)
            chat.add({"role": "user", "content": as_content(image)})
            return chat

        first = chat_with(small)
        tracemalloc.start()
        others = [chat_with(small) for _ in range(100)]
        used, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert used < len(small.data) and others
        assert first.size == chat_with(padded).size == pytest.approx(talk.chat.size + 4 * 480, abs=100)


@pytest.mark.parametrize("api", EXPECTED)
async def test_the_gateway_takes_images_from_each_sdk_to_each_api(tmp_path, api):
    async def agent(trial):
        gateway = trial.gateway
        made = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        async with (
            openai.AsyncOpenAI(base_url=gateway.base_url, api_key=gateway.api_key) as one,
            anthropic.AsyncAnthropic(base_url=gateway.base_url, api_key=gateway.api_key) as other,
        ):
            result = {"role": "tool", "tool_call_id": "c1", "content": [chat_image(OWN)]}
            messages = [*trial.messages, {"role": "assistant", "tool_calls": [made]}, result]
            await one.chat.completions.create(model="m", messages=messages)
            items = [
                {"role": "user", "content": [responses_image(PHOTO, "jpeg")]},
                {"type": "function_call", "call_id": "c1", **made["function"]},
                {"type": "function_call_output", "call_id": "c1", "output": [responses_image(OWN)]},
            ]
            await one.responses.create(model="m", input=items)
            result = {"type": "tool_result", "tool_use_id": "c1", "content": [messages_image(OWN)], "is_error": True}
            messages = [
                {"role": "user", "content": [messages_image(PHOTO, "jpeg")]},
                {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "look", "input": {}}]},
                {"role": "user", "content": [result]},
            ]
            await other.messages.create(model="m", max_tokens=9, messages=messages)
            with pytest.raises(anthropic.BadRequestError, match="is not a PNG"):
                junk = [{"role": "user", "content": [messages_image(b"junk")]}]
                await other.messages.create(model="m", max_tokens=9, messages=junk)
            await one.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hello"}])

    async with sweeping(tmp_path, api=api, suite=gallery()) as (play, requests):
        [row] = await play(strategy=agent)
    assert row["traceback"] is None and len(row["record"]) < len(OWN) / 2
    assert [pictures_in(request.body) for request in requests] == [[PHOTO, OWN]] * 3 + [[]]
    assert stored_pictures(tmp_path) == sorted([PHOTO, OWN])


async def test_a_program_gets_images_over_mcp_and_its_model_those_of_the_prompt(tmp_path):
    code = f"""
import json, os, runpy
plain = runpy.run_path({plain_program.__file__!r})
plain["chat"]([{{"role": "user", "content": "Task: " + os.environ["ROLLMILL_PROMPT"] + "\\nGo."}}])
ask = dict(jsonrpc="2.0", id=1, method="tools/call", params=dict(name="look", arguments=dict(side="left")))
reply = plain["post"](os.environ["ROLLMILL_MCP_URL"], ask, Accept="application/json, text/event-stream")
print(json.dumps(reply["result"]["content"]))
"""
    async with sweeping(tmp_path, suite=gallery()) as (play, requests):
        [row] = await play(command=[*PLAIN[:2], "-c", code])
    assert list(told(requests[0].body)) == [
        ("user", [text("Task: What is this?"), chat_image(PHOTO, "jpeg"), text("Go.")])
    ]
    blocks = json.loads(row["output"].removeprefix("stdout:"))
    assert blocks == [text("The left:"), {"type": "image", "data": b64(LEFT), "mimeType": "image/png"}]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "system", "content": [Image(OWN)]}, "not system messages"),
        ({"role": "assistant", "content": [chat_image(OWN)]}, "not assistant messages"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1/a"}}]}, "`data:`"),
        ({"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}, "provider's files"),
    ],
)
async def test_an_image_that_cannot_reach_the_model_is_an_error(tmp_path, message, cause):
    async def agent(trial):
        await trial.model.chat([message, *trial.messages[1:]])

    async with sweeping(tmp_path, api="anthropic") as (play, requests):
        found = await play(strategy=agent)
    assert found and all(cause in row["error"] for row in found) and not requests


def test_a_feed_says_that_its_policy_cannot_see_images(tmp_path):
    with serving(TokenServer()) as server, pytest.raises(FeedError, match="cannot be shown an image"):
        next(iter(Feed(sweep_for(server) | {"suites": [gallery()]}, out=tmp_path, group_size=2)))


def test_text_actions_the_user_and_the_judge_all_see_the_images(tmp_path):
    async def grade(db, judge):
        return await judge.ask("Is it right?")

    def own(db):
        return Observation(["Yours:", Image(OWN)])

    def answer(body):
        if body["model"] == "user":
            return "###STOP###" if len(pictures_in(body)) > 1 else [("own", {})]
        action = 'Action: {"name": "look", "arguments": {"side": "left"}}'
        return "VERDICT: YES" if body["model"] == "judge" else "noise" if turn(body) else action

    with serving(FunctionModel(answer)) as model:
        suite = gallery(user="You are curious.", user_tools=[own], grade=grade)
        roles = {"agent": {"strategy": "act"}, "user": {"model": "user"}, "judge": {"model": "judge"}}
        [row] = rows(run(sweep_on(model, suite, **roles), tmp_path))
    last = {body["model"]: body for body in model.requests}
    seen = {name: pictures_in(body) for name, body in last.items()}
    assert seen == {"m": [PHOTO, LEFT], "user": [PHOTO, OWN], "judge": [PHOTO, LEFT]}
    assert row["passed"] and Image(OWN).name in row["user_calls"] and OWN in stored_pictures(tmp_path)


def test_the_simulated_model_does_not_count_base64_as_tokens(tmp_path):
    suite = gallery(prompt=Image(picture(0, side=300)), solution=[call("look", side="left")])
    sweep = {"suites": [suite], "agent": {"model": "m"}, "run": {"workers": 0}}
    [row] = rows(run(sweep, tmp_path, simulate=True))
    assert 1000 < row["input_tokens"] < 3000 * row["steps"]


def test_an_image_that_was_only_written_ahead_survives_a_kill(tmp_path):
    journal = Journal(tmp_path / "live")
    journal.add_image(Image(OWN))
    shutil.copytree(tmp_path / "live", tmp_path / "run" / RECENT_FOLDER)
    journal.close()
    adopt_recent(LocalFolder(str(tmp_path / "run")))
    assert stored_pictures(tmp_path / "run") == [OWN]
