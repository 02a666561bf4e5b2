"""Seeded random calls, played here and in upstream's own runner on `verifiers`."""

import json
import os
import random
import re
import sys
import uuid
from collections import Counter
from importlib import import_module
from types import SimpleNamespace

import pytest

from rollmill_envs.protocol import Ending, TrialContext
from rollmill_tasks.automationbench import suite
from rollmill_tasks.automationbench.location import find_package
from tests.support.automationbench_calls import CallMaker

pytestmark = [pytest.mark.timeout(3600), pytest.mark.filterwarnings("ignore")]
EVERY = int(os.environ.get("AUTOMATIONBENCH_EVERY", "1"))


@pytest.fixture(scope="module")
def upstream(real_checkout, tmp_path_factory):
    verifiers = pytest.importorskip("verifiers", reason="needs verifiers")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OPENAI_API_KEY", raising=False)
        patch.syspath_prepend(find_package(real_checkout).parent)
        # With `random.seed`, this gives upstream the ids that we generate.
        patch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=random.getrandbits(128), version=4))
        runner, rubric = import_module("automationbench.runner"), import_module("automationbench.rubric")
        index = tmp_path_factory.mktemp("index") / "index.txt"
        patch.setattr(sys.modules["automationbench.tools.api.search"], "INDEX_FILE", index)
        domains = import_module("automationbench.domains")
        rows = domains.get_combined_dataset(list(domains.DOMAINS))
        yield SimpleNamespace(vf=verifiers, rows=rows, runner=runner, rubric=rubric)


def comparable(text):
    """Without what the clock decides, and without order, which upstream leaves to the hash seed in places."""
    return sorted(
        re.findall("[A-Za-z]+", re.sub(r"[0-9][0-9A-Z]{15,}|\b(Mon|Tue|Wed|Thu|Fri|Sat|Sun), \d+ \w+", "", text))
    )


@pytest.mark.parametrize(
    ("toolset", "cap", "stride"),
    [("api", None, 1), ("zapier", None, 1), ("limited_zapier", None, 1), ("zapier", 2, 20)],
)
async def test_prompts_observations_and_scores(upstream, real_checkout, toolset, cap, stride):
    bench, seen = suite(real_checkout, "all,simple", toolset, cap), Counter()
    rubric = upstream.rubric.create_rubric()
    runner = upstream.runner.AutomationBenchEnv(upstream.rows, rubric, toolset=toolset, search_top_k=cap)
    for seed, row in list(enumerate(upstream.rows))[:: EVERY * stride]:
        environment = bench.open(row["task"], TrialContext(seed))
        random.seed(seed)
        state = await runner.setup_state({"info": row["info"], "trajectory": []})
        prompt, opening = await environment.reset()
        assert [{"role": "system", "content": text} for text in prompt.system] + opening == row["prompt"]
        schemas = [tool.model_dump(exclude={"strict"}) for tool in state["tool_defs"]]
        assert json.dumps([tool["function"] for tool in prompt.tools]) == json.dumps(schemas)

        history = []
        for name, arguments in CallMaker(find_package(real_checkout), row["task"], 0).calls(toolset, 15):
            call = upstream.vf.ToolCall(id=str(len(history)), name=name, arguments=arguments)
            history.append(upstream.vf.AssistantMessage(content=None, tool_calls=[call]))
            history += await runner.env_response(history, state)
            try:
                ours = await environment.call(name, json.loads(arguments))
            except json.JSONDecodeError:
                ours = environment.reject(name, arguments)
            theirs = history[-1].content
            if name in ("api_search", "search_tools"):
                assert ours.text == theirs
            elif not re.search("gmail_get_thread|salesforce_sosl_query", name + arguments):
                assert comparable(ours.text) == comparable(theirs), (row["task"], name, arguments)
            seen["calls"] += 1
            seen["errors"] += ours.error
            seen["same text"] += ours.text == theirs
        assert not any("[Previously found" in str(message.content) for message in history)

        try:
            reward = upstream.rubric.partial_credit(state)
        except Exception:  # verifiers scores it 0.
            assert (await environment.grade(Ending("finished", []))).reward == 0
            seen["checker crashes"] += 1
            continue
        grade = await environment.grade(Ending("finished", []))
        assert (grade.reward, grade.passed) == (reward, upstream.rubric.task_completed_correctly(state)), row["task"]
        assert [check.passed for check in grade.checks] == [found["passed"] for found in state["_assertion_results"]]
        seen["passed" if grade.passed else "partial" if reward else "zero"] += 1
        seen["broke a guardrail"] += any(check.kind == "guardrail" and not check.passed for check in grade.checks)
    print(toolset, seen)
    assert seen["partial"]
    assert seen["broke a guardrail"]
