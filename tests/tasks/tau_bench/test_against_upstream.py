"""Seeded random episodes, ill-typed calls included, played here and in upstream's own code."""

import copy
import json
import os
import random
import shutil
import sys
import warnings
from collections import Counter
from importlib import import_module
from types import SimpleNamespace

import pytest

from rollmill_envs.errors import InfrastructureError
from rollmill_tasks.tau_bench import suite

EPISODES = int(os.environ.get("TAU_BENCH_EPISODES", "300"))
ODD = [None, True, False, 0, 1, -1, 2.0, -0.0, 10**30, 10**400, 1e308, float("nan"), "", "1", "é\ud83d", "{x}", [], {}]


@pytest.fixture
def upstream(upstream_checkout, monkeypatch):
    """Import upstream's modules, with no model client."""
    monkeypatch.syspath_prepend(upstream_checkout)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(sys.modules, "litellm", SimpleNamespace(completion=None))
    return lambda name: import_module(f"tau_bench.{name}")


def few_users(folder, domain):
    """Part of the real database, since upstream reloads and hashes all of it for each episode."""
    tables = {path.stem: json.loads(path.read_text()) for path in (folder / domain).glob("*s.json")}
    users = dict(list(tables["users"].items())[:12])
    owned = "orders" if domain == "retail" else "reservations"
    rows = {key: row for key, row in tables[owned].items() if row["user_id"] in users}
    if domain == "retail":
        return {"users": users, owned: rows, "products": tables["products"]}
    flights = list(tables["flights"].items())[::5]
    late = {key: row | {"dates": dict(list(row["dates"].items())[13:19])} for key, row in flights}
    return {"users": users, owned: rows, "flights": late}


def retail_arguments(chance, data, user_id):
    user = data["users"][user_id]
    order_id = chance.choice(user["orders"] or list(data["orders"]))
    held = data["orders"][order_id]["items"]
    items = chance.sample(held, chance.randint(0, len(held))) if chance.random() < 0.9 else chance.choices(held, k=2)
    return {
        **user["name"],
        **user["address"],
        "email": user["email"].upper(),
        "order_id": order_id,
        "product_id": held[0]["product_id"],
        "reason": chance.choice(["no longer needed", "ordered by mistake"]),
        "item_ids": [item["item_id"] for item in items],
        "new_item_ids": [chance.choice(list(data["products"][item["product_id"]]["variants"])) for item in items],
        "payment_method_id": chance.choice(list(user["payment_methods"])),
    }


def airline_arguments(chance, data, user_id):
    user = data["users"][user_id]
    reservation_id = chance.choice(user["reservations"] or list(data["reservations"]))
    reservation = data["reservations"][reservation_id]
    cabin = chance.choice(["economy", "business", "basic_economy"])
    numbers = chance.sample(list(data["flights"]), chance.randint(0, 2))
    date, people, bags = f"2024-05-{chance.randint(15, 19)}", chance.randint(1, 2), chance.randint(0, 2)
    legs = [{"flight_number": number, "date": date} for number in numbers]
    fares = sum(data["flights"][n]["dates"].get(date, {}).get("prices", {}).get(cabin, 0) for n in numbers)
    insurance = chance.choice(["yes", "no"])
    total = (fares + 30 * (insurance == "yes")) * people + 50 * bags
    amounts = chance.choice([[total], [total], [float(total)], [10, total - 10], [0.1, 0.2, total - 0.3]])
    methods = list(user["payment_methods"]) or ["none"]
    return {
        **{end: chance.choice(list(data["flights"].values()))[end] for end in ("origin", "destination")},
        "date": date,
        "reservation_id": reservation_id,
        "flight_type": "one_way",
        "cabin": chance.choice([cabin, cabin, reservation["cabin"]]),
        "flights": chance.choice([legs, legs, legs, reservation["flights"], [*reservation["flights"], *legs]]),
        "passengers": [{"first_name": "A", "dob": "1990"}] * people,
        "payment_methods": [{"payment_id": chance.choice(methods), "amount": amount} for amount in amounts],
        "payment_id": chance.choice(methods),
        "total_baggages": 2,
        "nonfree_baggages": bags,
        "insurance": insurance,
        "amount": 100,
    }


def mutated(chance, value):
    """`value` with one part replaced, retyped, dropped, repeated or added."""
    if isinstance(value, dict | list) and value and chance.random() < 0.7:
        value = copy.copy(value)
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        roll = chance.random()
        if roll < 0.8:
            value[key] = mutated(chance, value[key])
        elif roll < 0.9:
            del value[key]
        elif isinstance(value, list):
            value.append(value[key])
        else:
            value = {chance.choice(["extra", "price", "self"]): 1} | dict(reversed(value.items()))
        return value
    near = [[value], json.dumps(value), {str(value): 1}, str(value)[:-1], str(value).upper()]
    if isinstance(value, list):
        near.append(dict.fromkeys(map(str, value)))
    elif isinstance(value, int) and abs(value) < 10**9:
        near += [float(value), -value, value + 0.5] * 2
    return chance.choice(near if chance.random() < 0.5 else ODD)


