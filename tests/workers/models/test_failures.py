import time
import traceback
from email.utils import formatdate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill_workers.models.failures import classify_event, classify_response
from rollmill_workers.models.turn import CallError, Remedy
from tests.support.api_streams import EVENTS, Said, body_of, chat_chunk, sse
from tests.support.scripted_http import HANG_UP, KEY, answer, response, serving, stream, talking

RETRY, SLOW, FAIL, STOP = Remedy


def error(message="No.", **fields):
    return {"error": {"message": message, **fields}}


def gemini_quota(quota_id):
    details = [{"violations": [{"quotaId": quota_id}]}, {"retryDelay": "45.8s"}]
    return [error("You exceeded your current quota, please check your billing details.", code=429, details=details)]


async def failure(*scripts, **settings):
    with pytest.raises(CallError) as caught:
        await answer(*scripts, **settings)
    return caught.value


@pytest.mark.parametrize(
    ("status", "body", "headers", "remedy"),
    [
        *((status, b"<html>Gateway</html>", {}, RETRY) for status in (408, 409, 500, 502, 503, 504, 524)),
        *((status, b"", {}, STOP) for status in (401, 402, 403, 404)),
        (429, error(type="insufficient_quota"), {}, STOP),
        (429, error(code="project_spend_limit_exceeded"), {}, STOP),
        (429, error(type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}), {}, STOP),
        (429, error("You exceeded your quota per minute; see billing. Not insufficient_quota."), {}, SLOW),
        (429, error("Would exceed your limit: reduce the prompt or the maximum context length."), {}, SLOW),
        (429, error("Request too large for gpt on tokens per min", code="rate_limit_exceeded"), {}, FAIL),
        (429, gemini_quota("GenerateRequestsPerMinutePerProject"), {}, SLOW),
        (429, gemini_quota("GenerateRequestsPerDayPerProject"), {}, STOP),
        (529, error(type="overloaded_error"), {}, SLOW),
        (503, error(code="server_is_overloaded"), {}, RETRY),
        (402, error(code=402), {"Retry-After": 3}, SLOW),
        (400, error("Your credit balance is too low to access the API."), {}, STOP),
        (400, error("You have reached your specified API usage limits."), {}, STOP),
        (400, [error("API key not valid.")], {}, STOP),
        (400, {"object": "error", "message": '"auto" tool choice requires --enable-auto-tool-choice'}, {}, STOP),
        (400, error("Invalid schema for function"), {}, FAIL),
        (413, error(type="request_too_large"), {}, FAIL),
        (422, {"detail": [{"msg": "Field required"}]}, {}, FAIL),
        (500, error(), {"x-should-retry": "false"}, FAIL),
        (400, error(), {"x-should-retry": "true"}, RETRY),
        (500, b"[" * 100_000, {}, RETRY),
        (200, error(code=429), {}, SLOW),
        (200, b"<html>Sign in</html>", {"Content-Type": "text/html"}, RETRY),
        (200, b"", {}, RETRY),
        (200, {"choices": [7]}, {}, RETRY),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_remedies(status, body, headers, remedy):
    assert (await failure(response(status, body, headers))).remedy is remedy


@pytest.mark.parametrize(
    ("status", "body", "finish"),
    [
        (400, error("prompt is too long: 210000 tokens > 200000 maximum"), "overflow"),
        (400, [error("The input token count (1200000) exceeds the maximum number of tokens allowed")], "overflow"),
        (400, error("This model's maximum context length is 4096 tokens. Your request has 5000."), "overflow"),
        (400, error("The decoder prompt (length 5000) is longer than the maximum model length of 4096."), "overflow"),
        (400, {"message": "The input (5000 tokens) is longer than the model's context length (4096)."}, "overflow"),
        (400, {"message": "Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens)."}, "overflow"),
        (400, error("Provider returned error", metadata={"raw": "prompt is too long"}), "overflow"),
        (200, error("Your input exceeds the context window of this model.", code=400), "overflow"),
        (400, error(code="content_filter"), "refusal"),
        (400, error("Your prompt was flagged.", code="invalid_prompt"), "refusal"),
        (403, error(code=403, metadata={"reasons": ["x"], "flagged_input": "y"}), "refusal"),
    ],
)
async def test_what_the_conversation_caused_ends_the_trial_without_a_retry(status, body, finish):
    async with talking(response(status, body)) as talk:
        turn = await talk.send()
    assert (turn.finish, turn.text, turn.calls, len(talk.requests)) == (finish, "", [], 1)


VAGUE_OVERFLOW = response(400, error(code="context_length_exceeded"))


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_an_output_limit_that_overflows_the_window_is_not_the_models_overflow(api):
    def small_window(request):
        limit = request.body.get("max_tokens") or request.body.get("max_output_tokens") or 0
        return VAGUE_OVERFLOW if limit > 3000 else stream(body_of(api))

    assert (await answer(small_window, api=api)).text == "Fine."
    assert (await answer(VAGUE_OVERFLOW, api=api)).finish == "overflow"


async def test_an_overflow_of_no_stated_cause_is_tried_once_without_the_limit():
    async with talking(VAGUE_OVERFLOW) as talk:
        turn = await talk.send()
    assert (turn.finish, [request.body.get("max_tokens") for request in talk.requests]) == ("overflow", [16000, None])


def silence(read, wrote):
    usage = None if read is None else {"prompt_tokens": read, "completion_tokens": wrote}
    return stream(sse([chat_chunk({"content": ""}, "stop", usage=usage), "[DONE]"]))


@pytest.mark.parametrize("counts", [(0, 0), (0, 1), (9, 0), (None, None)])
async def test_an_empty_reply_for_which_nothing_was_sampled_is_an_outage(counts):
    assert (await failure(silence(*counts))).remedy is Remedy.RETRY


async def test_a_model_may_choose_to_say_nothing():
    turn = await answer(silence(9, 1))
    assert (turn.text, turn.finish) == ("", "stop")


@pytest.mark.parametrize(
    ("api", "event", "remedy"),
    [
        ("openai-chat", error(code=429), SLOW),
        ("openai-chat", {"error": "upstream went away"}, RETRY),
        ("openai-chat", [error(code=503)], RETRY),
        ("openai-chat", {"object": "error", "message": "Bad", "code": 400}, FAIL),
        ("openai-chat", error(type="insufficient_quota"), STOP),
        ("openai-chat", chat_chunk({}, "abort"), RETRY),
        ("openai-chat", chat_chunk({}, "error"), RETRY),
        ("openai-chat", chat_chunk({}, "server_error"), RETRY),
        ("openai-chat", chat_chunk({}, "timeout"), RETRY),
        ("openai-chat", error("Your account has been flagged.", code=403), STOP),
        ("openai-chat", {"choices": [{"finish_reason": "error", "error": {"code": 429}}]}, SLOW),
        ("openai-chat", '{"choices": [{"del', RETRY),
        ("openai-responses", {"type": "error", "code": "server_error", "message": "No."}, RETRY),
        ("openai-responses", {"type": "error", **error(code="rate_limit_exceeded")}, SLOW),
        ("openai-responses", {"type": "response.failed", "response": error(code="insufficient_quota")}, STOP),
        ("openai-responses", {"type": "response.failed", "response": {}}, RETRY),
        ("anthropic", {"type": "error", **error(type="overloaded_error")}, SLOW),
        ("anthropic", {"type": "error", **error(type="api_error")}, RETRY),
    ],
)
async def test_errors_inside_a_200(api, event, remedy):
    events = EVENTS[api](Said(calls=[("get_weather", "{}")]))
    events.insert(4, event)
    caught = await failure(stream(sse(events)), api=api)
    assert (caught.remedy, caught.billable) == (remedy, True)


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"Retry-After-Ms": "250", "Retry-After": "9"}, {}, 0.25),
        ({"Retry-After-Ms": "nan", "Retry-After": "9"}, {}, 9),
        *(({"Retry-After": value}, {}, None) for value in ("-1", "NaN", "inf", "soon", "")),
        ({"Retry-After": "1e9"}, {}, 120),
        ({}, gemini_quota("PerMinute"), 45.8),
        ({}, error("Please try again in 1m2.5s."), 62.5),
        ({}, error("Please try again in 120ms."), 0.12),
    ],
)
async def test_the_wait_asked_for(headers, body, seconds):
    assert (await failure(response(429, body, headers))).retry_after == seconds


