from dataclasses import replace

import msgspec
import pytest

from rollmill import InputError, Suite, Sweep, Task
from rollmill.runtime.runner import prepare
from rollmill.store.manifest import Manifest
from rollmill.sweep.load import load_sweep, stored_sweep
from rollmill.sweep.planner import make_plan
from rollmill.sweep.suites import _named_tasks
from tests.support.sweeps import HEAD, write_sweep

NEEDS_BOTH = "[{use: ./shop.py, needs: [user, judge]}]"


def ids(plan):
    return [cell.id for cell in plan.job.cells]


def test_settings_hold_what_the_arm_means(plan):
    assert plan(agent="{model: big, top_p: 1.0, extra_body: {top_k: 5.0}}").manifest.cells[0].settings == {
        "simulated": False,
        "agent.model": "large-model",
        "agent.strategy": "tool-calling",
        "agent.max_steps": 30,
        "agent.temperature": 0,
        "agent.top_p": 1,
        "agent.extra_body": {"top_k": 5},
    }


@pytest.mark.parametrize(
    "overrides",
    [
        {"agent.temperature": None},
        {"agent.temperature": 0.0},
        {"agent.max_steps": None, "agent.strategy": "tool-calling", "agent.send_seed": True},
        {"endpoints.local.base_url": "http://127.0.0.1:2/v1", "endpoints.local.limits.rpm": 5},
        {"models.other": {"name": "large-model", "price": {"input": 1, "output": 1}}, "agent.model": "other"},
        {"run.concurrency": 1, "repeats": 9, "seed": 4, "name": "x"},
        {"suite.limit": 1, "suite.tone": "plain", "suite.faults.timeout": 0},
        {"suite.tasks": ["1", "2"]},
        {"user.model": "small"},
    ],
)
def test_what_leaves_identity_alone(plan, overrides):
    assert ids(plan(overrides=overrides)) == ids(plan())


@pytest.mark.parametrize(
    "overrides",
    [
        {"agent.temperature": 0.1},
        {"agent.omit": ["temperature"]},
        {"agent.model": "small"},
        {"models.big.revision": "step-100"},
        {"agent.system": "Hello."},
        {"suite.tone": "curt"},
        {"suite.faults.timeout": 0.1},
        {"simulate": True},
    ],
)
def test_what_changes_identity(plan, overrides):
    assert ids(plan(overrides=overrides)) != ids(plan())


def test_an_arm_keeps_its_id_when_the_sweep_gains_axes(plan):
    before = plan(suites="[{use: ./shop.py, tone: curt}]")
    after = plan("matrix: {suite.tone: [plain, curt], agent.temperature: [1, 0]}")
    assert ids(before) == ids(after)[3:]
    assert len(set(ids(after))) == 4


def test_an_axis_that_only_selects_tasks_still_gives_distinct_arms(plan):
    assert len(set(ids(plan("matrix: {suite.ids: [[a, b], [b, c]]}")))) == 2


def test_the_stored_sweep_plans_the_same_from_anywhere(tmp_path, monkeypatch):
    (tmp_path / "prompt.md").write_text("Hello.")
    text = "arms: [{name: a}, {name: b, agent.top_p: 0.5}]\nmatrix: {agent.system: [{file: prompt.md}, null]}\nseed: 7"
    write_sweep(tmp_path, text + "\nexclude: [{arm: b, agent.system: null}]\nbaseline: b")
    monkeypatch.chdir(tmp_path)
    first = make_plan(load_sweep("sweep.yaml", {"simulate": True}))
    stored = msgspec.json.decode(msgspec.json.encode(first.manifest), type=Manifest)
    (tmp_path / "prompt.md").unlink()
    monkeypatch.chdir("/")
    again = make_plan(stored_sweep(stored))
    assert (again.manifest, again.seed) == (stored, 7)
    assert all(cell.simulated for cell in again.job.cells)


def test_the_only_agent_model_also_plays_user_and_judge_and_says_so(plan):
    made = plan("matrix: {agent.temperature: [0.5, 1]}", suites=NEEDS_BOTH)
    for cell in made.job.cells:
        assert (cell.user.name, cell.judge.name, cell.user.sampling.temperature) == ("large-model", "large-model", None)
    assert sum("also plays" in notice for notice in made.notices) == 2


