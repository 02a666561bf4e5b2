import pytest

from rollmill import InputError
from rollmill.sweep.load import parse_assignments
from tests.support.sweeps import arm_names, plan_of

MATRIX = "matrix: {agent.model: [big, small], agent.temperature: [0, 0.7]}\n"
TWO_SUITES = "[./shop.py, starter]"


def baseline_names(plan):
    return [cell.arm for cell in plan.manifest.cells if cell.baseline]


def test_a_matrix_is_a_product_with_readable_names(plan):
    made = plan(MATRIX + "repeats: 1e1\nbaseline: {agent.model: small, agent.temperature: 0.0}")
    assert arm_names(made) == [
        "big,temperature=0",
        "big,temperature=0.7",
        "small,temperature=0",
        "small,temperature=0.7",
    ]
    assert made.job.cells[3].factors == {"agent.model": "small", "agent.temperature": "0.7"}
    assert (made.job.cells[3].agent.name, made.job.cells[3].agent.sampling.temperature) == ("small-model", 0.7)
    assert baseline_names(made) == ["small,temperature=0"]
    assert made.size == 4 * 5 * 10


def test_named_arms_cross_the_matrix_less_exclusions(plan):
    made = plan(
        "arms: [{name: plain}, {name: react, agent: {strategy: react}}]\nmatrix: {agent.model: [big, small]}\n"
        "exclude: [{arm: react, agent.model: small}]\nbaseline: react"
    )
    assert arm_names(made) == ["plain,big", "plain,small", "react,big"]
    assert made.job.cells[2].strategy.use == "react"
    assert baseline_names(made) == ["react,big"]


def test_labelled_values_and_text_from_files(plan, folder):
    (folder / "careful.md").write_bytes("Take\r\ncare.\r\n".encode("utf-8-sig"))
    labelled = plan("matrix: {agent.system: {own: null, no: Be brief., long: {file: careful.md}}}")
    assert arm_names(labelled) == ["system=own", "system=no", "system=long"]
    assert [cell.behaviour.system for cell in labelled.job.cells] == [None, "Be brief.", "Take\ncare."]
    assert arm_names(plan("matrix: {agent.system: [{file: careful.md}]}")) == ["system=careful"]


def test_a_suite_axis_multiplies_only_suites_with_the_option(plan):
    made = plan("matrix: {suite.tone: [plain, curt]}\nbaseline: {suite.tone: curt}", suites=TWO_SUITES)
    assert arm_names(made) == ["tone=plain", "tone=curt", "big"]
    assert baseline_names(made) == ["tone=curt", "big"]
    named = plan("arms: {a: {suite.tone: plain}, b: {suite.tone: curt}}", suites=TWO_SUITES)
    assert arm_names(named) == ["a", "b", "a"]


def test_faults_are_an_option_of_every_suite(plan):
    made = plan("matrix: {suite.faults.transient: [0, 0.2]}", suites=TWO_SUITES)
    assert [cell.faults and cell.faults.transient for cell in made.job.cells] == [None, 0.2, None, 0.2]
    assert made.selections[0] is made.selections[1]


def test_a_user_axis_multiplies_only_suites_with_a_user(plan):
    made = plan("matrix: {user.model: [big, small]}", suites="[{use: ./shop.py, needs: [user], name: a}, ./shop.py]")
    assert arm_names(made) == ["user.model=big", "user.model=small", "big"]


def test_an_override_of_an_axis_narrows_it(plan):
    text = MATRIX + "baseline: {agent.model: big}\nexclude: [{agent.model: big, agent.temperature: 0.7}]"
    assert arm_names(plan(text, {"agent.model": "small"})) == ["small,temperature=0", "small,temperature=0.7"]
    assert arm_names(plan(text, {"agent.model": "big"})) == ["big,temperature=0"]
    assert arm_names(plan("matrix: {agent.top_p: {low: 0.1, high: 1}}", {"agent.top_p": "low"})) == ["top_p=low"]


