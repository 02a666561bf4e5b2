"""Runs that were really played, with every kind of trial that the viewer shows."""

import json
import sys

import yaml

from rollmill.cli import fork
from tests.support import plain_program
from tests.support.counter import serving
from tests.support.disk import make_database, make_folder
from tests.support.function_model import FunctionModel, rows, run, sweep_on, turn, write
from tests.support.pictures import picture

SHOP = '''
import json

from rollmill import Grade, Suite, Task, call


def search(db, words: str) -> str:
    """Search the guides."""
    guide = {"title": "Services billing guide", "author": "Zo\\u00eb \\u00c5berg \\U0001f600", "pages": 1.50}
    return json.dumps([guide, {"title": "Returns", "text": "Lorem ipsum. " * 400 + "The last line."}])


def set_status(db, order: str, status: str) -> str:
    """Set an order's status."""
    db["orders"][order]["status"] = status
    return f"Order {order} is now {status}"


def restart(db) -> str:
    """Restart the phone."""
    return "Three bars of signal"


async def polite(judge, reply):
    passed = await judge.ask("Was the agent polite?")
    return Grade(float(passed), passed, metrics={"words": len(reply.split())})


state = {"orders": {"o1": {"status": "paid"}}}
solution = [call("set_status", order="o1", status="refunded")]
caller = {"user": "You lost your signal in Oslo.", "user_tools": [restart]}
tasks = [
    Task("refund", "Refund o1.", solution=solution, grade=polite, metadata={"tier": "gold"}),
    Task("phone", "Help.", solution=solution, metadata={"tier": "basic"}, **caller),
]
suite = Suite("shop", system="You work at a help desk.", state=state, tools=[search, set_status], tasks=tasks)
'''
QUIZ = """
from rollmill import Suite, Task

suite = Suite("quiz", tasks=[Task("sum", "What is six times seven?", says=["42"])])
"""
DESK = '''
from rollmill import Folder, Image, Sqlite, Suite, Task, call


def search(db, words: str):
    """Look at the screen."""
    return ["<b>The screen</b>", Image("screen.png")]


def set_status(db, order: str, status: str) -> str:
    """Set an order's status."""
    db["shop"].execute("UPDATE orders SET status = ? WHERE id = ?", (status, order))
    notes = db["repo"] / "notes.txt"
    notes.write_text(notes.read_text().replace("line 20", f"<script>{status}()</script>"))
    (db["repo"] / f"{status}.txt").write_text("first\\nsecond\\n")
    return status


task = Task("photo", ["Refund this.", Image("photo.jpg")], solution=[call("set_status", order="o1", status="refunded")])
state = {"shop": Sqlite("shop.db"), "repo": Folder("repo")}
suite = Suite("desk", system="Help.", state=state, tools=[search, set_status], tasks=[task])
'''
AGENT = """
async def agent(trial):
    messages = list(trial.messages)
    plan = await trial.model.chat([{"role": "user", "content": "Make a plan for the morning."}])
    messages.append({"role": "user", "content": f"Private memo: {plan['content']}"})
    while True:
        messages.append(reply := await trial.model.chat(messages, tools=trial.tools))
        if calls := reply.get("tool_calls"):
            await trial.models["critic"].chat([{"role": "user", "content": f"Review turn {len(messages)} harshly."}])
            messages += [await trial.call(call) for call in calls]
        elif answer := await trial.respond(reply["content"]):
            messages.append(answer)
        else:
            return
"""


def answer(body, slips=True):
    """The model `weak` sets the wrong status in its second call."""
    first, last, step = body["messages"][0]["content"], body["messages"][-1], turn(body)
    if body["model"] in ("judge", "critic"):
        return {"judge": "It greeted them warmly.\nVERDICT: YES", "critic": "Looks sound to me."}[body["model"]]
    if body["model"] == "user":
        return "###STOP###" if last["role"] == "tool" else [("restart", {})]
    if first.startswith(("Make a plan", "Give a title")):
        return "First search, then act."
    status = "cancelled" if slips and body["model"] == "weak" else "refunded"
    script = [("search", {"words": "café"}), ("set_status", {"order": "o1", "status": status})]
    script = [] if "six times" in json.dumps(body["messages"]) else script
    words = f"Your order is {status}." if script else "It is 42."
    if "# Format" in first:
        name, arguments = script[step] if step < len(script) else ("respond", {"content": words})
        return f"Thought:\nOn to step {step}.\nAction:\n{json.dumps({'name': name, 'arguments': arguments})}"
    if step == 0 and script:
        call = {"index": 0, "id": "c0", "function": {"name": "search", "arguments": json.dumps(script[0][1])}}
        return {"delta": {"reasoning_content": "The guide may say how.", "tool_calls": [call]}}
    return script[step : step + 1] or words


def play(folder):
    """`old` has three suites, `new` is a later run of three of its arms, and `forks` bisects one failure of `old`."""
    shop, quiz, own = write(folder, shop=SHOP), write(folder, quiz=QUIZ), write(folder, own=AGENT)
    make_database(
        folder / "shop.db", "CREATE TABLE orders(id PRIMARY KEY, status); INSERT INTO orders VALUES ('o1', 'paid')"
    )
    make_folder(folder / "repo", {"notes.txt": "".join(f"line {n}\n" for n in range(40))})
    make_folder(folder, {"screen.png": picture(1), "photo.jpg": picture(2, "JPEG")})
    arms = {
        "strong": {"agent.model": "strong"},
        "weak": {"agent.model": "weak"},
        "react-strong": {"agent.model": "strong", "agent.strategy": "react"},
        "react-weak": {"agent.model": "weak", "agent.strategy": "react"},
        "act-weak": {"agent.model": "weak", "agent.strategy": "act"},
        "own": {"agent.model": "weak", "agent.strategy": own, "agent.models": {"critic": "critic"}},
    }
    with serving(FunctionModel(answer)) as model:
        sweep = sweep_on(model, shop, user={"model": "user"}, judge={"model": "judge"}, arms=arms, baseline="strong")
        (folder / "sweep.yaml").write_text(
            yaml.safe_dump(sweep | {"suites": [shop, quiz, write(folder, desk=DESK)]}, sort_keys=False)
        )
        old = run(folder / "sweep.yaml", folder / "old")
        lost = next(row for row in rows(old) if (row["arm"], row["task_id"]) == ("own", "refund"))
        model.answer = lambda body: answer(body, slips=False)
        fork.command(old.location, lost["trial_id"], bisect=True, out=str(folder / "forks"))

        program = [sys.executable, "-c", f"import runpy; runpy.run_path({plain_program.__file__!r})['main'](True)"]
        arms = {"strong": arms["strong"], "weak": arms["weak"], "program": {"agent.command": program}}
        edited = write(folder, edited=SHOP.replace('"Refund o1."', '"Please refund o1."'))
        run(sweep | {"suites": [edited], "arms": arms}, folder / "new")
    return {name: str(folder / name) for name in ("old", "new", "forks")}
