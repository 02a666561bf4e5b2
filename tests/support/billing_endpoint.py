"""The counter sweep's model with a bill of its own, which it raises as soon as a request arrives."""

import json
import random

from tests.support.counter import Model, write_sweep

_USAGE = json.dumps({"prompt_tokens": 100, "completion_tokens": 10})
_BAD_USAGE = [None, {"prompt_tokens": 0, "completion_tokens": 0}, {"prompt_tokens": 10**9, "completion_tokens": 1}]


class BillingModel(Model):
    def __init__(self, seed=0, bad_usage=0.0):
        super().__init__(latency=0.01)
        self._random, self.bad_usage = random.Random(seed), bad_usage
        self.billed_usd = 0.0
        self.length = lambda: int(60 * self._random.paretovariate(0.8))

    async def complete(self, request):
        tokens = min(self.length(), (await request.json())["max_tokens"])
        self.billed_usd += (100 + 4 * tokens) / 1e6
        usage = {"prompt_tokens": 100, "completion_tokens": tokens}
        if self._random.random() < self.bad_usage:
            usage = self._random.choice(_BAD_USAGE)
        response = await super().complete(request)
        response.text = response.text.replace(_USAGE, json.dumps(usage))
        return response


def billed_sweep(folder, model, **sweep):
    models = {"m": {"endpoint": "local", "name": "m", "price": {"input": 1, "output": 4}}}
    return write_sweep(folder, model, models=models, **sweep)