def test_the_user_never_follows_the_agent_from_arm_to_arm(plan):
    with pytest.raises(InputError, match=r"judge.model: is required"):
        plan("matrix: {agent.model: [big, small]}\nuser: small", suites=NEEDS_BOTH)


@pytest.mark.parametrize(
    ("keys", "chosen"),
    [
        ("tasks: [1.10, 007, 2]", ["2", "007", "1.10"]),
        ("tasks: ['1*', 'a[0]']", ["1", "1.10", "a[0]"]),
        ("tasks: 007", ["007"]),
        ("limit: 2", ["1", "2"]),
        ("limit: 99, tasks: ['?']", ["1", "2"]),
    ],
)
def test_task_selection(plan, keys, chosen):
    assert list(plan(suites=f"[{{use: ./shop.py, {keys}}}]").selections[0].task_ids) == chosen


@pytest.mark.parametrize(
    ("suites", "message"),
    [
        ("[{use: ./shop.py, tasks: [1.1]}]", r":6: suites\[0\].tasks: no task matches '1.1'. Did you mean '1.10'"),
        ("[{use: ./shop.py, tasks: [1, 1]}]", "'1' is listed twice"),
        ("[{use: ./shop.py, tasks: []}]", "is empty"),
        ("[{use: ./shop.py, ids: [a, a]}]", r":6: suites\[0\]: .*'a' is used 2 times"),
        ("[{use: ./shop.py, limt: 3}]", r"suites\[0\].limt: .*Did you mean 'limit'"),
        ("[./gone.py]", r":6: suites\[0\].use: .*gone.py"),
        ("[tau-bnech]", "Did you mean 'tau-bench'"),
        ("[{limit: 1}]", r"suites\[0\].use: is required"),
        ("[./shop.py, {use: ./shop.py, tone: curt}]", r"suites\[1\]: is shop, as suites\[0\] is"),
        ("[]", "suites: is empty"),
    ],
)
def test_bad_suite_entries(plan, suites, message):
    with pytest.raises(InputError, match=message):
        plan(suites=suites)


class Endless:
    """Task ids that cannot be listed."""

    def __len__(self):
        return 2**60

    def __iter__(self):
        raise AssertionError("listed")

    def __getitem__(self, position):
        return str(position)

    def index(self, task_id):
        return int(task_id)


class Generated(Suite):
    task_ids = Endless()


def generated_sweep(**entry):
    suite = Generated(name="endless", system="", state={}, tools=[], tasks=[Task(id="0", prompt="Hi.", solution=[])])
    suite.info = replace(suite.info, generated=True)
    return Sweep(suites=[{"use": suite, **entry}], agent="any", repeats=10, simulate=True)


def test_planning_never_lists_a_generated_suite():
    made = make_plan(generated_sweep(limit=10**9))
    chosen = made.selections[0].task_ids
    assert (made.size, chosen[-1], chosen.index("77"), str(10**9) in chosen) == (10**10, "999999999", 77, False)
    assert make_plan(generated_sweep(tasks=[10**15, 3])).selections[0].task_ids == ["3", str(10**15)]
    with pytest.raises(InputError, match="Set `limit`"):
        prepare(generated_sweep(), None)
    with pytest.raises(InputError, match="was a Python object"):
        stored_sweep(made.manifest)


def test_simulated_runs_have_their_own_default_directory(folder):
    sweep = write_sweep(folder, "name: ../my sweep")
    assert prepare(load_sweep(sweep), None).out == "runs/my-sweep"
    assert prepare(load_sweep(sweep, {"simulate": True}), None).out == "runs/simulated/my-sweep"


def test_a_bare_model_name_goes_to_the_only_endpoint_without_the_providers_key(plan, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "marker")
    local = plan(agent="gpt-4o")
    assert (local.job.cells[0].agent.endpoint_name, local.job.keys) == ("local", {})
    hosted = plan(agent="gpt-4o", head="")
    assert hosted.job.keys == {"api.openai.com": "marker"}
    assert b"marker" not in msgspec.json.encode(hosted.manifest)
    with pytest.raises(InputError, match="no endpoint is known for the model 'mine'"):
        plan(agent="mine", head="")


