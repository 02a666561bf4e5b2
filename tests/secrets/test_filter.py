import json
import os
from urllib.parse import quote

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rollmill
from rollmill_envs.secret_filter import add_secret, hide, hide_in_error
from rollmill_workers.messages import JournalEntry
from rollmill_workers.redaction import pack_without_secrets, restored
from tests.support.counter import serving
from tests.support.function_model import FunctionModel, rows, run, sweep_on, turn, write

ODD = "p4ss/\"wö'rd\\ &+\n2"
SPELLINGS = [
    ODD,
    json.dumps(ODD),
    json.dumps(json.dumps(ODD, ensure_ascii=False), ensure_ascii=False),
    repr(json.dumps(ODD)),
    ascii(ODD),
    repr(ODD.encode()),
    quote(ODD),
]
LOOK_ALIKES = ["[hidden:ODD]", "[hidden::", "[hidden:ODD:j]", "[hidden]", "[hidden:", ":", "ODD]"]


@given(st.lists(st.sampled_from(SPELLINGS + LOOK_ALIKES) | st.text(max_size=3), max_size=6).map("".join))
def test_a_record_is_stored_without_its_secrets_and_comes_back_exactly(text):
    add_secret("ODD", ODD)
    event = msgspec.msgpack.encode([1, text, {text: [text, 2.5, None]}, msgspec.json.encode({"content": text})])
    stored = pack_without_secrets([JournalEntry("t", 0, event)])
    [entry] = msgspec.msgpack.decode(stored, type=list[JournalEntry])
    assert b"p4ss" not in stored and restored(entry.entry, {"ODD": ODD}) == event


def test_a_record_does_not_replay_without_its_secret():
    with pytest.raises(rollmill.InputError, match="export KEY="):
        restored(msgspec.msgpack.encode(["[hidden:KEY]"]), {"KEY": ""})


@pytest.mark.parametrize("key", ["x", "none", "EMPTY", "test", "ollama", "not-needed", "placeholder", "12345678"])
def test_a_stand_in_key_leaves_transcripts_alone(key):
    add_secret("KEY", key)
    assert hide(f"a {key} b") == f"a {key} b"
    assert (key in hide_in_error(f"a {key} b")) == (len(key) < 6)


def test_a_secret_inside_a_longer_one_leaves_no_part_of_it():
    add_secret("SHORT", "hunter22")
    add_secret("LONG", "a-hunter22-b")
    assert hide("a-hunter22-b hunter22") == "[hidden:LONG] [hidden:SHORT]"


def test_a_value_with_several_names_is_marked_with_one_that_can_restore_it():
    for name in ("OURS", "OF_AN_EARLIER_SWEEP", "OURS", "key of a command"):
        add_secret(name, "hunter22")
    assert hide("hunter22") == "[hidden:OURS]"


def test_a_secret_in_a_task_id_breaks_no_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "task-001")
    suite = rollmill.Suite("s", tasks=[rollmill.Task("task-001", "Go.", says="task-001")])
    with serving(FunctionModel(lambda _: "task-001")) as model:
        sweep = sweep_on(model, suite)
        sweep["endpoints"]["e"]["api_key_env"] = "KEY"
        assert [[row["passed"] for row in rows(run(sweep, tmp_path))] for _ in range(2)] == [[True]] * 2
    assert len(model.requests) == 1


def test_a_reference_that_changes_the_prompt_is_noticed(tmp_path, monkeypatch, steady):
    text = """
        from rollmill import Suite, Task
        def suite(tone: str):
            return Suite("s", system=tone, tasks=[Task("t", "Go.", says="Done")])
    """
    with serving(FunctionModel(lambda _: "Done")) as model:
        sweep = sweep_on(model, {"use": write(tmp_path, toned=text), "tone": "${TONE}"})
        monkeypatch.setenv("TONE", "Be very terse.")
        run(sweep, tmp_path / "out")
        monkeypatch.setenv("TONE", "Be very wordy.")
        with pytest.raises(rollmill.InputError, match="differs in the opening"):
            run(sweep, tmp_path / "out")


def test_neither_a_model_nor_an_agents_keyword_can_refer_to_a_variable(tmp_path, monkeypatch):
    async def agent(trial):
        reply = await trial.model.chat(trial.messages)
        await trial.model.chat([*trial.messages, reply], extra_body={"guide": reply["content"]})

    monkeypatch.setenv("KEY", "marker-0123456789")
    suite = rollmill.Suite("s", tasks=[rollmill.Task("t", "Go.", says="Done")])
    with serving(FunctionModel(lambda body: "Done" if turn(body) else "${KEY} $${KEY}")) as model:
        run(sweep_on(model, suite, agent={"strategy": agent}), tmp_path)
    assert model.requests[1]["guide"] == "${KEY} $${KEY}" and os.environ["KEY"] not in str(model.requests)
