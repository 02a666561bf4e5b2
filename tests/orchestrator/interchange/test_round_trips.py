"""What `run.json` says of a run's trials survives an export and an import."""

import pytest

from rollmill import InputError
from rollmill.interchange.exporting import Export
from rollmill.interchange.importing import import_files
from rollmill.results import Run
from rollmill.store.manifest import ForkRecord
from tests.support.synthetic_runs import relabelled, rows_of, stored_run

FORMATS = pytest.mark.parametrize("to", ["jsonl", "tau-bench", "tau2-bench", "thinkingbox", "automationbench"])


def imported(run, to, folder):
    import_files(Export(run, to).save(folder / "exported"), folder / "back")
    return Run(folder / "back")


@FORMATS
def test_a_stop_and_a_reuse_are_kept(tmp_path, to):
    rows = [*rows_of("base", [4, 2, 1, 0] * 5, 4), *rows_of("short", [2, 1, 1, 1] * 5, 2)]
    stops = {"base": {"stopped_after": 4}, "short": {"stopped_after": 2}}
    run = relabelled(stored_run(tmp_path / "run", rows, repeats=8), stops, reused_from="/home/me/old")
    before, after = run.report(), imported(run, to, tmp_path).report()
    for ours, theirs in zip([*after.arms, *after.comparisons], [*before.arms, *before.comparisons], strict=True):
        assert ours.ci95 == pytest.approx(theirs.ci95) and not ours.provisional
    assert [(arm.stopped_after, arm.saved, arm.reused_from) for arm in after.arms] == [(4, 80, "old"), (2, 120, "old")]
    assert "`rollmill" not in after.render()


@FORMATS
@pytest.mark.parametrize("plan", [{"tasks": 30}, {"repeats": 2}], ids=str)
def test_an_unfinished_run_does_not_pass_the_gate_as_an_import(tmp_path, to, plan):
    rows = rows_of("a", [1] * 20, 1)
    old, new = stored_run(tmp_path / "old", rows), stored_run(tmp_path / "new", rows, **plan)
    assert "is unfinished" in old.compare(imported(new, to, tmp_path)).gate_failures[0]


@FORMATS
def test_forks_never_become_a_score(tmp_path, to):
    fork = ForkRecord(run="old", run_id="1", trial_id="abc", arm="a", task_id="0", seed=0, replies=3, step=1)
    run = relabelled(stored_run(tmp_path / "run", rows_of("at 1", [2], 4), kind="fork"), fork=fork)
    with pytest.raises(InputError, match="forks of one trial"):
        imported(run, to, tmp_path)
