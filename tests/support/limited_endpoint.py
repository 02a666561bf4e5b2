"""The counter sweep's model behind a limit. Like many gateways, it sends no rate-limit headers."""

import time

from aiohttp import web

from tests.support.counter import Model
from tests.support.rate_limiters import Record

TOKENS_PER_CALL = 110


class LimitedModel(Model, Record):
    def __init__(self, limiter=None, *, amount=1, latency=0.0, retry_after=None):
        Model.__init__(self, latency)
        Record.__init__(self)
        self.limiter, self.amount, self.retry_after = limiter, amount, retry_after
        self.in_flight = self.peak = 0

    async def complete(self, request):
        if not self.admit(self.limiter, self.amount, time.monotonic()):
            error = {"message": "You exceeded your current quota of requests a minute.", "code": "rate_limit_exceeded"}
            headers = {"Retry-After": str(self.retry_after)} if self.retry_after else {}
            return web.json_response({"error": error}, status=429, headers=headers)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            return await super().complete(request)
        finally:
            self.in_flight -= 1