async def test_waits_given_as_instants():
    then = time.time() + 60
    by_date = response(429, {}, {"Retry-After": formatdate(then, usegmt=True)})
    by_epoch = response(429, error(metadata={"headers": {"X-RateLimit-Reset": str(int(then * 1000))}}))
    for script in (by_date, by_epoch):
        assert 30 < (await failure(script)).retry_after <= 60


@pytest.mark.parametrize(
    "script",
    [
        response(401, error(f"Incorrect key: {KEY}")),
        response(500, b"x" * 930 + KEY.encode() * 9),
        response(400, {"detail": {"header": f"Bearer {KEY}"}}),
        response(302, b"", {"Location": f"http://127.0.0.1:1/{KEY}"}),
        stream(sse([error(f"\x1b[2J\ud800 {KEY}")], escaped=True)),
        stream(sse([f"Bearer {KEY}"])),
        [f"Bearer {KEY}\r\n\r\n".encode(), HANG_UP],
        [f"HTTP/1.1 200 OK\r\nEcho: {KEY}\r\nX: ".encode(), HANG_UP],
        [b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", 0.01, f"{KEY}\r\n".encode(), HANG_UP],
    ],
)
async def test_an_echoed_key_is_in_no_error(script):
    caught = await failure(script)
    assert "sk-m" not in "".join(traceback.format_exception(caught))
    assert caught.__context__ is None and str(caught).isprintable()


async def test_redirects_are_followed_only_on_the_same_host():
    fine = stream(body_of("openai-chat"))
    async with serving(fine) as elsewhere:
        assert (await failure(response(307, b"", {"Location": elsewhere.url}))).remedy is STOP
    assert elsewhere.accepted == 0
    assert (await answer(response(307, b"", {"Location": "/moved"}), fine)).text == "Fine."
    assert (await failure(response(307, b"", {"Location": "/again"}))).remedy is STOP


async def test_a_key_cannot_add_headers():
    assert (await failure([], key="sk-1\r\nX: 1")).remedy is STOP


names = st.sampled_from(["error", "message", "code", "type", "status", "metadata", "raw", "detail"])
json_values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)


@given(json_values, st.binary(max_size=20))
def test_any_error_body_is_classified(payload, body):
    assert classify_event(payload).remedy in Remedy
    assert classify_response(503, {}, body).remedy is RETRY
