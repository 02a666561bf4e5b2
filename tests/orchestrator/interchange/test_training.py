import json

import pytest

import rollmill
from rollmill import InputError
from rollmill.interchange.exporting import Export
from tests.support.counter import serving
from tests.support.token_server import TokenServer, sweep_for, task_of


def make_run(out, **options):
    with serving(TokenServer()) as server:
        server.choose = lambda body: {"t0": 1, "t1": 0}.get(task_of(body), body["seed"] >> 7 & 1)
        server.alter = lambda body, chunk: 500 if task_of(body) == "t5" and body["seed"] % 3 == 0 else None
        with pytest.warns(rollmill.IncompleteRunWarning):
            return rollmill.run(sweep_for(server, repeats=6, **options), out=out, quiet=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("run"))


def lines(run, to, **options):
    return [json.loads(line) for line in Export(run, to, **options).text()]


def picked(messages):
    return json.loads(messages[0]["tool_calls"][0]["function"]["arguments"])["n"]


def test_sft_has_each_passing_conversation_once_with_its_tools(run):
    passed = {row["task_id"] for row in run.trials.to_table().to_pylist() if row["passed"]}
    records = lines(run, "sft")
    assert sorted(record["task_id"] for record in records) == sorted(passed) and "t1" not in passed
    for record in records:
        assert [message["role"] for message in record["messages"]] == ["user", "assistant", "tool", "assistant"]
        assert picked(record["messages"][1:]) == 1
        assert [tool["function"]["name"] for tool in record["tools"]] == ["pick"]


def test_preference_pairs_a_pass_and_a_failure_of_one_task(run):
    rows = run.trials.to_table().to_pylist()
    outcomes = [[row["passed"] for row in rows if row["task_id"] == f"t{n}"] for n in range(6)]
    records = lines(run, "preference")
    assert len(records) == sum(min(task.count(True), task.count(False)) for task in outcomes) > 0
    assert len({record[f"{side}_trial_id"] for record in records for side in ("chosen", "rejected")}) == 2 * len(
        records
    )
    for record in records:
        assert record["prompt"] == [{"role": "user", "content": record["task_id"]}]
        assert (picked(record["chosen"]), picked(record["rejected"])) == (1, 0)


@pytest.mark.parametrize("to", ["sft", "preference"])
def test_hugging_face_datasets_loads_them_unchanged(run, tmp_path, to):
    datasets = pytest.importorskip("datasets", reason="needs datasets")
    (path,) = Export(run, to).save(tmp_path / "data.jsonl")
    assert datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path)).to_list() == lines(run, to)


def test_test_splits_must_be_asked_for_and_evaluation_suites_are_refused(tmp_path):
    held_out = make_run(tmp_path / "test", training="test_split")
    with pytest.raises(InputError, match="--allow-test-split"):
        Export(held_out, "sft")
    assert lines(held_out, "sft", allow_test_split=True)
    with pytest.raises(InputError, match="evaluation only"):
        Export(make_run(tmp_path / "only", training="evaluation_only"), "preference", allow_test_split=True)
