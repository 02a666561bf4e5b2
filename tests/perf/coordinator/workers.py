"""Simulated workers, many to a Ray actor.

Each reports as often as a real one would, with the replies and rows of that much time, so a message holds the same on a
busy machine as on an idle one. Packing them, and encoding shards, is the real code.
"""

import asyncio
import gc
import random
from collections import Counter, deque
from itertools import islice

import msgspec

from rollmill_workers.host.outbox import Outbox
from rollmill_workers.host.ray_actor import actor_class
from rollmill_workers.host.spares import Spares
from rollmill_workers.host.worker import POLL_S
from rollmill_workers.messages import JournalEntry, Load, Orders, Report, Waiting
from rollmill_workers.quota.messages import Ask, EndpointReport, QuotaReport, Traffic
from rollmill_workers.rows import Row
from rollmill_workers.trial.journal import Journal

CALLS = 8
TOKENS = 2000
_decode, _encode = msgspec.msgpack.Decoder(Orders).decode, msgspec.msgpack.Encoder().encode


class Text:
    """Slices of seeded words. A few rows of them compress less than as many of airline's transcripts do."""

    def __init__(self):
        self._random = random.Random(0)
        words = [self._random.randbytes(3).hex() for _ in range(300)]
        self._text = " ".join(self._random.choices(words, k=2_000_000)).encode()

    def take(self, size):
        start = self._random.randrange(len(self._text) - size)
        return self._text[start : start + size]


class SimulatedWorker:
    def __init__(self, host):
        self._host, self._live, self._units = host, deque(), {}
        self._outbox, self._journal = Outbox(compress=True), Journal(None)
        self._spares = Spares([0])
        self._calls_due, self._rows_due, self._position = random.random(), random.random(), 0

    async def exchange(self, message):
        """The report, and the seconds that it covers."""
        host, orders = self._host, _decode(message)
        for lease in (*orders.leases, *self._spares.add(orders.spares)):
            self._start(lease)
        for allowance in orders.quota.endpoints.get("local", ()):
            self._units[allowance.kind] = allowance.units
        self._outbox.staging = orders.staging
        rows_end = len(self._live) / host.call_s / CALLS * orders.gather_s >= 1
        seconds = 0 if orders.hurry or orders.stop else max(0 if rows_end else POLL_S, orders.gather_s)
        report = self._report(seconds * host.playing)
        report.packed_rows, report.scores = await self._outbox.take_packed()
        report.entries = self._journal.take(compress=True)
        data = _encode(report)
        if host.playing:
            frames = [*report.packed_rows, *filter(None, [report.entries])]
            host.counts.update(messages=1, worker_s=seconds, rows=len(report.scores), sent=len(data))
            host.counts.update(unpacked=sum(frame.size for frame in frames))
        return data, seconds

    def _start(self, lease):
        self._live.append(lease)
        self._journal.add([JournalEntry(lease.trial_id, 0, b"opening")])

    def _report(self, seconds):
        host, live = self._host, self._live
        rate = len(live) / host.call_s
        calls, self._calls_due = divmod(self._calls_due + rate * seconds, 1)
        ended, self._rows_due = divmod(self._rows_due + rate * seconds / CALLS, 1)
        calls = int(calls)
        for _ in range(int(ended)):
            self._outbox.add(self._row(lease := live.popleft()), packed=True)
            if successor := self._spares.after(lease):
                self._start(successor)
        for lease in islice(live, self._position, self._position + calls):
            self._journal.add([JournalEntry(lease.trial_id, 1, host.text.take(host.reply_bytes))])
        self._position = (self._position + calls) % max(1, len(live) - calls)
        traffic = Traffic(calls, replies=calls, tokens=calls * TOKENS, seconds=calls * host.call_s, in_flight=len(live))
        asks = [
            Ask("", kind, self._units.get(kind, 0), used=calls * units, want=int(rate * units) + 1, call_units=units)
            for kind, units in (("rpm", 1), ("tpm", TOKENS))
        ]
        quota = QuotaReport({"local": EndpointReport({"m": traffic}, asks)}, spent_usd=calls * 1e-3)
        oldest = [Waiting(lease.trial_id, 60, "the agent's model") for lease in islice(live, 10)]
        return Report(quota, started=self._spares.report(), load=Load(10**6, busy=0.1, oldest=oldest))

    def _row(self, lease):
        columns = self._host.columns | {name: getattr(lease, name) for name in ("trial_id", "task_id", "repeat")}
        messages = b'["%s"]' % self._host.text.take(self._host.row_bytes)
        return Row(**columns, reward=1.0, passed=True, stop_reason="finished", cost_usd=CALLS * 1e-3, messages=messages)


class Host(actor_class()):
    """A message starts with the number of its worker."""

    def __init__(self, columns, call_s, row_bytes, reply_bytes):
        self.columns, self.call_s, self.row_bytes, self.reply_bytes = columns, call_s, row_bytes, reply_bytes
        self.text, self.playing, self.counts = Text(), False, Counter()
        self._workers = {}
        gc.disable()

    async def exchange(self, message):
        if (number := message[:4]) not in self._workers:
            self._workers[number] = SimulatedWorker(self)
        report, seconds = await self._workers[number].exchange(message[4:])
        await asyncio.sleep(seconds)
        return report

    async def play(self, playing):
        self.playing = playing
        return self.counts
