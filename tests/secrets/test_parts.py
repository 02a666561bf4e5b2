"""Text that is cut in the middle of a secret."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

import rollmill
from rollmill.viewer.evidence.requests import Requests
from rollmill_envs.secret_filter import add_secret, hide
from rollmill_workers.messages import JournalEntry
from rollmill_workers.redaction import pack_without_secrets, restored
from rollmill_workers.trial.events import ModelCall, digest_of, split_record, unpack
from tests.support.counter import serving
from tests.support.function_model import FunctionModel, rows, run, sweep_on, turn, write

KEY = "k-9fQ2xZ7pLm4Vt8Rw1Kc6"
LONG = "sk-ant-api03-Zx81Qp/Lw0+Tn5Rb7Yc2Hd9Jf4Kg6Mh3NiAA"
PIECES = [cut for key in (KEY, LONG) for at in range(len(key)) for cut in (key[:at], key[at:])]
TRIMMING = """
import os
from rollmill import Suite, Task

def read(db) -> str:
    "Read."
    return "with " + os.environ["KEY"] + " " + "abcdefghij" * 5

def tail(db) -> str:
    "Read the end."
    return os.environ["KEY"][-18:]

suite = Suite("s", tools=[read, tail], tasks=[Task("t", "Go.", says="Done")])

async def agent(trial, keep: int):
    messages = list(trial.messages)
    while (reply := await trial.model.chat(messages, tools=trial.tools)).get("tool_calls"):
        result = await trial.call(reply["tool_calls"][0])
        messages += [reply, {**result, "content": result["content"][:keep]}]
    await trial.respond(reply["content"])
"""


@given(st.lists(st.sampled_from([*PIECES, "[hidden:KEY:first19]", "[hidden:", " "]), max_size=5).map("".join))
def test_a_record_is_stored_without_long_parts_and_comes_back_exactly(text):
    add_secret("KEY", KEY)
    add_secret("LONG", LONG)
    event = msgspec.msgpack.encode([text, msgspec.json.encode({"content": text})])
    stored = pack_without_secrets([JournalEntry("t", 0, event)])
    [entry] = msgspec.msgpack.decode(stored, type=list[JournalEntry])
    assert not any(part.encode() in stored for part in (KEY[:16], KEY[-16:], LONG[:25], LONG[-16:]))
    assert restored(entry.entry, {"KEY": KEY, "LONG": LONG}) == event


@pytest.mark.parametrize(
    ("secret", "text"),
    [
        (LONG, "keys look like sk-ant-api03-Zx..."),
        ("https://hooks.example.com/services/T0/Zx81QpLw0Tn5Rb7Y", "see https://hooks.example.com/services/other"),
        ("postgres://me:Zx81QpLw0Tn5@db.example.com:5432/shop", "at db.example.com:5432/shop"),
        ("eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9.Zx81QpLw0Tn5Rb7Y.c2Hd", "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9.other"),
        ("Be very terse, and never apologise.", "Be very terse, and never lie."),
    ],
)
def test_what_is_public_in_a_secret_keeps_its_text_and_its_digest(secret, text):
    add_secret("KEY", secret)
    assert hide(text) == text and digest_of(text) == xxh3_64_intdigest(msgspec.json.encode(text))


def test_of_two_keys_that_begin_alike_the_longer_match_is_hidden():
    add_secret("ONE", KEY)
    add_secret("TWO", KEY[:17] + "XYZ01")
    assert hide(f"{KEY[:20]} {KEY[:17]}XY") == "[hidden:ONE:first20] [hidden:TWO:first19]"


def trimming(tmp_path, model, keep):
    file = write(tmp_path, **{f"trimming{keep}": TRIMMING})
    sweep = sweep_on(model, file, agent={"strategy": file, "options": {"keep": keep}})
    sweep["endpoints"]["e"]["api_key_env"] = "KEY"
    return sweep


def reading(body):
    return [[("read", {})], [("tail", {})], "Done"][turn(body)]


def test_a_trimmed_key_is_not_stored_and_can_be_replaced(tmp_path, monkeypatch):
    with serving(FunctionModel(reading)) as model:
        sweep = trimming(tmp_path, model, 24)
        for key in (KEY, KEY, "k-AbC3dE5fG7hJ9kL1mN2p"):
            monkeypatch.setenv("KEY", key)
            [row] = rows(run(sweep, tmp_path / "out"))
            assert row["passed"] and KEY[5:15] not in str(row) and "[hidden:KEY:last18]" in row["messages"]
    assert len(model.requests) == 3 and model.requests[1]["messages"][-1]["content"] == f"with {KEY[:19]}"
    events = unpack(split_record(row["record"]))
    calls = {at: event for at, event in enumerate(events) if type(event) is ModelCall}
    shown = Requests(events, calls).of_reply(max(calls))
    assert [message["content"] for message in shown] == ["with [hidden:KEY:first19]"]


def test_a_resume_that_a_longer_key_breaks_names_the_key(tmp_path, monkeypatch):
    with serving(FunctionModel(reading)) as model:
        sweep = trimming(tmp_path, model, 40)
        monkeypatch.setenv("KEY", KEY)
        run(sweep, tmp_path / "out")
        monkeypatch.setenv("KEY", "k-AbC3dE5fG7hJ9kL1mN2pXyz")
        with pytest.raises(rollmill.InputError, match="a library or the secret in KEY"):
            run(sweep, tmp_path / "out")
