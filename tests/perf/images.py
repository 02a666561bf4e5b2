"""What a picture of 1 MB costs a trial of four model calls, over every process.

python -m tests.perf.images
"""

from functools import partial

import uvloop
from aiohttp import web

from rollmill import Image, Suite, Task
from tests.perf import harness
from tests.support.api_streams import body_of
from tests.support.pictures import picture

CALLS = 4
CPU_SIZES = (100, 500)
LIVE_SIZES = (200, 1200)


def suite(pictures: str):
    data, taken = picture(0, side=577), 0

    def look(db):
        nonlocal taken
        taken += 1
        return Image(data + b"%d" % taken)

    shared = Image(data)
    result = {"none": lambda db: "A page.", "shared": lambda db: shared, "own": look}[pictures]

    def first(db):
        return result(db)

    def later(db):
        return "Nothing new."

    return Suite("pictures", tools=[first, later], tasks=[Task("t", "Look.", says="noise")], replayable=False)


class Model:
    hold = None

    async def complete(self, request):
        turn = 0
        async for block in request.content.iter_any():
            turn += block.count(b'"assistant"')
        if turn >= CALLS - 1 and self.hold:
            await self.hold.wait()
        said = {"text": "noise"} if turn >= CALLS - 1 else {"text": "", "calls": [("later" if turn else "first", "{}")]}
        return web.Response(body=body_of("openai-chat", **said), content_type="text/event-stream")


async def main():
    model, app = Model(), web.Application()
    app.router.add_post("/v1/chat/completions", model.complete)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()

    async def run(pictures, trials, live):
        url, use = f"http://127.0.0.1:{runner.addresses[0][1]}/v1", {"use": __file__, "pictures": pictures}
        return await harness.measure_sweep(harness.sweep_for(use, url, repeats=trials, concurrency=live), passes=trials)

    async def cpu(pictures, trials):
        model.hold = None
        return (await run(pictures, trials, 20)).cpu_s

    async def memory(pictures, trials):
        model.hold = harness.Hold(trials)
        await run(pictures, trials, trials)
        return model.hold.rss

    for pictures in ("none", "shared", "own"):
        cpu_s = await harness.slope(partial(cpu, pictures), *CPU_SIZES)
        held = await harness.slope(partial(memory, pictures), *((50, 250) if pictures == "own" else LIVE_SIZES))
        print(f"{pictures:<8}{cpu_s * 1000:6.1f} ms of CPU a trial {held / 1000:8.0f} KB a live trial", flush=True)
    await runner.cleanup()


if __name__ == "__main__":
    uvloop.run(main())
