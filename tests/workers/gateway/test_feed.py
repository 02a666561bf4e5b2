"""A feed of a program."""

import json
from itertools import islice

from rollmill import Feed
from tests.support import plain_program
from tests.support.counter import serving
from tests.support.token_server import END, TokenServer, logprob, sweep_for


class AnyRequest(TokenServer):
    async def complete(self, request):
        body = await request.json()
        if len(body["messages"]) > 1:  # a side call has one message, and gets words
            body["tools"] = []

        class Read:
            async def json(self):
                return body

        return await super().complete(Read())


def test_a_programs_side_call_is_a_sequence_of_its_own_and_does_not_split_the_main_one(tmp_path):
    code = f"import runpy; runpy.run_path({plain_program.__file__!r})['main'](side_calls=True)"
    with serving(AnyRequest()) as server:
        sweep = sweep_for(server, tasks=1, concurrency=1)
        sweep["agent"] |= {"command": ["{python}", "-S", "-c", code], "system": "S"}
        [[trial]] = (group.trials for group in islice(Feed(sweep, out=tmp_path, group_size=1, drop_flat=False), 1))

    def ids(text):
        return [*text.encode(), END]

    main = [("S", 0), ("t0", 0), (json.dumps({"n": int(trial.reward)}), 1), ("ok", 0), ("Done.", 1)]
    side = [("Give a title to 4 messages.", 0), ("Done.", 1)]
    for sequence, parts in zip(trial.sequences, (main, side), strict=True):
        assert sequence.token_ids == [token for text, _ in parts for token in ids(text)]
        assert sequence.logprobs == [logprob(token) * mask for text, mask in parts for token in ids(text)]
        assert sequence.loss_mask == [mask for text, mask in parts for _ in ids(text)]
    assert [message["role"] for message in trial.messages] == ["system", "user", "assistant", "tool", "assistant"]
