"""Single tables, LaTeX and figures."""

import csv
import io
import json
import re
import shutil
import subprocess
from random import Random

import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

from rollmill import InputError
from rollmill.reducer.html.charts.plots import draw_curves
from tests.support.synthetic_runs import error, relabelled, row, rows_of, stored_run

LONG = [f"claude-sonnet-4-5-20250929,temperature={heat},system=a-rather-long-prompt" for heat in (0, 1)]
ODD = ["=1+1", "a|b", "50%_x", "[red]*b*", r"\input{x}$#~^", "`--x`", "W" * 70, "é$1$"]
SIGNATURES = ["wrong_update", "unrepaired_tool_error", "unfinished", "no_state_change", "failed_check"]


def full_run(path, names, repeats=5, tasks=12, suite="tau-bench:airline", **plan):
    """It has every table, with every column."""
    random, rows = Random(0), []
    for at, name in enumerate(names):
        for task in range(tasks):
            for repeat in range(repeats):
                passed = random.random() < 0.9 - task / tasks / 2 - at % 4 / 9
                usage = {"steps": 12, "input_tokens": 448_000, "output_tokens": 8000, "duration_s": 178.5}
                usage |= {"cost_usd": 90.1 / (1 + at), "tool_faults": 1, "reward": 0.5 + passed / 2}
                metrics = {"helpful": random.random(), "tokens_of_thought": random.expovariate(1e-6)}
                labels = {"domain": f"domain-with-a-long-name-{task % 2}", "metrics": metrics}
                failure = None if passed else random.choice(SIGNATURES)
                rows.append(row(name, task, repeat, passed, suite, failure=failure, **usage, **labels))
    factors = {name: {"agent.model": str(at // 2), "agent.temperature": str(at % 2)} for at, name in enumerate(names)}
    errors = [error(names[-1], tasks - 1, repeats - 1, suite)]
    return stored_run(path, rows[:-1], errors, factors=factors, simulated=True, **plan)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return full_run(tmp_path_factory.mktemp("run"), ["big", "$small$"]).report()


def test_one_table_keeps_its_marks_in_every_format(report):
    for format in ("table", "md", "latex", "csv", "json"):
        text = report.render(format, table="differences")
        assert "SIMULATED" in text and "delta" in text and "pass@1" not in text
    (line,) = csv.DictReader(io.StringIO(report.render("csv", table="differences")))
    assert float(line["delta"]) == round(report.comparisons[0].delta, 3)
    assert [one["arm"] for one in json.loads(report.render("json", table="scores"))] == ["big", "$small$"]
    for format, table, said in (("md", "score", "scores"), ("md", "effects", "It has"), ("html", "scores", "latex")):
        with pytest.raises(InputError, match=said):
            report.render(format, table=table)


def test_every_latex_table_has_a_label_of_its_own(tmp_path):
    rows = [row(f"arm {n}", 0, 0, True, suite) for suite in ("a:b", "a b") for n in range(50)]
    latex = stored_run(tmp_path, rows).report().render("latex")
    labels = re.findall(r"\\label\{(.*)\}", latex)
    assert labels[0] == "tab:a-b-scores" and len(set(labels)) == latex.count(r"\begin{table}")


@pytest.fixture
def stopped(tmp_path):
    """Arms that cost the same for each trial, and stopped after 4, 2 and 1 of 8 repeats."""
    stops = {"long": (4, 3), "short": (2, 2), "once": (1, 0)}
    rows = [one for arm, (repeats, passes) in stops.items() for one in rows_of(arm, [passes] * 5, repeats, cost_usd=2)]
    arms = {arm: {"stopped_after": repeats} for arm, (repeats, _) in stops.items()}
    return relabelled(stored_run(tmp_path / "stopped", rows, repeats=8), arms, reused_from="/home/a name/runs/first")


def test_views_of_one_suite_share_no_label_and_no_file(tmp_path):
    old, new = (stored_run(tmp_path / name, rows_of("a", [0, 1], 1, domain="d")) for name in ("old", "new"))
    views = [new.report(), new.report(by="domain"), old.compare(new), new.compare(old)]
    labels = [label for view in views for label in re.findall(r"\\label\{(.*)\}", view.render("latex"))]
    assert len(set(labels)) == len(labels) and "tab:shop-new-vs-old-differences" in labels
    assert views[1].save_figures(tmp_path)[0].name == "shop-by-domain-scores.pdf"


def test_latex_notes_have_no_commands_and_no_local_paths(stopped):
    link = "From https://example.com/a/b, with tokens in/out."
    report = stopped.report()
    report.suites[0].notes.append(link)
    latex = report.render("latex").replace(r"\allowbreak{}", "")
    assert "reuses replies of first. Edits" in latex and r"widened for the stop.\par" in latex and link in latex
    assert "rollmill" not in latex and "`rollmill resume" in report.render()


def test_costs_are_per_trial_where_the_numbers_of_trials_differ(stopped):
    table = json.loads(stopped.report().render("json", table="effort"))
    assert [(one["per trial"], "cost" in one) for one in table] == [
        ("$2.00", False),
        ("$2.00*", False),
        ("$2.00", False),
    ]
    assert "The total is $70.00" in stopped.report().render()


def test_each_curve_is_drawn_and_ends_where_its_repeats_do(stopped):
    axes = Figure().add_subplot()
    assert list(draw_curves(axes, stopped.report().arms, "pass_hat_k", "pass^")) == ["1", "2", "3"]
    for gid, end in (("2:", 2), ("3:", 1)):
        own = [line for line in axes.lines if line.get_gid() == gid]
        assert max(line.get_xdata().max() for line in own) < end + 0.1 and "o" in [line.get_marker() for line in own]
    assert axes.get_ylim()[0] == 0


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize(("size", "font"), [("10pt", ""), ("12pt", ""), ("10pt", r"\usepackage{times}")])
def test_latex_compiles_at_five_and_a_half_inches_with_no_overfull_box(hard_latex, tmp_path, size, font):
    preamble = rf"\documentclass[{size}]{{article}}{font}\usepackage{{booktabs}}\textwidth=5.5in\textheight=9in"
    (tmp_path / "paper.tex").write_text(f"{preamble}\\begin{{document}}\n{hard_latex}\n\\end{{document}}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert not re.findall(r"Overfull.*|Float too large.*|.*multiply.*", done.stdout)


@pytest.fixture(scope="module")
def hard_latex(tmp_path_factory):
    folder, note = tmp_path_factory.mktemp("runs"), f"From https://example.com/{'0123456789abcdef' * 8}."
    reports = [
        full_run(folder / "short", ["big", "small", "tiny", "nano"], 4, suite="one").report(),
        full_run(folder / "long", LONG + ODD, 20, suite="two " + "M" * 80, notes=[note]).report(),
        full_run(folder / "cut", LONG, suite="three").report(by="domain"),
        full_run(folder / "many", [f"arm-{n}" for n in range(60)], 2, 4, suite="four").report(),
    ]
    return "\n\\clearpage\n".join(one.render("latex") for one in reports)


def test_figures_are_written_as_pdf_and_png_at_a_papers_width(report, tmp_path):
    paths = report.save_figures(tmp_path / "new" / "figures")
    charts = [
        "scores",
        "differences",
        "failures",
        "metric-helpful",
        "metric-tokens-of-thought",
        "pass-at-k",
        "pass-hat-k",
        "cost",
    ]
    assert [path.name for path in paths] == [f"tau-bench-airline-{c}.{kind}" for c in charts for kind in ("pdf", "png")]
    for pdf, png in zip(paths[::2], paths[1::2], strict=True):
        assert b"/MediaBox [ 0 0 396 " in pdf.read_bytes() and b"/Type3" not in pdf.read_bytes()
        assert imread(png).shape[1] == 5.5 * 300
    with pytest.raises(InputError, match="cannot write"):
        report.save_figures(paths[0])
