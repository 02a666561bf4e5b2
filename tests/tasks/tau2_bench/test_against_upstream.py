"""The real benchmark. `python -m tests.perf.tau2_bench compare` plays every task and over a thousand episodes."""

import asyncio
import json
import re
from pathlib import Path

import pytest

import rollmill
from rollmill.interchange.exporting import Export
from rollmill.interchange.importing import import_files
from rollmill.runtime.audit import audit_task
from rollmill.store.reader import StoredRun
from rollmill_tasks.tau2_bench import files, suite
from rollmill_tasks.tau2_bench.domains import DOMAIN_NAMES
from tests.support.function_model import rows
from tests.tasks.tau2_bench.comparison import ask_upstream, first_difference, play_here
from tests.tasks.tau2_bench.scripts import Writer


@pytest.fixture(scope="module")
def installed(checkout, tmp_path_factory):
    """Only the pinned files."""
    folder = tmp_path_factory.mktemp("data") / "tau2-bench"
    files.install(folder, str(checkout))
    return folder


@pytest.mark.parametrize("domain", DOMAIN_NAMES)
async def test_solutions_pass_and_the_docs_list_the_tasks_that_pass_for_free(installed, domain):
    loaded = suite(domain, path=installed)
    before = loaded.domain._model.tools.get_db_hash()
    found = [await audit_task(loaded, task_id) for task_id in loaded.task_ids]
    assert all(each.solution_passes for each in found) and loaded.domain._model.tools.get_db_hash() == before
    docs = (Path(__file__).parents[3] / "docs/tau2-bench.md").read_text()
    listed = re.search(rf"^\| `{domain}` \| \d+ of \d+ \| (.*) \|$", docs, re.MULTILINE)[1]
    assert listed == (", ".join(each.task_id for each in found if each.noop_passes) or "none")


@pytest.mark.parametrize("domain", DOMAIN_NAMES)
async def test_seeded_episodes_equal_upstreams(installed, upstream_python, domain, tmp_path):
    loaded = suite(domain, retrieval="bm25_grep", path=installed)
    writer = Writer(loaded, "bm25_grep", 1)
    scripts = [writer.script(task_id, repeat) for task_id in loaded.task_ids[2::40] for repeat in range(4)]
    ours, theirs = await play_here(installed, scripts, tmp_path), ask_upstream(upstream_python, "play", scripts=scripts)
    assert first_difference(ours, theirs) is None


@pytest.mark.parametrize("domain", DOMAIN_NAMES)
async def test_upstream_finds_the_same_pass_hat_k_in_an_export(installed, upstream_python, domain, tmp_path):
    sweep = {"suites": [{"use": "tau2-bench", "domain": domain, "path": str(installed), "limit": 12}], "repeats": 4}
    sweep |= {role: {"model": "small"} for role in ("agent", "user", "judge")} | {"run": {"workers": 0}}
    run = await rollmill.run_async(sweep, out=tmp_path / "run", simulate=True, quiet=True)
    Export(StoredRun(tmp_path / "run"), "tau2-bench").save(tmp_path / "out.json")
    [theirs] = ask_upstream(upstream_python, "metrics", tmp_path / "out.json")
    [ours] = run.report().arms
    assert 0 < ours.passes < ours.scored == 48
    assert theirs["pass_hat_k"] == pytest.approx({str(k): value for k, value in ours.pass_hat_k.items()})
    assert all(stored == regraded for stored, regraded in theirs["regraded"])

    saved = json.loads((tmp_path / "saved.json").read_text())  # as upstream writes it
    for simulation in saved["simulations"]:
        simulation["info"] = None
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    import_files([tmp_path / "saved.json"], tmp_path / "imported")
    imported = rollmill.open(tmp_path / "imported")
    assert imported.report().arms[0].pass_hat_k == ours.pass_hat_k
    assert [row["tool_calls"] for row in rows(imported)] == [row["tool_calls"] for row in rows(run)]


async def test_a_train_split_feeds_a_trainer(installed, tmp_path):
    sweep = {"suites": [{"use": "tau2-bench", "domain": "telecom", "split": "train", "path": str(installed)}]}
    sweep |= {"agent": {"model": "small", "temperature": 1}, "user": {"model": "u"}, "run": {"workers": 0}}
    async with asyncio.timeout(80), rollmill.Feed(sweep, out=tmp_path, group_size=4, simulate=True) as feed:
        group = await anext(aiter(feed))
    assert {trial.reward for trial in group.trials} == {0, 1}
    assert all(any(sequence.loss_mask) for trial in group.trials for sequence in trial.sequences)
