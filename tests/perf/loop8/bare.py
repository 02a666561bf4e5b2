"""loop8 with aiohttp, orjson and uvloop alone: no retries, limits, validation or durability.

python -m tests.perf.loop8.bare BASE_URL TRIALS LIVE OUT_FILE
"""

import asyncio
import sys

import aiohttp
import orjson
import uvloop

from tests.perf.loop8.workload import GOAL, START, SYSTEM, TOOLS, TURNS, amend, opening


async def streamed_reply(response):
    words, calls, unfinished = [], [], b""
    async for received in response.content.iter_any():
        events = (unfinished + received).split(b"\n\n")
        unfinished = events.pop()
        for event in events:
            if event != b"data: [DONE]" and (choices := orjson.loads(event[6:])["choices"]):
                delta = choices[0]["delta"]
                if "content" in delta:
                    words.append(delta["content"])
                for fragment in delta.get("tool_calls", ()):
                    index = fragment.pop("index")
                    if index == len(calls):
                        calls.append(fragment)
                    else:
                        calls[index]["function"]["arguments"] += fragment["function"]["arguments"]
    reply = {"role": "assistant", "content": "".join(words)}
    if calls:
        reply["tool_calls"] = calls
    return reply


async def play(session, url, customer, amend):
    orders = dict(START)
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": opening(customer)}]
    request = {"model": "mock", "messages": messages, "tools": TOOLS, "stream": True}
    for _ in range(TURNS):
        async with session.post(url, data=orjson.dumps(request)) as response:
            messages.append(await streamed_reply(response))
        for call in messages[-1].get("tool_calls", ()):
            result = amend(orders, **orjson.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    assert orders == GOAL
    return {"trial": customer, "score": 1.0, "messages": messages}


async def main(base_url, trials, live, out_file, amend=amend):
    customers = iter(range(int(trials)))

    async def consume(session, out):
        for customer in customers:
            out.write(orjson.dumps(await play(session, f"{base_url}/chat/completions", customer, amend)) + b"\n")

    headers = {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:
        with open(out_file, "wb") as out:
            await asyncio.gather(*(consume(session, out) for _ in range(int(live))))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