def test_a_providers_default_key_does_not_follow_a_changed_url(plan, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "marker")
    made = plan(agent="gpt-4o", overrides={"endpoints.local.base_url": "https://api.openai.com/v1"})
    moved = make_plan(stored_sweep(made.manifest, {"endpoints.local.base_url": "http://127.0.0.1:1/v1"}))
    assert (made.job.keys, moved.job.keys) == ({"local": "marker"}, {})


def test_keys_are_needed_only_for_real_calls(plan, monkeypatch):
    monkeypatch.delenv("SWEEP_TEST_KEY", raising=False)
    head = HEAD.replace('/v1"', '/v1", api_key_env: SWEEP_TEST_KEY')
    with pytest.raises(InputError, match=r":2: endpoints.local.api_key_env: SWEEP_TEST_KEY is not set"):
        plan(head=head)
    monkeypatch.setenv("SWEEP_TEST_KEY", "marker\n")
    assert plan(head=head).job.keys == {"local": "marker"}
    assert plan(head=head, overrides={"simulate": True}).job.keys == {}


@pytest.mark.parametrize(
    "endpoint",
    [
        "base_url: 'http://127.0.0.1:1/v1', api_key_env: sk-marker",
        "base_url: 'http://127.0.0.1:1/v1', api_key_env: gsk_marker0123456789abcdef",
        "base_url: 'http://127.0.0.1:1/v1', api_key_env: marker",
        "base_url: 'http://127.0.0.1:1/v1', api_key_env: live_marker_7f3a",
        "base_url: 'http://127.0.0.1:1/v1', api_key: marker",
        "base_url: 'http://127.0.0.1:1/v1', max_attempts: marker",
        "base_url: 'http://me:marker@127.0.0.1:1/v1'",
        "base_url: ['http://127.0.0.1:1/v1', 'http://127.0.0.1:1/v1?api-key=marker']",
        "base_url: 'http://127.0.0.1:1/sk-marker0123456789abcdef/v1'",
        "base_url: 'http://127.0.0.1:marker/v1'",
        "base_url: marker",
    ],
)
def test_a_pasted_key_is_refused_and_not_echoed(plan, monkeypatch, endpoint):
    monkeypatch.setenv("SWEEP_TEST_KEY", "marker")
    with pytest.raises(InputError, match=r"sweep.yaml:1: endpoints.local\.") as refused:
        plan(head=f"endpoints: {{local: {{{endpoint}}}}}\n", overrides={"simulate": True})
    assert "marker" not in str(refused.value)


ODD_VALUES = [None, True, -1, 1e30, "", "x", "a\x00b", [], [None], [[1]], [{}], {}, {"x": None}, {"file": "."}]
PLACES = [
    *Sweep.model_fields,
    *(f"suites.0.{key}" for key in ("use", "tasks", "limit", "faults", "name", "tone")),
    *("endpoints.local", "endpoints.local.base_url", "endpoints.local.limits", "models.big", "models.big.price"),
    *("agent.model", "agent.omit", "agent.extra_body", "agent.system", "suite.faults", "suite.tone.x"),
    *("matrix.agent", "matrix.agent.model", "matrix.agent.omit", "matrix.suite.faults", "matrix.suite.tone"),
    *("arms.a", "baseline.agent.model", "exclude.x"),
]


@pytest.mark.parametrize("place", PLACES)
def test_a_value_of_any_kind_gives_a_plan_or_a_message(plan, place):
    for value in ODD_VALUES:
        try:
            assert plan(overrides={place: value}).size > 0
        except InputError as refused:
            assert str(refused)


def test_a_glob_finds_ids_that_hold_brackets():
    suite = Suite("s", tasks=[Task(name, "Hi.", says="x") for name in ("[mms]a[Hard]", "[data]b[Hard]", "[data]c")])
    for pattern, chosen in {
        "[data]*": ["[data]b[Hard]", "[data]c"],
        "*[Hard]": ["[mms]a[Hard]", "[data]b[Hard]"],
    }.items():
        assert _named_tasks(suite, [pattern]) == chosen
