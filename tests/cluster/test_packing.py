import subprocess
from pathlib import Path

import pytest

from rollmill import Folder, InputError, Suite, Task
from rollmill.cluster import packing
from rollmill.store.folder import open_folder
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from tests.support.counter import write_sweep
from tests.support.disk import make_folder


def test_code_and_data_travel_but_not_keys_runs_or_bulk(tmp_path, model, monkeypatch):
    monkeypatch.setenv("KEY", key := "sk-0123456789abcdef")
    monkeypatch.setattr(packing, "BESIDE_BYTES", 10_000)
    sweep = write_sweep(tmp_path, model, endpoint={"api_key_env": "KEY"})
    travel = {"lib/helper.py": "", "data/shop.sqlite": "rows", "data/chart.PNG": ""}
    stay = {".env": "", "id.pem": "", "keys.yaml": key, "runs/a/run.json": "", "env/pyvenv.cfg": "", "env/x.py": ""}
    for name, text in (travel | stay | {"dump.jsonl": "x" * 20_000}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    files = packing.bundle_of(make_plan(load_sweep(str(sweep), {})), remote=True).files
    assert {str(Path(file).relative_to(tmp_path)) for file in files} == {"counter.py", "sweep.yaml", *travel}


def test_what_a_folder_excludes_stays_behind(tmp_path):
    folder = Folder(make_folder(tmp_path / "repo", {".hidden": "", ".venv/bin/python": ""}), exclude=[".venv"])
    suite = Suite("s", state={"repo": folder}, tasks=[Task("t", "Go.", solution=[])])
    sweep = {"directory": tmp_path, "suites": [{"use": suite}], "agent": "m", "simulate": True}
    sent = packing.bundle_of(make_plan(load_sweep(sweep)), remote=True).exact
    assert list(sent) == [str(tmp_path / "repo"), str(tmp_path / "repo/.hidden")]


def sent_with(sweep, folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    bundle = packing.bundle_of(make_plan(load_sweep(sweep)), remote=True)
    return {str(Path(file).relative_to(folder)) for file in bundle.files}


@pytest.mark.parametrize("repository", [".", "project", None])
def test_what_git_ignores_stays_behind(tmp_path, model, monkeypatch, repository):
    sweep = write_sweep(folder := tmp_path / "project", model)
    if repository:
        subprocess.run(["git", "init", "-q", tmp_path / repository], check=True)
    rules = {"../.gitignore" if repository == "." else ".gitignore": "*.json\n!keep.json\nprivate/\ncounter.py"}
    files = dict.fromkeys(["account é.json", "keep.json", "private/a.csv", "data/b.csv", "data/c.csv"], "")
    sent = sent_with(sweep, folder, rules | files | {"data/.gitignore": "c.csv"})
    assert sent == {"counter.py", "sweep.yaml", "keep.json", "data/b.csv"}
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="install git"):
        sent_with(sweep, folder, {})


def test_a_stdio_servers_modules_and_data_travel(tmp_path, monkeypatch):
    monkeypatch.setattr("rollmill_tasks.mcp_suite.environment.McpSuite.identity", lambda _: {})  # it starts the server
    suite = {"use": "mcp", "task_file": "t.jsonl", "command": "{python} -m server"}
    files = {"t.jsonl": '{"id": 1, "prompt": "Go.", "says": "Done"}', "server.py": "", "lib/db.py": "", "rows.csv": ""}
    sweep = {"directory": tmp_path, "suites": [suite], "agent": "m", "simulate": True}
    assert sent_with(sweep, tmp_path, files) == set(files)


def test_workers_get_the_variables_that_they_use_and_no_others(tmp_path, model, monkeypatch):
    for name in ("HEADER", "BODY", "UNUSED", "COMMAND"):
        monkeypatch.setenv(name, name.lower())
    used = {"base_url": model.url, "headers": {"A": "${HEADER}"}, "api_key_command": ["echo", "${COMMAND}"]}
    endpoints = {"used": used, "unused": {"base_url": model.url, "headers": {"A": "${UNUSED}"}}}
    agent = {"model": "m", "extra_body": {"k": "${BODY}"}}
    sweep = write_sweep(tmp_path, model, endpoints=endpoints, agent=agent, models={"m": {"endpoint": "used"}})
    assert packing.secrets_of(make_plan(load_sweep(sweep)).job).variables == {"HEADER": "header", "BODY": "body"}


def test_a_run_in_a_jobs_upload_moves_to_the_home_directory(tmp_path, monkeypatch):
    (upload := tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(upload)
    assert open_folder("runs/a").root == tmp_path / "home/runs/a"
    assert open_folder(tmp_path / "b").root == tmp_path / "b"
