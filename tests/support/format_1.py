"""The model that played the runs in `tests/fixtures/format-1`, and the form in which their rows are compared."""

import asyncio
import hashlib
import json
import re

from aiohttp import web

import rollmill

OUTCOME = ["reward", "passed", "stop_reason", "steps", "tool_calls", "input_tokens", "user_input_tokens"]
OUTCOME += ["judge_input_tokens", "cost_usd", "restarts", "messages"]
STORED = [*OUTCOME, "trial_id", "domain", "grade", "user_turns", "policy_version", "group_id", "dropped", "tokens"]


class RefundModel:
    """Agent, user and judge of `refunds.py`. A reply depends only on its request, whose seed shows in it."""

    def __init__(self):
        self.answered = []
        """`role/task/seed/turn` of each call."""
        self.hold = lambda role, task, turn: False
        self.held = 0

    async def complete(self, request):
        body = await request.json()
        role, messages, seed = body["model"], body["messages"], body["seed"]
        task = re.search(r"want (o\d)", json.dumps(messages))[1]
        turn = sum(message["role"] == "assistant" for message in messages)
        self.held += self.hold(role, task, turn)
        while self.hold(role, task, turn):
            await asyncio.sleep(0.02)
        if role == "agent":
            delta = _agent(task if seed % 4 else "o9", seed, turn, native="tools" in body)
        elif role == "user":
            delta = {"content": [f"I want {task} refunded, case {seed}.", "Yes.", "###STOP###"][turn]}
        else:
            delta = {"content": "YES"}
        self.answered.append(f"{role}/{task}/{seed}/{turn}")
        chunk = {
            "choices": [{"index": 0, "delta": delta, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 100, "completion_tokens": 10},
        }
        return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


def _agent(order, seed, turn, native):
    """Ask, refund, and say so."""
    name, arguments = "respond", {"content": f"Done, note {seed}." if turn else "Shall I?"}
    if turn == 1:
        name, arguments = "refund", {"order_id": order}
    if not native:
        return {"content": f"Thought:\nGo on.\nAction:\n{json.dumps({'name': name, 'arguments': arguments})}"}
    if name == "respond":
        return arguments
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"index": 0, "id": "c", "type": "function", "function": function}]}


def rows_of(run, columns):
    """Rows by `arm/task/repeat`, with a digest in place of each long column."""
    rows = rollmill.open(run).trials.to_table().to_pylist()
    by_key = {key_of(row): {name: _short(name, row[name]) for name in columns} for row in rows}
    assert len(by_key) == len(rows), "a trial has two rows"
    return by_key


def errors_of(run):
    rows = rollmill.open(run).errors.to_table().to_pylist()
    return sorted([key_of(row), row["trial_id"], row["kind"], row["error"]] for row in rows)


def key_of(row):
    return f"{row['arm']}/{row['task_id']}/{row['repeat']}"


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _short(name, value):
    if value is None or name not in ("messages", "grade", "user_turns", "tokens"):
        return value
    if name == "tokens":
        return digest([[list(s.token_ids), list(s.loss_mask)] for s in rollmill.read_sequences(value)])
    return digest(json.loads(value))