def random_expression(chance):
    pieces = ["1", "2", "0", "07", "3.5", ".", "+", "-", "*", "/", "//", "**2", "**-.5", "(", ")", " ", "...", "()"]
    return "".join(chance.choices(pieces, weights=[4] * 5 + [1] * 13, k=chance.randint(0, 7)))


def random_call(chance, env, domain, user_id):
    function = chance.choice(env.tools_info)["function"]
    known = (retail_arguments if domain == "retail" else airline_arguments)(chance, env.data, user_id)
    known |= {"user_id": user_id, "expression": random_expression(chance), "thought": "", "summary": ""}
    arguments = {name: known[name] for name in function["parameters"]["properties"]}
    while chance.random() < 0.4:
        changed = mutated(chance, arguments)
        arguments = changed if isinstance(changed, dict) else arguments
    return function["name"], json.dumps(arguments)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("domain", ["retail", "airline"])
def test_observations_hashes_and_rewards(upstream, benchmark_data, tmp_path, monkeypatch, domain):
    warnings.simplefilter("ignore", SyntaxWarning)
    folder = shutil.copytree(benchmark_data("tau-bench"), tmp_path / "tau-bench", copy_function=shutil.copyfile)
    tables = few_users(folder, domain)
    for table, rows in tables.items():
        (folder / domain / f"{table}.json").write_text(json.dumps(rows))
    monkeypatch.setenv("ROLLMILL_DATA", str(tmp_path))
    types, text = upstream("types"), json.dumps(tables)
    task = types.Task(user_id="", actions=[], instruction="", outputs=[])
    tools = upstream(f"envs.{domain}.tools").ALL_TOOLS
    env = upstream("envs.base").Env(lambda: json.loads(text), tools, [task], "", [], "human", "", task_index=0)
    seen = Counter()

    def play(episode, name, arguments):
        ours = episode.step(name, json.loads(arguments))
        try:
            theirs = env.step(types.Action(name=name, kwargs=json.loads(arguments))).observation
        except ValueError:  # pydantic refuses the missing observation.
            assert ours.stop == "tool_crash"
        else:
            assert ours.text == theirs, (name, arguments)
        seen["errors" if ours.error else name] += 1
        return not ours.stop

    for seed in range(EPISODES):
        chance, env.data = random.Random(seed), json.loads(text)
        user_id, episode, calls = chance.choice(list(tables["users"])), suite(domain).episode(0), []
        for _ in range(40):
            name, arguments = random_call(chance, env, domain, user_id)
            if play(episode, name, arguments) and not any(odd in arguments for odd in ("NaN", "\\ud83d")):
                calls.append((name, arguments))  # A task file cannot hold the others.
        assert episode.upstream_hash() == env.get_data_hash(), seed

        actions = [{"name": name, "kwargs": json.loads(arguments)} for name, arguments in calls]
        record = {"user_id": "", "instruction": "", "actions": actions, "outputs": []}
        (folder / domain / "tasks_test.json").write_text(json.dumps([record]))
        env.task, env.data, episode = types.Task(**record), json.loads(text), suite(domain).episode(0)
        for _ in range(3):
            calls.insert(chance.randrange(len(calls)), calls.pop(chance.randrange(len(calls))))
        if all([play(episode, *call) for call in calls[chance.randrange(4) :]]):  # noqa: C419
            assert episode.reward() == env.calculate_reward().reward, seed
            seen[f"reward {episode.reward()}"] += 1
    print(seen)
    assert set(seen) == {"errors", "reward 0.0", "reward 1.0", *env.tools_map}


class Said(str):
    """Stands for litellm's message object, whose text form upstream's verify user puts in its prompt."""

    content = property(str)

    def model_dump(self):
        return {"role": "assistant", "content": self.content}


@pytest.mark.parametrize("strategy", ["llm", "react", "verify", "reflection"])
def test_users_send_and_say_the_same(upstream, benchmark_data, monkeypatch, strategy):
    instruction = json.loads((benchmark_data("tau-bench") / "airline/tasks_test.json").read_text())[0]["instruction"]
    lines = ["Thought: True\nUser Response: {response}", "User Response: no", "Response: x", "true ###STOP###"]

    def converse(seed, start):
        chance, log = random.Random(seed), []

        def model(messages):
            log.append(copy.deepcopy(messages))
            return f"{chance.choices(lines, weights=[8, 8, 1, 1])[0]} {len(log)}"

        try:
            opening, answer = start(model)
            log += [opening, *(answer(f"Reply {turn}") for turn in range(4))]
        except (ValueError, InfrastructureError):
            log.append("malformed")
        return log

    def ours(model):
        episode = suite("airline", user_strategy=strategy).episode(0, user=model)
        return episode.reset(), lambda text: episode.step("respond", {"content": text}).text

    def theirs(model):
        def answer_with(speak):
            monkeypatch.setattr(
                upstream("envs.user"),
                "completion",
                lambda messages, **_: SimpleNamespace(
                    choices=[SimpleNamespace(message=Said(speak(messages)))], _hidden_params={"response_cost": 0}
                ),
            )

        answer_with(lambda _: "Thought: true")  # Upstream's constructor spends a call, which we leave out.
        user = upstream("envs.user").load_user(strategy, "model", "provider")
        answer_with(model)
        return user.reset(instruction), user.step

    for seed in range(100):
        assert converse(seed, ours) == converse(seed, theirs)
