import itertools
import math
import time

import pytest

from rollmill_workers.models.turn import CallError, Remedy, Tokens, Usage
from rollmill_workers.models.wire import sse as framing
from tests.support.api_streams import EVENTS, Said, body_of, chat_chunk, chat_events, sse
from tests.support.scripted_http import END, HANG_UP, STREAM_HEAD, answer, chunk, response, stream, talking

CALL = ("get_weather", '{"city": "Oslo"}')
every_api = pytest.mark.parametrize("api", EVENTS)


@every_api
async def test_usage_means_the_same_on_every_api(api):
    assert (await answer(stream(body_of(api)), api=api)).usage == Usage(100, 20, 60, 10, 5)


@every_api
@pytest.mark.parametrize("ending", [END, HANG_UP])
async def test_a_stream_cut_before_its_finish_is_retried(api, ending):
    events = EVENTS[api](Said(calls=[CALL], piece=9))
    unfinished = sse(events[: -3 if api == "openai-chat" else -1])
    for length in [*range(1, len(unfinished), 97), len(unfinished)]:
        with pytest.raises(CallError) as caught:
            await answer([STREAM_HEAD, chunk(unfinished[:length]), ending], api=api)
        assert caught.value.remedy is Remedy.RETRY


async def test_done_without_a_finish_reason_needs_the_option():
    script = stream(sse([chat_chunk({"content": "Hi"}), "[DONE]"]))
    with pytest.raises(CallError, match="allow_missing_finish"):
        await answer(script)
    assert (await answer(script, allow_missing_finish=True)).text == "Hi"
    with pytest.raises(CallError):
        await answer(stream(sse([chat_chunk({"content": "Hi"})])), allow_missing_finish=True)


@every_api
@pytest.mark.parametrize("partial", ['{"city":', ""])
async def test_the_limit_drops_only_the_call_that_it_cut(api, partial):
    turn = await answer(stream(body_of(api, calls=[CALL, ("other", partial)], cut_off=True)), api=api)
    assert (turn.finish, [call.name for call in turn.calls]) == ("length", ["get_weather"])


@every_api
async def test_arguments_stay_as_written_and_none_means_empty(api):
    turn = await answer(stream(body_of(api, calls=[("a", '{"q": "a'), ("b", "")])), api=api)
    assert [call.arguments for call in turn.calls] == ['{"q": "a', "{}"]


async def test_missing_and_repeated_call_ids_are_replaced():
    calls = [{"index": i, "id": name, "function": {"name": "f"}} for i, name in enumerate([None, "x", "x"])]
    turn = await answer(stream(sse([chat_chunk({"tool_calls": calls}, "stop")])))
    assert len({call.id for call in turn.calls if call.id}) == 3 and turn.usage == Usage()


async def test_azure_filter_chunks_erase_nothing():
    *events, done = chat_events(Said(cut_off=True))
    filtered = {"model": "", "choices": [{"index": 0, "finish_reason": None, "content_filter_results": {}}]}
    turn = await answer(stream(sse([{"model": "", "choices": []}, *events, filtered, done])))
    assert (turn.finish, turn.model, turn.usage.output) == ("length", "served", 20)


@pytest.mark.parametrize("last", [chat_chunk({"refusal": "No."}, "stop"), chat_chunk({}, "content_filter")])
async def test_refusals_run_no_tool(last):
    turn = await answer(stream(sse([*chat_events(Said(calls=[CALL]))[:-3], last])))
    assert (turn.finish, turn.calls) == ("refusal", [])


async def test_running_usage_is_not_summed_and_hidden_thinking_is_counted():
    usages = [
        {"prompt_tokens": 9, "completion_tokens": 1},
        {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 41},
    ]
    turn = await answer(stream(sse([chat_chunk({"content": "a"}, "stop", usage=usage) for usage in usages])))
    assert turn.usage == Usage(9, 32, reasoning=30)


@pytest.mark.parametrize(
    ("api", "document"),
    [
        ("openai-chat", {"choices": [{"message": {"content": "Fine."}, "finish_reason": "stop"}]}),
        ("openai-responses", EVENTS["openai-responses"](Said())[-1]["response"]),
        ("anthropic", {"content": [{"type": "text", "text": "Fine."}], "stop_reason": "end_turn"}),
    ],
)
async def test_unstreamed_and_mislabelled_replies(api, document):
    for body in (document, b"\xef\xbb\xbf" + body_of(api).rstrip()):
        assert (await answer(response(200, body), api=api)).text == "Fine."


