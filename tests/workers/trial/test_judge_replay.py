import pytest

import rollmill
from rollmill import BaseSuite, Environment, Grade, Prompt, SuiteInfo, TaskInfo, UnusableReply
from tests.support.counter import serving
from tests.support.token_server import TokenServer


class Judged(Environment):
    def __init__(self, judge):
        self.judge = judge

    async def reset(self):
        return Prompt(()), [{"role": "user", "content": "agent"}]

    async def call(self, name, arguments):
        raise NotImplementedError

    async def grade(self, ending):
        reply = await self.judge.complete([{"role": "user", "content": "judge"}])
        if reply not in ("yes", "no"):
            raise UnusableReply("It is no verdict.", reply)
        verdict = reply == "yes"
        return Grade(float(verdict), verdict)


class OneTask(BaseSuite):
    info, task_ids = SuiteInfo("judged", needs=frozenset({"judge"})), ("t",)

    def identity(self):
        return {}

    def task_identity(self, task_id):
        return {}

    def describe(self, task_id):
        return TaskInfo()

    def open(self, task_id, trial):
        return Judged(trial.judge)


def test_a_resume_asks_the_judge_again_when_its_reply_was_of_no_use(tmp_path):
    asked, replies = [], iter(["Done.", "perhaps", "yes"])

    def answer(body, chunk):
        asked.append(body["messages"][0]["content"])
        chunk["choices"][0]["delta"]["content"] = next(replies)

    with serving(TokenServer()) as server:
        server.alter = answer
        sweep = {"suites": [{"use": OneTask()}], "endpoints": {"e": {"base_url": server.url}}, "agent": "m"}
        options = {"out": tmp_path, "overrides": {"run.workers": 0}, "quiet": True}
        with pytest.warns(rollmill.IncompleteRunWarning):
            rollmill.run(sweep, **options)
        (row,) = rollmill.run(sweep, **options).trials.to_table().to_pylist()
    assert (asked, row["passed"], row["restarts"]) == (["agent", "judge", "judge"], True, 0)
