"""Seeded scripts for both sides of an episode. Repeat 0 is the golden actions, 1 does nothing, and others go wrong."""

import json
from collections import defaultdict
from random import Random

from rollmill.simulator.mistakes import altered
from rollmill_envs.protocol import Call

GO_ON, STOP = "Please go ahead.", "###STOP###"
_ODD_VALUES = [None, "", "x", 0, -1, 1.5, 2.0, True, [], ["a"], {}, {"a": 1}, [{}], "9" * 20, 'é "q" \\']
_TEXTS = {
    "expression": ["2 + 2", "(1.5 * 3) / 7", "1/0", "2(3)", "2 **", "abc", "", "2**10", "1e3"],
    "query": ["cash back dispute", "gold card annual fee", "the a of", "zzzz", "", "Close a debit card lost stolen"],
    "pattern": ["annual fee", "credit.*card", "fee|charge", "(", "zzzz", r"_\d{4}", " "],
    "phone_number": ["555-123-2002", "555-123-2001", "555-123-2003"],
    "id": ["L1002", "L1003", "B1001", "B1002", "B1003", "B1234321", "C1001", "P1002", "D1002"],
    "bill_id": ["B1001", "B1002", "B1003"],
    "line_id": ["L1001", "L1003", "L1004"],
    "customer_id": ["C1002"],
    "date": ["2024-05-16", "2024-05-20", "2024-05-01"],
}


class Writer:
    def __init__(self, suite, retrieval, seed):
        self._suite, self._retrieval, self._seed = suite, retrieval, seed
        self._calls = [call for task_id in suite.task_ids for call in suite.describe(task_id).solution]
        self._values = defaultdict(list, {name: list(texts) for name, texts in _TEXTS.items()})
        for call in self._calls:
            for name, value in call.arguments.items():
                self._values[name].append(value)

    def script(self, task_id, repeat):
        random, task = Random(f"{self._seed} {task_id} {repeat}"), self._suite.describe(task_id)
        script = {"domain": task.domain, "retrieval": self._retrieval, "task": task_id, "repeat": repeat}
        script |= {"agent": [], "user": [[GO_ON, []]], "judge": task.verdicts[0]}
        script["then"] = {"agent": [["Anything else?", []]], "user": [[STOP, []]]}
        calls, answer = ([], "I cannot help.") if repeat == 1 else (list(task.solution), task.answer)
        if repeat > 1:
            calls = self._mistaken(calls, task_id, random)
            answer = random.choice([answer] * 4 + [answer.upper(), ",".join(answer), "Goodbye."])
            script["judge"] = task.verdicts[random.random() < 0.2]
        _take_turns(script, calls, random if repeat > 1 else None, task.answer)
        script["agent"].append([answer, []])
        if repeat > 1:
            self._choose_ending(script, task_id, random)
        return script

    def _mistaken(self, calls, task_id, random):
        for _ in range(random.choice([0, 1, 1, 2, 3, 6])):
            kind = random.choice(["drop", "shuffle", "repeat", "wrong", "wrong", "side", "other", "extra", "extra"])
            at = random.randrange(len(calls)) if calls else 0
            if kind == "other":
                calls.insert(at, random.choice(self._calls))
            elif kind == "extra" or not calls:
                calls[at:at] = [self._any_call(task_id, random) for _ in range(random.randint(1, 4))]
            elif kind == "drop":
                del calls[at]
            elif kind == "shuffle":
                random.shuffle(calls)
            elif kind == "repeat":
                calls.insert(random.randrange(len(calls) + 1), calls[at])
            elif kind == "side":
                calls[at] = Call(calls[at].name, calls[at].arguments, not calls[at].by_user)
            else:
                wrong = Call(calls[at].name, _wrong(dict(calls[at].arguments), random), calls[at].by_user)
                calls[at : at + random.randrange(2)] = [wrong]
        return calls

    def _any_call(self, task_id, random):
        task = self._suite.domain.read_task(task_id)
        users = self._suite.domain.user_tools(task)
        by_user = bool(users) and random.random() < 0.4
        function = random.choice(users if by_user else self._suite.domain.prompt(task).tools)["function"]
        names = function["parameters"].get("properties", {})
        arguments = {name: random.choice(self._values[name] or _ODD_VALUES) for name in names}
        hidden = random.choice(self._calls).arguments
        if "agent_tool_name" in hidden and random.random() < 0.3:  # called directly, as upstream allows
            return Call(hidden["agent_tool_name"], json.loads(hidden.get("arguments", "{}")))
        return Call("no_such_tool" if random.random() < 0.05 else function["name"], arguments, by_user)

    def _choose_ending(self, script, task_id, random):
        kind, side = random.random(), random.choice(["agent", "user"])
        stop = random.choice([STOP, f"Thanks. {STOP}", "###TRANSFER###", "###OUT-OF-SCOPE###"])
        script["then"]["user"] = [[stop, []]]
        failing = [None, [["no_such_tool", {}]] * random.randint(1, 4)]
        if kind < 0.08:  # near the limit of errors, or over it
            at = random.randrange(len(script[side]))
            script[side][at:at] = [failing] * random.randint(2, 10)
        elif kind < 0.12:  # near the limit of steps, or over it
            rounds = (200 - _steps(script)) // 2 + random.randint(-2, 1)
            script["agent"] += [["Still there?", []]] * rounds
            script["user"] += [["Yes.", []]] * rounds
        elif kind < 0.15:  # one side never stops calling
            call = self._any_call(task_id, random)
            script["then"] = {"agent": [["Hm.", []]], "user": [["Hm.", []]]}
            script["then"]["user" if call.by_user else "agent"] = [[None, [[call.name, dict(call.arguments)]]]]
        elif kind < 0.18:
            script["user"][random.randrange(len(script["user"]))] = [stop, []]


def _steps(script):
    return 1 + sum(2 if calls else 1 for side in ("agent", "user") for _, calls in script[side])


def _take_turns(script, calls, random, words):
    """With `random`, some replies make several calls, or say something as well."""
    side, fresh = "agent", True
    if random and calls and calls[0].by_user and random.random() < 0.3:
        side, script["user"] = "user", []
    for call in calls:
        if call.by_user != (side == "user"):
            script[side].append([GO_ON, []])
            side, fresh = "user" if call.by_user else "agent", True
        made = [call.name, dict(call.arguments)]
        if random and not fresh and random.random() < 0.3:
            script[side][-1][1].append(made)
        else:
            script[side].append([random.choice([words, STOP]) if random and random.random() < 0.1 else None, [made]])
        fresh = False
    if side == "user":
        script["user"].append([GO_ON, []])


def _wrong(arguments, random):
    name, kind = random.choice([*arguments] or ["x"]), random.random()
    value = arguments.get(name)
    if name == "arguments" and isinstance(value, str) and kind < 0.8:
        try:
            return arguments | {name: json.dumps(_wrong(dict(json.loads(value)), random))}
        except (ValueError, TypeError):
            return arguments
    if kind < 0.45:
        return altered(arguments, random)
    if kind < 0.6 and type(value) in (int, float):
        return arguments | {name: random.choice([float(value), int(value), str(value)])}
    if kind < 0.8:
        return arguments | {name: random.choice(_ODD_VALUES)}
    if kind < 0.9:
        return {key: given for key, given in arguments.items() if key != name}
    return arguments | {random.choice(["extra", "requestor", "tool_name", "self"]): 1}