async def test_long_events_pass_up_to_the_limit(monkeypatch):
    script = stream(body_of("openai-chat", text="x" * 3_000_000, piece=3_000_000))
    assert len((await answer(script)).text) == 3_000_000
    monkeypatch.setattr(framing, "MAX_EVENT_BYTES", 1 << 20)
    with pytest.raises(CallError, match="more than 1 MiB"):
        await answer(script)


@every_api
async def test_a_runaway_stream_ends_as_length(api):
    events = EVENTS[api](Said(text="word", piece=4))
    position = next(i for i, event in enumerate(events) if "word" in str(event))
    endless = itertools.cycle([chunk(sse([events[position]] * 200)), 0])
    script = itertools.chain([STREAM_HEAD, chunk(sse(events[:position]))], endless)
    turn = await answer(script, api=api, sampling={"max_tokens": 500})
    assert (turn.finish, turn.text[:8], turn.usage.output) == ("length", "wordword", None)


def repeating(frame):
    return itertools.cycle([chunk(frame), 0.02])


@pytest.mark.parametrize(
    ("api", "opening", "frame", "timeouts", "cause"),
    [
        ("openai-chat", 2, b": ping\n\n", {"idle": 0.1, "first_event": 60}, "timeouts.idle"),
        ("anthropic", 4, sse([{"type": "ping"}]), {"idle": 0.1, "first_event": 60}, "timeouts.idle"),
        ("openai-responses", 4, sse([{"type": "keepalive"}]), {"idle": 0.1, "first_event": 60}, "timeouts.idle"),
        ("openai-chat", 0, b": ping\n\n", {"idle": 0.1}, "timeouts.first_event"),
        ("openai-chat", 2, sse([chat_chunk({"content": "a"})]), {"attempt": 0.2}, "timeouts.attempt"),
    ],
)
async def test_keep_alives_hold_off_no_timeout(api, opening, frame, timeouts, cause):
    script = itertools.chain([STREAM_HEAD, chunk(b"\n" + sse(EVENTS[api](Said())[:opening]))], repeating(frame))
    with pytest.raises(CallError, match=cause) as caught:
        await answer(script, api=api, timeouts=timeouts)
    assert caught.value.remedy is Remedy.RETRY


async def test_a_server_that_never_answers_times_out():
    with pytest.raises(CallError, match="no reply within"):
        await answer([60], timeouts={"first_event": 0.1})


async def test_our_own_stall_is_not_the_servers():
    def script(request):
        time.sleep(0.9)
        yield from [0.05, *stream(body_of("openai-chat"))]

    assert (await answer(script, timeouts={"idle": 0.6})).text == "Fine."


async def test_a_body_left_open_after_the_last_event_is_not_waited_for():
    async with talking([STREAM_HEAD, chunk(body_of("openai-chat")), 600]) as talk:
        assert (await talk.send()).text == "Fine."


def with_tokens(delta, ids, logprobs, finish=None, **more):
    event = chat_chunk(delta, finish, **more)
    event["choices"][0] |= {"token_ids": ids, "logprobs": {"content": [{"logprob": value} for value in logprobs]}}
    return event


async def test_vllm_tokens_come_as_given_with_unreal_logprobs_marked():
    events = [
        with_tokens({"content": "a"}, [3], [-0.1], prompt_token_ids=[1, 2]),
        with_tokens({}, [4, 5, 6], [None, math.nan, -9999], "stop"),
        chat_chunk(usage={"prompt_tokens": 2, "completion_tokens": 9}),
    ]
    async with talking(stream(sse(events)), server="vllm", capture_tokens=True) as talk:
        turn = await talk.send()
    assert (turn.tokens, turn.usage.output) == (Tokens([1, 2], [3, 4, 5, 6], [-0.1, None, None, None]), 9)
    assert talk.requests[0].body["return_token_ids"] and talk.requests[0].body["logprobs"]


async def test_sglang_tokens_come_last():
    events = [
        with_tokens({"content": "a"}, None, [-0.5], "stop"),
        chat_chunk(sglext={"input_ids": [1], "output_ids": [[2]]}),
    ]
    async with talking(stream(sse([*events, "[DONE]"])), server="sglang", capture_tokens=True) as talk:
        assert (await talk.send()).tokens == Tokens([1], [2], [-0.5])
    assert "return_token_ids" not in talk.requests[0].body


async def test_a_server_without_ids_gives_no_tokens():
    assert (await answer(stream(body_of("openai-chat")), capture_tokens=True)).tokens is None
