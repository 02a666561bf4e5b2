"""A model endpoint that costs almost nothing: a tool call, then an answer.

python -m tests.perf.scale.endpoint HOST [hold]

Each line on standard input is answered with the counts. With `hold`, each first reply stays open until the line
`release`. The server ends when its input closes.
"""

import asyncio
import json
import re
import resource
import sys

import uvloop

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def chunk(delta, finish=None):
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    event = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], "usage": usage}
    data = f"data: {json.dumps(event)}\n\n".encode() + b"data: [DONE]\n\n" * bool(finish)
    return b"%x\r\n%b\r\n" % (len(data), data) + b"0\r\n\r\n" * bool(finish)


WORD = chunk({"content": "Working. "})
CALL = chunk({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "work", "arguments": "{}"}}]}, "tool_calls")
DONE = chunk({"content": "Done."}, "stop")


class Connection(asyncio.Protocol):
    held = None
    calls = 0

    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        head, complete, body = self.received.partition(b"\r\n\r\n")
        if complete and len(body) >= int(LENGTH.search(head)[1]):
            self.received = b""
            Connection.calls += 1
            if b'"tool_call_id"' in body:
                self.transport.write(HEAD + DONE)
            elif Connection.held is None:
                self.transport.write(HEAD + WORD + CALL)
            else:
                self.transport.write(HEAD + WORD)
                Connection.held.add(self.transport)

    def connection_lost(self, error):
        if Connection.held:
            Connection.held.discard(self.transport)


async def main(host, hold=False):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    loop, Connection.held = asyncio.get_running_loop(), set() if hold else None
    server = await loop.create_server(Connection, host, 0, backlog=4096)
    print(f"http://{host}:{server.sockets[0].getsockname()[1]}/v1", flush=True)

    async def trickle():
        while True:
            await asyncio.sleep(30)
            for transport in Connection.held or ():
                transport.write(WORD)

    trickling = asyncio.create_task(trickle())
    while command := await asyncio.to_thread(sys.stdin.readline):
        if command == "release\n":
            held, Connection.held = Connection.held, None
            for transport in held:
                transport.write(CALL)
        print(json.dumps({"calls": Connection.calls, "open": len(Connection.held or ())}), flush=True)
    trickling.cancel()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
