import csv
import io
import json
import re
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from rollmill import InputError
from rollmill.reducer.sql import answer
from tests.support.synthetic_runs import error, rows_of, stored_run

NAMES = ["=1+1", "a|b", "50%_x", "[red]*b*[/red]", "<script>&amp;", r"\input{x}$#~^", '@a,"b"', "`-x`"]
ARM_KEYS = """suite arm factors planned scored errors pass_rate ci95 mean_reward pass_at_k pass_hat_k all_pass_tasks
cost_usd cost_per_success cost_per_reliable_task pareto"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rows = [r for name in NAMES for r in rows_of(name, [2, 1, 0], 2, cost_usd=0.01)]
    return stored_run(tmp_path_factory.mktemp("run"), rows, simulated=True, notes=["Departs from upstream."])


def test_json_from_the_command_has_the_promised_keys_and_loads_nothing_heavy(run):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    script += "from rollmill.cli import main; main()"
    command = [sys.executable, "-c", script, "report", run.location, "--format", "json", "--baseline", "a|b"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    data = json.loads(done.stdout)
    assert [arm["arm"] for arm in data["arms"]] == NAMES
    assert set(ARM_KEYS.split()) <= data["arms"][0].keys()
    assert {"suite", "arm", "delta", "ci95", "p_value", "p_adjusted"} <= data["comparisons"][0].keys()
    assert data["comparisons"][0]["baseline"] == "a|b"
    assert not {"scipy", "matplotlib", "jinja2", "ray"} & set(done.stderr.split())


def test_names_stay_text_in_a_terminal(run):
    console = Console(file=io.StringIO(), width=100)
    console.print(run.report())
    assert console.file.getvalue() == f"{run.report()}\n"
    assert all(f"\n{name} " in console.file.getvalue() for name in NAMES)


def test_names_stay_text_in_a_spreadsheet(run):
    arms = [line["arm"] for line in csv.DictReader(io.StringIO(run.report().render("csv")))]
    assert arms == [f"'{name}" if name[0] in "=@" else name for name in NAMES]


def test_names_stay_text_in_markdown(run):
    tokens = MarkdownIt().enable("table").parse(run.report().render("md"))
    spans = [span for token in tokens if token.type == "inline" for span in token.children]
    assert {span.type for span in spans} == {"text"}
    assert set(NAMES) <= {span.content for span in spans}


def test_names_stay_text_in_latex(run):
    latex = run.report().render("latex")
    for escaped in (r"a\textbar{}b", r"50\%\_x", "{[}red{]}{*}b", r"\textbackslash{}input\{x\}\$\#"):
        assert f"\n{escaped}" in latex
    for body in re.findall(r"\\toprule\n(.*?)\\bottomrule", latex, re.DOTALL):
        assert len({line.count(" & ") for line in body.splitlines() if line != r"\midrule"}) == 1


@pytest.mark.parametrize("format", ["table", "md", "latex"])
def test_control_characters_are_spelled_out(tmp_path, format):
    name = "a\x1b[2J\nb"
    rows = rows_of(name, [0], 1, suite=name, failure="unfinished", error_tools=[name]) + rows_of(
        "c", [0], 1, suite=name
    )
    text = stored_run(tmp_path, rows, notes=[name]).report().render(format)
    assert "\x1b" not in text
    assert "\nb" not in text


def test_simulated_results_and_notes_are_marked(run):
    report = run.report()
    for format in ("table", "md", "latex"):
        assert "SIMULATED" in report.render(format)
        assert "Departs from upstream." in report.render(format)
    assert {line["simulated"] for line in csv.DictReader(io.StringIO(report.render("csv")))} == {"True"}
    assert report.to_dict()["simulated"]


@pytest.mark.parametrize("repeats", [4, 5, 20])
def test_the_fullest_table_fits_100_columns(tmp_path, repeats):
    usage = {"steps": 12, "input_tokens": 448_000, "output_tokens": 8000, "duration_s": 178.5, "cost_usd": 9.1}
    names = [f"claude-sonnet-4-5-20250929,temperature={heat},system=a-rather-long-prompt" for heat in (0, 1)]
    rows = [r for name in names for r in rows_of(name, [repeats, 1] * 15, repeats, tool_faults=1, reward=0.5, **usage)]
    text = str(stored_run(tmp_path, rows[:-1], [error(names[1], 29, repeats - 1)]).report())
    assert max(map(len, text.splitlines())) <= 100
    assert names[1] in text


def test_sql(run):
    query = "SELECT arm, sum(passed::int) AS n FROM trials WHERE arm = '=1+1' GROUP BY arm"
    assert "".join(answer(run, query, "table")).split() == ["arm", "n", "----", "-", "=1+1", "3"]
    assert "".join(answer(run, query, "csv")) == "arm,n\n'=1+1,3\n"
    assert json.loads("".join(answer(run, query, "json"))) == [{"arm": "=1+1", "n": 3}]
    assert json.loads("".join(answer(run, "SELECT count(*) AS n FROM errors", "jsonl"))) == {"n": 0}
    with pytest.raises(InputError, match="pased"):
        list(answer(run, "SELECT pased FROM trials", "table"))