def test_overrides_from_the_command_line(plan):
    assignments = [
        "agent.system=Rules: be brief # please",
        "agent.model=qwen-2.5",
        "models.qwen-2.5.limits.rpm=1e3",
        "suite.tone=no",
        "suites.0.tasks=[007, 1.10]",
        "suite.limit=1",
        "matrix.agent.top_p=[0.5]",
    ]
    made = plan(overrides=parse_assignments(assignments), suites=TWO_SUITES)
    cell = made.job.cells[0]
    assert (cell.behaviour.system, cell.agent.limits.rpm) == ("Rules: be brief # please", 1000)
    assert (cell.source.options, cell.agent.sampling.top_p) == ({"tone": "no"}, 0.5)
    assert (list(made.selections[0].task_ids), made.size) == (["007"], 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("repeat: 3", r"sweep.yaml:8: repeat: unknown key. Did you mean 'repeats'"),
        ("run:\n  concurency: 3", r"sweep.yaml:9: run.concurency: unknown key. Did you mean 'concurrency'"),
        ("run:\n  budget:", r"sweep.yaml:9: run.budget: unknown key"),
        ("repeats: 0", r"sweep.yaml:8: repeats: should be greater than 0"),
        ("user: {model: {file: gone.md}}", r"sweep.yaml:8: user.model: .*gone.md: no such file"),
        ("matrix:\n  suite.tones: [a]", r"sweep.yaml:9: matrix.suite.tones: no suite .* Did you mean 'tone'"),
        ("matrix: {temperature: [0]}", r"matrix.temperature: is not .* Did you mean '\w+.temperature'"),
        ("matrix: {agent.temperature: [-1]}", r":8: matrix.agent.temperature: .*greater than or equal to 0"),
        ("matrix: {agent.temperature: 1}", "should be a list of values"),
        ("matrix: {agent.temperature: []}", "has no values"),
        ("matrix: {agent.temperature: [0, 0.0]}", "two values are both called '0'"),
        ("matrix: {agent.temperature: [0, null]}", "'temperature=0' and 'temperature=default' mean the same"),
        ("matrix: {suite.tone: [plain, null]}", "mean the same"),
        ("matrix: {agent.model: [big, smal]}", r"matrix.agent.model: 'smal' is not .* Did you mean 'small'"),
        ("matrix: {judge.model: [big, small]}", "no suite here has a judge"),
        ("matrix: {suite.faults.timeout: [2]}", r"matrix.suite.faults.timeout: .*less than or equal to 1"),
        ("arms: [{name: a}, {name: b}]", "'a' and 'b' mean the same"),
        ("arms: [{name: a}, {name: a}]", r"arms\[1\]: another arm is called 'a'"),
        ("arms: [{agent.top_p: 1}]", "needs a name"),
        ("arms:\n- {name: a, agent.top: 1}", r":9: arms.a.agent.top: .*Did you mean 'agent.top_p'"),
        (MATRIX + "arms: [{name: a, agent.model: big}]", "is also a matrix axis"),
        (MATRIX + "exclude: [{agent.model: smal}]", r":9: exclude\[0\].agent.model: .*Did you mean 'small'"),
        (MATRIX + "exclude: [{agent.model: [big, small]}]", "leaves no arm"),
        (MATRIX + "baseline: {agent.modle: big}", "Did you mean 'agent.model'"),
        (MATRIX + "baseline: {agent.model: big}\nexclude: [{agent.model: big}]", "not among the arms that will run"),
        (f"matrix: {{agent.max_steps: {[*range(1, 102)]}, agent.max_tokens: {[*range(1, 101)]}}}", "makes 10,100 arms"),
        ("run: {budget_usd: 5}", "price of 'large-model' is unknown"),
    ],
    ids=lambda value: value[:40],
)
def test_mistakes_are_refused_with_their_place(plan, text, message):
    with pytest.raises(InputError, match=message):
        plan(text)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("arms: [{name: x, agent: big}, {name: y, agent: small}]", ["x", "y"]),
        ("matrix: {agent: [big, small]}\nexclude: {agent: big}", ["small"]),
        ("matrix: {agent.system: [{label: a, value: Hi.}, {label: b, file: shop.py}]}", ["system=a", "system=b"]),
    ],
)
def test_other_natural_spellings(tmp_path, text, names):
    assert arm_names(plan_of(tmp_path, text)) == names


def test_a_label_is_not_sent_as_part_of_its_value(tmp_path):
    (cell,) = plan_of(tmp_path, "matrix: {agent.extra_body: [{label: a, value: {top_k: 1}}]}").job.cells
    assert (cell.arm, cell.agent.sampling.extra_body) == ("extra_body=a", {"top_k": 1})


def test_an_override_may_spell_its_place_as_messages_do(tmp_path):
    assert plan_of(tmp_path, overrides=parse_assignments(["suites[0].limit=2"])).size == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("info = ", "name = ", "has no `info`"), ("['1']", "[1]", "must be strings"), ("{}", "'v1'", "return a dict")],
)
def test_a_faulty_suite_class_is_named(tmp_path, old, new, message):
    source = (
        "import rollmill\n"
        "class Own(rollmill.BaseSuite):\n"
        "    info = rollmill.SuiteInfo('own')\n"
        "    task_ids = ['1']\n"
        "    identity = task_identity = describe = open = lambda *_: {}\n"
        "suite = Own()"
    )
    (tmp_path / "own.py").write_text(source.replace(old, new))
    with pytest.raises(InputError, match=message):
        plan_of(tmp_path, suites="./own.py")
