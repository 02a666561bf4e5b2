"""What the commands make of a run that has images."""

import json

import pytest

import rollmill
from rollmill import Image
from tests.support.counter import serving
from tests.support.function_model import FunctionModel, outage, rows, run, sweep_on, turn, write
from tests.support.pictures import picture, pictures_in, stored_pictures

PHOTO, LEFT, RIGHT, OWN = picture(0, "JPEG"), picture(1), picture(2), picture(3)
SUITE = """
from rollmill import Image, Suite, Task, call

def look(db):
    return {"shot": Image("left.png")}

task = Task("t", ["What is this?", Image("photo.jpg")], says="noise", solution=[call("look")])
suite = Suite("gallery", tools=[look], tasks=[task])
"""
AGENT = """
from rollmill import Image

async def agent(trial):
    messages = [*trial.messages, {"role": "user", "content": ["Compare.", Image("own.png")]}]
    while (reply := await trial.model.chat(messages, tools=trial.tools)).get("tool_calls"):
        messages += [reply, await trial.call(reply["tool_calls"][0])]
    return reply["content"]
"""


def test_a_run_with_images_resumes_and_is_regraded_reused_forked_shown_and_exported(tmp_path, cli):
    def command(*arguments):
        ended = cli(*arguments)
        assert not ended.code, ended
        return ended.out

    suite, everything = write(home := tmp_path / "home", suite=SUITE, agent=AGENT), sorted([PHOTO, LEFT, OWN])
    for name, data in {"photo.jpg": PHOTO, "left.png": LEFT, "own.png": OWN}.items():
        (home / name).write_bytes(data)
    with serving(FunctionModel(lambda body: outage() if turn(body) else [("look", {})])) as model:
        sweep, out = sweep_on(model, suite, agent={"strategy": str(home / "agent.py")}), tmp_path / "run"
        assert not rows(run(sweep, out)) and stored_pictures(out) == everything

        model.answer, model.requests = lambda body: "noise", []
        [row] = rows(run(sweep, out))
        assert row["passed"] and [pictures_in(body) for body in model.requests] == [[PHOTO, OWN, LEFT]]

        command("regrade", out, "--out", tmp_path / "regraded")
        run(sweep, tmp_path / "reused", reuse=out)
        assert len(model.requests) == 1
        command("fork", out, row["trial_id"], "--at", 1, "--repeats", 1, "--out", tmp_path / "forked")
        assert model.requests[1]["messages"] == model.requests[0]["messages"]
        for name in ("regraded", "reused", "forked"):
            assert rows(rollmill.open(tmp_path / name))[0]["passed"] and stored_pictures(tmp_path / name) == everything

        assert f"What is this?\n  (image) {Image(PHOTO).name}" in command("show", out, row["trial_id"])
        assert pictures_in(json.loads(command("export", out, "--to", "sft"))) == [PHOTO, LEFT]

        command("export", out, "--to", "tau-bench", "--out", tmp_path / "theirs.json")
        command("import", tmp_path / "theirs.json", "--out", tmp_path / "imported")
        assert stored_pictures(tmp_path / "imported") == sorted([PHOTO, LEFT])
        assert json.loads(rows(rollmill.open(tmp_path / "imported"))[0]["messages"]) == json.loads(row["messages"])

        (home / "left.png").write_bytes(RIGHT)
        with pytest.raises(rollmill.InputError, match="the result of look"):
            run(sweep | {"repeats": 2}, out)
        run(sweep, tmp_path / "edited", reuse=out)
        assert [pictures_in(body) for body in model.requests[2:]] == [[PHOTO, OWN, RIGHT]]
