"""Plays scripts on upstream's own runner. Run by a Python that has tau2 installed: a script per line in, a result out.

A script has each role's replies in order. Only the model call is replaced, and the order in which documents are listed.
"""

import hashlib
import json
import os
import re
import sys
import time
from pathlib import Path

_VARYING = re.compile(r"\bB[0-9a-f]{8}\b|(?<=\[Timing: )[^\]]*|(?<=errors\.pydantic\.dev/)[0-9.]+")


def steady(text):
    """Without a random bill id, a search's duration and pydantic's version."""
    return _VARYING.sub("*", text or "")


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def request_digest(body):
    messages = [
        [
            message["role"],
            steady(message.get("content")),
            message.get("tool_call_id"),
            [[c["id"], c["function"]["name"], c["function"]["arguments"]] for c in message.get("tool_calls") or ()],
        ]
        for message in body["messages"]
    ]
    parts = {"system": messages[0], "messages": messages[1:], "tools": body.get("tools") or None}
    return {name: digest(part) for name, part in parts.items()} | {"temperature": float(body["temperature"])}


def reply_to(script, role, messages):
    """An assistant message. A role that has run out of replies starts its `then` over and over."""
    if role == "judge":
        return {"role": "assistant", "content": script["judge"]}
    turn = sum(message["role"] == "assistant" for message in messages) - (role == "agent")
    replies, then = script[role], script["then"][role]
    text, calls = replies[turn] if turn < len(replies) else then[(turn - len(replies)) % len(then)]
    made = [
        {"id": f"{role}{turn}x{at}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for at, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": text} | ({"tool_calls": made} if made else {})


def play(script, tasks, timed):
    from litellm import ModelResponse
    from tau2.data_model.simulation import TextRunConfig
    from tau2.runner.batch import run_single_task
    from tau2.utils import llm_utils

    requests = []

    def completion(model, **body):
        role = model if model in ("agent", "user") else "judge"
        if not timed:
            requests.append([role, request_digest(body)])
        return ModelResponse(choices=[{"message": reply_to(script, role, body["messages"])}])

    llm_utils.completion, llm_utils.get_response_cost = completion, lambda response: 0.0
    retrieval = {"retrieval_config": script["retrieval"]} if script["domain"] == "banking_knowledge" else {}
    config = TextRunConfig(domain=script["domain"], llm_agent="agent", llm_user="user", **retrieval)
    task, started = tasks(script["domain"])[script["task"]], time.process_time()
    try:
        simulation = run_single_task(config, task, seed=1)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:500]}
    return {
        "cpu_s": time.process_time() - started,
        "reward": simulation.reward_info.reward,
        "stop_reason": simulation.termination_reason.value,
        "requests": requests,
        "results": {
            side: [
                [steady(m.content), m.error] for m in simulation.messages if m.role == "tool" and m.requestor == side
            ]
            for side in ("assistant", "user")
        },
    }


def metrics(path):
    """Of a results file, with each of its simulations graded again from its messages where no judge is needed."""
    from tau2.data_model.simulation import Results
    from tau2.evaluator.evaluator import EvaluationType, evaluate_simulation
    from tau2.metrics.agent_metrics import compute_metrics

    results = Results.load(Path(path))
    found, tasks = compute_metrics(results), {task.id: task for task in results.tasks}
    domain = results.info.environment_info.domain_name
    regraded = [
        [run.reward_info.reward, evaluate_simulation(run, tasks[run.task_id], EvaluationType.ALL, False, domain).reward]
        for run in results.simulations
        if run.reward_info and domain == "telecom"
    ]
    results.save(Path(path).with_name("saved.json"))
    return {"pass_hat_k": found.pass_hat_ks, "errors": found.infra_error_count, "regraded": regraded}


def main(command, *arguments):
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    out, sys.stdout = sys.stdout, sys.stderr
    from functools import cache

    from loguru import logger

    logger.remove()
    from tau2.registry import registry

    if command == "metrics":
        print(json.dumps(metrics(*arguments)), file=out)
        return
    listed = Path.glob
    Path.glob = lambda folder, pattern: sorted(listed(folder, pattern), key=str)
    tasks = cache(lambda domain: {task.id: task for task in registry.get_tasks_loader(domain)(None)})
    for line in sys.stdin:
        print(json.dumps(play(json.loads(line), tasks, command == "time")), file=out, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
